"""Download, tokenise and count the data in advance. This is optional: a run does the same while it trains."""

import argparse
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from llmtrain.cli.settings import add_settings, read_config
from llmtrain.config.describe import counted
from llmtrain.config.schema import Config
from llmtrain.recipe import derive_shape
from llmtrain.runs.naming import run_path

if TYPE_CHECKING:
    from llmtrain.data.prepare import Totals


def configure(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    parser.add_argument("--download", action="store_true", help="only download the remote files and the tokenizer")
    parser.add_argument("--json", action="store_true", help="print the totals as one JSON object")


def run(args: argparse.Namespace) -> None:
    from rich.progress import Progress

    from llmtrain.data import pin_corpus, pin_tokenizer
    from llmtrain.data.prepare import Totals, download, fill_cache
    from llmtrain.monitor.console import console
    from llmtrain.tokenizer import load_tokenizer

    # The processes share work only through the token cache, so they need no process group.
    rank = int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or 0)
    ranks = int(os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_STEP_NUM_TASKS") or 1)
    with (
        scratch_run(read_config(args)) as (config, folder),
        Progress(console=console, disable=rank > 0, redirect_stdout=False) as progress,
    ):
        corpus = pin_corpus(config.data, folder, resuming=False)
        result = {"downloaded_bytes": download(corpus, config.data, folder, progress, rank=rank, ranks=ranks)}
        sources: dict[str, Totals] = {}
        if not args.download:
            config = derive_shape(config, corpus.text_bytes)
            tokenizer = pin_tokenizer(config.tokenizer, config.model.default_vocab_size, corpus, folder, resuming=False)
            sources = fill_cache(corpus, tokenizer, config.data, folder, progress, rank=rank, ranks=ranks)
            result |= asdict(sum(sources.values(), Totals()))
        elif config.tokenizer.path:
            load_tokenizer(config.tokenizer.path)  # The Hub client caches the download.
    if rank > 0:
        return
    if args.json:
        print(json.dumps(result | {"sources": {name: asdict(totals) for name, totals in sources.items()}}))
        return
    if result["downloaded_bytes"]:
        print(f"{result['downloaded_bytes']:,} bytes of remote files are in {config.data.cache_dir}.")
    elif args.download:
        print("The data has no remote files.")
    for name, totals in sources.items():
        print(f"{name}: {_format_totals(totals)}")


@contextmanager
def scratch_run(config: Config) -> Iterator[tuple[Config, Path]]:
    """Yield a config that uses the real run's token cache, and a temporary run folder."""
    from llmtrain.data.token_cache import cache_root

    data = replace(config.data, cache_dir=str(cache_root(config.data, run_path(config))))
    with TemporaryDirectory() as folder:
        yield replace(config, data=data), Path(folder)


def _format_totals(totals: "Totals") -> str:
    line = f"{counted(totals.documents, 'document')}, {totals.bytes:,} bytes of text, {totals.tokens:,} tokens"
    line += f" ({totals.training_tokens:,} to train on)"
    if totals.empty_rows or totals.bad_rows:
        line += f"; skipped {totals.empty_rows:,} empty and {counted(totals.bad_rows, 'bad row')}"
    return line
