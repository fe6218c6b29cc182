"""Time generation against `generate` of `transformers`, on this machine's GPU or CPU.

    python benchmarks/generate.py [--model MODEL] [--dtype bf16] [--rounds 3] [--json FILE]

Both get the same weights, precision and prompts, decode greedily with their caches, and ignore the end token. Only
the tokens that were asked for count. Lengths of prompts and of outputs are sampled log-uniformly. `transformers`
is tried at several batch sizes, on prompts sorted by length, and each batch stops at its own longest output.
"""

import argparse
import json
import lzma
import statistics
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import llmtrain

TEXT = Path(llmtrain.__file__).with_name("demo") / "shakespeare.jsonl.xz"


def requests(tokenizer, count, shortest, longest):
    """The openings of scenes, and how many tokens to generate after each."""
    lengths = np.exp(np.random.default_rng(0).uniform(np.log(shortest), np.log(longest), (2, count))).round()
    with lzma.open(TEXT) as scenes:
        openings = [tokenizer.encode([json.loads(next(scenes))["text"]])[0][: int(length)] for length in lengths[0]]
    return [tokenizer.decode(ids) for ids in openings], lengths[1].astype(int).tolist()


def run_llmtrain(model, prompts, outputs):
    return [each.ids for each in model.complete(prompts, max_tokens=outputs, temperature=0)]


def run_transformers(model, tokenizer, options, batch_size, prompts, outputs):
    order = sorted(range(len(prompts)), key=lambda index: len(tokenizer(prompts[index]).input_ids))
    generated = [None] * len(prompts)
    for start in range(0, len(order), batch_size):
        indices = order[start : start + batch_size]
        batch = tokenizer([prompts[index] for index in indices], padding=True, return_tensors="pt").to(model.device)
        longest = max(outputs[index] for index in indices)
        rows = model.generate(**batch, max_new_tokens=longest, do_sample=False, eos_token_id=[], **options)
        for index, row in zip(indices, rows[:, batch.input_ids.size(1) :].tolist(), strict=True):
            generated[index] = row[: outputs[index]]
    return generated


def compare(generators, prompts, outputs, rounds):
    """The generators alternate, so that drift in the machine's speed affects them equally."""
    speeds, generated = {name: [] for name in generators}, {}
    for generate in generators.values():
        generate(prompts[:2], [2, 2][: len(prompts)])
    for _ in range(rounds):
        for name, generate in generators.items():
            start_time = time.perf_counter()
            generated[name] = generate(prompts, outputs)
            speeds[name].append(sum(outputs) / (time.perf_counter() - start_time))
            assert list(map(len, generated[name])) == outputs
    medians = {name: statistics.median(each) for name, each in speeds.items()}
    print(f"\n{len(prompts)} prompts, {sum(outputs):,} tokens to generate")
    for name, each in speeds.items():
        same = sum(a == b for a, b in zip(generated[name], generated["llmtrain"], strict=True))
        print(
            f"  {name:36} {medians[name]:7.1f} tokens/s ({min(each):.1f} to {max(each):.1f})"
            f"   llmtrain is {medians['llmtrain'] / medians[name]:.2f} times as fast; {same} equal texts",
            flush=True,
        )
    return speeds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a Hugging Face folder or Hub name")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--lengths", type=int, nargs=2, default=[8, 128], metavar=("SHORTEST", "LONGEST"))
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[16, 32, 64], help="for transformers")
    parser.add_argument("--static-cache", action="store_true", help="for transformers; compiled on a GPU")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()

    model = llmtrain.load(args.model, dtype=args.dtype)
    model.tokenizer.stop_ids = ()
    dtype, device = model.transformer.dtype, model.transformer.embedding.device
    reference = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device)
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    options = {"pad_token_id": tokenizer.pad_token_id} | (
        {"cache_implementation": "static"} if args.static_cache else {}
    )
    with_transformers = partial(run_transformers, reference, tokenizer, options)
    print(f"{args.model}, {dtype}, {device}, {torch.get_num_threads()} threads")

    prompts, outputs = requests(model.tokenizer, args.prompts, *args.lengths)
    alone = {"llmtrain": partial(run_llmtrain, model), "transformers": partial(with_transformers, 1)}
    batched = {"llmtrain": partial(run_llmtrain, model)}
    batched |= {f"transformers, batches of {size}": partial(with_transformers, size) for size in args.batch_sizes}
    results = {
        "one": compare(alone, prompts[:1], [args.lengths[1] // 2], 3 * args.rounds),
        "many": compare(batched, prompts, outputs, args.rounds),
    }
    if args.json:
        args.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
