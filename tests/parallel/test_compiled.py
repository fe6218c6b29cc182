import pytest
import torch

from tests.helpers import CPU, on_ranks
from tests.parallel.axes import parallel, reports, stepper_for


def compiled(world, backend, *overrides):
    counters = torch._dynamo.utils.counters
    # Generating code takes most of the time, and is the same work on every rank.
    with torch.compiler.set_stance(force_backend=backend if world.is_rank_zero else "aot_eager"):
        taken = reports(stepper_for(world, "train.compile=true", *overrides))
    return taken, dict(counters["graph_break"]), counters["stats"]["unique_graphs"]


@pytest.mark.parametrize(
    ("ranks", "backend", "layout", "precision"),
    [
        (4, "inductor", parallel(tensor=2, context=2, offload=True, activation_checkpointing="full"), ()),
        (2, "aot_eager", parallel(tensor=2, activation_checkpointing="selective"), parallel(fp8=True)),
    ],
    ids=["tensor and context", "tensor and FP8"],
)
def test_compiled_equals_one_eager_rank_with_one_graph_for_all_blocks(ranks, backend, layout, precision):
    taken, breaks, graphs = on_ranks(ranks, compiled, backend, *layout, *precision)
    assert (breaks, graphs) == ({}, 3)  # A block, the last norm and the loss.
    expected = reports(stepper_for(CPU, *precision))
    # Once FP8 has rounded one number the other way, Muon spreads the difference.
    for ours, theirs in list(zip(taken, expected, strict=True))[: 1 if precision else None]:
        assert ours == pytest.approx(theirs, abs=1e-3 if precision else 1e-4)
