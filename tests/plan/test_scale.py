"""A rank's work and memory, at start-up and when saving, must not grow with the world size."""

import gc
import pickle
import sys
import tracemalloc
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import torch.distributed as dist

from llmtrain.checkpoint.save import Snapshot
from llmtrain.config.compose import compose
from llmtrain.parallel.mesh import make_mesh
from llmtrain.plan.inputs import complete_config
from llmtrain.runtime.fake import FakeTensors, fake_world
from llmtrain.step.settings import RuntimeSettings
from llmtrain.step.stepper import Stepper
from llmtrain.training import setup
from llmtrain.training.loop import folder_for
from tests.helpers import ROOT

# These files must keep a few numbers per rank: the mesh, a process group's members, and an all-to-all's split sizes.
LISTS_OF_RANKS = ("device_mesh.py", "distributed_c10d.py", "owners.py")


class Cost:
    """Counts the lines of llmtrain that run, the bytes that Python keeps, the bytes received and the process groups."""

    def __init__(self):
        self.lines = self.held = self.received = self.groups = 0

    @contextmanager
    def measuring(self):
        package = str(ROOT / "llmtrain")

        def line(*_):
            self.lines += 1
            return line

        gc.collect()
        groups = len(dist.distributed_c10d._world.pg_map)
        tracemalloc.start()
        sys.settrace(lambda frame, *_: line if frame.f_code.co_filename.startswith(package) else None)
        try:
            yield
        finally:
            sys.settrace(None)
            gc.collect()
            by_file = tracemalloc.take_snapshot().statistics("filename")
            self.held = sum(each.size for each in by_file if not each.traceback[0].filename.endswith(LISTS_OF_RANKS))
            tracemalloc.stop()
        self.groups = len(dist.distributed_c10d._world.pg_map) - groups


@contextmanager
def fake_collectives(world, cost, broadcasts):
    """The fake process group sends nothing, so record rank 0's broadcasts and replay them to the other rank."""

    def receive(message):
        cost.received += len(message)
        return pickle.loads(message)

    def broadcast(values, *_):
        if world.is_rank_zero:
            broadcasts.append(pickle.dumps(values))
        else:
            values[:] = receive(broadcasts.pop(0))

    def gather(value, values, *_):
        if values is not None:
            values[:] = [receive(pickle.dumps(value)) for _ in values]

    def scatter(mine, values, *_):
        mine[0] = values[0] if world.is_rank_zero else receive(pickle.dumps(set()))

    replacements = {
        "broadcast_object_list": broadcast,
        "gather_object": gather,
        "all_gather_object": lambda values, value, *_: gather(value, values),
        "scatter_object_list": scatter,
        "new_group": lambda *_, make=dist.new_group, **options: make(**options | {"backend": None}),
    }
    with mock.patch.multiple(dist, **replacements):
        yield


def assert_no_growth(small, large):
    assert large.lines <= 1.02 * small.lines and large.groups == small.groups
    assert large.received <= 1.02 * small.received
    assert large.held <= 1.05 * small.held


def test_starting_a_run_costs_a_rank_no_more_in_a_larger_world(small_run, tmp_path):
    def cost_of_a_start(ranks, name):
        config, broadcasts = compose(*small_run, f"run.dir={tmp_path}/{name}", "train.batch_tokens=32768"), []
        for rank in (0, 1):
            cost = Cost()
            with fake_world(ranks, rank) as world, fake_collectives(world, cost, broadcasts):
                mesh = make_mesh(config.parallel, world)
                with (
                    mock.patch.object(setup, "make_mesh", return_value=mesh),
                    mock.patch("pathlib.Path.unlink"),  # Rank 1 needs files that rank 0 would already have deleted.
                    ExitStack() as job,
                    cost.measuring(),
                ):
                    job.enter_context(setup.start(config, folder_for(config, world), world))
        return cost

    cost_of_a_start(4, "imports")
    assert_no_growth(cost_of_a_start(64, "small"), cost_of_a_start(1024, "large"))


def test_building_and_saving_the_70b_costs_a_rank_no_more_in_a_larger_world():
    config, *_ = complete_config(compose("experiment=llama3_70b", "model.layers=8"))

    def cost_of_a_build(ranks):
        cost, runtime = Cost(), RuntimeSettings("", "varlen", "full", 1, torch.bfloat16, False, 1, False)
        with fake_world(ranks, rank=9) as world, fake_collectives(world, cost, []):
            mesh = make_mesh(config.parallel, world)
            with FakeTensors(), cost.measuring():
                stepper = Stepper(config, mesh, runtime, 1, world)
                snapshot = Snapshot(stepper.tensors(), world)
        assert not any(layout.boxes for layout in snapshot.layouts)
        return cost

    cost_of_a_build(16)
    assert_no_growth(cost_of_a_build(64), cost_of_a_build(1024))
