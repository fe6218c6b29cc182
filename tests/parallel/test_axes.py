"""Every axis, and every pair of axes, against one rank. Cases with the same number of ranks share processes."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from llmtrain.checkpoint.restore import restore
from llmtrain.checkpoint.save import Snapshot
from llmtrain.data.rows import Row
from llmtrain.objectives import causal_batch
from llmtrain.optim import adamw
from llmtrain.parallel.sharding import forward_only
from llmtrain.runs.folder import RunFolder
from tests.helpers import CPU, on_ranks, random_rows, whole
from tests.parallel.axes import ROWS, VOCAB, my_rows, parallel, reports, stepper_for

LAYOUTS = {
    "shard": (2, parallel()),
    "replicate": (2, parallel(replicate=2)),
    "tensor": (2, parallel(tensor=2)),
    "context": (2, parallel(context=2)),
    "offload": (1, parallel(offload=True)),
    "shard offload": (2, parallel(offload=True)),
    "replicate offload": (2, parallel(replicate=2, offload=True)),
    "tensor offload": (2, parallel(tensor=2, offload=True)),
    "context offload": (2, parallel(context=2, offload=True)),
    "replicate shard": (4, parallel(replicate=2)),
    "replicate tensor": (4, parallel(replicate=2, tensor=2)),
    "replicate context": (4, parallel(replicate=2, context=2, activation_checkpointing="selective")),
    "shard tensor": (4, parallel(tensor=2, activation_checkpointing="selective")),
    "shard context": (4, parallel(context=2)),
    "context tensor": (4, parallel(context=2, tensor=2, activation_checkpointing="full")),
    "more context ranks than KV heads": (4, parallel(context=4)),
}
BERT = ("model.objective=masked", "model.bias=true", "model.norm=layer", "model.norm_place=post")
SIX_HEADS = ("model.heads=6", "model.head_dim=4")
ODD_SIZES = ("model.heads=6", "model.head_dim=5", "model.positions=learned")
VARIANTS = {
    "adamw, untied": (4, parallel(tensor=2, offload=True), ("optim=adamw", "model.tie_embeddings=false")),
    "bert": (4, parallel(tensor=2, context=2), (*BERT, "model.positions=learned", "model.feed_forward=gelu")),
    "biases, sinusoidal": (4, parallel(tensor=2), ("model.bias=true", "model.positions=sinusoidal")),
    "windows": (4, parallel(tensor=2, context=2), ("model.window=5", "model.full_every=2")),
    "a rank of only padding": (4, parallel(tensor=4), ("model.kv_heads=4", "model.ffn_dim=128")),
    "unsplit feed-forward": (4, parallel(tensor=2), ("model.ffn_dim=96",)),
    "uneven shards of tensor slices": (4, parallel(tensor=2), ("model.dim=31", *ODD_SIZES)),
    "uneven vocabulary and tokens": (3, parallel(tensor=3), (*SIX_HEADS, "model.kv_heads=3", "model.ffn_dim=96")),
    "KV heads coprime with the context ranks": (3, parallel(context=3), SIX_HEADS),
    "more replicas than matrices": (3, parallel(replicate=3), ()),
    "ZeRO-1": (3, parallel(zero_stage=1, activation_checkpointing="full"), ()),
    "ZeRO-2": (3, parallel(zero_stage=2), ()),
    "ZeRO-1, replicate shard": (4, parallel(zero_stage=1, replicate=2), ()),
    "ZeRO-2, replicate shard": (4, parallel(zero_stage=2, replicate=2), ()),
    "ZeRO-1, shard tensor": (4, parallel(zero_stage=1, tensor=2), ()),
    "ZeRO-1, context tensor": (4, parallel(zero_stage=1, context=2, tensor=2), ()),
    "ZeRO-1, replicate offload": (2, parallel(zero_stage=1, replicate=2, offload=True), ()),
    "ZeRO-1, experts": (2, parallel(zero_stage=1), ("model.experts.count=3",)),
    "ZeRO-1, encoder-decoder": (2, parallel(zero_stage=1), ("model.objective=span",)),
    "offloaded experts": (2, parallel(offload=True), ("model.experts.count=3",)),
    "offloaded encoder-decoder": (2, parallel(offload=True), ("model.objective=span",)),
}
CASES = {name: (*layout, ()) for name, layout in LAYOUTS.items()} | VARIANTS


def observe(world, overrides, checkpoint=None):
    stepper = stepper_for(world, *overrides)
    seen = {"reports": reports(stepper), "layers": stepper.layer_norms(), "state": whole(stepper.tensors(), world)}
    if checkpoint:
        snapshot = Snapshot(stepper.tensors(), world)
        snapshot.take(stepper.tensors())
        snapshot.save(RunFolder(checkpoint.parent), checkpoint, {}, {})
    with forward_only(stepper.model):
        losses = [
            stepper.model(batch) for batch in stepper.batches(my_rows(stepper, 0), stepper.runtime.accumulation_steps)
        ]
        seen["validation"] = world.sum(
            sum(torch.stack([part.cross_entropy, part.target_count]) for part in losses)
        ).tolist()
        if stepper.config.model.objective != "span":
            prompts = (causal_batch([Row(np.arange(n), np.array([n]), None)], 1, n, 1) for n in (1, 7))
            seen["logits"] = [stepper.model(batch, logits_at=slice(-2, None)) for batch in prompts]
    return seen


def observe_all(world, folder):
    adamw.CHUNK_ELEMENTS = 1000  # So that the embedding has several chunks.
    mine = {name: (*layout, *model) for name, (ranks, layout, model) in CASES.items() if ranks == world.size}
    return {name: observe(world, overrides, folder / name) for name, overrides in mine.items()}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return tmp_path_factory.mktemp("axes")


@pytest.fixture(scope="module")
def observed(checkpoints):
    return {name: seen for ranks in range(1, 5) for name, seen in on_ranks(ranks, observe_all, checkpoints).items()}


@cache
def on_one_rank(model):
    return observe(CPU, model)


def test_every_case_equals_one_rank(observed, subtests):
    for name, (*_, model) in CASES.items():
        with subtests.test(name):
            actual, expected = observed[name], on_one_rank(model)
            for ours, theirs in zip(actual["reports"], expected["reports"], strict=True):
                assert ours == pytest.approx(theirs, abs=1e-4)
            assert actual["validation"] == pytest.approx(expected["validation"], rel=1e-5)
            torch.testing.assert_close(actual["layers"], expected["layers"], rtol=1e-3, atol=0)
            torch.testing.assert_close(actual.get("logits"), expected.get("logits"), rtol=0, atol=1e-3)
            assert actual["state"].keys() == expected["state"].keys()
            for key, tensor in expected["state"].items():
                assert (actual["state"][key] - tensor).norm() <= 1e-3 * tensor.norm(), key


def in_bf16(world, *layout):
    return reports(stepper_for(world, "train.precision=bf16", "model.bias=true", *layout), [1])[0]


def test_in_bf16_the_axes_add_only_rounding():
    for stage in (1, 3):
        layout = parallel(tensor=2, context=2, zero_stage=stage)
        assert on_ranks(4, in_bf16, *layout) == pytest.approx(in_bf16(CPU), rel=0.01)


def test_some_documents_cross_the_boundary_between_ranks():
    lengths = [row.lengths for row in random_rows(ROWS, 32, 1, VOCAB)]
    assert any(len(row) > 1 and 16 not in row.cumsum() for row in lengths)


def resume_all(world, folder, states):
    """Each layout loads every checkpoint, and then trains on from the previous layout's."""
    resumed, names = {}, list(LAYOUTS)
    for index, (name, (ranks, layout)) in enumerate(LAYOUTS.items()):
        if ranks == world.size:
            stepper = stepper_for(world, *layout)
            shards = stepper.tensors()
            for source in names[index:] + names[:index]:
                for shard in shards.values():
                    shard.local.fill_(torch.nan)
                restore(folder / source, shards)
                for key, shard in shards.items():
                    box = tuple(slice(at, at + size) for at, size in zip(shard.offset, shard.local.shape, strict=True))
                    assert np.array_equal(shard.local, states[source][key][box]), (source, name, key)
            resumed[name] = reports(stepper, [4])[0]
    return resumed


def test_a_checkpoint_of_any_layout_resumes_under_any_other(observed, checkpoints):
    states = {name: {key: x.numpy() for key, x in observed[name]["state"].items()} for name in LAYOUTS}
    expected = pytest.approx(reports(stepper_for(CPU), [1, 2, 3, 4])[-1], abs=1e-4)
    resumed = [on_ranks(ranks, resume_all, checkpoints, states) for ranks in (1, 2, 4)]
    assert resumed[0] | resumed[1] | resumed[2] == dict.fromkeys(LAYOUTS, expected)


def sizes_per_rank(world, layouts):
    """For each layout, the largest state and the largest saved activations on any rank."""
    actual = []
    for layout in layouts:
        stepper = stepper_for(world, "data.seq_len=256", "train.batch_tokens=512", "model.layers=4", *layout)
        stepper.runtime = replace(stepper.runtime, micro_batch_size=2)
        [batch] = stepper.batches(random_rows(2, 256, vocab_size=VOCAB), 1)
        kept = {}

        def keep(tensor, kept=kept):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            total = stepper.model(batch).cross_entropy
        total.backward()
        state = sum(shard.local.numel() for shard in stepper.tensors().values())
        actual.append((world.max(state), world.max(sum(kept.values()))))
    return np.array(actual)


def test_state_and_activations_per_rank_shrink():
    layouts = parallel(context=4), parallel(tensor=2), parallel(tensor=2, context=2), parallel(tensor=2, replicate=2)
    state, activations = (on_ranks(4, sizes_per_rank, layouts) / sizes_per_rank(CPU, [()])).T
    assert state == pytest.approx([1 / 4, 1 / 4, 1 / 4, 1 / 2], rel=0.03)
    # A tensor rank saves each layer's input for all tokens.
    assert (activations < [0.3, 0.62, 0.32, 0.62]).all()
