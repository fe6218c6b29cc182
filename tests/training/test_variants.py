"""Every model variant shards, compiles and resumes as the default model does."""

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
from tests.model.family import PRESETS, randomised_model

DROPOUT = ("model.dropout=0.1", "model.attention_dropout=0.1")
EVERYTHING = ("model=switch", "model.experts.top_k=3", "model.norm=layer", "model.bias=true", "model.positions=learned")
EVERYTHING += ("model.window=5", "model.full_every=2", "model.qk_norm=true", "model.encoder_layers=1")
VARIANTS = [*((f"model={preset}",) for preset in PRESETS), EVERYTHING, (*EVERYTHING, "optim=adamw")]


def first_steps(world, *overrides):
    return take_steps(make_stepper(settings(*overrides), world), range(1, 5))


def each_variant(world, *overrides):
    return [first_steps(world, *variant, *overrides) for variant in VARIANTS]


def assert_same_run(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def test_two_ranks_with_gradient_accumulation_and_activation_checkpointing_equal_one():
    sharded = on_ranks(2, each_variant, "train.micro_batch_size=3", "parallel.activation_checkpointing=full")
    assert_same_run(sharded, each_variant(CPU))


def test_compiled_equals_eager():
    overrides = *EVERYTHING, "model.layers=1", "parallel.activation_checkpointing=selective"
    assert_same_run(first_steps(CPU, *overrides, "train.compile=true"), first_steps(CPU, *overrides))


@pytest.mark.parametrize("mode", ["selective", "full"])
def test_activation_checkpointing_reuses_the_dropout_mask(mode):
    overrides = *EVERYTHING, *DROPOUT
    assert_same_run(
        first_steps(CPU, *overrides, f"parallel.activation_checkpointing={mode}"), first_steps(CPU, *overrides)
    )


@pytest.mark.parametrize("variant", [EVERYTHING, ("model=bert_base",)])
def test_a_resume_is_exact_with_dropout_and_experts(small_run, tmp_path, variant):
    common = *small_run, *variant, *DROPOUT
    run(CPU, *common, f"run.dir={tmp_path}/straight", "eval.every=3")
    run(CPU, *common, f"run.dir={tmp_path}/resumed", "train.stop_at=5")
    torch.manual_seed(1)
    run(CPU, *common, f"run.dir={tmp_path}/resumed")
    assert_same_bits(saved_tensors(tmp_path / "resumed"), saved_tensors(tmp_path / "straight"))
    assert column(tmp_path / "resumed", "val/loss")[-1] == column(tmp_path / "straight", "val/loss")[-1]
    assert len(column(tmp_path / "straight", "train/expert_load_max")) == (10 if variant is EVERYTHING else 0)


@pytest.mark.parametrize("setting", DROPOUT)
def test_dropout_changes_training_and_not_evaluation(setting):
    (plain, _, batch), (with_dropout, *_) = randomised_model(), randomised_model(setting)
    assert abs(with_dropout(batch).cross_entropy - plain(batch).cross_entropy) > 1e-2
    with forward_only(with_dropout):
        torch.testing.assert_close(with_dropout(batch).cross_entropy, plain(batch).cross_entropy)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_parameter_count_matches_the_model(variant):
    config = settings(*variant)
    model = make_stepper(config).model
    padding = (len(model.embedding) - model.vocab_size) * 32 * (1 if model.head is None else 2)
    assert size_of(config).parameters == sum(weight.numel() for weight in model.parameters()) - padding


@pytest.mark.parametrize(("init", "stds"), [("normal", (0.02, 0.02, 0.01)), ("xavier", (0.0884, 0.1021, 0.0884))])
def test_initialisations(init, stds):
    attention = (
        make_stepper(settings(f"model.init={init}", "model.dim=128", "model.bias=true")).model.blocks["0"].attention
    )
    q, k, _ = attention.qkv.parts.split(attention.qkv.weight)
    assert [x.std().item() for x in (q, k, attention.out.weight)] == pytest.approx(stds, rel=0.03)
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
def test_an_invalid_setting_is_refused_by_its_key(overrides, key):
    with pytest.raises(UserError, match=key):
        settings(*overrides)


@pytest.mark.parametrize("rows", [0, 1, 3, 4])
def test_scoring_only_the_masked_tokens_gives_the_loss_and_gradients_of_scoring_all(rows):
    stepper = make_stepper(settings("model.objective=masked", "model.init=normal", "train.micro_batch_size=4"))
    [batch] = stepper.batches(random_rows(5, 32)[5 - rows :], 1)
    assert len(batch.scored) == 4 * 5

    def results(batch):
        losses = stepper.model(batch)
        return (
            losses.cross_entropy,
            losses.target_count,
            torch.autograd.grad(losses.cross_entropy, list(stepper.model.parameters())),
        )

    torch.testing.assert_close(
        results(batch), results(Batch(batch.tokens, batch.targets, batch.positions, batch.spans))
    )
