import math
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from llmtrain.model import LayerConfig
from llmtrain.model.linear import Parts
from llmtrain.model.positions import Rotary
from llmtrain.objectives import causal_batch
from tests.helpers import VOCAB, make_stepper, random_rows, settings
from tests.model.stock import stock_config, stock_tensors

LLAMA = "model.qk_norm=false"
VARIANTS = {
    "multi-head": (LLAMA, "model.kv_heads=4"),
    "grouped": (LLAMA, "model.ffn_dim=96"),
    "multi-query": (LLAMA, "model.kv_heads=1", "model.head_dim=12"),
    "tied": (LLAMA, "model.tie_embeddings=true", "model.norm_eps=0.01"),
    "scaled rope": (LLAMA, "model.rope.base=50", "model.rope.factor=8", "model.rope.original_context=32"),
    "qk-norm": (),
    "window": ("model.window=5",),
    "convolution": ("model.layer_types=[conv,attention]", "model.attention_gate=true", "model.rope.fraction=0.5"),
    "sdpa": (LLAMA, "model.attention=sdpa"),
    "selective": (LLAMA, "parallel.activation_checkpointing=selective"),
    "full": (LLAMA, "parallel.activation_checkpointing=full"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_and_gradients_equal_transformers(variant):
    """`transformers` sees each document alone, so this also shows that no document attends to another."""
    config = settings(*VARIANTS[variant])
    ours = make_stepper(config).model
    torch.manual_seed(0)
    for parameter in ours.parameters():
        torch.nn.init.normal_(parameter, mean=parameter.ndim == 1, std=0.2)
    stock = AutoModelForCausalLM.from_config(stock_config(config.model, VOCAB), attn_implementation="eager")
    weights = stock_tensors(ours, torch.Tensor.detach)
    assert weights.keys() == dict(stock.named_parameters()).keys()
    stock.load_state_dict(weights, strict=False)

    batch = causal_batch(random_rows(3, 32), 4, 32, bos_id=1)
    documents = [batch.tokens[None, a:b] for a, b in pairwise(batch.spans.queries.unique())]
    logits = torch.cat([stock(document).logits[0] for document in documents])
    torch.testing.assert_close(ours(batch, logits_at=slice(None)), logits, atol=2e-5, rtol=1e-5)

    losses, expected = ours(batch), F.cross_entropy(logits, batch.targets, reduction="sum")
    assert losses.target_count == 80
    torch.testing.assert_close(losses.cross_entropy, expected)
    losses.cross_entropy.backward()
    expected.backward()
    for name, grad in stock_tensors(ours, lambda parameter: parameter.grad).items():
        wanted = stock.get_parameter(name).grad
        assert (grad - wanted).norm() < 1e-5 * wanted.norm(), name


def test_rotary_tables_match_float64_at_a_far_position():
    rotary = Rotary(
        LayerConfig.of(settings("model.rope.base=500000", "model.head_dim=128").model, 1, 131_073, torch.float32)
    )
    rotary.init_buffers()
    angles = [131_072 * 500_000 ** (-index / 64) for index in range(64)]
    expected = torch.tensor([[function(angle) for angle in angles] for function in (math.cos, math.sin)])
    torch.testing.assert_close(rotary.table[131_072], expected, rtol=0, atol=1e-7)


def test_half_of_a_fused_matrix_holds_half_of_each_part():
    parts, fused = Parts(("q", "k", "v"), (6, 2, 2)), torch.randn(40, 3)
    assert parts.join(parts.split(fused)).equal(fused)
    for full, half in zip(parts.split(fused), parts.split(fused[:20]), strict=True):
        assert half.equal(full.chunk(2)[0])
