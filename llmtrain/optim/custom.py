"""Any `torch.optim.Optimizer`, run on this rank's shards as plain tensors."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from llmtrain.config.plugins import optimizer_class
from llmtrain.config.schema import OptimConfig
from llmtrain.errors import UserError
from llmtrain.optim import state_dicts
from llmtrain.optim.elementwise import MixingDetector
from llmtrain.runtime.shards import Shard


class CustomOptimizer:
    """Wraps a user's optimizer.

    The optimizer is not constructed until the first step or `load`, because its constructor may read the weights, which
    are loaded after this wrapper is created.
    """

    def __init__(
        self, config: OptimConfig, weights: Mapping[str, Shard], seed: int, on_mixing: Callable[[str], None] | None
    ) -> None:
        """`on_mixing` is called with the name of each non-elementwise op that the optimizer runs."""
        self.config, self.weights, self.seed, self.on_mixing = config, weights, seed, on_mixing
        self.local_weights = [weight.local for weight in weights.values()]
        self.parameters = [nn.Parameter(weight) for weight in self.local_weights]  # These share the shards' memory.
        self.update_norms = self.local_weights[0].new_zeros(len(weights))
        self.optimizer: torch.optim.Optimizer | None = None
        self.lr_scales: list[float] = []  # One per parameter group.

    @torch.no_grad()
    def step(self, grads: list[Tensor], lr: float, step: int) -> None:
        optimizer = self.optimizer = self.optimizer or self._construct()
        for group, scale in zip(optimizer.param_groups, self.lr_scales, strict=True):
            group["lr"] = lr * scale
        for parameter, grad in zip(self.parameters, grads, strict=True):
            parameter.grad = grad
        torch._foreach_mul_(self.local_weights, 1 - lr * self.config.weight_decay)
        old_weights = [weight.clone() for weight in self.local_weights]

        device = self.local_weights[0].device
        detector = MixingDetector(self.on_mixing) if self.on_mixing else nullcontext()
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            _generator(device).manual_seed((self.seed * 1_000_003 + step) % 2**63)  # For an exact resume.
            with detector:
                optimizer.step()

        for parameter, weight in zip(self.parameters, self.local_weights, strict=True):
            weight.copy_(parameter)  # A no-op, unless the optimizer has assigned to `parameter.data`.
            parameter.data, parameter.grad = weight, None
        torch._foreach_sub_(old_weights, self.local_weights)
        self.update_norms = torch.stack(torch._foreach_norm(old_weights))

    def state(self) -> tuple[str | None, dict[str, Shard]]:
        """The state dict as JSON, and views of its tensors by name. Before the first step, this is `(None, {})`."""
        if self.optimizer is None:
            return None, {}
        try:
            return state_dicts.encode(self.optimizer.state_dict(), self._weights_in_optimizer_order(self.optimizer))
        except TypeError as error:
            raise UserError(f"optim.name: {self.config.name} cannot be checkpointed: {error}") from None

    def load(self, text: str | None, fill: Callable[[dict[str, Shard]], object]) -> None:
        """Replace the state with `text`, the JSON from `state`. `fill` must load values into the given tensors."""
        self.optimizer = None
        if text is None:
            return
        state_dict, tensors = state_dicts.decode(text, self.weights)
        fill(tensors)
        self.optimizer = self._construct()
        state_dicts.load_exactly(self.optimizer, state_dict)

    def _construct(self) -> torch.optim.Optimizer:
        config = self.config
        args = {key: tuple(value) if isinstance(value, list) else value for key, value in (config.args or {}).items()}
        optimizer = optimizer_class(config.name)(list(self.parameters), lr=config.lr, **args)
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise UserError(f"optim.name: {config.name} must make a torch.optim.Optimizer, not {type(optimizer)}.")
        self.lr_scales = [float(group["lr"]) / config.lr if config.lr else 1 for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            if "weight_decay" in group and "weight_decay" not in args:  # `step` applies optim.weight_decay instead.
                group["weight_decay"] = 0.0
        return optimizer

    def _weights_in_optimizer_order(self, optimizer: torch.optim.Optimizer) -> dict[str, Shard]:
        names: dict[Any, str] = dict(zip(self.parameters, self.weights, strict=True))
        ordered = (names[parameter] for group in optimizer.param_groups for parameter in group["params"])
        return {name: self.weights[name] for name in ordered}


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
