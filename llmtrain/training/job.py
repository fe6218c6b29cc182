"""One start of a run: set-up, and the things that the loop does."""

import math
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from llmtrain import __version__
from llmtrain.checkpoint.restore import newest_whole, restore
from llmtrain.checkpoint.save import prune, save
from llmtrain.config.resume import to_saved
from llmtrain.config.schema import Config
from llmtrain.data import Row, Stream, ValidationSet, load_corpus, validation_sets
from llmtrain.errors import UserError
from llmtrain.monitor.console import keep_log
from llmtrain.monitor.meter import Meter
from llmtrain.monitor.recorder import Recorder, recording
from llmtrain.parallel.mesh import make_mesh
from llmtrain.runs.folder import RunFolder
from llmtrain.runs.naming import run_path
from llmtrain.runtime.device import make_deterministic, release_memory
from llmtrain.runtime.world import World
from llmtrain.tokenizer import Tokenizer, load_tokenizer
from llmtrain.training.announce import announce, mention_sibling
from llmtrain.training.choices import choose
from llmtrain.training.evaluate import evaluate
from llmtrain.training.guard import Guard
from llmtrain.training.inputs import settle
from llmtrain.training.state import Saved, TrainState
from llmtrain.training.step import Report, Stepper

EVALUATIONS = 10
EVALUATION_SHARE = 0.02


@dataclass
class Job:
    config: Config
    world: World
    run: RunFolder
    tokenizer: Tokenizer
    stream: Stream
    validation: dict[str, ValidationSet]
    stepper: Stepper
    state: TrainState
    steps: int
    meter: Meter
    recorder: Recorder
    saved_at: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        self.guard = Guard(self.state)
        self.saved_step = self.state.step
        self.last_step = min(self.steps, self.config.train.stop_at or self.steps)
        # A forward pass costs a third of a training pass.
        cost = sum(len(held.rows) for held in self.validation.values()) / self.rows_a_step / 3
        self.eval_every = self.config.eval.every or math.ceil(max(self.steps / EVALUATIONS, cost / EVALUATION_SHARE))

    @property
    def rows_a_step(self) -> int:
        return self.config.train.batch_tokens // self.config.data.seq_len

    def fetch(self) -> list[Row]:
        try:
            with self.meter.waiting_for_data():
                return self.world.together(lambda: self.stream.take(self.rows_a_step))
        except UserError:
            self.save()
            raise

    def step(self, rows: list[Row]) -> Report:
        report = self.stepper.step(rows, self.state.step + 1, self.steps)
        self.state.step += 1
        self.state.tokens += self.config.train.batch_tokens
        self.state.position = self.stream.position
        return report

    def review(self) -> None:
        for step in self.guard.review():
            self.recorder.skipped(step)

    def measure(self, report: Report) -> dict[str, float]:
        values = {name: value.item() for name, value in report.items() if name != "taken"}
        speed = self.meter.read(self.state.tokens, attended=values.pop("attended"))
        if self.world.is_first and self.meter.readings == 2:  # The first reading includes compiling.
            self.stream.warn_if_slower_than(speed["perf/tokens_per_s"])
        progress = {"step": self.state.step, "tokens": self.state.tokens}
        return progress | {f"train/{name}": value for name, value in values.items()} | speed | self.stream.progress()

    def evaluate(self) -> dict[str, float]:
        return evaluate(self.stepper, self.validation)

    def save_is_due(self) -> bool:
        every, minutes = self.config.checkpoint.every, self.config.checkpoint.minutes
        late = minutes is not None and time.monotonic() - self.saved_at >= 60 * minutes
        return self.world.any(late) or (every is not None and self.state.step % every == 0)

    def save(self) -> None:
        if self.state.step == self.saved_step:
            return
        self.review()
        stepper, run_id = self.stepper, self.world.on_first(lambda: self.run.identity().id)
        saved = Saved(self.state, to_saved(self.config), stepper.parts(), stepper.choices.fitted(), run_id, __version__)
        path = self.run.checkpoint(self.state.step)
        save(path, stepper.tensors(), self.tokenizer.files, msgspec.to_builtins(saved), self.world)
        self.saved_step, self.saved_at = self.state.step, time.monotonic()
        self.recorder.event("save", step=self.state.step)
        if self.world.is_first:
            prune(self.run, self.config.checkpoint.keep)


@contextmanager
def start(asked: Config, world: World) -> Iterator[Job]:
    """Open the run that these settings name, at its newest whole checkpoint or at its beginning."""
    release_memory(world.device)
    make_deterministic(asked.run.deterministic)
    mesh = make_mesh(asked.parallel, world)
    run = RunFolder(world.on_first(lambda: run_path(asked)))
    with ExitStack() as stack:

        def claim() -> None:
            stack.enter_context(run.claim())
            stack.enter_context(keep_log(run.log_file))
            if not run.has_begun():
                mention_sibling(asked)

        world.on_first(claim)
        _check_shared(run, world)
        checkpoint = newest_whole(run, world)
        plan = world.on_first(lambda: settle(asked, run, checkpoint))
        config, state, data = plan.config, plan.state, plan.config.data

        corpus, tokenizer = world.together(lambda: (load_corpus(data, run.path), load_tokenizer(run.path)))
        validation = world.together(lambda: validation_sets(corpus, tokenizer, data, run.path, config.eval.tokens))
        place = {"seed": config.run.seed, "rank": world.rank, "ranks": world.size}
        stream = world.together(
            lambda: stack.enter_context(Stream(corpus, tokenizer, data, run.path, position=state.position, **place))
        )

        choices = choose(config, plan.steps, world, plan.saved.fitted if plan.saved else None)
        if world.is_first:
            announce(plan, stream, choices, run, world)
        stepper = Stepper(config, mesh, choices, tokenizer.bos_id, world)
        if checkpoint and plan.saved:
            if plan.saved.parts != stepper.parts():
                raise UserError(f"{checkpoint} orders the rows of its fused matrices differently from this llmtrain.")
            world.together(lambda: restore(checkpoint, stepper.tensors()))

        recorder = stack.enter_context(recording(config, run, state.step, plan.steps, world.is_first))
        recorder.event("start", step=state.step, ranks=world.size, changes=plan.changes)
        meter = Meter(config, choices.dtype, state.tokens, world)
        yield Job(config, world, run, tokenizer, stream, validation, stepper, state, plan.steps, meter, recorder)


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
