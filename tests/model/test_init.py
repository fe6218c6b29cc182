import pytest
import torch

from llmtrain.kernels.attention.interface import Spans
from llmtrain.model.batch import Batch
from tests.helpers import VOCAB, make_stepper, settings

LENGTH = 200


def attention_by_distance(*overrides):
    """[heads, distance]: the mean attention weights in a new model's first layer."""
    model = make_stepper(
        settings("model.dim=256", "model.layers=1", f"data.seq_len={LENGTH}", "train.batch_tokens=200", *overrides)
    ).model
    seen = []

    def attend(q, k, v, *_, **__):
        k = k.repeat_interleave(q.size(1) // k.size(1), dim=1)
        scores = torch.einsum("qhd,khd->hqk", q, k) / q.size(2) ** 0.5
        seen.extend(scores[:, at, : at + 1].softmax(-1).flip(-1)[:, :100] for at in range(100, LENGTH))
        return q

    model.blocks["0"].attention.core.backend = attend
    tokens, ends = torch.randint(VOCAB, (LENGTH,), generator=torch.Generator().manual_seed(0)), [0, LENGTH]
    model(Batch(tokens, tokens, torch.arange(LENGTH), Spans.of(ends, ends, LENGTH, LENGTH)))
    return torch.stack(seen).mean(0)


@pytest.mark.parametrize(
    "overrides",
    [
        ("model.kv_heads=4",),
        ("model.kv_heads=1", "model.norm=layer"),
        ("model.kv_heads=2", "model.qk_norm=false", "model.head_dim=128", "model.rope.base=500000"),
    ],
)
def test_every_head_starts_with_local_attention_that_peaks_at_the_previous_token(overrides):
    attention = attention_by_distance(*overrides)
    assert attention.argmax(1).tolist() == [1] * 4
    assert attention[:, :8].sum(1).min() > 0.5


def test_normal_init_starts_with_uniform_attention():
    assert attention_by_distance("model.init=normal")[:, :8].sum(1).max() < 0.1
