"""Set up a job: lock the run folder, open the data, build the model, and load a checkpoint if there is one."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from llmtrain.checkpoint.models import StoredModel, check_parts
from llmtrain.config.parallel import layout_of
from llmtrain.config.schema import Config
from llmtrain.data import Stream, load_corpus, validation_sets
from llmtrain.monitor.console import log_to_file
from llmtrain.monitor.recorder import recording
from llmtrain.parallel.mesh import make_mesh
from llmtrain.runs.folder import RunFolder
from llmtrain.runtime.device import make_deterministic, release_memory
from llmtrain.runtime.world import World
from llmtrain.step.build import weights
from llmtrain.step.stepper import Stepper
from llmtrain.tokenizer import load_tokenizer
from llmtrain.training.announce import announce, mention_similar_run
from llmtrain.training.auto_settings import choose_runtime_settings
from llmtrain.training.callbacks import Callback, check_same_on_all_ranks, named_callbacks
from llmtrain.training.evaluate import evaluate
from llmtrain.training.guard.state import DataPosition
from llmtrain.training.job import Job
from llmtrain.training.resume.history import commit
from llmtrain.training.resume.leases import acquire_run
from llmtrain.training.resume.start_point import StartPlan, plan_start
from llmtrain.training.save_schedule import SaveSchedule
from llmtrain.training.saver import check_space, saving
from llmtrain.training.stopping import watch_for_stop


@contextmanager
def start(user_config: Config, run: RunFolder, world: World, callbacks: Sequence[Callback] = ()) -> Iterator[Job]:
    """Yield a job that is ready for its next step. `user_config` has no derived settings yet."""
    layout = layout_of(user_config.parallel, world.size, user_config.model)
    release_memory(world.device)
    make_deterministic(user_config.run.deterministic)
    mesh = make_mesh(user_config.parallel, world)
    with acquire_run(user_config, run, world) as (manager, claim), ExitStack() as stack:
        stop = stack.enter_context(watch_for_stop(user_config.job, run, world))
        if world.is_rank_zero:
            stack.enter_context(log_to_file(run.log_file, run.has_lease))
            if manager.lineage is None:
                mention_similar_run(user_config)
        plan, source_model = plan_start(user_config, manager, world.size)
        config, steps, state, data = plan.inputs.config, plan.inputs.steps, plan.state, plan.inputs.config.data
        callbacks = [*named_callbacks(config), *callbacks]
        check_same_on_all_ranks(callbacks, world)
        schedule = SaveSchedule(config, steps)
        world.on_rank_zero(lambda: check_space(config, schedule, state, run))

        corpus, tokenizer = world.on_all_ranks(lambda: (load_corpus(data, run.path), load_tokenizer(run.path)))
        validation = world.on_all_ranks(lambda: validation_sets(corpus, tokenizer, data, run.path, config.eval.tokens))
        rank, ranks = layout.data_rank(world.rank), layout.data_ranks
        new_stream = partial(Stream, corpus, tokenizer, data, run.path, seed=config.run.seed, rank=rank, ranks=ranks)
        current_stream = stack.enter_context(ExitStack())

        def stream_at(position: DataPosition | None) -> Stream:
            current_stream.close()
            return world.on_all_ranks(lambda: current_stream.enter_context(new_stream(position=position)))

        stream = stream_at(state.position)
        earlier = plan.saved.fitted if plan.saved and not source_model else None
        sample = [row for rows in zip(*(each.rows for each in validation.values()), strict=False) for row in rows]
        runtime = choose_runtime_settings(config, steps, world, earlier, sample)
        if world.is_rank_zero:
            announce(plan, stream, runtime, manager)
        stepper = Stepper(
            config, mesh, runtime, tokenizer.bos_id, world, init_weights=not (plan.checkpoint or source_model)
        )
        _load_weights(stepper, plan, source_model)
        world.on_rank_zero(lambda: claim.write_identity(run))
        commit(user_config, plan, manager)

        stack.enter_context(manager.uploading())
        recorder = stack.enter_context(recording(config, run, steps, world.is_rank_zero))
        saver = stack.enter_context(saving(stepper, tokenizer.files, manager, schedule))
        progress = {"step": state.step, "steps": steps, "history": manager.started_lineage.current.id}
        recorder.event("start", **progress, ranks=world.size, changes=plan.changes)
        saver.begin(state, plan.saved)
        if source_model and state.step == 0:
            recorder.log({"step": 0, "tokens": 0} | evaluate(stepper, validation))
        yield Job(
            plan.inputs, world, run, tokenizer, stream, stream_at, validation,
            stepper, state, saver, stop, recorder, callbacks,
        )  # fmt: skip


def _load_weights(stepper: Stepper, plan: StartPlan, source_model: StoredModel | None) -> None:
    if (checkpoint := plan.checkpoint) and plan.saved:
        check_parts(checkpoint, plan.saved.parts, stepper.model)
        stepper.world.on_all_ranks(lambda: stepper.restore(checkpoint))
    elif source_model:
        stepper.world.on_all_ranks(lambda: source_model.fill(weights(stepper.model)))
