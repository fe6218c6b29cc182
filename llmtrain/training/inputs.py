"""Set up a run's tokenizer, count its tokens, and derive the settings that depend on them."""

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
    """A run's complete config, its length, and the size and mixture of its data."""

    config: Config  # With all derived settings filled in.
    steps: int  # The length of the run.
    epoch_tokens: dict[str, int]  # By source.
    shares: dict[str, float]  # Each source's fraction of the mixture.
    amendments: tuple[FileChange, ...]  # Every change to the data files since the run began.


def complete_inputs(
    config: Config, corpus: Corpus, state: TrainState, folder: Path, ranks: int, *, has_tokenizer: bool
) -> Inputs:
    """Build the `Inputs`, on rank 0 only. The tokenizer is written to the run folder for the other ranks to read."""
    config = derive_shape(config, corpus.text_bytes)
    # Check the layout and `model.args` first, because training a tokenizer takes time.
    layout_of(config.parallel, ranks, config.model)
    check_args(config.model)
    # A branch uses its parent's tokenizer, which was checked when the parent started.
    tokenizer_config = replace(config.tokenizer, path=None) if config.train.branch_from else config.tokenizer
    tokenizer = pin_tokenizer(tokenizer_config, config.model.default_vocab_size, corpus, folder, resuming=has_tokenizer)
    epoch_tokens = count_tokens(corpus, tokenizer, config.data, folder)
    parameters = model_size(config.model, tokenizer.vocab_size, config.data.seq_len).active_parameters
    config = derive_recipe(config, tokenizer.vocab_size, sum(epoch_tokens.values()), parameters)
    steps = total_steps(config, sum(epoch_tokens.values()), state.step, state.tokens)
    return Inputs(config, steps, epoch_tokens, corpus.shares, corpus.amendments)
