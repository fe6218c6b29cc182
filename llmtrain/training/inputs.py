"""Settle what a run reads, and with it every setting that was left open."""

from dataclasses import dataclass
from pathlib import Path

import msgspec

from llmtrain.checkpoint.manifest import read_manifest
from llmtrain.config.derive import derive_recipe, derive_shape, total_steps
from llmtrain.config.resume import reconcile
from llmtrain.config.schema import Config
from llmtrain.data import count_tokens, pin_corpus, pin_tokenizer
from llmtrain.errors import UserError
from llmtrain.runs.folder import RunFolder
from llmtrain.tokenizer import load_tokenizer, save_tokenizer
from llmtrain.training.state import Saved, TrainState


@dataclass(frozen=True)
class Plan:
    config: Config
    state: TrainState
    steps: int
    epoch_tokens: dict[str, int]  # By source.
    changes: list[str]  # Of settings, since the checkpoint.
    saved: Saved | None


def settle(asked: Config, run: RunFolder, checkpoint: Path | None) -> Plan:
    """On the first rank only. It leaves the file listing and the tokenizer in the run folder, for the others."""
    config, state, changes, saved = asked, TrainState(), list[str](), None
    if checkpoint:
        saved = msgspec.convert(read_manifest(checkpoint).state, Saved)
        state, (config, changes) = saved.train, reconcile(asked, saved.settings)
        save_tokenizer(load_tokenizer(checkpoint), run.path)  # The checkpoint's copy is the verified one.
    resuming = checkpoint is not None
    corpus = pin_corpus(config.data, run.path, resuming=resuming)
    config = derive_shape(config, corpus.text_bytes)
    tokenizer = pin_tokenizer(config.tokenizer, config.model.default_vocab_size, corpus, run.path, resuming=resuming)
    epoch_tokens = count_tokens(corpus, tokenizer, config.data, run.path)
    config = derive_recipe(config, tokenizer.vocab_size, sum(epoch_tokens.values()))
    steps = total_steps(config, sum(epoch_tokens.values()), state.step, state.tokens)
    if steps < state.step:
        raise UserError(
            f"train.steps: the run is already at step {state.step}. For {steps} steps, use another run.dir."
        )
    return Plan(config, state, steps, epoch_tokens, changes, saved)
