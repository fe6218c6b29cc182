"""Derive the unset settings as `train` would. The corpus or a pretrained model is opened only if needed for that."""

import tempfile
from pathlib import Path

from llmtrain.checkpoint.models import SINGLE_PROCESS
from llmtrain.config.schema import Config
from llmtrain.data import pin_corpus
from llmtrain.errors import UserError
from llmtrain.model.size import model_size
from llmtrain.recipe import BYTES_PER_TOKEN, derive_recipe, derive_shape, total_steps
from llmtrain.tokenizer import load_tokenizer
from llmtrain.training.resume.pretrained import branch_off, open_init_model, open_parent, with_stored_model
from llmtrain.training.state import TrainState, read_saved

HUGE_CORPUS_BYTES = 10**18


def complete_config(requested: Config) -> tuple[Config, int, list[str]]:
    """Return the complete config, the number of steps to train, and notes on what was assumed."""
    requested, start = _inherit_settings(requested)
    text_bytes, notes = _text_bytes(requested)
    config, tokenizer = derive_shape(requested, text_bytes), requested.tokenizer
    vocab_size = tokenizer.vocab_size or (
        load_tokenizer(tokenizer.path).vocab_size if tokenizer.path else config.model.default_vocab_size
    )
    epoch_tokens = max(1, text_bytes // BYTES_PER_TOKEN)
    config = derive_recipe(
        config, vocab_size, epoch_tokens, model_size(config.model, vocab_size, config.data.seq_len).active_parameters
    )
    return config, max(0, total_steps(config, epoch_tokens, start.step, start.tokens) - start.step), notes


def _inherit_settings(requested: Config) -> tuple[Config, TrainState]:
    """Inherit settings from `train.init_from` or `train.branch_from`.

    The `init_from` model need not exist yet if the settings give its width and vocabulary size.
    """
    fully_specified = requested.model.dim and requested.tokenizer.vocab_size and not requested.train.branch_from
    if fully_specified or not (
        origin := open_parent(requested, SINGLE_PROCESS) or open_init_model(requested, SINGLE_PROCESS)
    ):
        return requested, TrainState()
    if requested.train.init_from:
        return with_stored_model(origin, requested), TrainState()
    config, state, _ = branch_off(origin, read_saved(origin.path), requested)
    return config, state


def _text_bytes(config: Config) -> tuple[int, list[str]]:
    train = config.train
    if config.model.dim and (train.tokens or (train.steps and train.batch_tokens)):
        return HUGE_CORPUS_BYTES, []
    if config.data.train is None:
        if train.epochs:
            raise UserError("train.epochs: needs a corpus to count. Set data.train, or use train.tokens instead.")
        return HUGE_CORPUS_BYTES, []
    try:
        with tempfile.TemporaryDirectory() as folder:
            (run := Path(folder, "run")).mkdir()
            text_bytes = pin_corpus(config.data, run, resuming=False).text_bytes
    except UserError as error:
        if train.epochs:
            raise
        return HUGE_CORPUS_BYTES, [f"The corpus is assumed to be large, because it cannot be read from here: {error}"]
    return text_bytes, [f"The corpus is assumed to have one token per {BYTES_PER_TOKEN} bytes."]
