"""Continue a prompt, or each prompt in a file."""

import argparse
import json
import logging
import sys
import time
from dataclasses import asdict
from pathlib import Path

from llmtrain.cli.settings import add_plugin_option, load_plugin_option
from llmtrain.errors import UserError
from llmtrain.runtime.imports import large_imports

log = logging.getLogger(__name__)

SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "seed")


def positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run folder, checkpoint, Hugging Face folder or Hub name")
    prompt = parser.add_mutually_exclusive_group()
    prompt.add_argument("--prompt", default="", metavar="TEXT", help="default: sample from BOS with no prompt")
    prompt.add_argument(
        "--prompts", type=Path, metavar="FILE", help="one per line, or JSON Lines with a `prompt` field"
    )
    parser.add_argument("--max-tokens", type=positive_int, metavar="N", help="new tokens per prompt (default 128)")
    parser.add_argument("--temperature", type=float, metavar="T", help="0 is greedy (default 0.8)")
    parser.add_argument("--top-k", type=int, metavar="K", help="sample from the top K; 0 is off (default 40)")
    parser.add_argument("--top-p", type=float, metavar="P", help="nucleus sampling, after top-k (default 1)")
    parser.add_argument("--seed", type=int, metavar="N", help="the random seed (default 0)")
    parser.add_argument(
        "--dtype",
        choices=["auto", "bf16", "fp16", "fp32"],
        default="auto",
        help="auto: bf16 if the hardware has fast bf16",
    )
    parser.add_argument("--int8", action="store_true", help="quantise the weights to 8 bits")
    parser.add_argument("--batch-size", type=positive_int, metavar="N", help="prompts decoded at once (default 64)")
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: the first GPU, if any)")
    parser.add_argument(
        "--no-cache", action="store_true", help="recompute all tokens at each step, to check the KV cache"
    )
    add_plugin_option(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    with large_imports():
        import torch

    try:
        _generate(args)
    except torch.OutOfMemoryError:
        raise UserError("The GPU ran out of memory. Try --int8, a lower --batch-size, or --device cpu.") from None
    except BrokenPipeError:  # For example, with `| head`.
        sys.stdout = None


def _generate(args: argparse.Namespace) -> None:
    with large_imports():
        from llmtrain.inference import Sampling, load
        from llmtrain.inference.language_model import BATCH_SIZE, MAX_TOKENS, BadPrompt
        from llmtrain.inference.prompt_file import Request, read_prompts
        from llmtrain.monitor.console import printable

    def show(text: str) -> None:
        print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)

    options = asdict(Sampling.from_options({key: getattr(args, key) for key in SAMPLING_OPTIONS})) | {
        "use_cache": not args.no_cache
    }
    max_tokens = args.max_tokens or MAX_TOKENS
    requests = read_prompts(args.prompts.expanduser()) if args.prompts else {"--prompt": Request(args.prompt)}
    load_plugin_option(args)
    model = load(args.model, dtype=args.dtype, int8=args.int8, device=args.device)

    if not args.prompts and not args.json:
        chunks = model.stream(args.prompt, max_tokens=max_tokens, **options)
        first = next(chunks, "")
        show(args.prompt + first if sys.stdout.isatty() and model.continues(args.prompt) else first)
        for chunk in chunks:
            show(chunk)
        show("\n")
        return

    start, results = time.perf_counter(), []
    prompts = [request.prompt for request in requests.values()]
    lengths = [request.max_tokens or max_tokens for request in requests.values()]
    try:
        for completion in model.complete(
            prompts, max_tokens=lengths, batch_size=args.batch_size or BATCH_SIZE, **options
        ):
            results.append(asdict(completion) | {"tokens": len(completion.ids)})
            if not args.json:
                prefix = completion.prompt if model.continues(completion.prompt) else ""
                show(f"=== {len(results)}\n{prefix}{completion.text}\n")
    except BadPrompt as error:
        raise UserError(f"{list(requests)[error.index]}: the prompt {error.problem}") from None
    tokens = sum(result["tokens"] for result in results)
    totals = {"tokens": tokens, "tokens_per_s": tokens / (time.perf_counter() - start)}
    if args.json:
        body = {"results": results} if args.prompts else results[0]
        print(json.dumps(body | totals | {"weight_bytes": model.weight_bytes}))
    else:
        log.info(f"{tokens:,} tokens at {totals['tokens_per_s']:,.0f} tokens/s")
