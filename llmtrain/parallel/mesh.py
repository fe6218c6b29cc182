"""The device mesh: the process groups of a parallel layout."""

from dataclasses import dataclass

import numpy as np
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from llmtrain.config.parallel import Layout, ParallelConfig, layout_of
from llmtrain.runtime.world import World


@dataclass(frozen=True)
class Mesh:
    """This rank's group on each axis. An axis of size 1 is None, so that no communicator is created for it."""

    layout: Layout
    data: DeviceMesh  # FSDP's mesh: `shard`, or (`replicate`, `shard`) if there are replicas.
    replicate: DeviceMesh | None
    shard: DeviceMesh  # Includes the context-parallel ranks, because they shard the weights too.
    context: DeviceMesh | None
    tensor: DeviceMesh | None
    replica: DeviceMesh  # All the ranks that together hold one copy of the model.


def make_mesh(parallel: ParallelConfig, world: World) -> Mesh | None:
    """Create the process groups. Return None for a single process, unless it uses CPU offload, which needs FSDP."""
    layout, device = layout_of(parallel, world.size), world.device.type
    if world.control is None:
        if not parallel.offload:
            return None
        if not dist.is_initialized():
            backend = dist.get_default_backend_for_device(device)
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    sizes = {"replicate": layout.replicate, "shard": layout.shard * layout.context, "tensor": layout.tensor}
    sizes = {name: size for name, size in sizes.items() if size > 1 or name == "shard"}
    grid = init_device_mesh(device, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    ranks = np.arange(world.size).reshape(-1, layout.context, layout.tensor)

    def groups(members: np.ndarray) -> DeviceMesh:
        return DeviceMesh.from_group(dist.new_subgroups_by_enumeration(members.tolist())[0], device)

    return Mesh(
        layout,
        data=grid["replicate", "shard"] if layout.replicate > 1 else grid["shard"],
        replicate=grid["replicate"] if layout.replicate > 1 else None,
        shard=grid["shard"],
        context=groups(ranks.swapaxes(1, 2).reshape(-1, layout.context)) if layout.context > 1 else None,
        tensor=grid["tensor"] if layout.tensor > 1 else None,
        replica=groups(ranks.reshape(layout.replicate, -1)) if layout.tensor > 1 else grid["shard"],
    )
