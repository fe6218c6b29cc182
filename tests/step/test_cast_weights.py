from functools import partial

import pytest
import torch

from llmtrain.parallel.compilation import compile_model
from tests.helpers import CPU, assert_same_bits, make_stepper, settings, take_steps, whole


@pytest.mark.parametrize(
    "variant",
    [
        "model.layer_types=[conv,attention]",
        "model.experts.count=2",
        "model.objective=span model.bias=true",
        "model.objective=masked model.norm_place=post",
    ],
)
def test_casting_once_per_step_gives_the_same_bits(variant):
    config = settings("train.precision=bf16", "train.micro_batch_size=3", "model.init=xavier", *variant.split())
    once, every_time, seen = make_stepper(config), make_stepper(config), []
    every_time.cast_weights = None
    layer = next(iter(once.model.linears().values()))
    layer.register_forward_pre_hook(lambda layer, _: seen.append(layer.weight))
    assert take_steps(once, [1, 2]) == take_steps(every_time, [1, 2])
    assert_same_bits(whole(once.tensors(), CPU), whole(every_time.tensors(), CPU))
    assert seen[0] is seen[2] and seen[0].dtype == once.runtime.dtype != layer.weight.dtype


def test_new_copies_do_not_compile_again():
    config = settings("train.precision=bf16", "train.micro_batch_size=3")
    stepper = make_stepper(config)
    compile_model(stepper.model, partial(torch.compile, backend="eager", fullgraph=True))
    reports = take_steps(stepper, [1])
    with torch.compiler.set_stance("fail_on_recompile"):
        reports += take_steps(stepper, [2, 3])
    assert reports == take_steps(make_stepper(config), [1, 2, 3])
