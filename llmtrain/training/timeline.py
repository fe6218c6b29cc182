"""Which checkpoint a start goes on from, and the journal that keeps it from undoing a return to an earlier one."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec

from llmtrain.checkpoint.models import ALONE, StoredModel
from llmtrain.checkpoint.restore import damage
from llmtrain.checkpoint.shelf import Shelf
from llmtrain.config.parallel import ParallelConfig
from llmtrain.config.schema import Config
from llmtrain.errors import UserError
from llmtrain.runs.folder import RunFolder
from llmtrain.runtime.files import write_atomically
from llmtrain.training.guard_state import Rollback
from llmtrain.training.inputs import Plan, differences, open_beginning, settle
from llmtrain.training.state import read_saved

log = logging.getLogger(__name__)


class Journal(msgspec.Struct):
    rollbacks: list[Rollback] = []
    from_step: int | None = None  # The `checkpoint.from_step` that has acted.


def read_journal(run: RunFolder) -> Journal:
    """Without it, a run only comes to the same rollbacks again."""
    try:
        return msgspec.json.decode(run.journal_file.read_bytes(), type=Journal)
    except (FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
        return Journal()


def write_journal(run: RunFolder, journal: Journal) -> None:
    if journal != read_journal(run):
        write_atomically(run.journal_file, msgspec.json.encode(journal))


def take_up(asked: Config, shelf: Shelf) -> tuple[Plan, StoredModel | None]:
    """Settle the run at the checkpoint that it goes on from, or else at the model that it begins from, if any."""
    run, world, chosen = shelf.run, shelf.world, asked.checkpoint.from_step
    journal = world.on_first(lambda: read_journal(run))

    def settled(checkpoint: Path | None, origin: StoredModel | None = None) -> Plan:
        return world.on_first(lambda: settle(asked, run, checkpoint, origin, world.size))

    if chosen is not None and chosen != journal.from_step:
        if checkpoint := shelf.whole(chosen):
            return replace(settled(checkpoint), rewind="checkpoint.from_step"), None
        raise UserError(f"checkpoint.from_step: {_not_found(chosen, shelf)}")
    if not (checkpoint := _newest(shelf, journal)):
        origin = open_beginning(asked, world)
        return settled(None, origin), origin
    plan = settled(checkpoint)
    before = plan.state.decay_start
    if plan.is_lengthened and chosen is None and before and before < plan.state.step:
        if checkpoint := shelf.whole(before):
            return replace(settled(checkpoint), rewind="the run is longer now, and its decay began there"), None
        log.warning("The checkpoint from before the decay is gone, so the rate follows the new length from here.")
    plan.state.history.include(journal.rollbacks)
    return plan, None


def settle_alone(asked: Config, run: RunFolder, ranks: int) -> Plan:
    """What a start on so many ranks would settle, short of reading the tensors."""
    chosen, steps = asked.checkpoint.from_step, run.saved_steps()
    if chosen is not None and chosen != read_journal(run).from_step:
        steps = [step for step in steps if step == chosen]
    for checkpoint in map(run.checkpoint, reversed(steps)):
        if not damage(checkpoint, ALONE, tensors=False):
            return settle(asked, run, checkpoint, None, ranks)
    if not run.has_begun():
        return settle(asked, run, None, open_beginning(asked, ALONE), ranks)
    # Either the remote has one, or this says what is wrong.
    shelf = Shelf(run, asked.checkpoint.remote, ALONE, partial(differences, asked))
    return take_up(replace(asked, parallel=ParallelConfig()), shelf)[0]


def commit(plan: Plan, shelf: Shelf) -> None:
    """Once nothing can refuse the start, make its checkpoint the run's newest."""
    run, state, steps = shelf.run, plan.state, shelf.steps()
    if plan.rewind and steps[-1] > state.step:
        shelf.set_aside_after(state.step)
        if shelf.world.is_first:
            run.record("rewind", step=steps[-1], to=state.step, reason=plan.rewind)
            log.info(
                "Going back from step %d to %d (%s). The later checkpoints are set aside as step-*.superseded-*.",
                steps[-1], state.step, plan.rewind,
            )  # fmt: skip
    journal = Journal(state.history.rollbacks, plan.config.checkpoint.from_step)
    shelf.world.on_first(lambda: write_journal(run, journal))


def _not_found(step: int, shelf: Shelf) -> str:
    path = shelf.run.checkpoint(step)
    others = ", ".join(map(str, shelf.steps())) or "none. Set run.dir to the run that has it"
    aside = next(path.parent.glob(f"{path.name}.superseded-*"), None)
    hint = f" To go on from the one that was set aside, give train.branch_from={aside} and a new run.dir."
    return f"{shelf.run.path} has no whole checkpoint of step {step}. It has {others}.{hint if aside else ''}"


def _newest(shelf: Shelf, journal: Journal) -> Path | None:
    """With none left of a run that has saved, stop rather than start again."""
    run, world = shelf.run, shelf.world

    def is_given_up(checkpoint: Path) -> bool:
        """A kill came between a rollback's entry in the journal and the deletion of what it gave up."""
        state = read_saved(checkpoint).train
        return any(rollback.to < state.step for rollback in journal.rollbacks[len(state.history.rollbacks) :])

    for step in reversed(shelf.steps()):
        if checkpoint := shelf.whole(step):
            if not journal.rollbacks or not world.on_first(partial(is_given_up, checkpoint)):
                return checkpoint
            shelf.discard(step)
    if world.on_first(run.has_begun):
        raise UserError(
            f"run.dir: this run has saved before, but every checkpoint in {run.checkpoints_folder} is damaged or gone. "
            "Restore one from a copy. To start again, use another run.dir or delete this one."
        )
    return None
