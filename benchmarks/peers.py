"""The baselines ("peers"): other frameworks' models, with their training recipes and their step."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F

OUTPUT_PROJECTIONS = ("o_proj.weight", "down_proj.weight", ".proj.weight")


class Peer(NamedTuple):
    model: torch.nn.Module
    logits: Callable
    embedding: torch.Tensor
    head: torch.Tensor

    def block_matrices(self):
        """The blocks' matrices, by name."""
        matrices = {name: weight for name, weight in self.model.named_parameters() if weight.ndim == 2}
        return {name: w for name, w in matrices.items() if w is not self.embedding and w is not self.head}

    def gains(self):
        return [weight for weight in self.model.parameters() if weight.ndim == 1]


def transformers(shape, qk_norm):
    from transformers import AttentionInterface, AutoModelForCausalLM, LlamaConfig, Qwen3Config
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    # Compiled "sdpa" builds a dense mask, which rules out the flash kernel. Under another name it builds no mask.
    AttentionInterface.register("causal", sdpa_attention_forward)
    config = (Qwen3Config if qk_norm else LlamaConfig)(
        hidden_size=shape.dim,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.dim // shape.heads,
        intermediate_size=shape.ffn_dim,
        vocab_size=shape.vocab_size,
        max_position_embeddings=shape.seq_len,
        use_cache=False,
    )
    model = AutoModelForCausalLM.from_config(config, attn_implementation="causal")
    return Peer(model, lambda tokens: model(tokens).logits, model.model.embed_tokens.weight, model.lm_head.weight)


def litgpt(shape, qk_norm):
    from litgpt import GPT, Config

    config = Config(
        n_embd=shape.dim,
        n_layer=shape.layers,
        n_head=shape.heads,
        n_query_groups=shape.kv_heads,
        intermediate_size=shape.ffn_dim,
        padded_vocab_size=shape.vocab_size,
        block_size=shape.seq_len,
        rotary_percentage=1.0,
        parallel_residual=False,
        bias=False,
        norm_class_name="RMSNorm",
        norm_qk=qk_norm,
        mlp_class_name="LLaMAMLP",
    )
    model = GPT(config)
    return Peer(model, model, model.transformer.wte.weight, model.lm_head.weight)


class LlamaRecipe:
    """AdamW, a warm-up, and cosine decay to 10% of the peak."""

    qk_norm, lr = False, 1.5e-3

    def __init__(self, peer, shape, lr, dtype):
        matrices = {"embedding": peer.embedding, "head": peer.head} | peer.block_matrices()
        for name, weight in matrices.items():
            torch.nn.init.normal_(weight, std=self.init_std(name, shape))
        groups = [{"params": matrices.values(), "weight_decay": 0.1}, {"params": peer.gains(), "weight_decay": 0}]
        self.lr, self.adamw = lr, torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)

    def init_std(self, name, shape):
        return 0.02

    def update(self, step, steps):
        warmup = math.ceil(steps / 10)
        cosine = 0.55 + 0.45 * math.cos(math.pi * (step - warmup) / max(1, steps - warmup))
        for group in self.adamw.param_groups:
            group["lr"] = self.lr * (step / warmup if step < warmup else cosine)
        self.adamw.step()


class NeoxRecipe(LlamaRecipe):
    """The same with GPT-NeoX's initialisation, which litgpt's own script uses. It suits a narrow model better."""

    lr = 2.5e-3

    def init_std(self, name, shape):
        return (1 / shape.layers if name.endswith(OUTPUT_PROJECTIONS) else 0.4**0.5) / shape.dim**0.5


class MuonRecipe:
    """`torch.optim.Muon`, with QK-norm, zero-initialised output projections and a linear decay."""

    qk_norm, lr = True, 0.025

    def __init__(self, peer, shape, lr, dtype):
        torch.nn.init.normal_(peer.embedding)
        torch.nn.init.normal_(peer.head, std=0.001)
        for name, weight in peer.block_matrices().items():
            torch.nn.init.normal_(weight, std=0 if name.endswith(OUTPUT_PROJECTIONS) else 0.6 / weight.size(1) ** 0.5)
        lr_scales = [([peer.embedding], 12), ([peer.head, *peer.gains()], 0.24)]
        groups = [{"params": weights, "lr": scale * lr} for weights, scale in lr_scales]
        self.adamw = torch.optim.AdamW(groups, betas=(0.8, 0.95), weight_decay=0, fused=True)
        self.muon = torch.optim.Muon(peer.block_matrices().values(), lr=lr, weight_decay=0.05)
        self.peaks = [(group, group["lr"]) for group in self.adamw.param_groups + self.muon.param_groups]
        self.in_fp32 = dtype == torch.float32

    def update(self, step, steps):
        for group, peak in self.peaks:
            group["lr"] = peak * min(1, (steps - step + 1) / (0.7 * steps))
        self.muon.param_groups[0]["momentum"] = 0.85 + 0.1 * min(1, step / 300)
        self.adamw.step()
        # torch's Muon always computes in bf16, which would be unfairly slow on a CPU that emulates it.
        with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone) if self.in_fp32 else nullcontext():
            self.muon.step()


PEERS = {"transformers": transformers, "litgpt": litgpt}
RECIPES = {"llama": LlamaRecipe, "adamw": NeoxRecipe, "muon": MuonRecipe}


def trainer(name, recipe_name, shape, device, dtype, lr_scale=1.0):
    """Return the peer, and a function that takes step `step` of `steps` on rows of `seq_len + 1` tokens."""
    library, _, option = name.partition("+")
    with device:
        peer = PEERS[library](shape, RECIPES[recipe_name].qk_norm)
    recipe = RECIPES[recipe_name](peer, shape, lr_scale * RECIPES[recipe_name].lr, dtype)

    # Unchunked and inside the compiled graph, which is faster than litgpt's own script.
    @torch.compile(mode="reduce-overhead" if option == "graphs" else None, dynamic=False)
    def loss(rows):
        return F.cross_entropy(peer.logits(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())

    def take_step(batch, step, steps):
        torch.compiler.cudagraph_mark_step_begin()
        for rows in batch.split(shape.micro_rows):
            with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
                mean = loss(rows)
            (mean * (shape.micro_rows / shape.rows)).backward()
        torch.nn.utils.clip_grad_norm_(peer.model.parameters(), 1.0, foreach=True)
        recipe.update(step, steps)
        peer.model.zero_grad()

    return peer, take_step
