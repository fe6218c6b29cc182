"""Detect non-elementwise ops in an optimizer. On a shard of a tensor, such an op would give a wrong result."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from llmtrain.errors import UserError

COLLECTIVES = ("c10d", "_c10d_functional")
# Non-elementwise ops, in addition to those that torch tags as reductions or as random.
NON_ELEMENTWISE_OPS = re.compile(
    r"_?linalg_.*|_fft_.*|cum.*|_foreach_(norm|max|powsum|mm)|(add|b|badd|addb)?mm_?|(add)?mv_?|v?dot|trace|dist|equal"
    r"|sort|topk|kthvalue|(nan)?median|histc|_(log_)?softmax|renorm_?|roll|flip|convolution|native_layer_norm"
)


class MixingDetector(TorchDispatchMode):
    """Calls `on_mixing` with the name of each non-elementwise op that runs on a non-scalar tensor."""

    def __init__(self, on_mixing: Callable[[str], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.on_mixing = on_mixing

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_non_elementwise(operator) and any(torch.is_tensor(arg) and arg.ndim for arg in tree_leaves(args)):
            self.on_mixing(operator._schema.name)
        return operator(*args, **(kwargs or {}))


@cache
def _is_non_elementwise(operator: Any) -> bool:
    tagged = {torch.Tag.reduction, torch.Tag.nondeterministic_seeded}.intersection(operator.tags)
    return bool(tagged or operator.namespace in COLLECTIVES or NON_ELEMENTWISE_OPS.fullmatch(operator._opname))


def needs_unsharded_matrices(name: str, reason: str, ranks: int) -> UserError:
    return UserError(
        f"optim.name: {name} needs unsharded matrices ({reason}), and this layout shards them. "
        f"Set parallel.replicate={ranks}, with no tensor or context parallelism, or train on one rank."
    )
