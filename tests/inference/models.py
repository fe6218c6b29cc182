import functools
from pathlib import Path

import torch

from llmtrain.checkpoint.models import StoredModel
from llmtrain.inference import LanguageModel
from llmtrain.inference.weights import build_model
from llmtrain.tokenizer import load_tokenizer
from tests.helpers import ROOT, settings

RELEASED_RUN = ROOT / "tests/checkpoint/format1/run"
VARIANTS = {
    "default": (),
    "window": ("model.window=5", "model.full_every=2"),
    "gpt2": ("model.positions=learned", "model.norm=layer", "model.bias=true", "model.tie_embeddings=true"),
    "2017": ("model.positions=sinusoidal", "model.norm_place=post", "model.dropout=0.5", "model.kv_heads=4"),
    "speedrun": ("model.style=speedrun", "model.max_ngram=3", "model.conv_kernel=4"),
    "experts": ("model.experts.count=4", "model.kv_heads=1"),
    "span": ("model.objective=span", "model.noise.sentinels=4", "model.window=6"),
}
PROMPTS = ["", "a", "To be or", "my lord", "What is the", "O", "not to be"]


@functools.cache
def tokenizer():
    return load_tokenizer(RELEASED_RUN)


def random_model(*overrides, dtype=torch.float32, int8=False, device="cpu"):
    """The weights are large, so that every token of the context affects the next token."""

    def fill(shards):
        for name, shard in shards.items():
            values = torch.randn(shard.shape, generator=torch.Generator().manual_seed(sum(name.encode())))
            gain = name.endswith("norm.weight")
            shard.local.copy_(1 + values / 10 if gain else 1.5 * values / shard.shape[-1] ** 0.5)

    config = settings(*overrides, vocab_size=tokenizer().vocab_size)
    stored = StoredModel(Path(), config.model, tokenizer(), config.data.seq_len, fill)
    return LanguageModel(stored, build_model(stored, dtype, int8, torch.device(device)))
