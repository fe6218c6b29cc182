"""A rough model of a step's time, which is used only to rank parallel layouts."""

import math

from llmtrain.config.parallel import ActivationCheckpointing, ZeroStage, layout_of
from llmtrain.config.schema import Config
from llmtrain.memory.auto_batch import rows_per_rank
from llmtrain.model.size import size_of

DEFAULT_GPUS_PER_NODE = 8
HOST_BYTES_PER_SECOND = 25e9
MATMUL_OVERHEAD_TOKENS = 256  # A matmul takes about as long as if it had this many more tokens.
BLOCK_LAUNCH_SECONDS = 5e-4
OVERLAP_COST = 0.1  # Communication that overlaps with compute still adds this fraction of its time.
FULL_CHECKPOINTING_COST = 0.3  # The fraction of all FLOPs that is repeated.
SELECTIVE_CHECKPOINTING_COST = 1 / 6  # The fraction of the linear layers' FLOPs that is repeated.


def flops_per_token(config: Config) -> float:
    """FLOPs per token for documents that fill the context. Shorter documents cost less."""
    return size_of(config).flops([config.data.seq_len]) / config.data.seq_len


def flops_per_second(config: Config) -> float:
    """FLOP/s per GPU, at the assumed `plan.mfu`."""
    return config.plan.mfu * 1e12 * config.plan.gpu_spec.tflops


def gpus_per_node(config: Config, gpus: int) -> int:
    """GPUs per node: from the Slurm settings if they request `gpus` GPUs, else the largest size that divides `gpus`."""
    slurm = config.slurm
    if gpus == slurm.ranks:
        return gpus // slurm.nodes
    largest = slurm.gpus_per_node if slurm.gpus_per_node > 1 else DEFAULT_GPUS_PER_NODE
    return max(count for count in range(1, largest + 1) if gpus % count == 0)


def step_seconds(
    config: Config, gpus: int, mode: ActivationCheckpointing, size: int, zero_stage: ZeroStage = 3
) -> float:
    """Estimate a step's time. FSDP communication overlaps with compute; tensor and context parallelism do not."""
    model, layout = config.model, layout_of(config.parallel, gpus)
    node_gpus = gpus_per_node(config, gpus)
    link, network = 1e9 * config.plan.gpu_spec.link_gb_s, 1e9 * config.plan.network_gb_s

    def ring(volume: float, ranks: int, stride: int) -> float:
        """Seconds for an all-gather or reduce-scatter among ranks that are `stride` apart.

        Ranks on the same node pool their network bandwidth.
        """
        same_node = max(1, node_gpus // stride)
        return volume * (ranks - 1) / ranks / (link if ranks <= same_node else min(link, same_node * network))

    def all_to_all(volume: float, ranks: int, stride: int) -> float:
        same_node = min(ranks, max(1, node_gpus // stride))
        return volume * ((same_node - 1) / link + (ranks - same_node) / network) / ranks

    tokens = size * config.data.seq_len / layout.group
    matmuls = (tokens + MATMUL_OVERHEAD_TOKENS) * flops_per_token(config) / flops_per_second(config)
    # Each block, in both passes, all-gathers and reduce-scatters the hidden states twice (tensor parallelism), and
    # exchanges q, k, v and attention's output (context parallelism).
    tensor = ring(16 * tokens * layout.tensor * model.dim, layout.tensor, 1)
    context = all_to_all(8 * tokens * (model.heads + model.kv_heads) * model.head_dim, layout.context, layout.tensor)
    linear_fraction = size_of(config).flops_per_token / flops_per_token(config)
    repeated = {"none": 0, "selective": SELECTIVE_CHECKPOINTING_COST * linear_fraction, "full": FULL_CHECKPOINTING_COST}
    compute = (1 + repeated[mode]) * (matmuls + model.depth * (BLOCK_LAUNCH_SECONDS + tensor + context))

    parameters, replica_gpus = size_of(config).parameters, gpus // layout.replicate

    def micro_batch(gathers: int, reductions: int) -> float:
        """Seconds for one micro-batch. Weights are gathered in bf16; gradients and offloaded tensors are fp32."""
        volume = (2 * gathers + 4 * reductions) * parameters / layout.tensor
        sharding = ring(volume, layout.shard * layout.context, layout.tensor)
        offloaded = 4 * (gathers + reductions) * parameters / replica_gpus * config.parallel.offload
        times = compute, sharding, offloaded / HOST_BYTES_PER_SECOND
        return max(times) + OVERLAP_COST * (sum(times) - max(times))

    # (all-gathers, reduce-scatters) for the first micro-batch of a step, and for each further micro-batch.
    first, further = {1: ((1, 1), (0, 0)), 2: ((1, 1), (0, 1)), 3: ((2, 1), (2, 1))}[zero_stage]
    replicas = ring(8 * parameters / replica_gpus, layout.replicate, replica_gpus)
    return micro_batch(*first) + (math.ceil(rows_per_rank(config, gpus) / size) - 1) * micro_batch(*further) + replicas
