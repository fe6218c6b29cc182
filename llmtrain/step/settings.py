"""The runtime settings: the values chosen on this machine for the settings left on `auto`."""

from dataclasses import dataclass, field, fields

import torch

from llmtrain.config.parallel import ActivationCheckpointing, ZeroStage


@dataclass(frozen=True)
class AutoSettings:
    """The choices that a checkpoint stores. A resume on the same layout reuses them, so that it rounds identically."""

    layout: str
    attention: str
    recomputation: ActivationCheckpointing  # Checkpoints store it under this name.
    micro_batch_size: int
    zero_stage: ZeroStage = field(default=3, kw_only=True)  # A checkpoint that lacks it was trained with 3.
    memory: int | None = field(default=None, kw_only=True, compare=False)  # Free bytes per rank.
    peak: int | None = field(default=None, kw_only=True, compare=False)  # A step's estimated peak bytes.


@dataclass(frozen=True)
class RuntimeSettings(AutoSettings):
    dtype: torch.dtype
    compile: bool
    accumulation_steps: int
    cuda_graphs: bool

    def to_save(self) -> AutoSettings:
        return AutoSettings(**{each.name: getattr(self, each.name) for each in fields(AutoSettings)})
