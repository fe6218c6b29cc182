"""What each ZeRO stage sends. tests/parallel/test_axes.py compares the results on every axis with one rank's."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from llmtrain.runtime.shards import shard_of
from tests.helpers import CPU, make_stepper, on_ranks, random_rows, settings, take_steps, whole


class Traffic(TorchDispatchMode):
    """Adds up the largest buffer of each collective."""

    bytes = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "c10d" in operator.namespace:
            self.bytes += max((each.nbytes for each in tree_leaves(args) if torch.is_tensor(each)), default=0)
        return operator(*args, **(kwargs or {}))


def in_bf16(world, *overrides):
    return make_stepper(settings("train.precision=bf16", "train.batch_tokens=512", *overrides), world)


def bytes_per_step(world, *overrides):
    stepper = in_bf16(world, *overrides)
    with Traffic() as traffic:
        take_steps(stepper, [1])
    return traffic.bytes


def gradient_of_equal_micro_batches(world, count):
    stepper = in_bf16(world, "train.micro_batch_size=1", f"train.batch_tokens={32 * count * world.size}")
    grads = {}
    stepper.optimizer.step = lambda *_: grads.update(head=shard_of(stepper.model.output_matrix().grad))
    stepper.step(random_rows(1, 32) * count, 1, 10)
    return whole(grads, world)["head"]


def with_an_unused_block(world):
    stepper = in_bf16(world, "train.micro_batch_size=4")
    model, stepper.has_plugins = stepper.model, True
    model.hidden_states = lambda batch: model.norm(model.blocks["0"](model.embed(batch), batch))
    return [report["loss"] for report in take_steps(stepper, [1, 2])]


def observe(world):
    sent = {
        (layout, size): bytes_per_step(world, f"parallel.{layout}", f"train.micro_batch_size={size}")
        for layout in ("zero_stage=auto", "replicate=2", "zero_stage=2", "zero_stage=3")
        for size in (8, 1)
    }
    return {
        "growth": {layout: sent[layout, 1] / sent[layout, 8] for layout, _ in sent},
        "gradients": [gradient_of_equal_micro_batches(world, count) for count in (1, 7)],
        "unused block": with_an_unused_block(world),
    }


@pytest.fixture(scope="module")
def observed():
    return on_ranks(2, observe)


def test_by_default_eight_micro_batches_send_no_more_than_one(observed):
    growth = observed["growth"]
    assert growth["zero_stage=auto"] == growth["replicate=2"] == 1
    assert 2 < growth["zero_stage=2"] < growth["zero_stage=3"]


def test_unsharded_gradients_accumulate_in_fp32(observed):
    one, seven = observed["gradients"]
    assert one.any() and torch.equal(seven, 7 * one)  # Seven times a bf16 number is exact in fp32, but not in bf16.


def test_a_model_may_leave_a_block_unused(observed):
    assert observed["unused block"] == pytest.approx(with_an_unused_block(CPU), abs=0.01)
