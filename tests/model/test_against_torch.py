"""With the same weights, our modules equal torch's and BERT's, in outputs and in gradients."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import BertConfig, GPT2Config, GPT2LMHeadModel
from transformers.models.bert.modeling_bert import BertSelfAttention

from llmtrain.model.attention import Attention
from llmtrain.model.packing import pack
from tests.helpers import VOCAB
from tests.model.family import assert_close_gradient, randomised_model

CLASSIC = ("model=transformer_2017", "model.kv_heads=4")
LENGTHS = [7, 3, 5]


def affine(module, prefix):
    """A layer's weight and bias, with the parts of a fused one concatenated, as torch stores them."""
    weight, bias = module.weight, module.bias
    if hasattr(module, "parts"):
        weight, bias = torch.cat(module.parts.split(weight)), torch.cat(module.parts.split(bias[:, None]))[:, 0]
    return {f"{prefix}weight": weight, f"{prefix}bias": bias}


def multihead(attention, prefix=""):
    inputs = [attention.qkv] if isinstance(attention, Attention) else [attention.q, attention.kv]
    parts = [affine(layer, f"{prefix}in_proj_") for layer in inputs]
    joined = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    return joined | affine(attention.out, f"{prefix}out_proj.")


def stack(blocks, last_norm, prefix):
    weights = affine(last_norm, f"{prefix}.norm.")
    for index, block in enumerate(blocks.values()):
        at, norms = f"{prefix}.layers.{index}.", [m for name, m in block.named_children() if name.endswith("_norm")]
        weights |= multihead(block.attention, at + "self_attn.")
        if prefix == "decoder":
            weights |= multihead(block.cross_attention, at + "multihead_attn.")
        weights |= affine(block.feed_forward.gate_up, at + "linear1.") | affine(
            block.feed_forward.down, at + "linear2."
        )
        for number, norm in enumerate(norms, 1):
            weights |= affine(norm, f"{at}norm{number}.")
    return weights


def call(module, weights, *inputs, **options):
    """Call the reference module with our parameters, so that its gradients have our layout."""
    assert weights.keys() == dict(module.named_parameters()).keys()
    return torch.func.functional_call(module, weights, inputs, options)


def assert_same(ours, theirs, leaves):
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-5)
    direction = torch.randn_like(ours)
    for actual, expected in zip(*(torch.autograd.grad(out, leaves, direction) for out in (ours, theirs)), strict=True):
        assert_close_gradient(actual, expected)


def padded_input():
    x = torch.randn(len(LENGTHS), 7, 32, requires_grad=True)
    return x, torch.arange(7) >= torch.tensor(LENGTHS)[:, None], pack([[0] * length for length in LENGTHS])


@pytest.mark.parametrize("causal", [False, True])
def test_multihead_attention(causal):
    model, *_ = randomised_model(*CLASSIC)
    attention, (x, padding, packed) = (model.blocks if causal else model.encoder)["0"].attention, padded_input()
    masks = {"key_padding_mask": padding, "attn_mask": torch.ones(7, 7, dtype=bool).triu(1) if causal else None}
    theirs, _ = call(nn.MultiheadAttention(32, 4, batch_first=True), multihead(attention), x, x, x, **masks)
    assert_same(attention(x[~padding], packed), theirs[~padding], [x, *attention.parameters()])


def test_bert_self_attention():
    attention, (x, padding, packed) = (
        randomised_model("model=bert_base", "model.kv_heads=4")[0].blocks["0"].attention,
        padded_input(),
    )
    attention.out = nn.Identity()  # BERT keeps that matrix in its next module.
    weights = {
        f"{name}.{kind}": part
        for kind, fused in affine(attention.qkv, "").items()
        for name, part in zip(("query", "key", "value"), fused.chunk(3), strict=True)
    }
    config = BertConfig(hidden_size=32, num_attention_heads=4, attn_implementation="eager")
    mask = torch.where(padding, -torch.inf, 0)[:, None, None]
    theirs = call(BertSelfAttention(config).eval(), weights, x, attention_mask=mask)[0]
    assert_same(attention(x[~padding], packed), theirs[~padding], [x, *attention.parameters()])


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize(("place", "activation"), [("post", "relu"), ("pre", "gelu")])
def test_encoder_decoder(place, activation):
    variant = f"model.norm_place={place}", f"model.feed_forward={activation}", "model.encoder_layers=3"
    model, _, batch = randomised_model(*CLASSIC, *variant)
    stock = nn.Transformer(32, 4, 3, 2, 40, dropout=0, activation=activation, norm_first=place == "pre")
    weights = stack(model.encoder, model.encoder_norm, "encoder") | stack(model.blocks, model.norm, "decoder")

    def embedded(tokens):
        """Sections 3.4 and 3.5 of the paper."""
        angles = torch.arange(len(tokens))[:, None] / 10_000 ** (torch.arange(32) // 2 * 2 / 32)
        return model.embedding[tokens] * 32**0.5 + torch.where(torch.arange(32) % 2 == 0, angles.sin(), angles.cos())

    outputs = []
    for (a, b), (c, d) in zip(pairwise(batch.cross.queries), pairwise(batch.cross.keys), strict=True):
        if len(written := batch.tokens[a:b][batch.mask[a:b]]):
            future = nn.Transformer.generate_square_subsequent_mask(len(written))
            outputs.append(call(stock, weights, embedded(batch.source.tokens[c:d]), embedded(written), tgt_mask=future))
    assert len(outputs) > 3
    logits = F.linear(torch.cat(outputs), model.embedding[: model.vocab_size])
    assert_same(model(batch, logits_at=batch.mask), logits, list(model.parameters()))


def test_gpt2():
    model, _, batch = randomised_model("model=gpt2", "model.kv_heads=4")
    shape = {"vocab_size": VOCAB, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_inner": 40}
    stock = GPT2LMHeadModel(GPT2Config(**shape, activation_function="gelu")).transformer.eval()
    weights = {"wte.weight": model.embedding[:VOCAB], "wpe.weight": model.positions.embedding}
    weights |= affine(model.norm, "ln_f.")
    for index, block in enumerate(model.blocks.values()):
        ours = block.attention_norm, block.attention.qkv, block.attention.out, block.feed_forward_norm
        names = "ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"
        for module, name in zip((*ours, *block.feed_forward.children()), names, strict=True):
            weights |= {key: value.t() for key, value in affine(module, f"h.{index}.{name}.").items()}
    documents = [batch.tokens[None, a:b] for a, b in pairwise(batch.spans.queries.unique())]
    hidden = torch.cat([call(stock, weights, document).last_hidden_state[0] for document in documents])
    assert_same(model(batch, logits_at=slice(None)), hidden @ weights["wte.weight"].T, list(model.parameters()))
