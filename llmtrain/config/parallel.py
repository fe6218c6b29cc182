"""The settings for parallelism and for saving memory, and the parallel layouts that they describe."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from llmtrain.config.fields import CHANGEABLE, OPERATIONAL, setting
from llmtrain.config.model import ModelConfig
from llmtrain.errors import UserError

ActivationCheckpointing = Literal["none", "selective", "full"]
ZeroStage = Literal[1, 2, 3]

SUGGESTIONS = 3


@dataclass(frozen=True)
class ParallelConfig:
    replicate: int = setting(
        1, OPERATIONAL, "The number of model replicas (HSDP). Each is sharded across its ranks.", ge=1
    )
    tensor: int = setting(1, OPERATIONAL, "The tensor parallel degree. It must divide `model.kv_heads`.", ge=1)
    context: int = setting(1, OPERATIONAL, "The context parallel degree. It must divide `model.heads / tensor`.", ge=1)
    activation_checkpointing: Literal["auto", "none", "selective", "full"] = setting(
        "auto", OPERATIONAL, "`selective` recomputes the feed-forward layers, and `full` recomputes entire blocks."
    )
    zero_stage: Literal["auto", 1, 2, 3] = setting(
        "auto",
        OPERATIONAL,
        "3 all-gathers weights and reduces gradients in every micro-batch. 2 keeps the weights gathered for a step. "
        "1 also reduces gradients only once per step. `auto`: the lowest that fits in memory.",
    )
    offload: bool = setting(False, OPERATIONAL, "Keep weights, gradients and optimizer state in CPU memory.")
    fp8: bool = setting(False, CHANGEABLE, "Run the blocks' matmuls in FP8. A CPU emulates it.")
    fp8_scaling: Literal["rowwise", "tensorwise"] = setting(
        "rowwise", CHANGEABLE, "One FP8 scale per row, or one per matrix, which is faster but less precise."
    )


@dataclass(frozen=True)
class Layout:
    """The size of each mesh axis, outermost first. Inner axes communicate more, so their ranks are adjacent."""

    replicate: int = 1
    shard: int = 1
    context: int = 1
    tensor: int = 1

    @property
    def ranks(self) -> int:
        return self.data_ranks * self.group

    @property
    def group(self) -> int:
        """The number of ranks that read the same rows, and split the work on them."""
        return self.context * self.tensor

    @property
    def data_ranks(self) -> int:
        """The data-parallel degree: a step's rows are split into this many parts."""
        return self.replicate * self.shard

    def data_rank(self, rank: int) -> int:
        return rank // self.group

    def overrides(self) -> list[str]:
        return [f"parallel.{axis}={getattr(self, axis)}" for axis in ("replicate", "tensor", "context")]

    def applied_to(self, parallel: ParallelConfig) -> ParallelConfig:
        return replace(parallel, replicate=self.replicate, context=self.context, tensor=self.tensor)

    def __str__(self) -> str:
        sizes = {"replicas": self.replicate, "shards": self.shard, "context": self.context, "tensor": self.tensor}
        return " x ".join(f"{size} {axis}" for axis, size in sizes.items() if size > 1) or "1 rank"


def layout_of(parallel: ParallelConfig, ranks: int, model: ModelConfig | None = None) -> Layout:
    """The layout that the settings ask for. It is checked against the settings of `model` that are already known."""
    model = model or ModelConfig()
    degrees = {"replicate": parallel.replicate, "tensor": parallel.tensor, "context": parallel.context}
    shard, remainder = divmod(ranks, math.prod(degrees.values()))
    asked = Layout(shard=shard, **degrees)
    problems = _problems(asked, model)
    if remainder:
        launch = f"torchrun --nproc-per-node {math.prod(degrees.values())} -m llmtrain train ..."
        too_few = f"does not divide {ranks} ranks." if ranks > 1 else f"needs several ranks, as from `{launch}`."
        problems.insert(0, f"{_product(**degrees)} {too_few}")
    if not problems:
        return asked

    def distance(layout: Layout) -> float:
        return sum(abs(math.log(getattr(layout, axis) / size)) for axis, size in degrees.items())

    nearest = sorted(valid_layouts(model, ranks), key=distance)[:SUGGESTIONS]
    lines = [f"{' '.join(layout.overrides())}  ({layout})" for layout in nearest]
    raise UserError("\n  ".join([f"{' '.join(problems)} The nearest valid layouts:", *lines]))


def valid_layouts(model: ModelConfig, ranks: int) -> list[Layout]:
    """Every layout of this model on this many ranks, starting with plain FSDP."""
    layouts = (
        Layout(replicate, ranks // (tensor * context * replicate), context, tensor)
        for tensor in _divisors(ranks)
        for context in _divisors(ranks // tensor)
        for replicate in _divisors(ranks // (tensor * context))
    )
    return [layout for layout in layouts if not _problems(layout, model)]


def _problems(layout: Layout, model: ModelConfig) -> list[str]:
    tensor, context = layout.tensor, layout.context
    if layout.group > 1 and (model.experts.count or model.objective == "span"):
        what = "experts (model.experts.count)" if model.experts.count else "an encoder-decoder (model.objective=span)"
        return [f"parallel.{'tensor' if tensor > 1 else 'context'} cannot split {what}."]
    if model.kv_heads and model.kv_heads % tensor:
        return [f"parallel.tensor={tensor} does not divide model.kv_heads={model.kv_heads}."]
    if model.heads and model.heads % (tensor * context):
        return [f"{_product(tensor=tensor, context=context)} does not divide model.heads={model.heads}."]
    return []


def _product(**sizes: int) -> str:
    return " x ".join(f"parallel.{axis}={size}" for axis, size in sizes.items() if size > 1)


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
