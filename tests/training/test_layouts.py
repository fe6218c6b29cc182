"""The parallel layout changes a run's results only by rounding."""

from functools import cache

import numpy as np
import pytest
import torch
import torch.distributed as dist

from llmtrain.data.rows import Row
from llmtrain.errors import UserError
from llmtrain.optim import muon
from llmtrain.runtime.shards import shard_of
from llmtrain.step.build import weights
from tests.helpers import (
    CPU,
    PeakMemory,
    assert_same_bits,
    column,
    command,
    events,
    make_stepper,
    on_ranks,
    random_rows,
    run,
    saved_tensors,
    settings,
    take_steps,
    whole,
)
from tests.plugins.test_layers import PLAIN, VARIANTS
from tests.plugins.test_sharded import first_steps, import_examples
from tests.training.test_spike_guard import broken_on_the_last_rank

CLIP = 0.05
LAYOUTS = [
    (1, "train.micro_batch_size=1"),
    (1, "train.micro_batch_size=3", "parallel.activation_checkpointing=full", "model.attention=sdpa"),
    (2,),
    (2, "train.micro_batch_size=3", "parallel.activation_checkpointing=selective", "parallel.zero_stage=2"),
    (3, "train.micro_batch_size=1", "parallel.activation_checkpointing=full"),
    (3, "train.micro_batch_size=2", "parallel.zero_stage=3"),
    (2, "parallel.replicate=2", "train.micro_batch_size=2"),
    (4, "parallel.replicate=2", "train.micro_batch_size=1"),
]


def assert_same_run(a, b):
    for key in ("train/loss", "train/grad_norm", "val/loss", "val/bits_per_byte"):
        assert column(a, key) == pytest.approx(column(b, key), abs=1e-4), key
    ours, theirs = saved_tensors(a), saved_tensors(b)
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        assert (tensor - theirs[name]).norm() <= 1e-3 * tensor.norm(), name


@pytest.fixture(scope="module")
def on_one_rank(small_run, tmp_path_factory):
    @cache
    def folder(*overrides):
        return run(CPU, *small_run, *overrides, f"run.dir={tmp_path_factory.mktemp('alone')}").folder

    return folder


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("optim", ["muon", "adamw"])
def test_any_layout_gives_the_same_run(small_run, on_one_rank, tmp_path, optim, layout):
    recipe = f"optim={optim}", f"optim.clip={CLIP}"
    on_ranks(layout[0], run, *small_run, *recipe, *layout[1:], f"run.dir={tmp_path}")
    assert len(column(tmp_path, "train/loss")) == 10
    assert min(column(tmp_path, "train/grad_norm")) > CLIP
    assert_same_run(tmp_path, on_one_rank(*recipe))


def test_a_tied_run_resumes_on_other_layouts_as_one_parameter(small_run, on_one_rank, tmp_path):
    tied = "model.tie_embeddings=true"
    on_ranks(
        2, run, *small_run, tied, f"run.dir={tmp_path}", "train.stop_at=3", "parallel.activation_checkpointing=full"
    )
    on_ranks(3, run, *small_run, tied, f"run.dir={tmp_path}", "train.stop_at=6", "train.micro_batch_size=1")
    run(CPU, *small_run, tied, f"run.dir={tmp_path}")
    reference = on_one_rank(tied)
    assert column(tmp_path, "train/loss") == pytest.approx(column(reference, "train/loss"), abs=1e-4)
    assert [name for name in saved_tensors(tmp_path) if "embedding" in name or "head" in name] == [
        "model.embedding",
        "optim.embedding.mean",
        "optim.embedding.square",
    ]


def in_stages(world, common, *stages):
    return [run(world, *common, *stage) for stage in stages][-1]


def test_one_run_resumes_under_offload_tensor_and_context_parallelism(small_run, on_one_rank, tmp_path):
    model = "model.ffn_dim=64", "model.tie_embeddings=true"
    common = (*small_run, *model, f"run.dir={tmp_path}")
    offloaded = command("train", *common, "parallel.offload=true", "train.stop_at=2")  # Without torchrun.
    assert offloaded.returncode == 0, offloaded.stdout
    stages = ("parallel.tensor=2", "train.stop_at=5"), ("parallel.tensor=2", "parallel.context=2")
    outcome, expected = on_ranks(4, in_stages, common, *stages), on_one_rank(*model)
    for key in ("train/loss", "train/grad_norm"):
        assert column(tmp_path, key) == pytest.approx(column(expected, key), abs=1e-4)
    assert outcome.metrics["val/loss"] == pytest.approx(column(expected, "val/loss")[-1], abs=1e-4)
    assert outcome.sample


def with_a_pause_and_without(world, common, folder):
    in_stages(world, (*common, f"run.dir={folder}/paused"), ["train.stop_at=2"], [])
    run(world, *common, f"run.dir={folder}/straight")


def test_with_dropout_a_resume_under_tensor_parallelism_is_exact(small_run, tmp_path):
    dropout = "model.dropout=0.1", "model.attention_dropout=0.1", "model.ffn_dim=64", "train.steps=4"
    layout = "parallel.tensor=2", "parallel.activation_checkpointing=full"
    on_ranks(2, with_a_pause_and_without, (*small_run, *dropout, *layout), tmp_path)
    assert_same_bits(saved_tensors(tmp_path / "paused"), saved_tensors(tmp_path / "straight"))


def test_an_impossible_layout_is_refused_before_any_work(small_run, tmp_path):
    with pytest.raises(UserError, match="nearest valid"):
        run(CPU, *small_run, "parallel.tensor=2", f"run.dir={tmp_path}/run")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("tokens", [1, 150])
def test_ranks_with_no_rows_do_not_hang(small_run, on_one_rank, tmp_path, tokens):
    few = f"eval.tokens={tokens}", "train.batch_tokens=32", "train.steps=3"
    on_ranks(2, run, *small_run, *few, "train.micro_batch_size=1", f"run.dir={tmp_path}")
    assert_same_run(tmp_path, on_one_rank(*few))


def test_evaluating_leaves_training_unchanged(small_run, tmp_path):
    for every in (1, 100):
        on_ranks(2, run, *small_run, f"eval.every={every}", f"run.dir={tmp_path}/{every}")
    assert len(column(tmp_path / "1", "val/loss")) == 10
    assert_same_bits(saved_tensors(tmp_path / "1"), saved_tensors(tmp_path / "100"))


ACCUMULATING = "parallel.zero_stage=1", "train.micro_batch_size=2"
IN_BF16 = [(PLAIN, "model.layer_types=[gru,gated]"), VARIANTS["routed"]]


def with_plugins(world):
    import_examples()
    in_bf16 = [first_steps(world, *each, *ACCUMULATING, "train.precision=bf16")[1] for each in IN_BF16]
    return {name: first_steps(world, *each, *ACCUMULATING)[1] for name, each in VARIANTS.items()}, in_bf16


def test_plugins_that_accumulate_unsharded_gradients_equal_one_rank():
    (actual, actual_bf16), (expected, expected_bf16) = on_ranks(2, with_plugins), with_plugins(CPU)
    for name in VARIANTS:
        assert actual[name] == pytest.approx(expected[name], rel=1e-4), name
    for ours, theirs in zip(actual_bf16, expected_bf16, strict=True):
        assert ours == pytest.approx(theirs, rel=0.03)


def test_a_rollback_with_unsharded_gradients_equals_one_rank(small_run, tmp_path):
    common = (*small_run, *ACCUMULATING, "train.steps=20", "model.layers=1")
    on_ranks(2, broken_on_the_last_rank, *common, f"run.dir={tmp_path}/two")
    broken_on_the_last_rank(CPU, *common, f"run.dir={tmp_path}/one")
    assert any("rollback" in event.values() for event in events(tmp_path / "two"))
    assert "ZeRO stage 1" in (tmp_path / "two/train.log").read_text()
    assert_same_run(tmp_path / "two", tmp_path / "one")


def initial_weights(world, *overrides):
    return whole(weights(make_stepper(settings("model.ffn_dim=300", *overrides), world).model), world)


@pytest.mark.parametrize("ranks", [2, 3])
def test_initial_weights_are_finite_and_the_same_bits_on_any_ranks(ranks):
    expected = initial_weights(CPU)
    assert_same_bits(on_ranks(ranks, initial_weights), expected)
    matrices = [expected[f"blocks.{index}.feed_forward.gate_up.weight"] for index in range(2)]
    matrices.append(initial_weights(CPU, "run.seed=1")["blocks.0.feed_forward.gate_up.weight"])
    assert len(torch.cat(matrices).unique(dim=0)) == 3 * 600


def in_small_stacks(world):
    muon.STACK_ELEMENTS = 1
    # Two rows of `out` and `down` leave the third rank with none.
    return take_steps(make_stepper(settings("model.dim=2", "model.head_dim=4", "model.layers=4"), world), [1, 2, 3])


def test_muon_with_empty_shards_and_several_stacks(monkeypatch):
    monkeypatch.setattr(muon, "STACK_ELEMENTS", 1)
    for actual, expected in zip(on_ranks(3, in_small_stacks), in_small_stacks(CPU), strict=True):
        assert actual == pytest.approx(expected, abs=1e-4)


def in_bf16(world):
    stepper, seen = make_stepper(settings("train.precision=bf16", "optim.gain_lr_scale=0.001"), world), set()
    attention = stepper.model.blocks["0"].attention
    attention.register_forward_pre_hook(lambda _, inputs: seen.add((inputs[0].dtype, inputs[1].rotation.dtype)))
    losses = [report["loss"] for report in take_steps(stepper)]
    tensors = stepper.tensors()
    return losses, seen, {shard.local.dtype for shard in tensors.values()}, whole(tensors, world)["model.norm.weight"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_bf16_keeps_weights_optimizer_state_and_rope_angles_in_fp32(ranks):
    losses, seen, stored, gains = in_bf16(CPU) if ranks == 1 else on_ranks(ranks, in_bf16)
    exact = take_steps(make_stepper(settings("optim.gain_lr_scale=0.001")))
    assert losses == pytest.approx([report["loss"] for report in exact], abs=0.03)
    assert (seen, stored) == ({(torch.bfloat16, torch.float32)}, {torch.float32})
    assert 0 < (gains - 1).abs().max() < 2**-9  # Too little for bf16 to hold.


def gradients(world, precision):
    """The gradient of one token repeated 1,024 times. A sum in bf16 would stop growing."""
    stepper = make_stepper(settings(f"train.precision={precision}", "train.batch_tokens=2048"), world)
    [batch] = stepper.batches([Row(np.full(32, 7), np.array([32]), 7)] * 32, 1)
    reduced = []
    for name in ("reduce_scatter_tensor", "reduce_scatter_single"):
        if reduce := getattr(dist, name, None):
            setattr(dist, name, lambda *a, reduce=reduce, **k: (reduced.append(k["input"].dtype), reduce(*a, **k))[1])
    stepper.model(batch).cross_entropy.backward()
    return whole({"embedding": shard_of(stepper.model.embedding.grad)}, world)["embedding"], set(reduced)


def test_under_fsdp_in_bf16_gradients_are_summed_in_fp32():
    (actual, reduced), (exact, _) = (on_ranks(2, gradients, precision) for precision in ("bf16", "fp32"))
    assert reduced == {torch.float32}
    assert (actual - exact).norm() < 0.03 * exact.norm()


def compiled(world, *overrides):
    stepper = make_stepper(settings("train.compile=true", *overrides), world)
    reports = take_steps(stepper, [1])
    with torch.compiler.set_stance("fail_on_recompile"):
        reports += take_steps(stepper, range(2, 11))
    return reports, dict(torch._dynamo.utils.counters["graph_break"])


def test_compiled_and_sharded_equals_eager_with_no_break_or_recompile():
    reports, breaks = on_ranks(2, compiled, "train.micro_batch_size=2", "parallel.activation_checkpointing=selective")
    assert not breaks
    for actual, expected in zip(reports, take_steps(make_stepper(settings())), strict=True):
        assert actual == pytest.approx(expected, abs=1e-4)


def test_activation_checkpointing_saves_memory():
    def peak(mode):
        stepper = make_stepper(
            settings("model.layers=8", "model.ffn_dim=96", f"parallel.activation_checkpointing={mode}")
        )
        [batch] = stepper.batches(random_rows(7, 32), 1)
        with PeakMemory() as memory:
            stepper.model(batch).cross_entropy.backward()
        return memory.peak

    none, selective, full = map(peak, ("none", "selective", "full"))
    assert full < 0.7 * selective < 0.7 * 0.8 * none
