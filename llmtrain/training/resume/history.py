"""Record a start or a rollback in the run's lineage, which is the tree of its histories. All ranks call this.

A history is a sequence of steps with one set of settings (see `runs.lineage`). A replaced history stays on disk.
"""

import logging
import shlex
from dataclasses import asdict
from functools import partial

import msgspec
from msgspec.structs import replace

from llmtrain.checkpoint.manager import CheckpointManager
from llmtrain.config.compose import PRESETS, compose
from llmtrain.config.resume import changes_between, to_saved, with_remembered_settings, with_saved_values
from llmtrain.config.schema import Config
from llmtrain.runs.lineage import USER_REASONS, History, Lineage, Reason, Request, root_id
from llmtrain.runs.naming import automatic_name
from llmtrain.training.inputs import Inputs
from llmtrain.training.resume.start_point import StartPlan, stored_settings
from llmtrain.training.state import TrainState

log = logging.getLogger(__name__)


def commit(user_config: Config, plan: StartPlan, manager: CheckpointManager) -> None:
    """Make the planned history the run's current one. Call this only after every check has passed."""
    run, world, inputs = manager.run, manager.world, plan.inputs
    manager.set_aside_damaged()
    if plan.history is None:
        root = History(id=root_id(world.on_rank_zero(run.identity).id), settings=to_saved(inputs.config))
        manager.write_lineage(Lineage.starting_with(root))
    else:
        manager.write_lineage(manager.started_lineage)  # The lineage may have been rebuilt in memory.
        if plan.history.id != manager.started_lineage.current.id:
            _switch_history(manager, plan.history, plan, Reason.RETURNED)
        if plan.fork_reason:
            _switch_history(manager, fork(manager, plan.state, inputs), plan, plan.fork_reason)

    lineage = manager.started_lineage
    commands = tuple(dict.fromkeys([*lineage.current.commands, automatic_name(user_config)]))
    lineage = lineage.updated(replace(_with_inputs(lineage.current, inputs), commands=commands))
    manager.write_lineage(
        replace(lineage, last_request=Request(user_config.checkpoint.from_step, user_config.checkpoint.history))
    )
    world.on_rank_zero(partial(_write_files, plan, manager))


def _write_files(plan: StartPlan, manager: CheckpointManager) -> None:
    run, config = manager.run, plan.inputs.config
    # At step 0, drop that step's metrics too, because a start from a stored model logs its evaluation again.
    run.rewind_logs(plan.state.step or -1)
    has_config = run.config_file.exists() and not run.pending_config_file.exists()
    if plan.fork_reason or not (plan.is_finished and has_config):
        run.write_config(
            config, with_saved_values(config, plan.saved.settings) if plan.history and plan.saved else None
        )
    elif with_remembered_settings(config, stored_settings(run), given=()) != config:
        # For a finished run, update only the settings for saving and logging.
        run.write_config(
            with_remembered_settings(compose(file=run.config_file, folder=PRESETS), asdict(config), given=())
        )


def fork(manager: CheckpointManager, state: TrainState, inputs: Inputs) -> History:
    """A new history that continues the current one from `state`."""
    lineage, settings = manager.started_lineage, to_saved(inputs.config)
    return replace(
        _with_inputs(manager.world.on_rank_zero(partial(lineage.new_history, state.step, settings)), inputs),
        commands=() if changes_between(lineage.current.settings, settings) else lineage.current.commands,
        rollbacks=tuple(msgspec.to_builtins(state.guard.rollbacks)),
    )


def _with_inputs(history: History, inputs: Inputs) -> History:
    return replace(history, settings=to_saved(inputs.config), steps=inputs.steps, amendments=len(inputs.amendments))


def _switch_history(manager: CheckpointManager, to: History, plan: StartPlan, reason: Reason) -> None:
    """Switch to another history at the planned step, and tell the user how to return to the old one."""
    old, run, step = manager.started_lineage.current, manager.run, plan.state.step
    set_aside = manager.switch(to, reason)
    if not (set_aside and manager.world.is_rank_zero and reason in USER_REASONS):
        return
    run.record("rewind", step=set_aside.last_step, to=step, reason=reason, history=to.id, set_aside=old.id)
    why_this_step = ", the last checkpoint before the learning rate decay" if plan.rewinds_decay else ""
    opening = {
        Reason.LENGTHENED: f"The run is longer now, and resumes from step {step}{why_this_step}",
        Reason.WENT_BACK: f"Going back to step {step}",
        Reason.RETURNED: f"Returning to history {to.id}, at step {step}",
    }
    command = shlex.join([f"run.dir={run.path}", f"checkpoint.history={old.id}"])
    old_run = f"The {old.steps:,}-step run" if old.steps else "The earlier run"
    progress = "" if set_aside.last_step == old.steps else f", as it was at step {set_aside.last_step}"
    log.info(
        f"{opening[reason]}. {old_run} is kept as history {old.id}{progress}. To return to it: llmtrain train {command}"
    )
