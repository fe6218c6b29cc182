"""`Config`, and its sections for training itself. `docs/config.md` is generated from these declarations."""

from dataclasses import InitVar, dataclass, field
from typing import Any, Literal

from llmtrain.config.data import DataConfig
from llmtrain.config.fields import CHANGEABLE, FIXED, OPERATIONAL, derived, setting, walk
from llmtrain.config.launching import JobConfig, SlurmConfig
from llmtrain.config.model import ModelConfig
from llmtrain.config.monitoring import EvalConfig, LogConfig, ProfileConfig, WandbConfig
from llmtrain.config.parallel import ParallelConfig
from llmtrain.config.planning import PlanConfig
from llmtrain.config.saving import CheckpointConfig
from llmtrain.config.tokenizer import TokenizerConfig

LENGTH_KEYS = ("steps", "tokens", "epochs")
MIN_SPAN_CONTEXT = 8
BUILT_IN_OPTIMIZERS = ("muon", "adamw")


@dataclass(frozen=True)
class TrainConfig:
    steps: int | None = setting(None, CHANGEABLE, "The length of the run in steps.", ge=1)
    tokens: int | None = setting(
        None, CHANGEABLE, "The length in tokens. If no length is set: 20 per parameter, but at most 4 epochs.", ge=1
    )
    epochs: float | None = setting(None, CHANGEABLE, "The length in epochs.", gt=0, le=1e9)
    batch_tokens: int = derived(
        CHANGEABLE, "The global batch size in tokens. Default: about `4 sqrt(tokens)`.", ge=1, le=2**32
    )
    micro_batch_size: int | None = setting(
        None, OPERATIONAL, "Sequences per micro-batch on each rank. Unset: the most that fit in memory.", ge=1
    )
    precision: Literal["auto", "bf16", "fp32"] = setting(
        "auto", CHANGEABLE, "The compute dtype. `auto`: bf16 if the hardware has fast bf16."
    )
    compile: Literal["auto"] | bool = setting(
        "auto",
        OPERATIONAL,
        "Use `torch.compile`. `auto`: if there is a compiler and the run is long enough to benefit.",
    )
    cuda_graphs: bool = setting(True, OPERATIONAL, "Use CUDA graphs for a small model on one GPU, where possible.")
    stop_at: int | None = setting(
        None, OPERATIONAL, "Save and stop after this step, without changing the learning rate schedule.", ge=1
    )
    losses: dict[str, float] | None = setting(
        None,
        CHANGEABLE,
        "Auxiliary losses and their weights. `train.losses.z=1e-4` adds z-loss. Plug-ins can add others.",
        ge=0,
        le=1e6,
    )
    init_from: str | None = setting(None, FIXED, "Start from this model's weights, shape and tokenizer.")
    branch_from: str | None = setting(None, FIXED, "Start from the full training state of this checkpoint or run.")

    def problems(self) -> list[str]:
        if "balance" in (self.losses or {}):
            return ["train.losses.balance: set the load-balancing loss's weight with model.experts.balance."]
        if self.init_from and self.branch_from:
            return ["train.init_from and train.branch_from both set the starting point. Give only one."]
        given = [f"train.{key}" for key in LENGTH_KEYS if getattr(self, key) is not None]
        return [f"{' and '.join(given)} each set the length of the run. Give only one."] if len(given) > 1 else []


@dataclass(frozen=True)
class OptimConfig:
    name: str = setting(
        "muon",
        FIXED,
        "The optimizer for the blocks' matrices: `muon`, `adamw`, a registered name, or the import path of a "
        "`torch.optim.Optimizer`. Other parameters use AdamW.",
    )
    args: dict[str, Any] | None = setting(None, FIXED, "Keyword arguments for a registered or imported optimizer.")
    lr: float = derived(
        CHANGEABLE,
        "The peak learning rate of the blocks' matrices. The other learning rates scale with it.",
        ge=0,
        le=1e6,
    )
    embedding_lr_scale: float = derived(
        CHANGEABLE, "The embedding's learning rate, as a multiple of `lr`.", ge=0, le=1e9
    )
    head_lr_scale: float = derived(CHANGEABLE, "The output layer's learning rate, as a multiple of `lr`.", ge=0, le=1e9)
    gain_lr_scale: float = derived(
        CHANGEABLE, "The learning rate of norms and biases, as a multiple of `lr`.", ge=0, le=1e9
    )
    weight_decay: float = derived(CHANGEABLE, "Decoupled weight decay on the blocks' matrices.", ge=0, le=1e6)
    momentum: float = setting(0.95, CHANGEABLE, "Muon's Nesterov momentum, after its warm-up.", ge=0, lt=1)
    beta1: float = derived(CHANGEABLE, "AdamW's beta1. Default: 0.8, or less with Muon and a small batch.", ge=0, lt=1)
    beta2: float = derived(CHANGEABLE, "AdamW's beta2. Default: 0.95, or more with Muon and a small batch.", ge=0, lt=1)
    clip: float | None = setting(1.0, CHANGEABLE, "Clip the gradient norm to this. `null` turns clipping off.", gt=0)
    schedule: Literal["wsd", "cosine"] = setting(
        "wsd", CHANGEABLE, "The learning rate schedule: warmup-stable-decay or cosine."
    )
    warmup_steps: int = derived(
        CHANGEABLE, "Steps of linear warm-up. Default: 0 for Muon; 5% of the run, up to 2,000, for AdamW.", ge=0
    )
    decay_fraction: float = setting(0.7, CHANGEABLE, "The fraction of the run over which `wsd` decays.", ge=0, le=1)
    final_lr_fraction: float = setting(
        0.0, CHANGEABLE, "The final learning rate, as a fraction of the peak.", ge=0, le=1
    )

    @property
    def is_custom(self) -> bool:
        return self.name not in BUILT_IN_OPTIMIZERS

    def problems(self) -> list[str]:
        if self.args and not self.is_custom:
            return [f"optim.args: {self.name} takes none. Use settings such as optim.beta1, or set optim.args=null."]
        return ["optim.args.lr: set optim.lr instead, so the schedule applies."] if "lr" in (self.args or {}) else []


@dataclass(frozen=True)
class GuardConfig:
    enabled: bool = setting(True, CHANGEABLE, "Skip steps with a bad gradient, and roll back damaged weights.")
    loss_rise: float = setting(
        0.25, CHANGEABLE, "Check the weights when the median loss rises by this fraction.", gt=0, le=1e6
    )
    grad_norm_factor: float = setting(
        5.0,
        CHANGEABLE,
        "Skip a step if its loss is normal but its gradient norm is this many times the peak.",
        gt=1,
        le=1e6,
    )
    rollbacks: int = setting(3, CHANGEABLE, "How many rollbacks to try for one divergence before giving up.", ge=0)


@dataclass(frozen=True)
class RunConfig:
    dir: str | None = setting(None, OPERATIONAL, "The run folder. Unset: under `runs/`, named from the settings.")
    seed: int = setting(0, FIXED, "The seed for the initialisation and the data order.", ge=0)
    deterministic: bool = setting(
        False, OPERATIONAL, "Bit-for-bit reproducible results on a GPU, at some cost in speed."
    )
    plugins: str | list[str] | None = setting(
        None, OPERATIONAL, "Python files or modules to import first. A run never imports them by itself."
    )
    callbacks: str | list[str] | None = setting(None, OPERATIONAL, "Registered callbacks to run, by name.")


@dataclass(frozen=True)
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    guard: GuardConfig = field(default_factory=GuardConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    log: LogConfig = field(default_factory=LogConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    profile: ProfileConfig = field(default_factory=ProfileConfig)
    run: RunConfig = field(default_factory=RunConfig)
    job: JobConfig = field(default_factory=JobConfig)
    slurm: SlurmConfig = field(default_factory=SlurmConfig)
    plan: PlanConfig = field(default_factory=PlanConfig)
    given: InitVar[frozenset[str] | None] = None  # Not a setting: see `given_keys`.

    def __post_init__(self, given: frozenset[str] | None) -> None:
        # Stored as an attribute and not as a field, so that `replace` copies it but `asdict` and `==` ignore it.
        vars(self)["given"] = given

    def given_keys(self) -> frozenset[str]:
        """The keys that the user set. If they were not recorded in `given`, the keys that differ from the defaults."""
        changed = (key for key, declared, value in walk(self) if value != declared.default)
        return frozenset(changed if vars(self)["given"] is None else vars(self)["given"])

    @property
    def loss_weights(self) -> dict[str, float]:
        balance = {"balance": self.model.experts.balance} if self.model.experts.count else {}
        return balance | (self.train.losses or {})

    def problems(self) -> list[str]:
        batch, context, found = self.train.batch_tokens, self.data.seq_len, []
        if batch and context and batch % context:
            nearest = max(1, round(batch / context)) * context
            found.append(f"train.batch_tokens: {batch} is not a multiple of data.seq_len={context}. Try {nearest}.")
        if context and (learned := self.model.position_rows) and context > learned:
            found.append(f"data.seq_len: {context} is more than model.learned_positions={learned}. Change one of them.")
        if context and self.model.objective == "span" and context < MIN_SPAN_CONTEXT:
            found.append(f"data.seq_len: span corruption needs at least {MIN_SPAN_CONTEXT}, not {context}.")
        return found
