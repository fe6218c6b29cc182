import weakref

import torch.distributed as dist

from llmtrain.runtime.world import connect
from tests.helpers import CPU


def test_the_control_group_is_freed_even_if_the_world_is_still_referenced():
    """Its threads could otherwise abort the process while Python exits."""
    with connect(dist.HashStore(), 0, 1, CPU.device) as world:
        world.any(False)
        control = weakref.ref(world.control)
    assert control() is None
