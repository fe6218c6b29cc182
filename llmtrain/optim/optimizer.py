"""One interface to the optimizers of all parameter groups. With Muon and AdamW, the host never waits for the GPU."""

from collections import defaultdict

import torch
from torch import Tensor

from llmtrain.config.schema import OptimConfig
from llmtrain.model import Model
from llmtrain.model.losses import LOSSES
from llmtrain.model.parameter_groups import matrices, parameter_groups
from llmtrain.optim import schedule
from llmtrain.optim.adamw import AdamW
from llmtrain.optim.custom import CustomOptimizer
from llmtrain.optim.elementwise import needs_unsharded_matrices
from llmtrain.optim.muon import Muon
from llmtrain.parallel.mesh import Mesh
from llmtrain.parallel.tensor import split_dimension
from llmtrain.runtime.shards import Shard, local, shard_of

# Relative to the head's learning rate. With a higher one the router overshoots, because the load-balancing loss uses
# the previous step's loads.
ROUTER_LR_SCALE = 0.2
# Relative to the token embedding's learning rate. The n-gram table's is low because most n-grams are rare, and Adam
# takes large steps on rows that it seldom updates.
VALUE_EMBEDDING_LR_SCALE, NGRAM_LR_SCALE = 2.5, 0.25


class Optimizer:
    def __init__(
        self,
        model: Model,
        config: OptimConfig,
        mesh: Mesh | None,
        device: torch.device,
        offload: bool,
        seed: int = 0,
    ) -> None:
        self.config = config
        self.weights = weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.lr, self.momentum, self.updates = (torch.zeros((), device=device) for _ in range(3))
        self.squared_gradients = torch.zeros(len(weights), device=device)
        self.copies = torch.tensor([_copies(weight, mesh) for weight in weights.values()], device=device)

        layers = matrices(model)
        # Leave the auxiliary losses' matrices to AdamW. A resume may add or remove a loss, and a custom optimizer's
        # saved state would then no longer match its parameters.
        if config.is_custom:
            layers = {name: layer for name, layer in layers.items() if not name.startswith(LOSSES)}
        lr_scales = {
            "embedding": config.embedding_lr_scale,
            "head": config.head_lr_scale,
            "gain": config.gain_lr_scale,
            "router": ROUTER_LR_SCALE * config.head_lr_scale,
            "value_embedding": VALUE_EMBEDDING_LR_SCALE * config.embedding_lr_scale,
            "ngram": NGRAM_LR_SCALE * config.embedding_lr_scale,
        }
        groups = defaultdict[tuple[float, float], dict[str, Tensor]](dict)  # By learning rate scale and weight decay.
        for name, group in parameter_groups(model).items():
            if name not in layers:
                groups[lr_scales.get(group, config.head_lr_scale), 0][name] = weights[name]
            elif config.name == "adamw":
                groups[1, config.weight_decay][name] = weights[name]
        self.adamws = [AdamW(members, *options, offload) for options, members in groups.items()]
        self.muon = Muon(layers if config.name == "muon" else {}, model.dtype, mesh, offload)
        self.custom: CustomOptimizer | None = None
        self.scheduled = 0.0, 0  # The learning rate and the step, on the host.
        if config.is_custom:
            ranks = mesh.layout.replicate * mesh.replica.size() if mesh else 1

            # `try_optimizer` runs only a few steps, so it misses a non-elementwise op that first runs later.
            def refuse(operator: str) -> None:
                raise needs_unsharded_matrices(config.name, f"it calls {operator}", ranks)

            shards = {name: shard_of(weights[name]) for name in layers}
            self.custom = CustomOptimizer(config, shards, seed, refuse if mesh and mesh.replica.size() > 1 else None)

    def schedule(self, step: int, steps: int) -> None:
        self.scheduled = self.config.lr * schedule.lr_multiplier(self.config, step, steps), step
        self.lr.fill_(self.scheduled[0])
        self.momentum.fill_(schedule.momentum(self.config, step))

    def squared_gradient_norm(self) -> Tensor:
        """This rank's share: the sum over all ranks is the squared norm of the full gradient."""
        grads = [local(weight.grad) for weight in self.weights.values()]  # type: ignore[arg-type]
        if grads[0].is_cpu:  # On a CPU, `norm` sums naively and loses three digits on a large matrix.
            squares = torch.stack([grad.flatten() @ grad.flatten() for grad in grads])
        else:
            squares = torch.stack(torch._foreach_norm(grads)).square()
        return self.squared_gradients.copy_(squares).div_(self.copies).sum()

    def squared_norms(self) -> Tensor:
        """[2, parameters]: this rank's share of the last step's squared gradient, and of its squared update."""
        betas, norms = (self.config.beta1, self.config.beta2), self.muon.update_norms()
        for adamw in self.adamws:
            norms.update(zip(adamw.weights, adamw.update_norms(self.lr, betas, self.updates), strict=True))
        if self.custom:
            norms.update(zip(self.custom.weights, self.custom.update_norms, strict=True))
        updates = torch.stack([norms[name] for name in self.weights]).square().to(self.lr.device) / self.copies
        return torch.stack([self.squared_gradients, updates])

    def step(self, targets: Tensor, grad_norm: Tensor, applied: Tensor) -> None:
        """Divide the gradients by `targets`, clip them and apply them, unless `applied` is 0. Then free them."""
        config = self.config
        clipping = 1 if config.clip is None else (config.clip / grad_norm).clamp(max=1)
        scale = torch.where(applied > 0, clipping / targets, 0)
        self.updates += applied
        self.squared_gradients /= targets.square()
        self.muon.step(self.lr, self.momentum, config.weight_decay, scale, applied)
        for adamw in self.adamws:
            adamw.step(self.lr, (config.beta1, config.beta2), self.updates, scale, applied)
        if self.custom and applied.item():
            grads = [local(self.weights[name].grad) for name in self.custom.weights]  # type: ignore[arg-type]
            torch._foreach_mul_(grads, scale.item())
            self.custom.step(grads, *self.scheduled)
        elif self.custom:
            self.custom.update_norms.zero_()
        for weight in self.weights.values():
            weight.grad = None

    def state(self) -> dict[str, Shard]:
        """Views of everything that a checkpoint must hold besides the weights."""
        states = [self.muon.state(), *(adamw.state() for adamw in self.adamws)]
        states += [self.custom.state()[1]] if self.custom else []
        return {"updates": shard_of(self.updates)} | {name: shard for state in states for name, shard in state.items()}


def _copies(weight: Tensor, mesh: Mesh | None) -> int:
    """How many ranks hold each part of a parameter."""
    if mesh is None:
        return 1
    return mesh.layout.replicate * (mesh.layout.tensor if split_dimension(weight) is None else 1)
