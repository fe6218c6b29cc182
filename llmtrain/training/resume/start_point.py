"""Decide where a job starts: from scratch, from a model (`train.init_from`), as a branch, or from a checkpoint.

`plan_start` makes the decision, or refuses the start. `history.commit` then records it in the run's lineage.
A history is a sequence of steps trained with one set of settings (see `runs.lineage`).
"""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import msgspec
import yaml

from llmtrain.checkpoint.manager import CheckpointManager
from llmtrain.checkpoint.models import StoredModel
from llmtrain.config.changes import Change
from llmtrain.config.resume import (
    LENGTH_SETTINGS,
    Settings,
    changes_between,
    reconcile,
    to_saved,
    with_remembered_settings,
)
from llmtrain.config.schema import LENGTH_KEYS, Config
from llmtrain.data import pin_corpus
from llmtrain.data.corpus.branch import pin_branch, position_for_branch
from llmtrain.data.tokenizer_setup import check_tokenizer
from llmtrain.errors import UserError
from llmtrain.runs import format1
from llmtrain.runs.flags import Flags
from llmtrain.runs.folder import RunFolder
from llmtrain.runs.lineage import USER_REASONS, History, Lineage, Reason, Request
from llmtrain.runs.naming import automatic_name
from llmtrain.storage.redaction import redacted
from llmtrain.tokenizer import load_tokenizer, save_tokenizer
from llmtrain.training.guard.state import Rollback
from llmtrain.training.inputs import Inputs, complete_inputs
from llmtrain.training.resume.pretrained import (
    branch_off,
    continue_from,
    inherit_on_resume,
    open_init_model,
    open_parent,
)
from llmtrain.training.save_schedule import decay_start
from llmtrain.training.state import Saved, TrainState, read_saved


@dataclass(frozen=True)
class StartPlan:
    inputs: Inputs
    state: TrainState
    checkpoint: Path | None = None  # The run's own checkpoint, or the parent's at a branch's first start.
    saved: Saved | None = None  # That checkpoint's metadata.
    changes: tuple[Change, ...] = ()  # The changes to settings and data files since that checkpoint.
    history: History | None = None  # The history to resume. None at the first start.
    fork_reason: Reason | None = None  # Why this start begins a new history, if it does.
    rewinds_decay: bool = False  # Whether a lengthened run goes back to the checkpoint before its learning rate decay.

    @property
    def is_finished(self) -> bool:
        return self.state.step >= self.inputs.steps

    @property
    def has_nothing_to_do(self) -> bool:
        return self.is_finished and not self.fork_reason and not (self.history and self.history.set_aside)


def plan_start(user_config: Config, manager: CheckpointManager, ranks: int) -> tuple[StartPlan, StoredModel | None]:
    """Return the plan, and the model to load initial weights from, if there is one. All ranks call this."""
    run, world = manager.run, manager.world
    if manager.lineage is None:
        if user_config.checkpoint.from_step or user_config.checkpoint.history:
            key = "from_step" if user_config.checkpoint.from_step else "history"
            raise UserError(f"checkpoint.{key}: {run.path} has no checkpoint. Set run.dir to the run that has it.")
        source_model = open_parent(user_config, world) or open_init_model(user_config, world)
        return world.on_rank_zero(partial(_first_start, user_config, source_model, run, ranks)), source_model
    plan = _resume(user_config, manager, manager.lineage, ranks)
    return plan, None if plan.checkpoint else open_init_model(user_config, world)


def _first_start(user_config: Config, source_model: StoredModel | None, run: RunFolder, ranks: int) -> StartPlan:
    submitted = Flags(run.path).is_pinned(user_config)  # `llmtrain submit` has listed the data and made the tokenizer.
    if source_model:
        save_tokenizer(source_model.tokenizer, run.path)  # A resume then does not need the original model.
    if source_model and user_config.train.branch_from:
        return _branch(user_config, source_model, run, ranks, submitted)
    config, state = continue_from(source_model, user_config) if source_model else user_config, TrainState()
    corpus = pin_corpus(config.data, run.path, resuming=submitted)
    if source_model and not submitted:
        check_tokenizer(config.tokenizer, source_model.tokenizer, corpus)
    has_tokenizer = submitted or source_model is not None
    return StartPlan(complete_inputs(config, corpus, state, run.path, ranks, has_tokenizer=has_tokenizer), state)


def _branch(user_config: Config, parent: StoredModel, run: RunFolder, ranks: int, submitted: bool) -> StartPlan:
    saved = read_saved(parent.path)
    config, state, changes = branch_off(parent, saved, user_config)
    if submitted:
        corpus = pin_corpus(config.data, run.path, resuming=True)
    else:
        corpus = pin_branch(config.data, run.path, RunFolder.containing(parent.path).path)
        if to_saved(config)["data.train"] != redacted(saved.settings["data.train"]):
            check_tokenizer(config.tokenizer, parent.tokenizer, corpus)
    state.position = state.position and position_for_branch(state.position, run.path)
    state.amendments = len(corpus.amendments)
    inputs = complete_inputs(config, corpus, state, run.path, ranks, has_tokenizer=True)
    if inputs.steps <= state.step:
        raise UserError(
            f"train.branch_from: {parent.path} is at step {state.step}, and a branch continues from that step. "
            f"Give a length that ends later, such as train.steps={state.step + max(1, state.step // 5)}."
        )
    return StartPlan(inputs, state, parent.path, saved, (*changes, *corpus.amendments))


def _resume(user_config: Config, manager: CheckpointManager, lineage: Lineage, ranks: int) -> StartPlan:
    run, world, request = manager.run, manager.world, _new_request(user_config, lineage)
    history = _choose_history(user_config, request, manager, lineage)
    config = world.on_rank_zero(
        lambda: with_remembered_settings(user_config, stored_settings(run), user_config.given_keys())
    )

    def plan_from(checkpoint: Path | None, going_back: Reason | None = None) -> StartPlan:
        return world.on_rank_zero(
            partial(_from_checkpoint, config, checkpoint, lineage, history, going_back, run, ranks)
        )

    # `from_step` usually applies only once. It applies again if the history has finished and the command is different.
    go_back_again = history is lineage.current and automatic_name(user_config) not in history.commands
    go_back_again = go_back_again and manager.steps()[-1:] == [history.steps]
    if (step := user_config.checkpoint.from_step if go_back_again else request.from_step) is not None:
        if not (checkpoint := manager.get(step, history)):
            others = ", ".join(str(other) for other in manager.steps(history) if other != step) or "none"
            raise UserError(
                f"checkpoint.from_step: {run.path} has no usable checkpoint of step {step}. It has {others}."
            )
        return plan_from(checkpoint, Reason.WENT_BACK if step < manager.steps(history)[-1] else None)

    plan = plan_from(_newest(manager, lineage, history))
    before_decay = plan.state.decay_start
    if plan.fork_reason is Reason.LENGTHENED and before_decay and before_decay < plan.state.step:
        if checkpoint := manager.get(before_decay, history):
            return replace(plan_from(checkpoint, Reason.LENGTHENED), rewinds_decay=True)
        raise UserError(
            f"train.steps: a longer run resumes from step {before_decay}, where the decay began, and that checkpoint "
            f"is not in {run.checkpoints_folder}. Restore it, or make the run's remote reachable. To resume from step "
            f"{plan.state.step} at a higher learning rate instead, add checkpoint.from_step={plan.state.step}."
        )
    return plan


def _new_request(user_config: Config, lineage: Lineage) -> Request:
    """`checkpoint.from_step` and `checkpoint.history`, unless the previous start has already applied them."""
    requested, last = user_config.checkpoint, lineage.last_request
    return Request(
        None if requested.from_step == last.from_step else requested.from_step,
        None if requested.history == last.history else requested.history,
    )


def _choose_history(user_config: Config, request: Request, manager: CheckpointManager, lineage: Lineage) -> History:
    """Choose the history to resume: the current one, unless the command selects another by its id or by a step.

    Rerunning the command of an earlier history also selects that history, in two cases: the history had finished, or
    returning to it undoes the user's last change of settings.
    """
    current, set_aside = lineage.current, lineage.set_aside()
    if request.history:
        return _named_history(user_config, request.history, lineage)
    if request.from_step:
        return next((each for each in (current, *set_aside) if request.from_step in manager.steps(each)), current)
    left_by_user = [history for history in set_aside if history.set_aside and history.set_aside.reason in USER_REASONS]
    for earlier in [] if manager.trained_elsewhere else left_by_user:
        assert earlier.set_aside
        successor = lineage.successor(earlier)
        finished = earlier.set_aside.last_step == earlier.steps
        undoes_the_last_change = earlier is left_by_user[0] and not changes_between(
            successor.settings, current.settings
        )
        had_another_command = changes_between(earlier.settings, successor.settings)
        if (
            (finished or undoes_the_last_change)
            and had_another_command
            and _is_command_for(earlier, user_config, current)
        ):
            return current if _returning_is_pointless(earlier, manager, lineage) else earlier
    return current


def _named_history(user_config: Config, name: str, lineage: Lineage) -> History:
    """Return the history that `checkpoint.history` names, or its fork if this command has already made one."""
    current, named_history = lineage.current, lineage.histories.get(name)
    if named_history is None or not (named_history.set_aside or named_history in lineage.ancestry(current)):
        choices = ", ".join(each.id for each in (current, *lineage.set_aside()))
        raise UserError(f"checkpoint.history: this run has no {name}. It has {choices}.")

    def would_change(history: History) -> bool:
        return bool(changes_between(history.settings, resumed_settings(user_config, history.settings)))

    already_forked = named_history.set_aside and would_change(named_history) and not would_change(current)
    return current if already_forked or not named_history.set_aside else named_history


def _is_command_for(earlier: History, user_config: Config, current: History) -> bool:
    """Whether the command would train `earlier` rather than `current`."""
    if not changes_between(earlier.settings, current.settings):
        return False
    # Compare the commands' automatic run names, which hash their settings. Comparing the resumed settings is not
    # enough: the command may omit the setting that changed, which then keeps its current value.
    if (command := automatic_name(user_config)) in earlier.commands:
        return command not in current.commands
    return not changes_between(earlier.settings, resumed_settings(user_config, current.settings))


def _returning_is_pointless(earlier: History, manager: CheckpointManager, lineage: Lineage) -> bool:
    """Whether `earlier` has lost its last checkpoint, or differs only in a run length that has had no effect yet."""
    assert earlier.set_aside
    last, current = earlier.set_aside.last_step, lineage.current
    if last not in manager.steps(earlier):
        return True
    if any(change.key not in LENGTH_SETTINGS for change in changes_between(earlier.settings, current.settings)):
        return False
    last_peak_lr_step = min(decay_start(each.settings, each.steps or 0) or 0 for each in (earlier, current))
    return last in lineage.shared_steps() and manager.steps()[-1] <= last_peak_lr_step


def _newest(manager: CheckpointManager, lineage: Lineage, history: History) -> Path | None:
    """The newest valid checkpoint, or None after a rollback to step 0. A run that has saved never restarts silently."""
    run = manager.run
    if checkpoint := manager.newest(history):
        return checkpoint
    has_saved = manager.steps(history) or manager.world.on_rank_zero(run.last_saved_history) == history.id
    if has_saved or history.parent or history.id == lineage.root.id:
        raise UserError(
            f"run.dir: this run has saved before, but every checkpoint in {run.checkpoints_folder} is damaged or gone. "
            "If the run is still being copied, try again when that is done. Otherwise restore a checkpoint from a "
            "copy, or use another run.dir to start again."
        )
    return None


def _from_checkpoint(
    user_config: Config,
    checkpoint: Path | None,
    lineage: Lineage,
    history: History,
    going_back: Reason | None,
    run: RunFolder,
    ranks: int,
) -> StartPlan:
    """Plan a resume from this checkpoint. Called only on rank 0."""
    saved = read_saved(checkpoint) if checkpoint else None
    if saved:
        saved.settings = format1.migrate_settings(saved.settings, lineage)
    state, saved_settings = (saved.train, saved.settings) if saved else (TrainState(), history.settings)
    if user_config.train.branch_from and not saved_settings.get("train.branch_from"):
        raise UserError(f"train.branch_from: {run.path} already holds a run. Give the branch a new run.dir.")
    config = _reconciled(user_config, saved_settings | history.settings)
    same_length = not any(change.key in LENGTH_SETTINGS for change in changes_between(saved_settings, to_saved(config)))
    if saved and saved.steps == state.step and same_length:  # Refuse before the corpus listing is modified.
        _check_steps_remain(config, saved, state.step, run)
    if checkpoint:
        save_tokenizer(load_tokenizer(checkpoint), run.path)  # The checkpoint's copy is the verified one.
    corpus = pin_corpus(config.data, run.path, resuming=True)
    inputs = complete_inputs(config, corpus, state, run.path, ranks, has_tokenizer=True)
    if saved:
        _check_steps_remain(config, saved, inputs.steps, run)

    changed = changes_between(history.settings, to_saved(inputs.config))
    fork_reason = going_back
    if any(change.key in LENGTH_SETTINGS for change in changed) and inputs.steps > (history.steps or 0):
        fork_reason = fork_reason or Reason.LENGTHENED
    elif state.step < inputs.steps or changed:
        differs = changed or state.step < history.fork_step or len(inputs.amendments) != history.amendments
        fork_reason = fork_reason or (Reason.CHANGED if differs else None)
    if not going_back:
        state.guard.add_rollbacks(msgspec.convert(history.rollbacks, list[Rollback]))
    changes = apply_changes(state, saved_settings, inputs)
    return StartPlan(inputs, state, checkpoint, saved, changes, history, fork_reason)


def apply_changes(state: TrainState, saved_settings: Settings, inputs: Inputs) -> tuple[Change, ...]:
    """Update a checkpoint's state for the settings and files that have changed since, and return those changes."""
    settings, files = changes_between(saved_settings, to_saved(inputs.config)), inputs.amendments[state.amendments :]
    state.amendments = len(inputs.amendments)
    data_changed = bool(files or (state.position and state.position["shares"] != inputs.shares))
    # Changes to these keys keep the guard's statistics valid. With a cosine schedule the run's length is not among
    # them, because a longer run raises the learning rate.
    harmless_keys = ("guard.", *(() if inputs.config.optim.schedule == "cosine" else LENGTH_SETTINGS))
    if data_changed or any(not change.key.startswith(harmless_keys) for change in settings):
        state.guard.settings_changed(data=data_changed)
    return (*settings, *files)


def _check_steps_remain(config: Config, saved: Saved, steps: int, run: RunFolder) -> None:
    step, earlier = saved.train.step, [each for each in run.saved_steps() if each < min(steps, saved.train.step)]
    earlier_step = earlier[-1] if earlier else None
    advice = f" To train this run again from step {earlier_step}, add checkpoint.from_step={earlier_step}."
    going_back = advice if earlier_step else ""
    if steps < step:
        raise UserError(
            f"train.steps: the run is already at step {step}. For {steps}, use another run.dir.{going_back}"
        )
    changes = [
        change for change in changes_between(saved.settings, to_saved(config)) if change.key not in LENGTH_SETTINGS
    ]
    if steps == step and changes:
        unit = next((key for key in LENGTH_KEYS if getattr(config.train, key)), "steps")
        longer = f"train.{unit}={2 * (getattr(config.train, unit) or steps)}"
        raise UserError(
            f"run.dir: {run.path} has finished, so no step is left to train with other settings "
            f"({'; '.join(map(str, changes))}). For a new run, use another run.dir. "
            f"To continue this run with those settings, also raise its length, as in {longer}.{going_back}"
        )


def _reconciled(user_config: Config, saved: Settings) -> Config:
    return reconcile(inherit_on_resume(user_config, saved), saved)


def stored_settings(run: RunFolder) -> Settings:
    file = run.latest_config_file()
    try:
        return dict(yaml.safe_load(file.read_bytes()) or {}) if file.exists() else {}
    except (yaml.YAMLError, TypeError, ValueError):
        raise UserError(f"{file} is not valid YAML. Correct it, or restore it from a copy.") from None


def resumed_settings(user_config: Config, saved: Settings) -> Settings:
    """The settings that this command would resume a run with."""
    return to_saved(_reconciled(user_config, saved))
