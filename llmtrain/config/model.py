"""The settings of the model."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from llmtrain.config.fields import CHANGEABLE, FIXED, OPERATIONAL, derived, setting

AttentionName = Literal["auto", "flash3", "flash4", "flash2", "varlen", "blocked", "sdpa"]

# Far above any real model, so that a typo is refused before the model is built.
MAX_WIDTH, MAX_COUNT, MAX_CONTEXT = 2**18, 2**13, 2**31 - 1


@dataclass(frozen=True)
class RopeConfig:
    base: float = setting(10_000.0, FIXED, "The base of the rotary frequencies.", gt=1)
    fraction: float = derived(
        FIXED,
        "The fraction of each head that is rotated, from the highest frequency down. Default: by `style`.",
        formerly=1.0,
        gt=0,
        le=1,
    )
    factor: float = setting(1.0, FIXED, "Llama 3 RoPE scaling: divide low frequencies by this. 1 is off.", ge=1, le=1e6)
    original_context: int = setting(
        8192, FIXED, "Llama 3 RoPE scaling: the original context length.", ge=1, le=MAX_CONTEXT
    )
    low_freq_factor: float = setting(
        1.0, FIXED, "Frequencies with fewer cycles than this in `original_context` are fully scaled.", gt=0, le=1e6
    )
    high_freq_factor: float = setting(
        4.0, FIXED, "Frequencies with more cycles than this in `original_context` are not scaled.", gt=0, le=1e6
    )

    def problems(self) -> list[str]:
        if self.low_freq_factor >= self.high_freq_factor:
            return ["model.rope.low_freq_factor must be below model.rope.high_freq_factor."]
        return []


@dataclass(frozen=True)
class ExpertsConfig:
    count: int | None = setting(
        None, FIXED, "Experts per block, each of width `ffn_dim`. Unset: a dense model.", ge=2, le=MAX_WIDTH
    )
    top_k: int = setting(2, FIXED, "Experts per token. 1 is Switch routing.", ge=1)
    renormalise: bool = setting(True, FIXED, "Scale a token's gate weights to sum to 1, if `top_k` is above 1.")
    balance: float = setting(0.01, CHANGEABLE, "The weight of the load-balancing loss.", ge=0, le=1e6)

    @property
    def renormalised(self) -> bool:
        """With `top_k=1`, a gate weight scaled to 1 would leave the router without a gradient."""
        return self.renormalise and self.top_k > 1

    def problems(self) -> list[str]:
        if self.count and self.top_k > self.count:
            return [f"model.experts.top_k: {self.top_k} is more than model.experts.count={self.count}."]
        return []


@dataclass(frozen=True)
class NoiseConfig:
    fraction: float = setting(0.15, FIXED, "The fraction of tokens that `masked` and `span` corrupt.", gt=0, le=0.5)
    span: float = setting(3.0, FIXED, "The mean length of a corrupted span.", ge=1, le=MAX_CONTEXT)
    sentinels: int = setting(
        100, FIXED, "The number of sentinel tokens. A document has fewer spans than this.", ge=2, le=MAX_WIDTH
    )

    @property
    def target_share(self) -> float:
        """The decoder's tokens per token of text: the corrupted tokens, and a sentinel for each span."""
        return self.fraction * (1 + 1 / self.span)

    @property
    def source_share(self) -> float:
        """The encoder's tokens per token of text."""
        return 1 - self.fraction * (1 - 1 / self.span)


@dataclass(frozen=True)
class ModelConfig:
    objective: Literal["causal", "masked", "span"] = setting(
        "causal", FIXED, "Train a decoder, an encoder (as in BERT) or an encoder-decoder (as in T5)."
    )
    name: str | None = setting(None, FIXED, "A registered model. Unset: the built-in model for the objective.")
    style: Literal["llama", "speedrun"] = setting(
        "llama", FIXED, "`speedrun` turns on features that lower the loss per FLOP, but export with custom code."
    )
    dim: int = derived(FIXED, "The model width. Default: 256 to 768, by corpus size.", ge=1, le=MAX_WIDTH)
    layers: int = derived(FIXED, "The number of blocks. Default: `dim / 64`, at least 2.", ge=1, le=MAX_COUNT)
    encoder_layers: int | None = derived(
        FIXED, "The number of encoder blocks, for `span`. Default: `layers`.", ge=1, le=MAX_COUNT
    )
    heads: int = derived(
        FIXED, "Query heads. Default: `dim / 64`, or `dim / 128` if `dim` is 768 or more.", ge=1, le=MAX_COUNT
    )
    kv_heads: int = derived(
        FIXED, "Key and value heads; 1 is multi-query attention. Default: `heads`.", ge=1, le=MAX_COUNT
    )
    head_dim: int = derived(FIXED, "The head size. Default: `dim / heads`.", ge=2, le=MAX_COUNT)
    ffn_dim: int = derived(
        FIXED,
        "The feed-forward width. Default: `4 dim` for `gelu` and `relu`, else `8/3 dim` rounded up.",
        ge=1,
        le=4 * MAX_WIDTH,
    )
    layer_types: list[str] | None = derived(
        FIXED,
        "Each layer's mixer, repeated to the depth: `attention`, `sliding`, `conv` or a registered name. "
        "Default: attention, with the `window` if there is one. `speedrun` alternates it with `conv`.",
    )
    window: int | None = setting(
        None, FIXED, "The sliding window, including the token itself. Unset: full attention.", ge=1, le=MAX_CONTEXT
    )
    full_every: int | None = setting(None, FIXED, "With a `window`, every Nth layer uses full attention.", ge=2)
    conv_kernel: int = setting(3, FIXED, "The kernel size of `conv` layers.", ge=2, le=64)
    attention_gate: bool = derived(
        FIXED, "A sigmoid gate on each attention head's output. Default: by `style`.", formerly=False
    )
    value_embeddings: bool = derived(
        FIXED,
        "An embedding of the token is added to each attention layer's values. Default: by `style`.",
        formerly=False,
    )
    max_ngram: int = derived(
        FIXED,
        "Add hashed embeddings of the n-grams up to this length. 1 is off. Default: by `style`.",
        formerly=1,
        ge=1,
        le=8,
    )
    ngram_table_size: int = setting(
        8, FIXED, "The rows of the n-gram table, as a multiple of the vocabulary size.", ge=1, le=1024
    )
    qk_norm: bool = setting(True, FIXED, "RMSNorm on each head's queries and keys.")
    tie_embeddings: bool = setting(False, FIXED, "Share the weights of the embedding and the output layer.")
    norm: str = setting("rms", FIXED, "`rms` (RMSNorm), `layer` (LayerNorm) or a registered name.")
    norm_place: Literal["pre", "post"] = setting("pre", FIXED, "Pre-norm or post-norm.")
    norm_eps: float = setting(1e-5, FIXED, "The epsilon of the norms.", gt=0, le=1)
    bias: bool = setting(False, FIXED, "Biases in the blocks' linear layers and LayerNorm, but not experts.")
    feed_forward: str = setting("swiglu", FIXED, "`swiglu`, `gelu`, `relu` or a registered name.")
    positions: str = setting(
        "rope", FIXED, "The positional encoding: `rope`, `sinusoidal`, `learned` or a registered name."
    )
    learned_positions: int | None = derived(
        FIXED, "The number of `learned` positions. Default: `data.seq_len`.", ge=1, le=MAX_CONTEXT
    )
    init: Literal["recipe", "normal", "xavier"] = setting(
        "recipe", FIXED, "The weight initialisation. `normal` is GPT-2's."
    )
    args: dict[str, Any] | None = setting(
        None, FIXED, "Keyword arguments for the constructors of plug-in layers. Each gets the ones that it names."
    )
    check_plugins: bool = setting(
        True, FIXED, "Test plug-in layers and losses before step 1, and refuse one that sees later tokens."
    )
    dropout: float = setting(0.0, CHANGEABLE, "Dropout on the embeddings and on each sublayer's output.", ge=0, lt=1)
    attention_dropout: float = setting(0.0, CHANGEABLE, "Dropout on the attention probabilities.", ge=0, lt=1)
    rope: RopeConfig = field(default_factory=RopeConfig)
    experts: ExpertsConfig = field(default_factory=ExpertsConfig)
    noise: NoiseConfig = field(default_factory=NoiseConfig)
    default_vocab_size: int = derived(
        FIXED,
        "The default for `tokenizer.vocab_size`: 4,096 to 32,768, by width.",
        ge=1,
        le=2**24,
    )
    max_context: int | None = setting(
        None,
        FIXED,
        "The context length before this run. An export declares the larger of this and `data.seq_len`.",
        ge=1,
        le=MAX_CONTEXT,
    )
    attention: AttentionName = setting(
        "auto",
        OPERATIONAL,
        "The attention backend. `auto`: one that passes a numerical check, and on a GPU the fastest.",
    )
    not_inherited: list[str] | None = setting(
        None, OPERATIONAL, "Model keys not to inherit from `train.init_from`. Keys on the command line are added."
    )

    @property
    def causal(self) -> bool:
        """Whether the blocks before the output layer have a causal mask."""
        return self.objective != "masked"

    @property
    def depth(self) -> int:
        return self.layers + (self.encoder_layers or 0)

    @property
    def gated(self) -> bool:
        """Whether the feed-forward layer is gated.

        A plug-in counts as gated, so that its default width equals that of SwiGLU, the baseline.
        """
        return self.feed_forward not in ("gelu", "relu")

    @property
    def default_name(self) -> str:
        return {"causal": "decoder", "masked": "encoder", "span": "encoder_decoder"}[self.objective]

    @property
    def position_rows(self) -> int:
        """The number of learned positions, which limits the context length. 0 if positions are not learned."""
        return (self.learned_positions or 0) if self.positions == "learned" else 0

    @property
    def extra_ids(self) -> int:
        """The number of mask or sentinel tokens. Their ids follow the tokenizer's."""
        return {"causal": 0, "masked": 1, "span": self.noise.sentinels}[self.objective]

    def mixer_at(self, layer: int) -> str:
        if self.layer_types:
            return self.layer_types[layer % len(self.layer_types)]
        return "sliding" if self.window else "attention"

    @property
    def windows(self) -> list[int | None]:
        """The distinct sliding windows of the layers. None stands for full attention."""
        layers = (layer for layer in range(self.depth) if self.mixer_at(layer) != "conv")
        return list(dict.fromkeys(map(self.window_at, layers))) or [None]

    def window_at(self, layer: int) -> int | None:
        is_full = self.mixer_at(layer) == "attention" or (self.full_every and (layer + 1) % self.full_every == 0)
        return None if is_full else self.window

    def problems(self) -> list[str]:
        unused = {
            "encoder_layers": (self.encoder_layers and self.objective != "span", "model.objective=span"),
            "full_every": (self.full_every and not self.window, "model.window"),
            "window": (
                self.window and self.layer_types and set(self.layer_types) <= {"attention", "conv"},
                "`sliding` in model.layer_types",
            ),
            "rope.factor": (self.rope.factor > 1 and self.positions != "rope", "model.positions=rope"),
            "noise": (self.noise != NoiseConfig() and self.objective == "causal", "model.objective=masked or span"),
        }
        found = [f"model.{key}: has no effect without {needed}." for key, (wrong, needed) in unused.items() if wrong]
        if "sliding" in (self.layer_types or ()) and not self.window:
            found.append("model.layer_types: a `sliding` layer needs model.window.")
        if self.objective != "causal" and (self.style == "speedrun" or (self.max_ngram or 1) > 1):
            found.append("model.style=speedrun and model.max_ngram need model.objective=causal.")
        if self.layer_types == []:
            found.append("model.layer_types: is empty. Name at least one mixer, or set it to null.")
        if self.layers and len(self.layer_types or ()) > self.layers:
            found.append(f"model.layer_types: has more entries than model.layers={self.layers}.")
        if self.experts.count and self.feed_forward not in ("swiglu", "gelu", "relu"):
            found.append("model.experts.count: experts need model.feed_forward=swiglu, gelu or relu.")
        if self.experts.count:
            uneven = [f"model.{key}" for key in ("dim", "ffn_dim") if (getattr(self, key) or 0) % 8]
            found += [f"{key}: experts need a multiple of 8." for key in uneven]
        head_dim = self.head_dim or (self.dim and self.heads and self.dim // self.heads)
        if self.dim and self.heads and not self.head_dim and self.dim % self.heads:
            fix = f"Try model.heads={math.gcd(self.heads, self.dim)}, or set model.head_dim."
            found.append(f"model.heads: {self.heads} does not divide model.dim={self.dim}. {fix}")
        elif self.positions == "rope" and head_dim and head_dim % 2:
            found.append(f"model.head_dim: rotary positions need an even head size, not {head_dim}.")
        if self.heads and self.kv_heads and self.heads % self.kv_heads:
            fix = f"Try model.kv_heads={math.gcd(self.kv_heads, self.heads)}."
            found.append(f"model.kv_heads: {self.kv_heads} does not divide model.heads={self.heads}. {fix}")
        return found
