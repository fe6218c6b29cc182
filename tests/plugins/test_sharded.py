"""Plug-ins on several ranks, compiled, and in the memory estimate."""

import pytest
import torch
import torch._dynamo.testing

import llmtrain
from llmtrain.cli import main
from llmtrain.errors import UserError
from llmtrain.step.build import weights
from tests.helpers import (
    CPU,
    SMALL,
    assert_same_bits,
    make_stepper,
    on_ranks,
    run,
    saved_tensors,
    settings,
    take_steps,
    whole,
)
from tests.plugins.test_layers import PLAIN, VARIANTS

GATED, MIN_GRU = "model.layer_types=[gated]", "model.layer_types=[min_gru,attention]"
CASES = [
    *((variant, ()) for variant in VARIANTS.values()),
    ((PLAIN,), ("parallel.replicate=2",)),
    ((PLAIN,), ("parallel.offload=true",)),
    *(
        (model, (f"parallel.{axis}=2",))
        for axis in ("tensor", "context")
        for model in (VARIANTS["from scratch"], (GATED,), ("train.losses.z=0.1",), ("train.losses.sliced_z=0.1",))
    ),
    (VARIANTS["routed"], ("parallel.context=2",)),
]
IN_BF16 = [(PLAIN, "model.layer_types=[gru,gated]"), VARIANTS["stateful"]]
REFUSED = {
    f"parallel.tensor=2 {PLAIN}": "the feed_forward 'plain' has no `tensor_parallel_plan`",
    "parallel.tensor=2 model.layer_types=[shifted]": "the mixer 'shifted' has no `tensor_parallel_plan`",
    "parallel.tensor=2 model.feed_forward=geglu model.ffn_dim=41": "does not divide the outputs of 'gate'",
    "parallel.context=2 train.losses.z_by_logits=1": "the loss 'z_by_logits' has no `tensor_parallel_plan`",
    "parallel.context=2 model.name=bigram": "the model 'bigram' may need tokens that would be on other ranks",
    "parallel.tensor=2 model.name=sliced_bigram": "the model 'sliced_bigram' may need tokens",
    "model.name=shared_layer": "Two different blocks share a parameter",
    f"parallel.context=2 {PLAIN}": "the feed_forward 'plain' may need tokens",
    f"parallel.context=2 {MIN_GRU}": "the mixer 'min_gru' may need tokens",
}


@pytest.fixture(autouse=True)
def examples():
    import_examples()


def import_examples():
    import examples.gated_attention
    import examples.recurrent_mixer  # noqa: F401


def first_steps(world, *overrides):
    stepper = make_stepper(settings(*overrides), world)
    initial = whole(weights(stepper.model), world)
    return initial, [
        report[key]
        for report in take_steps(stepper, [1, 2, 3])
        for key in ("loss", "grad_norm", "seen")
        if key in report
    ]


def all_cases(world):
    import_examples()
    for overrides, message in REFUSED.items():
        with pytest.raises(UserError, match=message):
            make_stepper(settings(*overrides.split()), world)
    in_bf16 = [first_steps(world, *each, "train.precision=bf16")[1] for each in IN_BF16]
    return [first_steps(world, *model, *layout) for model, layout in CASES], in_bf16


def test_two_ranks_equal_one_on_every_axis_and_the_rest_is_refused():
    results, in_bf16 = on_ranks(2, all_cases)
    for (model, layout), (initial, curves) in zip(CASES, results, strict=True):
        wanted_initial, wanted = first_steps(CPU, *model)
        assert_same_bits(initial, wanted_initial)
        assert curves == pytest.approx(wanted, rel=1e-4), (model, layout)
    for model, curves in zip(IN_BF16, in_bf16, strict=True):
        assert curves == pytest.approx(first_steps(CPU, *model)[1], rel=0.03), model


def interrupted_and_not(world, folder, *options):
    for name, stop_at in (("a", 4), ("b", 2), ("b", 4)):
        run(world, *options, f"run.dir={folder}/{name}", f"train.stop_at={stop_at}")


def test_dropout_and_a_buffer_that_differs_between_ranks_resume_bit_for_bit(small_run, tmp_path):
    on_ranks(2, interrupted_and_not, tmp_path, *small_run, "model.feed_forward=noisy")
    assert saved_tensors(tmp_path / "a")["model.blocks.0.feed_forward.mean"].any()
    assert_same_bits(saved_tensors(tmp_path / "b"), saved_tensors(tmp_path / "a"))


@pytest.mark.parametrize(("overrides", "graphs"), [((GATED, "model.feed_forward=geglu"), 1), ((PLAIN,), None)])
def test_compiled_equals_eager_and_no_block_or_batch_compiles_again(overrides, graphs):
    config = settings(*overrides, "model.layers=3")
    stepper, counter = make_stepper(config), torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    llmtrain.parallel.compilation.compile_model(stepper.model, lambda *a, **k: torch.compile(*a, **k, backend=counter))
    reports = take_steps(stepper, [1])
    compiled = counter.frame_count
    reports += take_steps(stepper, [2, 3])
    assert counter.frame_count == compiled and compiled <= 2 + (
        graphs or 4
    )  # The final norm and the loss have one each.
    for found, wanted in zip(reports, take_steps(make_stepper(config), [1, 2, 3]), strict=True):
        assert found == pytest.approx(wanted, rel=1e-4)


def test_plan_counts_a_plug_in_and_offers_only_layouts_that_it_supports(capsys):
    options = (*SMALL, "data.train=none", "run.plugins=tests.plugins.layers", PLAIN, "model.layer_types=[from_scratch]")
    assert main(["plan", *options, "plan.gpus=16", "tokenizer.vocab_size=301"]) == 0
    assert "parallel.tensor=1 parallel.context=1" in capsys.readouterr().out
