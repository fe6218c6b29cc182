"""Fix what a run reads, and with it every setting that was left open."""

from dataclasses import dataclass, replace
from pathlib import Path

from llmtrain.config.changes import FileChange
from llmtrain.config.parallel import layout_of
from llmtrain.config.schema import Config
from llmtrain.data import Corpus, count_tokens, pin_tokenizer
from llmtrain.model.plugins import check_args
from llmtrain.model.size import model_size
from llmtrain.recipe import derive_recipe, derive_shape, total_steps
from llmtrain.training.state import TrainState


@dataclass(frozen=True)
class Inputs:
    config: Config  # Complete.
    steps: int  # The length of the run.
    epoch_tokens: dict[str, int]  # By source.
    shares: dict[str, float]
    amendments: tuple[FileChange, ...]  # Every change to the data files since the run began.


def complete_inputs(
    config: Config, corpus: Corpus, state: TrainState, folder: Path, ranks: int, *, has_tokenizer: bool
) -> Inputs:
    """On rank 0 only. It leaves the tokenizer in the run folder, for the other ranks."""
    config = derive_shape(config, corpus.text_bytes)
    # These two refuse wrong settings before any time goes into training a tokenizer.
    layout_of(config.parallel, ranks, config.model)
    check_args(config.model)
    # A branch's tokenizer is its parent's, which was checked at its first start.
    wanted = replace(config.tokenizer, path=None) if config.train.branch_from else config.tokenizer
    tokenizer = pin_tokenizer(wanted, config.model.default_vocab_size, corpus, folder, resuming=has_tokenizer)
    epoch_tokens = count_tokens(corpus, tokenizer, config.data, folder)
    parameters = model_size(config.model, tokenizer.vocab_size, config.data.seq_len).active_parameters
    config = derive_recipe(config, tokenizer.vocab_size, sum(epoch_tokens.values()), parameters)
    steps = total_steps(config, sum(epoch_tokens.values()), state.step, state.tokens)
    return Inputs(config, steps, epoch_tokens, corpus.shares, corpus.amendments)
