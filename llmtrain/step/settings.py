"""How a step runs on this machine. These are the settings left on `auto`, once they are decided."""

from dataclasses import dataclass, field

import torch

from llmtrain.config.parallel import ActivationCheckpointing


@dataclass(frozen=True)
class AutoSettings:
    """A resume on the same layout repeats these, because any others would round differently."""

    layout: str
    attention: str
    recomputation: ActivationCheckpointing  # Checkpoints store it under this name.
    micro_batch_size: int
    memory: int | None = field(default=None, kw_only=True, compare=False)  # Bytes that were free on a rank.


@dataclass(frozen=True)
class RuntimeSettings(AutoSettings):
    dtype: torch.dtype
    compile: bool
    accumulation_steps: int
    cuda_graphs: bool

    def to_save(self) -> AutoSettings:
        return AutoSettings(self.layout, self.attention, self.recomputation, self.micro_batch_size, memory=self.memory)
