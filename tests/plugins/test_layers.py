"""Layers, models and losses from plug-ins, in one process."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F

import llmtrain
from llmtrain.cli import main
from llmtrain.data.rows import Row
from llmtrain.errors import UserError
from llmtrain.model.parameter_groups import parameter_groups
from llmtrain.model.size import size_of
from llmtrain.step.build import weights
from tests.helpers import (
    CPU,
    assert_same_bits,
    column,
    make_stepper,
    random_rows,
    saved_tensors,
    settings,
    take_steps,
    whole,
)
from tests.plugins import layers

PLAIN = "model.feed_forward=plain"
VARIANTS = {
    "plain": (PLAIN, "model.args.kernel=4"),
    "gru": ("model.layer_types=[gru,attention]",),
    "shifted": ("model.layer_types=[shifted]",),
    "from scratch": ("model.layer_types=[from_scratch]", "model.feed_forward=geglu", "model.window=5"),
    "routed": ("model.feed_forward=routed", "train.losses.router_z=0.01"),
    "norm and positions": ("model.norm=tanh", "model.positions=none"),
    "model": ("model.name=bigram",),
    "own blocks": ("model.name=own_blocks",),
    "one block twice": ("model.name=looped",),
    "stateful": ("model.feed_forward=stateful",),
}
USE_THE_CACHE = ("from scratch", "routed", "norm and positions", "own blocks", "stateful")


def test_a_plain_layer_keeps_the_values_that_its_constructor_gives_it():
    first, second = (block.feed_forward for block in make_stepper(settings(PLAIN)).model.blocks.values())
    bound = 32**-0.5  # nn.Linear is uniform up to this.
    assert first.up.weight.abs().max() <= bound and first.up.weight.std().item() == pytest.approx(
        bound / 3**0.5, rel=0.1
    )
    assert (first.down.weight == 0.01).all() and first.scale == 0.5 and first.offset == 0.25
    assert first.ramp.equal(torch.linspace(0, 1, 40)) and first.order.sort().values.equal(torch.arange(32))
    assert first.conv.bias is first.up.bias
    again, reseeded = (
        make_stepper(settings(PLAIN, f"run.seed={seed}")).model.blocks["0"].feed_forward for seed in (0, 1)
    )
    assert_same_bits(again.state_dict(), first.state_dict())
    for other in (second, reseeded):
        assert not any(
            other.state_dict()[name].equal(first.state_dict()[name]) for name in ("up.weight", "noise", "order")
        )


@pytest.mark.parametrize(("name", "scale"), [("deferred", 1), ("adjusted", 3)])
def test_reset_parameters_is_called_unless_the_constructor_called_it(name, scale):
    layer = make_stepper(settings(f"model.feed_forward={name}")).model.blocks["1"].feed_forward
    assert layer.weight.equal(scale * torch.eye(32))


def test_a_plug_in_changes_no_other_initial_weight_and_may_override_a_built_in_one():
    baseline, changed = (whole(weights(make_stepper(settings(*each)).model), CPU) for each in ((), VARIANTS["shifted"]))
    for layer in "01":
        assert (changed.pop(name := f"blocks.{layer}.attention.out.weight") == 0.125).all() and not baseline.pop(
            name
        ).any()
    assert_same_bits(changed, baseline)


def test_parameters_are_counted_and_grouped_by_what_they_are():
    config = settings(PLAIN)
    groups = parameter_groups(make_stepper(config).model.blocks["0"].feed_forward)
    expected = {"up.weight": "matrix", "down.weight": "matrix", "conv.weight": "head", "up.bias": "gain"}
    assert groups == expected | {"scale": "gain", "unused": "gain"}
    matrices, rest = 2 * 32 * 40 + 3 * 40, 40 + 1 + 32 + 3
    size, baseline = size_of(config), size_of(settings())
    assert size.parameters - baseline.parameters == 2 * (matrices + rest - 3 * 32 * 40)
    assert size.flops_per_token - baseline.flops_per_token == 6 * 2 * (matrices - 3 * 32 * 40)
    assert (
        "blocks.0.feed_forward.weight.momentum"
        in make_stepper(settings("model.feed_forward=adjusted")).optimizer.state()
    )


def test_a_plain_layer_gets_the_gradients_of_ordinary_pytorch_on_each_document_alone():
    stepper = make_stepper(settings(PLAIN, "model.layers=1"))
    model, [batch] = stepper.model, stepper.batches(random_rows(7, 32), 1)
    layer, reference = model.blocks["0"].feed_forward, layers.Plain(model.config)
    reference.load_state_dict(layer.state_dict())
    model(batch).cross_entropy.backward()

    x = model.embedding[batch.tokens].detach()  # Attention starts at zero.
    documents = F.rms_norm(x, (32,), eps=1e-5).split([length for length in batch.spans.query_lengths if length])
    hidden = F.rms_norm(x + torch.cat([reference(each) for each in documents]), (32,), eps=1e-5)
    F.cross_entropy(hidden @ model.head[:301].detach().T, batch.targets, reduction="sum").backward()
    for name in ("up.weight", "up.bias", "conv.weight", "down.weight", "scale"):
        wanted = reference.get_parameter(name).grad
        torch.testing.assert_close(layer.get_parameter(name).grad.view_as(wanted), wanted, atol=1e-6, rtol=1e-3)


def test_training_moves_every_parameter_that_is_used_and_not_frozen():
    stepper = make_stepper(settings(PLAIN))
    layer = stepper.model.blocks["0"].feed_forward
    before, reports = copy.deepcopy(layer.state_dict()), take_steps(stepper)
    unchanged = {name for name, value in layer.state_dict().items() if value.equal(before[name])}
    assert unchanged == {"frozen", "unused", "noise", "order", "offset"}
    assert reports[-1]["loss"] < reports[0]["loss"] - 1


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_micro_batch_activation_checkpointing_and_bf16_change_only_the_rounding(variant):
    def losses(*overrides):
        return [
            report["loss"] for report in take_steps(make_stepper(settings(*VARIANTS[variant], *overrides)), [1, 2, 3])
        ]

    expected = losses()
    assert losses("train.micro_batch_size=2", "parallel.activation_checkpointing=full") == pytest.approx(
        expected, abs=1e-4
    )
    assert losses("train.precision=bf16") == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("variant", VARIANTS)
def test_resumes_generates_and_exports(small_run, tmp_path, variant):
    options = (*small_run, *VARIANTS[variant], "train.steps=4")
    llmtrain.train(*options, f"run.dir={tmp_path}/a")
    llmtrain.train(*options, f"run.dir={tmp_path}/b", "train.stop_at=2")
    llmtrain.train(*options, f"run.dir={tmp_path}/b")
    assert_same_bits(saved_tensors(tmp_path / "b"), saved_tensors(tmp_path / "a"))

    assert main(["export", str(tmp_path / "a"), str(tmp_path / "out"), "--dtype", "fp32"]) == 0
    model, exported = (llmtrain.load(tmp_path / name, dtype="fp32") for name in ("a", "out"))
    assert model.transformer.can_use_cache == (variant in USE_THE_CACHE)
    ids = model.encode("To be, or not")
    assert_same_bits(exported(ids), model(ids))
    torch.testing.assert_close(llmtrain.load(tmp_path / "a", dtype="bf16")(ids), model(ids), atol=0.1, rtol=0)
    for completion in model.complete(["To be", "O"], max_tokens=6, temperature=0):
        prompt = model.encode(completion.prompt)
        greedy = model([*prompt, *completion.ids]).argmax(-1).tolist()
        assert completion.ids == greedy[len(prompt) - 1 : -1]


def test_a_model_with_its_own_loop_over_the_blocks_equals_the_built_in_one():
    own, built_in = (
        take_steps(make_stepper(settings("model.feed_forward=routed", *each)), [1, 2, 3])
        for each in (["model.name=own_loop"], [])
    )
    assert own == built_in and "losses/router_z" in own[0]


def test_a_constructor_can_rescale_or_partly_set_built_in_weights():
    baseline, changed = (
        make_stepper(settings(*each)).model.blocks["0"].attention for each in ([], ["model.layer_types=[rescaled]"])
    )
    assert changed.qkv.weight.std().item() == pytest.approx(0.1 * baseline.qkv.weight.std().item(), rel=0.1)
    assert changed.q_norm.weight.tolist() == [5] * 4 + [1] * 4


def test_late_filled_and_complex_buffers_weight_norm_and_fp32_parameters(small_run, tmp_path):
    llmtrain.train(*small_run, *VARIANTS["stateful"], "train.steps=2", f"run.dir={tmp_path}/run")
    assert "optim.blocks.0.feed_forward.linear.parametrizations.weight.original1.momentum" in saved_tensors(
        tmp_path / "run"
    )
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    layer = llmtrain.load(tmp_path / "out", dtype="bf16").transformer.blocks["0"].feed_forward
    assert layer.ramp.equal(torch.linspace(0, 1, 32)) and layer.frequencies.equal(torch.linspace(0.1, 1, 32))
    torch.testing.assert_close(layer.phases.imag, torch.arange(32.0).sin())
    assert layer.total == 2 * 224


@pytest.mark.parametrize(
    ("setting", "logged"),
    [
        ("model.feed_forward=column_term", "losses/size"),
        ("train.losses.extra_block=0.5", "losses/extra_block"),
        ("model.feed_forward=python_random", "loss"),
        ("model.layer_types=[in_place]", "loss"),
    ],
)
def test_a_run_repeats_exactly(setting, logged):
    first, second = (take_steps(make_stepper(settings(setting)), [1, 2]) for _ in range(2))
    assert first == second and first[-1][logged] > 0


def test_a_buffer_that_forward_updates_gets_a_warning(caplog):
    make_stepper(settings("model.feed_forward=noisy"))
    assert "A forward pass updates blocks.0.feed_forward.mean" in caplog.text


def test_a_cache_that_changes_the_output_is_reported_and_not_used(caplog):
    assert not make_stepper(settings("model.layer_types=[bad_cache]")).model.can_use_cache
    assert "output changes with the cache of BadCache" in caplog.text


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.layer_types=[peeking]", "the mixer 'peeking', a token's output depends on later tokens"),
        ("model.layer_types=[leaky]", "the mixer 'leaky', a document's output depends on the other documents"),
        ("model.layer_types=[gur]", "there is no mixer 'gur'. Did you mean gru"),
        ("model.layer_types=[sliding]", "needs model.window"),
        ("model.layer_types=[attention] model.window=4", "model.window: has no effect"),
        ("model.layer_types=[gru,gru,gru]", "more entries than model.layers=2"),
        ("model.feed_forward=empty", "blocks.0.feed_forward.weight is never initialised"),
        ("model.feed_forward=narrow", r"the feed_forward 'narrow' returned a tensor of shape \[64, 1\]"),
        ("model.feed_forward=mean_term", "'size' of the feed_forward 'mean_term' is a scalar"),
        ("model.feed_forward=plain model.args.kernal=2", "Did you mean model.args.kernel"),
        ("model.feed_forward=plain model.experts.count=4", "experts need model.feed_forward=swiglu"),
        ("model.name=not_a_model", "must be a subclass of llmtrain.model"),
        ("model.name=bigram model.objective=span", "must be a subclass of .*EncoderDecoder"),
        ("train.losses.mean=1", "'mean' would change with the micro-batch size"),
        ("train.losses.router=1 model.feed_forward=routed", "Did you mean router_z"),
        ("model.feed_forward=deep_peek model.layers=4", "depends on later tokens"),
        ("model.feed_forward=root_peek", "depends on later tokens"),
        ("model.feed_forward=batch_norm", "depends on later tokens"),
        ("model.feed_forward=unsaved", "Variant.mask is random, but would not be saved"),
        ("model.feed_forward=hooked", "linear.weight has a gradient hook"),
        ("model.feed_forward=extra_state", "has `get_extra_state`"),
        ("model.feed_forward=misspelt_group", "optimizer_groups has 'linear.wieght'"),
        ("model.name=capped", "Capped overrides `logits`"),
        ("train.losses.z=-1", "train.losses"),
    ],
)
def test_refusals(overrides, message):
    with pytest.raises(UserError, match=message):
        make_stepper(settings(*overrides.split()))


def test_the_checks_can_be_turned_off():
    (report,) = take_steps(make_stepper(settings("model.layer_types=[peeking]", "model.check_plugins=false")), [1])
    assert math.isfinite(report["loss"])


@pytest.mark.parametrize("objective", ["masked", "span"])
def test_plug_ins_work_in_an_encoder(objective):
    config = settings(f"model.objective={objective}", "model.layer_types=[from_scratch]", "model.feed_forward=routed")
    reports = take_steps(make_stepper(config))
    assert reports[-1]["loss"] < reports[0]["loss"]
    assert reports[0]["losses/router_z"] == pytest.approx(math.log(24) ** 2, rel=0.25)


def test_layer_types_can_spell_out_the_windows():
    by_types = settings("model.layer_types=[sliding,attention]", "model.window=4")
    assert take_steps(make_stepper(by_types)) == take_steps(
        make_stepper(settings("model.window=4", "model.full_every=2"))
    )


def test_z_loss_equals_the_same_loss_computed_from_the_logits():
    fused, plain, without = (
        take_steps(make_stepper(settings(*each)))
        for each in (["train.losses.z=0.1"], ["train.losses.z_by_logits=0.1"], [])
    )
    for a, b in zip(fused, plain, strict=True):
        assert (a["loss"], a["grad_norm"], a["losses/z"]) == pytest.approx(
            (b["loss"], b["grad_norm"], b["losses/z_by_logits"]), rel=1e-4
        )
    assert fused[-1]["log_z"] < without[-1]["log_z"] - 0.5


def test_a_layers_term_is_the_mean_over_layers_and_over_tokens_without_padding():
    stepper, terms = make_stepper(settings("model.feed_forward=routed")), []
    for block in stepper.model.blocks.values():
        block.feed_forward.register_forward_hook(lambda _, __, output: terms.append(output[1]["router_z"][:20]))
    report = stepper.step([Row(torch.arange(20).numpy(), torch.tensor([20]).numpy(), None)], 1, 1)
    torch.testing.assert_close(report["losses/router_z"], torch.cat(terms).mean().detach())


def test_a_loss_can_be_added_and_removed_at_a_resume_and_is_not_exported(small_run, tmp_path):
    options = (*small_run, f"run.dir={tmp_path}/run", "run.plugins=examples.multi_token_loss")
    llmtrain.train(*options, "train.stop_at=2")
    llmtrain.train(*options, "train.stop_at=4", "train.losses.second_token=0.3")
    llmtrain.train(*options, "train.stop_at=6")
    assert "second_token.projection.weight" in saved_tensors(tmp_path / "run")
    assert not llmtrain.load(tmp_path / "run").transformer.losses
    llmtrain.train(*options, "train.losses=null")
    assert len(column(tmp_path / "run", "train/losses/second_token")) == 4


def test_a_decoder_cut_into_pipeline_stages_gives_the_same_loss_and_gradients():
    stepper = make_stepper(settings("model.layers=3", "model.init=normal"))
    model, [batch] = stepper.model, stepper.batches(random_rows(7, 32), 1)
    stages = [copy.deepcopy(model) for _ in range(3)]
    result = None
    for index, stage in enumerate(stages):
        for layer in {"0", "1", "2"} - {str(index)}:
            del stage.blocks[layer]
        if index > 0:
            stage.embedding = None
        if index < 2:
            stage.norm, stage.head, stage.is_last_stage = None, None, False
        result = stage(batch, hidden=result)
    for total in (result.cross_entropy, model(batch).cross_entropy):
        total.backward()
    found = {name: weight.grad for stage in stages for name, weight in stage.named_parameters()}
    assert_same_bits(found, {name: weight.grad for name, weight in model.named_parameters()})
