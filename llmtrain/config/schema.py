"""Every setting, with its default. `docs/config.md` is generated from these declarations."""

from dataclasses import dataclass, field
from typing import Literal

from llmtrain.config.data import DataConfig, TokenizerConfig
from llmtrain.config.fields import CHANGEABLE, FIXED, OPERATIONAL, derived, setting

LENGTH_KEYS = ("steps", "tokens", "epochs")

AttentionName = Literal["auto", "flash3", "flash4", "flash2", "varlen", "blocked", "sdpa"]
Recomputation = Literal["none", "selective", "full"]


@dataclass(frozen=True)
class RopeConfig:
    base: float = setting(10_000.0, FIXED, "The base of the rotary frequencies.", gt=1)
    factor: float = setting(1.0, FIXED, "Llama 3 scaling: long wavelengths are stretched by this. 1 is off.", ge=1)
    original_context: int = setting(8192, FIXED, "Llama 3 scaling: the context before it was extended.", ge=1)
    low_freq_factor: float = setting(1.0, FIXED, "Fewer turns than this in that context: fully stretched.", gt=0)
    high_freq_factor: float = setting(4.0, FIXED, "More turns than this in that context: left alone.", gt=0)

    def problems(self) -> list[str]:
        if self.low_freq_factor >= self.high_freq_factor:
            return ["model.rope.low_freq_factor must be below model.rope.high_freq_factor."]
        return []


@dataclass(frozen=True)
class ModelConfig:
    dim: int = derived(FIXED, "The width. From 256 to 768, by the size of the corpus.", ge=1)
    layers: int = derived(FIXED, "The number of blocks. `dim / 64`, and at least 2.", ge=1)
    heads: int = derived(FIXED, "Query heads. Enough for a head size of 64, or 128 from a width of 768.", ge=1)
    kv_heads: int = derived(FIXED, "Key and value heads; 1 is multi-query attention. As many as `heads`.", ge=1)
    head_dim: int = derived(FIXED, "The size of a head. `dim / heads`.", ge=2)
    ffn_dim: int = derived(FIXED, "The width of the feed-forward layer. `8/3 dim`, rounded up.", ge=1)
    window: int | None = setting(None, FIXED, "A token sees this many tokens, itself included. Unset: all.", ge=1)
    qk_norm: bool = setting(True, FIXED, "RMSNorm on each head's queries and keys.")
    tie_embeddings: bool = setting(False, FIXED, "One matrix for the embedding and the output layer.")
    norm_eps: float = setting(1e-5, FIXED, "The epsilon of RMSNorm.", gt=0)
    rope: RopeConfig = field(default_factory=RopeConfig)
    default_vocab_size: int = derived(
        FIXED, "The size of the tokenizer to train if nothing else says. From 4,096 to 32,768, by width.", ge=1
    )
    attention: AttentionName = setting("auto", OPERATIONAL, "The backend. `auto`: the first to pass its probe.")

    def problems(self) -> list[str]:
        found = []
        if self.dim and self.heads and not self.head_dim and self.dim % self.heads:
            found.append(f"model.heads: {self.heads} does not divide model.dim={self.dim}. Or set model.head_dim.")
        elif (head_dim := self.head_dim or (self.dim and self.heads and self.dim // self.heads)) and head_dim % 2:
            found.append(f"model.head_dim: rotary positions need an even head size, not {head_dim}.")
        if self.heads and self.kv_heads and self.heads % self.kv_heads:
            found.append(f"model.kv_heads: {self.kv_heads} does not divide model.heads={self.heads}.")
        return found


@dataclass(frozen=True)
class TrainConfig:
    steps: int | None = setting(None, CHANGEABLE, "The length of the run in steps.", ge=1)
    tokens: int | None = setting(
        None, CHANGEABLE, "The length in tokens. With no length: 20 a parameter, but at most 4 epochs.", ge=1
    )
    epochs: float | None = setting(None, CHANGEABLE, "The length in passes over the corpus.", gt=0)
    batch_tokens: int = derived(CHANGEABLE, "Tokens a step over all ranks. About `4 sqrt(tokens)`.", ge=1)
    micro_batch_size: int | None = setting(None, OPERATIONAL, "Sequences a pass on one rank. Unset: what fits.", ge=1)
    precision: Literal["auto", "bf16", "fp32"] = setting(
        "auto", OPERATIONAL, "The compute type. `auto`: bf16 where the hardware is fast at it."
    )
    compile: Literal["auto"] | bool = setting(
        "auto", OPERATIONAL, "`auto`: compile if there is a compiler and the run is long enough to repay it."
    )
    stop_at: int | None = setting(None, OPERATIONAL, "Save and stop after this step; the schedule stays.", ge=1)

    def problems(self) -> list[str]:
        given = [f"train.{key}" for key in LENGTH_KEYS if getattr(self, key) is not None]
        return [f"{' and '.join(given)} each set the length of the run. Give one."] if len(given) > 1 else []


@dataclass(frozen=True)
class OptimConfig:
    name: Literal["muon", "adamw"] = setting("muon", FIXED, "What updates the blocks' matrices. AdamW does the rest.")
    lr: float = derived(CHANGEABLE, "The peak rate of the blocks' matrices. The other rates follow it.", ge=0)
    embedding_lr_scale: float = derived(CHANGEABLE, "The embedding's rate, as a multiple of `lr`.", ge=0)
    head_lr_scale: float = derived(CHANGEABLE, "The output layer's rate, as a multiple of `lr`.", ge=0)
    gain_lr_scale: float = derived(CHANGEABLE, "The norms' rate, as a multiple of `lr`.", ge=0)
    weight_decay: float = derived(CHANGEABLE, "Decoupled decay of the blocks' matrices.", ge=0)
    momentum: float = setting(0.95, CHANGEABLE, "Muon's Nesterov momentum, once warmed up.", ge=0, lt=1)
    beta1: float = setting(0.8, CHANGEABLE, "AdamW's first beta.", ge=0, lt=1)
    beta2: float = setting(0.95, CHANGEABLE, "AdamW's second beta.", ge=0, lt=1)
    clip: float | None = setting(1.0, CHANGEABLE, "The largest gradient norm. `null` turns clipping off.", gt=0)
    schedule: Literal["wsd", "cosine"] = setting("wsd", CHANGEABLE, "Warmup-stable-decay, or cosine.")
    warmup_steps: int = derived(CHANGEABLE, "Steps of linear warm-up. None for Muon, 5% of the run for AdamW.", ge=0)
    decay_fraction: float = setting(0.7, CHANGEABLE, "The share of the run over which `wsd` decays.", ge=0, le=1)
    final_lr_fraction: float = setting(0.0, CHANGEABLE, "Where the decay ends, as a share of the peak.", ge=0, le=1)


@dataclass(frozen=True)
class ParallelConfig:
    replicate: int = setting(1, OPERATIONAL, "Copies of the model (HSDP). The remaining ranks shard each.", ge=1)
    activation_checkpointing: Literal["auto", "none", "selective", "full"] = setting(
        "auto", OPERATIONAL, "What backward recomputes: `selective` the feed-forward layers, `full` whole blocks."
    )


@dataclass(frozen=True)
class CheckpointConfig:
    every: int | None = setting(None, OPERATIONAL, "Save every so many steps.", ge=1)
    minutes: float | None = setting(15.0, OPERATIONAL, "Save when this long has passed since the last save.", gt=0)
    keep: int = setting(3, OPERATIONAL, "How many of the newest checkpoints to keep.", ge=1)


@dataclass(frozen=True)
class EvalConfig:
    every: int | None = setting(
        None, OPERATIONAL, "Evaluate every so many steps. Unset: up to 10 times, for at most 2% of the time.", ge=1
    )
    tokens: int = setting(2**21, OPERATIONAL, "The most validation tokens to use from each source.", ge=1)
    sample_tokens: int = setting(128, OPERATIONAL, "The length of the sample printed at the end. 0 for none.", ge=0)


@dataclass(frozen=True)
class LogConfig:
    every: int = setting(10, OPERATIONAL, "Log every so many steps.", ge=1)


@dataclass(frozen=True)
class WandbConfig:
    project: str | None = setting(None, OPERATIONAL, "Naming a project turns uploading on.")
    entity: str | None = setting(None, OPERATIONAL, "The team or user that owns the project.")
    mode: Literal["online", "offline", "disabled"] | None = setting(
        None, OPERATIONAL, "Unset: `WANDB_MODE`, else online with a project and offline without."
    )


@dataclass(frozen=True)
class RunConfig:
    dir: str | None = setting(None, OPERATIONAL, "The run folder. Unset: under `runs/`, named from the settings.")
    seed: int = setting(0, FIXED, "Decides the initial weights and the order of the data.", ge=0)
    deterministic: bool = setting(False, OPERATIONAL, "Bit-equal results on a GPU, at some cost in speed.")


@dataclass(frozen=True)
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    log: LogConfig = field(default_factory=LogConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    run: RunConfig = field(default_factory=RunConfig)

    def problems(self) -> list[str]:
        batch, context = self.train.batch_tokens, self.data.seq_len
        if batch and context and batch % context:
            nearest = max(1, round(batch / context)) * context
            return [f"train.batch_tokens: {batch} is not a multiple of data.seq_len={context}. Try {nearest}."]
        return []
