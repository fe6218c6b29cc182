"""From settings to a job that is ready for its next step."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from llmtrain.checkpoint.models import StoredModel, check_parts
from llmtrain.checkpoint.restore import restore
from llmtrain.checkpoint.shelf import Shelf
from llmtrain.config.parallel import layout_of
from llmtrain.config.schema import Config
from llmtrain.data import Stream, load_corpus, validation_sets
from llmtrain.errors import UserError
from llmtrain.monitor.console import keep_log
from llmtrain.monitor.recorder import recording
from llmtrain.parallel.mesh import make_mesh
from llmtrain.runs.folder import RunFolder
from llmtrain.runs.naming import run_path
from llmtrain.runtime.device import make_deterministic, release_memory
from llmtrain.runtime.world import World
from llmtrain.tokenizer import load_tokenizer
from llmtrain.training.announce import announce, mention_sibling
from llmtrain.training.build import weights
from llmtrain.training.calendar import Calendar
from llmtrain.training.choices import choose
from llmtrain.training.evaluate import evaluate
from llmtrain.training.guard_state import Position
from llmtrain.training.inputs import Plan, differences
from llmtrain.training.job import Job
from llmtrain.training.saver import check_space, saving
from llmtrain.training.step import Stepper
from llmtrain.training.stopping import Stop, watch_for_stop
from llmtrain.training.timeline import commit, take_up


@contextmanager
def start(asked: Config, world: World) -> Iterator[Job]:
    """Open the run that these settings name, at its newest whole checkpoint or at its beginning."""
    layout = layout_of(asked.parallel, world.size, asked.model)
    release_memory(world.device)
    make_deterministic(asked.run.deterministic)
    mesh = make_mesh(asked.parallel, world)
    with _claimed(asked, world) as (shelf, stop), ExitStack() as stack:
        plan, origin = take_up(asked, shelf)
        run, config, state, data = shelf.run, plan.config, plan.state, plan.config.data
        calendar = Calendar(config, plan.steps)
        world.on_first(lambda: check_space(config, calendar, state, run))

        corpus, tokenizer = world.together(lambda: (load_corpus(data, run.path), load_tokenizer(run.path)))
        validation = world.together(lambda: validation_sets(corpus, tokenizer, data, run.path, config.eval.tokens))
        place = {"seed": config.run.seed, "rank": layout.data_rank(world.rank), "ranks": layout.data_ranks}
        reading = stack.enter_context(ExitStack())

        def stream_at(position: Position | None) -> Stream:
            reading.close()
            return world.together(
                lambda: reading.enter_context(Stream(corpus, tokenizer, data, run.path, position=position, **place))
            )

        stream = stream_at(state.position)
        choices = choose(config, plan.steps, world, plan.saved.fitted if plan.saved and not origin else None)
        if world.is_first:
            announce(plan, stream, choices, shelf)
        stepper = _loaded(plan, origin, partial(Stepper, config, mesh, choices, tokenizer.bos_id, world))
        commit(plan, shelf)

        recorder = stack.enter_context(recording(config, run, state.step, plan.steps, world.is_first))
        recorder.event("start", step=state.step, steps=plan.steps, ranks=world.size, changes=plan.changes)
        stack.enter_context(shelf.uploading())
        saver = stack.enter_context(saving(stepper, tokenizer.files, shelf, calendar))
        saver.begin(state)
        if origin and state.step == 0:
            recorder.baseline(evaluate(stepper, validation))
        parts = (tokenizer, stream, stream_at, validation, stepper)
        yield Job(config, world, run, *parts, state, plan.steps, saver, stop, recorder)


@contextmanager
def _claimed(asked: Config, world: World) -> Iterator[tuple[Shelf, Stop]]:
    """Keep other jobs out of the run's folder, and bring it up to date with its remote."""
    run = RunFolder(world.on_first(lambda: run_path(asked)))
    with ExitStack() as stack:
        world.on_first(lambda: stack.enter_context(run.claim()))
        stop = stack.enter_context(watch_for_stop(asked.job, run, world))
        _check_shared(run, world)
        shelf = Shelf(run, asked.checkpoint.remote, world, partial(differences, asked))
        if world.is_first:
            stack.enter_context(keep_log(run.log_file))
            if not run.has_begun():
                mention_sibling(asked)
        yield shelf, stop


def _check_shared(run: RunFolder, world: World) -> None:
    """By a file with a new name, since a node may have an old copy of the folder."""

    def make() -> Path:
        (path := run.path / f".shared-{uuid.uuid4().hex}").touch()
        return path

    sign = world.on_first(make)
    unseen = world.any(not sign.exists())
    if world.is_first:
        sign.unlink()
    if unseen:
        raise UserError(f"run.dir: not every node sees the same {run.path}. Put it on a shared filesystem.")


def _loaded(plan: Plan, origin: StoredModel | None, make: Callable[..., Stepper]) -> Stepper:
    if (checkpoint := plan.checkpoint) and plan.saved:
        stepper = make(draw=False)
        check_parts(checkpoint, plan.saved.parts, stepper.model)
        stepper.world.together(lambda: restore(checkpoint, stepper.tensors()))
    elif origin:
        stepper = make(draw=False)
        stepper.world.together(lambda: origin.fill(weights(stepper.model)))
    else:
        stepper = make()
    return stepper
