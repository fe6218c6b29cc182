"""The attention backends in order of preference, with their requirements."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from llmtrain.config.model import ModelConfig
from llmtrain.kernels.attention import blocked, flash, sdpa
from llmtrain.kernels.attention.interface import Attend


@dataclass(frozen=True)
class Backend:
    load: Callable[[], Attend]
    devices: tuple[str, ...] = ("cuda",)
    # Supported major compute capabilities. Set only for fused backends, which run all documents in one kernel.
    fused_on: range | None = None
    install: str | None = None  # Installation instructions.
    dropout: bool = False

    def why_unsupported(self, device: torch.device, dtype: torch.dtype, model: ModelConfig) -> str | None:
        """Check the backend's requirements without running it. Return the first that fails, or None."""
        if device.type not in self.devices:
            return f"does not run on {device.type}"
        if model.attention_dropout and not self.dropout:
            return "has no dropout"
        if self.fused_on is None:
            return None
        if torch.cuda.get_device_capability(device)[0] not in self.fused_on:
            return "does not support this GPU"
        if dtype == torch.float32:
            return "does not compute in fp32"
        if model.head_dim % 8 or model.head_dim > 256:
            return "needs a head size that is a multiple of 8, up to 256"
        return None


def _flash4() -> Attend:
    from llmtrain.kernels.attention.flash4 import attend

    return attend


HOPPER, HOPPER_OR_NEWER, AMPERE_OR_NEWER = range(9, 10), range(9, 100), range(8, 100)

BACKENDS = {
    "flash3": Backend(flash.flash3, fused_on=HOPPER, install="build the hopper/ folder of flash-attention"),
    "flash4": Backend(_flash4, fused_on=HOPPER_OR_NEWER, install="pip install --pre flash-attn-4"),
    "flash2": Backend(
        flash.flash2, fused_on=AMPERE_OR_NEWER, install="pip install --no-build-isolation flash-attn", dropout=True
    ),
    "varlen": Backend(flash.varlen, fused_on=AMPERE_OR_NEWER),
    "blocked": Backend(lambda: blocked.attend, devices=("cpu",)),
    "sdpa": Backend(lambda: torch.compiler.disable(sdpa.attend), devices=("cuda", "cpu"), dropout=True),
}
