"""Train a sentencepiece model on data.train. This is optional: without tokenizer.path, a run trains its own."""

import argparse
from pathlib import Path

from llmtrain.cli.prepare import scratch_run
from llmtrain.cli.settings import add_settings, read_config
from llmtrain.errors import UserError
from llmtrain.recipe import derive_shape
from llmtrain.storage.atomic import write_atomically


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", type=Path, metavar="OUT.model", help="the file to write")
    add_settings(parser)
    parser.add_argument("--force", action="store_true", help="replace OUT.model if it exists")


def run(args: argparse.Namespace) -> None:
    from llmtrain.data import pin_corpus
    from llmtrain.data.tokenizer_setup import train_tokenizer_on_corpus
    from llmtrain.tokenizer.interface import MODEL_FILE

    out: Path = args.out.expanduser()
    if out.suffix != ".model":
        raise UserError(f"The first argument is the file to write, and must end in .model. It is {out}.")
    if out.exists() and not args.force:
        raise UserError(f"{out} exists. Choose another name, or add --force to replace it.")
    with scratch_run(read_config(args)) as (config, folder):
        if config.tokenizer.path:
            raise UserError("tokenizer.path names an existing tokenizer. Leave it out to train a new one.")
        corpus = pin_corpus(config.data, folder, resuming=False)
        config = derive_shape(config, corpus.text_bytes)
        tokenizer = train_tokenizer_on_corpus(config.tokenizer, config.model.default_vocab_size, corpus)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out, tokenizer.files[MODEL_FILE])
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror}.") from error
    print(f"Wrote {tokenizer.vocab_size:,} pieces. Train with tokenizer.path={out}")
