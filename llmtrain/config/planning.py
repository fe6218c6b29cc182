"""The settings of `llmtrain plan`, and the GPUs that it knows."""

from dataclasses import dataclass, replace

from llmtrain.config.fields import OPERATIONAL, setting
from llmtrain.errors import suggest


@dataclass(frozen=True)
class Gpu:
    """A GPU's specifications, from the manufacturer's data sheet. Variants of one chip differ widely."""

    name: str  # Exactly as the driver reports it.
    memory_gib: float  # Roughly what is available to a program.
    tflops: float  # Dense bf16.
    link_gb_s: float  # Bandwidth to the other GPUs of the node, in each direction.
    fp8: bool = True


GPUS = {
    "a100-40gb": Gpu("NVIDIA A100-SXM4-40GB", 39, 312, 300, fp8=False),
    "a100": Gpu("NVIDIA A100-SXM4-80GB", 79, 312, 300, fp8=False),
    "a100-pcie-40gb": Gpu("NVIDIA A100-PCIE-40GB", 39, 312, 32, fp8=False),
    "a100-pcie": Gpu("NVIDIA A100 80GB PCIe", 79, 312, 32, fp8=False),
    "l4": Gpu("NVIDIA L4", 22, 121, 32),
    "l40s": Gpu("NVIDIA L40S", 44, 362, 32),
    "h100": Gpu("NVIDIA H100 80GB HBM3", 79, 989, 450),
    "h100-nvl": Gpu("NVIDIA H100 NVL", 93, 835, 64),
    "h100-pcie": Gpu("NVIDIA H100 PCIe", 79, 756, 64),
    "h200": Gpu("NVIDIA H200", 139, 989, 450),
    "h200-nvl": Gpu("NVIDIA H200 NVL", 139, 835, 64),
    "b200": Gpu("NVIDIA B200", 178, 2250, 900),
}


@dataclass(frozen=True)
class PlanConfig:
    gpu: str = setting("h100", OPERATIONAL, f"The GPU to plan for: {', '.join(GPUS)}.")
    gpus: int | None = setting(None, OPERATIONAL, "The number of GPUs. Unset: as many as `slurm` requests.", ge=1)
    mfu: float = setting(0.4, OPERATIONAL, "The MFU assumed for the time estimate.", gt=0, le=1)
    tflops: float | None = setting(None, OPERATIONAL, "Overrides the GPU's peak dense bf16 TFLOP/s.", gt=0)
    network_gb_s: float = setting(25.0, OPERATIONAL, "Bandwidth between nodes, in GB/s per GPU.", gt=0)
    memory_gib: float | None = setting(
        None,
        OPERATIONAL,
        "Memory per rank. In `plan` it overrides the GPU's memory, and in `train` it limits the automatic micro-batch.",
        gt=0,
    )

    @property
    def gpu_spec(self) -> Gpu:
        """The GPU's specifications, with the user's overrides. A GPU that is not listed is assumed to use PCIe."""
        listed = GPUS.get(self.gpu.lower(), Gpu(self.gpu, 0, 0, 32))
        return replace(listed, memory_gib=self.memory_gib or listed.memory_gib, tflops=self.tflops or listed.tflops)

    def problems(self) -> list[str]:
        if self.gpu_spec.memory_gib and self.gpu_spec.tflops:
            return []
        return [
            f"plan.gpu: there is no GPU {self.gpu}.{suggest(self.gpu.lower(), GPUS)} There are: {', '.join(GPUS)}. "
            "For any other GPU, also set plan.memory_gib and plan.tflops."
        ]
