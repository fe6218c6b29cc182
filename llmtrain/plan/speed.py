"""How long a step takes under a layout. It is rough, and serves only to put layouts in order."""

import math

from llmtrain.config.parallel import ActivationCheckpointing, layout_of
from llmtrain.config.schema import Config
from llmtrain.memory.auto_batch import rows_per_group
from llmtrain.model.size import size_of

USUAL_NODE = 8
HOST_BYTES_S = 25e9
TOKENS_TO_FILL = 256  # A matrix product takes about as long as if it had this many more.
BLOCK_SECONDS = 5e-4  # To launch a block's kernels.
UNHIDDEN = 0.1  # Of traffic that runs beside arithmetic, the share that slows it all the same.


def flops_a_token(config: Config) -> float:
    """With documents that fill the context. Shorter ones cost less."""
    return size_of(config).flops([config.data.seq_len]) / config.data.seq_len


def flops_a_second(config: Config) -> float:
    """Of one card, at the stated MFU."""
    return config.plan.mfu * 1e12 * config.plan.card.tflops


def gpus_a_node(config: Config, gpus: int) -> int:
    """As Slurm is asked, if that is for as many. Otherwise in equal nodes, as full as can be."""
    slurm = config.slurm
    if gpus == slurm.ranks:
        return gpus // slurm.nodes
    most = slurm.gpus_per_node if slurm.gpus_per_node > 1 else USUAL_NODE
    return max(count for count in range(1, most + 1) if gpus % count == 0)


def step_seconds(config: Config, gpus: int, recomputation: ActivationCheckpointing, size: int) -> float:
    """Sharding's traffic hides behind arithmetic. That of the other axes adds to it."""
    model, layout = config.model, layout_of(config.parallel, gpus)
    node = gpus_a_node(config, gpus)
    link, network = 1e9 * config.plan.card.link_gb_s, 1e9 * config.plan.network_gb_s

    def ring(volume: float, ranks: int, stride: int) -> float:
        """Seconds to gather or scatter among `ranks` that are `stride` apart. A node's members pool their network."""
        near = max(1, node // stride)
        return volume * (ranks - 1) / ranks / (link if ranks <= near else min(link, near * network))

    def all_to_all(volume: float, ranks: int, stride: int) -> float:
        near = min(ranks, max(1, node // stride))
        return volume * ((near - 1) / link + (ranks - near) / network) / ranks

    tokens = size * config.data.seq_len / layout.group
    arithmetic = (tokens + TOKENS_TO_FILL) * flops_a_token(config) / flops_a_second(config)
    # In each block, forward and backward: two gathers and two scatters of the stream; q, k, v and the result traded.
    tensor = ring(16 * tokens * layout.tensor * model.dim, layout.tensor, 1)
    context = all_to_all(8 * tokens * (model.heads + model.kv_heads) * model.head_dim, layout.context, layout.tensor)
    busy = (1 + _repeated(config, recomputation)) * (arithmetic + model.depth * (BLOCK_SECONDS + tensor + context))

    # A pass gathers the weights twice in bf16, and scatters the gradients in fp32.
    parameters, a_replica = size_of(config).parameters, gpus // layout.replicate
    sharding = ring(8 * parameters / layout.tensor, layout.shard * layout.context, layout.tensor)
    offloading = 12 * parameters / a_replica / HOST_BYTES_S * config.parallel.offload
    replicas = ring(8 * parameters / a_replica, layout.replicate, a_replica)
    longest = max(busy, sharding, offloading)
    a_pass = longest + UNHIDDEN * (busy + sharding + offloading - longest)
    return math.ceil(rows_per_group(config, gpus) / size) * a_pass + replicas


def _repeated(config: Config, recomputation: ActivationCheckpointing) -> float:
    """The share of the arithmetic that is done twice. Backward has no need of a feed-forward layer's result."""
    model = config.model
    experts = model.experts.top_k if model.experts.count else 1
    widening = 2 * model.depth * experts * (1 + model.gated) * model.dim * model.ffn_dim
    return {"none": 0, "selective": widening / flops_a_token(config), "full": 0.3}[recomputation]
