"""Write a model as a Hugging Face folder: safetensors, config, tokenizer and a model card."""

import argparse
from pathlib import Path

from llmtrain.cli.settings import add_plugin_option, load_plugin_option
from llmtrain.errors import UserError
from llmtrain.runtime.imports import large_imports

DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="RUN", help="a run folder, a checkpoint, a Hugging Face folder or a Hub name")
    parser.add_argument("out", type=Path, metavar="OUT", help="the folder to write")
    parser.add_argument(
        "--dtype", type=_short_dtype_name, choices=DTYPES, default="bf16", help="the weights' type (default: bf16)"
    )
    parser.add_argument("--shard-gb", type=float, default=4, metavar="GB", help="maximum size per file (default: 4)")
    parser.add_argument("--force", action="store_true", help="overwrite the model and the model card in OUT")
    parser.add_argument(
        "--allow-tokenizer-mismatch", action="store_true", help="export even if tokenizer.json gives different ids"
    )
    add_plugin_option(parser)


def run(args: argparse.Namespace) -> None:
    if not 0 < args.shard_gb < 1e6:
        raise UserError(f"--shard-gb must be a size above 0, not {args.shard_gb:g}.")

    with large_imports():
        import torch

        from llmtrain.checkpoint.export import export
        from llmtrain.checkpoint.models import open_model
        from llmtrain.hf.config import exports_as

    load_plugin_option(args)
    stored, out, dtype = open_model(args.model), args.out.expanduser(), getattr(torch, DTYPES[args.dtype])
    shard_bytes, mismatch = round(args.shard_gb * 1e9), args.allow_tokenizer_mismatch
    export(stored, out, dtype, shard_bytes=shard_bytes, replace=args.force, allow_tokenizer_mismatch=mismatch)
    source = f"step {stored.step}" if stored.step else args.model
    print(f"Exported {source} to {out} in {args.dtype}, as {exports_as(stored.config)}.")


def _short_dtype_name(name: str) -> str:
    return next((short for short, long in DTYPES.items() if long == name), name)
