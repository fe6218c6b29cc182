"""Every variant keeps the promises of the default model."""

import pytest
import torch

from llmtrain.errors import UserError
from llmtrain.model import Batch
from llmtrain.model.size import size_of
from llmtrain.parallel.sharding import forward_only
from tests.helpers import (
    CPU,
    assert_same_bits,
    column,
    make_stepper,
    on_ranks,
    random_rows,
    run,
    saved_tensors,
    settings,
    take_steps,
)
from tests.model.family import PRESETS, scrambled

DROPPING = ("model.dropout=0.1", "model.attention_dropout=0.1")
EVERYTHING = ("model=switch", "model.experts.top_k=3", "model.norm=layer", "model.bias=true", "model.positions=learned")
EVERYTHING += ("model.window=5", "model.full_every=2", "model.qk_norm=true", "model.encoder_layers=1")
VARIANTS = [*((f"model={preset}",) for preset in PRESETS), EVERYTHING, (*EVERYTHING, "optim=adamw")]


def first_steps(world, *overrides):
    return take_steps(make_stepper(settings(*overrides), world), range(1, 5))


def each_variant(world, *overrides):
    return [first_steps(world, *variant, *overrides) for variant in VARIANTS]


def assert_same_run(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5)


def test_two_ranks_with_small_passes_and_recomputation_equal_one():
    sharded = on_ranks(2, each_variant, "train.micro_batch_size=3", "parallel.activation_checkpointing=full")
    assert_same_run(sharded, each_variant(CPU))


def test_compiled_equals_eager():
    how = *EVERYTHING, "model.layers=1", "parallel.activation_checkpointing=selective"
    assert_same_run(first_steps(CPU, *how, "train.compile=true"), first_steps(CPU, *how))


@pytest.mark.parametrize("mode", ["selective", "full"])
def test_recomputation_drops_what_the_forward_pass_dropped(mode):
    how = *EVERYTHING, *DROPPING
    assert_same_run(first_steps(CPU, *how, f"parallel.activation_checkpointing={mode}"), first_steps(CPU, *how))


@pytest.mark.parametrize("variant", [EVERYTHING, ("model=bert_base",)])
def test_a_resume_is_exact_with_dropout_and_experts(small_run, tmp_path, variant):
    common = *small_run, *variant, *DROPPING
    run(CPU, *common, f"run.dir={tmp_path}/whole", "eval.every=3")
    run(CPU, *common, f"run.dir={tmp_path}/cut", "train.stop_at=5")
    torch.manual_seed(1)
    run(CPU, *common, f"run.dir={tmp_path}/cut")
    assert_same_bits(saved_tensors(tmp_path / "cut"), saved_tensors(tmp_path / "whole"))
    assert column(tmp_path / "cut", "val/loss")[-1] == column(tmp_path / "whole", "val/loss")[-1]
    assert len(column(tmp_path / "whole", "train/expert_load_max")) == (10 if variant is EVERYTHING else 0)


@pytest.mark.parametrize("setting", DROPPING)
def test_dropout_changes_training_and_not_evaluation(setting):
    (plain, _, batch), (dropping, *_) = scrambled(), scrambled(setting)
    assert abs(dropping(batch).total - plain(batch).total) > 1e-2
    with forward_only(dropping):
        torch.testing.assert_close(dropping(batch).total, plain(batch).total)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_count_of_parameters_is_the_model_s(variant):
    config = settings(*variant)
    model = make_stepper(config).model
    padding = (len(model.embedding) - model.vocab_size) * 32 * (1 if model.head is None else 2)
    assert size_of(config).parameters == sum(weight.numel() for weight in model.parameters()) - padding


@pytest.mark.parametrize(("init", "deviations"), [("normal", (0.02, 0.02, 0.01)), ("xavier", (0.0884, 0.1021, 0.0884))])
def test_initialisations(init, deviations):
    attention = (
        make_stepper(settings(f"model.init={init}", "model.dim=128", "model.bias=true")).model.blocks["0"].attention
    )
    q, k, _ = attention.qkv.parts.split(attention.qkv.weight)
    assert [x.std().item() for x in (q, k, attention.out.weight)] == pytest.approx(deviations, rel=0.03)
    assert not attention.qkv.bias.any()


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        (["model.experts.count=2", "model.experts.top_k=3"], "model.experts.top_k"),
        (["model.experts.count=2", "model.ffn_dim=36"], "model.ffn_dim"),
        (["model=gpt2", "model.rope.factor=4"], "model.rope.factor"),
        (["model.noise.span=2"], "model.noise"),
        (["model.full_every=2"], "model.full_every"),
        (["model.encoder_layers=2"], "model.encoder_layers"),
        (["model=gpt2", "model.learned_positions=16"], "data.seq_len"),
        (["model=switch", "data.seq_len=4"], "data.seq_len"),
    ],
)
def test_what_cannot_work_is_refused_by_key(overrides, key):
    with pytest.raises(UserError, match=key):
        settings(*overrides)


@pytest.mark.parametrize("rows", [0, 1, 3, 4])
def test_scoring_only_the_masked_tokens_gives_the_loss_and_gradients_of_scoring_all(rows):
    stepper = make_stepper(settings("model.objective=masked", "model.init=normal", "train.micro_batch_size=4"))
    [batch] = stepper.batches(random_rows(5, 32)[5 - rows :], 1)
    assert len(batch.scored) == 4 * 5

    def results(batch):
        losses = stepper.model(batch)
        return losses.total, losses.targets, torch.autograd.grad(losses.total, list(stepper.model.parameters()))

    torch.testing.assert_close(
        results(batch), results(Batch(batch.tokens, batch.targets, batch.positions, batch.spans))
    )
