"""Derive the settings that the user left unset: the model's shape from its width, and the rest from the shape."""

import math
from dataclasses import replace
from typing import Any, TypeVar

from llmtrain.config.model import ModelConfig
from llmtrain.config.schema import LENGTH_KEYS, Config, OptimConfig
from llmtrain.config.validate import validated

TOKENS_PER_PARAMETER = 20
MAX_EPOCHS = 4  # Up to this many, repeated text is nearly as good as new text (arXiv 2305.16264).
BYTES_PER_TOKEN = 4
DEFAULT_SIZES = {256: 0, 384: 16_914_048, 512: 42_477_056, 768: 135_288_576}  # The parameters at each width.
TUNED_WIDTH = 256
TUNED_STEPS = 1500  # Longer runs get lower learning rates.
BETAS = 0.8, 0.95
LARGE_BATCH = 2**16  # In tokens. For smaller batches, AdamW's betas depend on the batch size.
CONTINUING_LR, CONTINUING_WIDTH = 1e-4, 1024  # Wider models get less: 2.5e-5 at 7B parameters.

Section = TypeVar("Section")


def derive_shape(config: Config, text_bytes: int) -> Config:
    """Complete `model` and `data.seq_len`. The default width is the largest that the corpus has enough text for."""
    max_parameters = MAX_EPOCHS * text_bytes / BYTES_PER_TOKEN / TOKENS_PER_PARAMETER
    dim = config.model.dim or max(width for width, parameters in DEFAULT_SIZES.items() if parameters <= max_parameters)
    config = validated(replace(config, model=_fill(config.model, dim=dim)))
    model = _shape(config.model)
    seq_len = model.learned_positions or _by_width(dim, {0: 256, 384: 512, 512: 1024, 768: 2048, 2048: 4096})
    data = _fill(config.data, seq_len=seq_len)
    if model.positions == "learned":
        model = _fill(model, learned_positions=data.seq_len)
    return validated(replace(config, model=model, data=data))


def derive_recipe(config: Config, vocab_size: int, epoch_tokens: int, active_parameters: int) -> Config:
    """Complete the length, the batch and the learning rates, once the shape and the tokenizer are known."""
    train, seq_len = config.train, config.data.seq_len
    default_tokens = min(TOKENS_PER_PARAMETER * active_parameters, MAX_EPOCHS * epoch_tokens)
    if all(getattr(train, key) is None for key in LENGTH_KEYS):
        train = replace(train, tokens=default_tokens)
    tokens = train.tokens or (train.epochs * epoch_tokens if train.epochs else default_tokens)
    rows = 2 ** max(0, round(math.log2(4 * math.sqrt(tokens) / seq_len)))
    config = replace(
        config,
        train=_fill(train, batch_tokens=rows * seq_len),
        tokenizer=replace(config.tokenizer, vocab_size=vocab_size),
    )
    fill_optim = _continued_pretraining_optim if train.init_from else _pretraining_optim
    optim, steps = config.optim, total_steps(config, epoch_tokens)
    if optim.is_custom:
        optim = _scales_for_custom_optimizer(optim, fill_optim(OptimConfig("adamw"), config.model, steps))
    optim = fill_optim(optim, config.model, steps)
    return validated(replace(config, optim=_betas(optim, config)))


def total_steps(config: Config, epoch_tokens: int, steps_done: int = 0, tokens_done: int = 0) -> int:
    """The number of the run's last step. The steps already done may have had a different batch size."""
    train = config.train
    if train.steps:
        return train.steps
    tokens = train.tokens or (train.epochs or 0) * epoch_tokens
    return steps_done + max(0, math.ceil((tokens - tokens_done) / train.batch_tokens))


def _shape(model: ModelConfig) -> ModelConfig:
    dim = model.dim
    target_heads = max(1, dim // (model.head_dim or _by_width(dim, {0: 64, 768: 128})))
    kv_heads = model.kv_heads or 1
    valid_heads = [n for n in range(kv_heads, target_heads + 1, kv_heads) if model.head_dim or dim % (2 * n) == 0]
    heads = model.heads or max(valid_heads, default=kv_heads)
    multiple = _by_width(dim, {0: 32, 256: 128, 1024: 256})
    layers = model.layers or max(2, dim // 64)
    return _fill(
        _with_style(model, layers),
        layers=layers,
        encoder_layers=layers if model.objective == "span" else None,
        heads=heads,
        kv_heads=heads,
        head_dim=dim // heads,
        ffn_dim=multiple * math.ceil(8 * dim / 3 / multiple) if model.gated else 4 * dim,
        default_vocab_size=_by_width(dim, {0: 4096, 384: 8192, 512: 16384, 768: 32768}),
    )


def _with_style(model: ModelConfig, layers: int) -> ModelConfig:
    """Fill in the architecture settings that `model.style` stands for."""
    if model.style == "llama":
        model = replace(model, rope=_fill(model.rope, fraction=1.0))
        return _fill(model, attention_gate=False, value_embeddings=False, max_ngram=1)
    attention = "sliding" if model.window else "attention"
    return _fill(
        replace(model, rope=_fill(model.rope, fraction=0.5 if model.positions == "rope" else 1.0)),
        layer_types=["conv", attention] if layers > 1 else None,
        attention_gate=True,
        value_embeddings=True,
        max_ngram=2,
    )


def _pretraining_optim(optim: OptimConfig, model: ModelConfig, steps: int) -> OptimConfig:
    """Tuned at one width, and transferred by muP: Muon's learning rate is constant, and AdamW's falls as 1 / width."""
    mup_scale = min(1.0, TUNED_WIDTH / model.dim)
    muon = optim.name == "muon"
    lr = 0.035 if muon else 0.003 * mup_scale
    embedding_lr = 0.03 * mup_scale if model.tie_embeddings else 0.15
    if model.positions == "sinusoidal":  # Such a model scales its embeddings up.
        embedding_lr = min(embedding_lr, 0.15 / model.dim**0.5)
    return _fill(
        optim,
        lr=_rounded(lr * min(1.0, TUNED_STEPS / steps) ** 0.25),
        embedding_lr_scale=_rounded(embedding_lr / lr),
        head_lr_scale=_rounded(0.01 * mup_scale / lr),
        gain_lr_scale=_rounded(0.008 / lr),
        weight_decay=_rounded(0.05 * mup_scale) if muon else 0.1,
        warmup_steps=0 if muon else min(2000, steps // 20),
    )


def _continued_pretraining_optim(optim: OptimConfig, model: ModelConfig, steps: int) -> OptimConfig:
    """For trained weights with no optimizer state: a warmup, and one low learning rate for all parameters."""
    adamw_lr = CONTINUING_LR * min(1.0, CONTINUING_WIDTH / model.dim)
    # Muon's update has entries of about 1 / sqrt(dim), and AdamW's of about 0.2.
    lr = adamw_lr * model.dim**0.5 / 5 if optim.name == "muon" else adamw_lr
    scale = _rounded(adamw_lr / lr)
    return _fill(
        optim,
        lr=_rounded(lr),
        embedding_lr_scale=scale,
        head_lr_scale=scale,
        gain_lr_scale=scale,
        weight_decay=_rounded(0.1 * scale),
        warmup_steps=min(1000, math.ceil(steps / 10)),
    )


def _scales_for_custom_optimizer(optim: OptimConfig, baseline: OptimConfig) -> OptimConfig:
    """Set the scales so that the parameters outside the user's optimizer keep the AdamW baseline's learning rates.

    The scales are multiples of `optim.lr`, which for a user's optimizer may be far from the baseline's.
    """
    ratio = baseline.lr / optim.lr if optim.lr else 1
    return _fill(
        optim,
        embedding_lr_scale=baseline.embedding_lr_scale * ratio,
        head_lr_scale=baseline.head_lr_scale * ratio,
        gain_lr_scale=baseline.gain_lr_scale * ratio,
        weight_decay=0.0 if "weight_decay" in (optim.args or {}) else baseline.weight_decay * ratio,
    )


def _betas(optim: OptimConfig, config: Config) -> OptimConfig:
    """Most tokens are rare in a small batch, so their embeddings need a lower beta1 and a higher beta2."""
    model = config.model
    tuned = optim.name == "muon" and model.init == "recipe" and not (model.tie_embeddings or config.train.init_from)
    batch_fraction = min(1.0, config.train.batch_tokens / LARGE_BATCH) if tuned else 1.0
    return _fill(optim, beta1=_rounded(BETAS[0] * batch_fraction), beta2=_rounded(BETAS[1] ** max(0.1, batch_fraction)))


def _by_width(dim: int, values_from_width: dict[int, int]) -> int:
    return values_from_width[max(width for width in values_from_width if width <= dim)]


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


def _fill(section: Section, **values: Any) -> Section:
    unset = {name: value for name, value in values.items() if getattr(section, name) is None}
    return replace(section, **unset)  # type: ignore[type-var]
