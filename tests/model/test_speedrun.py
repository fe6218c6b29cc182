"""Short convolutions, the attention gate, partial RoPE, value embeddings and n-gram embeddings."""

import pytest
import torch
import torch.nn.functional as F

from llmtrain.model.packing import pack
from llmtrain.model.size import size_of
from tests.helpers import CPU, assert_same_bits, make_stepper, run, saved_tensors, settings, take_steps
from tests.model.family import randomised_model

SPEEDRUN = "model.style=speedrun"


def test_a_convolution_equals_torchs_on_each_document_alone():
    model, _, batch = randomised_model("model.layer_types=[conv]", "model.conv_kernel=5")
    conv, x = model.blocks["0"].attention.conv, torch.randn(len(batch.tokens), 32)
    documents = x.split([length for length in batch.spans.query_lengths if length])
    expected = torch.cat([F.conv1d(F.pad(each.T, (4, 0)), conv.weight, groups=32).T for each in documents])
    torch.testing.assert_close(conv(x, batch), expected)


def test_an_ngram_embedding_depends_on_exactly_its_last_n_tokens():
    ngrams = randomised_model(SPEEDRUN, "model.max_ngram=3")[0].ngrams
    last = {
        name: ngrams(pack([[9], text]))[-1]
        for name, text in {"a": [1, 2, 3, 4], "b": [7, 2, 3, 4], "c": [2, 7, 3, 4], "d": [2, 4, 3]}.items()
    }
    assert last["a"].equal(last["b"]) and not last["a"].equal(last["c"]) and not last["a"].equal(last["d"])
    assert ngrams(pack([[9], [4]]))[-1].equal(ngrams(pack([[4]]))[0])


def test_bigrams_fill_the_table_as_evenly_as_random_rows_would():
    ngrams = make_stepper(settings(SPEEDRUN)).model.ngrams
    ngrams.table.weight.data[:, 0] = torch.arange(ngrams.rows)
    rows = ngrams(pack([[a, b] for a in range(60) for b in range(40)]))[1::2, 0]
    assert len(rows.unique()) > 0.9 * ngrams.rows * (1 - (1 - 1 / ngrams.rows) ** len(rows))


def test_tables_add_parameters_but_neither_flops_nor_length():
    with_tables, without = (
        size_of(settings(SPEEDRUN, *each)) for each in ([], ["model.value_embeddings=false", "model.max_ngram=1"])
    )
    assert with_tables.parameters - without.parameters == 301 * 16 + 8 * 301 * 32
    assert (with_tables.flops_per_token, with_tables.active_parameters) == (without.flops_per_token, without.parameters)


def test_each_feature_can_be_turned_off_and_without_them_the_style_is_llamas():
    off = (
        "model.layer_types=[attention]",
        "model.attention_gate=false",
        "model.rope.fraction=1",
        "model.value_embeddings=false",
        "model.max_ngram=1",
    )
    assert take_steps(make_stepper(settings(SPEEDRUN, *off)), [1, 2]) == take_steps(make_stepper(settings()), [1, 2])


def test_the_micro_batch_changes_only_the_rounding():
    whole, split = (take_steps(make_stepper(settings(SPEEDRUN, f"train.micro_batch_size={size}"))) for size in (7, 2))
    assert [each["loss"] for each in split] == pytest.approx([each["loss"] for each in whole], abs=1e-4)


def test_the_tables_have_their_own_learning_rates():
    stepper = make_stepper(config := settings(SPEEDRUN))
    scales = {
        name: adamw.lr_scale / config.optim.embedding_lr_scale
        for adamw in stepper.optimizer.adamws
        for name in adamw.weights
    }
    names = "embedding", "blocks.1.attention.value_embedding.weight", "ngrams.table.weight"
    assert [scales[name] for name in names] == pytest.approx([1, 2.5, 0.25])


def test_resumes_bit_for_bit(small_run, tmp_path):
    for name, stop_at in (("straight", 4), ("resumed", 2), ("resumed", 4)):
        run(CPU, *small_run, SPEEDRUN, f"run.dir={tmp_path}/{name}", f"train.stop_at={stop_at}")
    assert_same_bits(saved_tensors(tmp_path / "resumed"), saved_tensors(tmp_path / "straight"))
