"""Settle what a run reads, and with it every setting that was left open."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llmtrain.checkpoint.models import StoredModel
from llmtrain.config.derive import derive_recipe, derive_shape, total_steps
from llmtrain.config.parallel import layout_of
from llmtrain.config.resume import reconcile, to_saved
from llmtrain.config.schema import LENGTH_KEYS, Config
from llmtrain.data import count_tokens, pin_corpus, pin_tokenizer
from llmtrain.data.branch import carried_over, pin_branch
from llmtrain.errors import UserError
from llmtrain.runs.flags import Flags
from llmtrain.runs.folder import RunFolder
from llmtrain.runtime.world import World
from llmtrain.tokenizer import load_tokenizer, save_tokenizer
from llmtrain.training.branching import branch_off, open_parent
from llmtrain.training.continuing import as_it_began, begin_with, open_origin
from llmtrain.training.state import Saved, TrainState, read_saved


@dataclass(frozen=True)
class Plan:
    config: Config
    state: TrainState
    steps: int
    epoch_tokens: dict[str, int]  # By source.
    changes: list[str]  # Of settings, since the checkpoint.
    checkpoint: Path | None  # The run's own, or at a branch's first start its parent's.
    saved: Saved | None
    rewind: str | None = None  # Why the checkpoint was chosen, if not as the newest.

    @property
    def is_lengthened(self) -> bool:
        return any(map(_is_of_length, self.changes)) and self.steps > ((self.saved and self.saved.steps) or 0)


def open_beginning(asked: Config, world: World) -> StoredModel | None:
    """What a run with no checkpoint of its own begins from. On all ranks."""
    return open_parent(asked, world) or open_origin(asked, world)


def settle(asked: Config, run: RunFolder, checkpoint: Path | None, origin: StoredModel | None, ranks: int) -> Plan:
    """On the first rank only. It leaves the file listing and the tokenizer in the run folder, for the others."""
    config, state, changes, saved, parent = asked, TrainState(), list[str](), None, None
    pinned = checkpoint is not None or Flags(run.path).is_pinned(asked)
    if checkpoint:
        saved = read_saved(checkpoint)
        if asked.train.branch_from and not saved.settings.get("train.branch_from"):
            raise UserError(f"train.branch_from: {run.path} holds a run already. A branch needs a run.dir of its own.")
        state, (config, changes) = saved.train, reconcile(as_it_began(asked, saved.settings), saved.settings)
        save_tokenizer(load_tokenizer(checkpoint), run.path)  # The checkpoint's copy is the verified one.
    elif origin and asked.train.branch_from:
        checkpoint, parent, saved = origin.path, RunFolder.around(origin.path), read_saved(origin.path)
        config, state, changes = branch_off(origin, saved, asked, run)
    elif origin:
        config = begin_with(origin, asked, run.path)

    if parent and not pinned:
        corpus = pin_branch(config.data, run.path, parent.path)
    else:
        corpus = pin_corpus(config.data, run.path, resuming=pinned)
    if parent and state.position:
        state.position = carried_over(state.position, run.path)
    remixed = bool(state.position and state.position["shares"] != corpus.shares)
    if remixed or not all(map(_is_of_length, changes)):
        state.history.settings_changed(data=remixed)
    config = derive_shape(config, corpus.text_bytes)
    layout_of(config.parallel, ranks, config.model)  # It refuses before a tokenizer is trained.
    # A branch's tokenizer is its parent's, which was checked at its first start.
    wanted = replace(config.tokenizer, path=None) if asked.train.branch_from else config.tokenizer
    kept = pinned or origin is not None
    tokenizer = pin_tokenizer(wanted, config.model.default_vocab_size, corpus, run.path, resuming=kept)
    epoch_tokens = count_tokens(corpus, tokenizer, config.data, run.path)
    config = derive_recipe(config, tokenizer.vocab_size, sum(epoch_tokens.values()))
    steps = total_steps(config, sum(epoch_tokens.values()), state.step, state.tokens)
    if parent and steps <= state.step:
        raise UserError(
            f"train.branch_from: {checkpoint} is at step {state.step}, and a branch counts on from there. "
            f"Give a length that ends later, such as train.steps={state.step + max(1, state.step // 5)}."
        )
    if steps < state.step:
        raise UserError(
            f"train.steps: the run is already at step {state.step}. For {steps} steps, use another run.dir, "
            "or go back with checkpoint.from_step."
        )
    return Plan(config, state, steps, epoch_tokens, changes, checkpoint, saved)


def differences(asked: Config, saved: dict[str, Any]) -> list[str]:
    """How these settings differ from those that a checkpoint holds."""
    try:
        _, changes = reconcile(as_it_began(asked, saved), saved)
    except UserError:
        return ["its fixed settings differ"]
    return changes + ["data.train differs"] * (to_saved(asked)["data.train"] != saved["data.train"])


def _is_of_length(change: str) -> bool:
    return change.startswith(tuple(f"train.{key}:" for key in LENGTH_KEYS))
