"""One training step: a forward and a backward pass for each micro-batch, and then the optimizer.

The host does not wait for the GPU during a step, unless the optimizer is a custom one.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import reduce
from pathlib import Path

import torch
import xxhash
from torch import Tensor
from torch.profiler import record_function

from llmtrain.checkpoint.manifest import read_manifest
from llmtrain.checkpoint.restore import restore
from llmtrain.config.schema import Config
from llmtrain.data.rows import Row
from llmtrain.errors import UserError
from llmtrain.model import Batch
from llmtrain.model.losses import LOSSES
from llmtrain.model.plugins import has_plugins
from llmtrain.model.size import size_of
from llmtrain.model.tensors import persistent_buffers
from llmtrain.objectives import make_batches
from llmtrain.optim.optimizer import Optimizer
from llmtrain.parallel.mesh import Mesh
from llmtrain.parallel.sharding import broadcast_from_rank_zero, prepare_backward
from llmtrain.parallel.tensor import sum_replicated_gradients
from llmtrain.runtime.seeding import seed_everything
from llmtrain.runtime.shards import Shard
from llmtrain.runtime.world import World
from llmtrain.step.build import build, has_real_tensors, loss_tensors, weights
from llmtrain.step.cast_weights import CastWeights
from llmtrain.step.cuda_graph import CudaGraphs, Scalars
from llmtrain.step.initialise import initialise
from llmtrain.step.settings import RuntimeSettings

# A step's metrics, as device scalars that are equal on all ranks: loss, grad_norm, lr, applied (0 if the update was
# skipped), flops_per_token and the model's statistics.
Report = dict[str, Tensor]
CUSTOM_STATE = "optimizer"  # The key of a custom optimizer's state dict in a checkpoint's manifest.


class Stepper:
    """Holds a model and its optimizer, and runs training steps."""

    def __init__(
        self,
        config: Config,
        mesh: Mesh | None,
        runtime: RuntimeSettings,
        bos_id: int,
        world: World,
        *,
        init_weights: bool = True,
    ) -> None:
        """Without `init_weights`, the weights are left empty, for a caller that loads them."""
        self.config, self.mesh, self.runtime, self.bos_id, self.world = config, mesh, runtime, bos_id, world
        self.size = size_of(config)
        self.model = build(config, mesh, runtime, world.device, losses=config.loss_weights)
        if has_real_tensors(world.device):
            initialise(
                self.model, (weights(self.model) if init_weights else {}) | loss_tensors(self.model), config.run.seed
            )
        self.optimizer = Optimizer(
            self.model, config.optim, mesh, world.device, config.parallel.offload, config.run.seed
        )
        # Takes the loss and the gradient norm, and returns 1 to apply the update or 0 to skip it. The divergence guard
        # (`training/guard`) replaces this default.
        self.should_apply: Callable[[Tensor, Tensor], Tensor] = lambda _, grad_norm: grad_norm.isfinite().float()
        self.flops, self.tokens = torch.zeros(2, dtype=torch.float64, device=world.device)
        self.cuda_graph = CudaGraphs() if runtime.cuda_graphs else None
        self.static_gradients: list[Tensor] = []  # Captured micro-batches accumulate into these.
        self.has_plugins = has_plugins(config)
        # Cast the weights once per step, except under FSDP, which casts them itself, and with plug-ins, which may need
        # a weight in fp32. Without activation checkpointing, the bf16 copies take little extra memory, because autograd
        # would save them anyway.
        casts_once = (
            runtime.dtype != torch.float32 and runtime.accumulation_steps > 1 and runtime.recomputation == "none"
        )
        self.cast_weights = CastWeights(self.model) if casts_once and not (mesh or self.has_plugins) else None
        self.after_step_hooks = [each.after_step for each in self.model.modules() if hasattr(each, "after_step")]

    def batches(self, rows: Sequence[Row], count: int) -> list[Batch]:
        batches = make_batches(rows, count, self.runtime.micro_batch_size, self.config, self.bos_id)
        return [batch.to(self.world.device) for batch in batches]

    def step(self, rows: Sequence[Row], step: int, steps: int) -> Report:
        """Run step `step` out of `steps` on `rows`, this rank's share of the global batch."""
        self.optimizer.schedule(step, steps)
        self.flops.fill_(self.size.flops([length for row in rows for length in row.lengths]))
        self.tokens.fill_(sum(len(row.tokens) for row in rows))
        if self.has_plugins or self.config.model.dropout or self.config.model.attention_dropout:
            seed_everything(f"{self.config.run.seed} {step} {self.world.rank}")  # For an exact resume.
        batches = self.batches(rows, self.runtime.accumulation_steps)
        if self.cuda_graph is None:
            return self._update(*batches)
        if len(batches) == 1:
            return self.cuda_graph(self._update, batches[0])
        self._zero_static_gradients()
        sums = self._accumulate(self.cuda_graph(self._forward_backward, batch) for batch in batches)
        return self.cuda_graph(self._apply_gradients, sums)

    def _update(self, *batches: Batch) -> Report:
        sums = self._accumulate(self._forward_backward(batch, batch is batches[-1]) for batch in batches)
        return self._apply_gradients(sums)

    def _accumulate(self, micro_batches: Iterator[Scalars]) -> Scalars:
        """Run the micro-batches, which are evaluated lazily, and add up their sums."""
        with self.cast_weights.in_use(keep_memory=bool(self.cuda_graph)) if self.cast_weights else nullcontext():
            return reduce(lambda total, new: {name: total[name] + new[name] for name in total}, micro_batches)

    def _zero_static_gradients(self) -> None:
        """Attach zeroed, fixed-address gradients, so that every micro-batch, even the first, replays the same graph."""
        trainable = self.optimizer.weights.values()
        self.static_gradients = self.static_gradients or [torch.empty_like(weight) for weight in trainable]
        torch._foreach_zero_(self.static_gradients)
        for weight, gradient in zip(trainable, self.static_gradients, strict=True):
            weight.grad = gradient

    def _forward_backward(self, batch: Batch, is_last: bool = True) -> Scalars:
        """Accumulate a micro-batch's gradients. Return its target count, summed loss and summed statistics."""
        with record_function("forward"):
            losses = self.model(batch)
        prepare_backward(self.model, self.runtime.zero_stage, self.config.parallel.offload, is_last=is_last)
        with record_function("backward"):
            (losses.cross_entropy if losses.auxiliary is None else losses.cross_entropy + losses.auxiliary).backward()
        sums = {"targets": losses.target_count, "loss": losses.cross_entropy.detach(), **losses.statistics}
        return {name: value.double() for name, value in sums.items()}

    def _apply_gradients(self, sums: Scalars) -> Report:
        for weight in self.optimizer.weights.values() if self.has_plugins else ():
            if weight.grad is None:  # No layer used this parameter.
                weight.grad = torch.zeros_like(weight)
        if self.mesh and self.mesh.tensor is not None:
            sum_replicated_gradients(self.optimizer.weights.values(), self.mesh.tensor)

        local_sums = torch.stack(
            [self.optimizer.squared_gradient_norm().double(), self.flops, self.tokens, *sums.values()]
        )
        squared_norm, flops, tokens, *summed = self.world.sum(local_sums).float().unbind()
        totals = dict(zip(sums, summed, strict=True))
        targets = totals.pop("targets")
        report = {name: total / targets for name, total in totals.items()}
        grad_norm = squared_norm.sqrt() / targets
        applied = self.should_apply(report["loss"], grad_norm)
        with record_function("optimizer"):
            self.optimizer.step(targets, grad_norm, applied)
        with torch.no_grad():
            for after_step in self.after_step_hooks:
                report |= after_step(self.world.sum, applied) or {}  # type: ignore[operator]
        if self.has_plugins and self.world.size > 1:
            broadcast_from_rank_zero(persistent_buffers(self.model).values())
        return report | {
            "flops_per_token": flops / tokens,
            "grad_norm": grad_norm,
            "lr": self.optimizer.lr.clone(),
            "applied": applied,
        }

    def layer_norms(self) -> dict[str, tuple[float, float]]:
        """For each layer, the norms of the last step's gradient (before clipping) and update. Call it on all ranks."""
        squares = self.world.sum(self.optimizer.squared_norms()).cpu().T
        by_layer = defaultdict[str, Tensor](lambda: torch.zeros(2))
        for name, pair in zip(self.optimizer.weights, squares, strict=True):
            by_layer[re.split(r"\.(?!\d)", name)[0]] += pair
        return {layer: (gradient.item() ** 0.5, update.item() ** 0.5) for layer, (gradient, update) in by_layer.items()}

    def tensors(self) -> dict[str, Shard]:
        """Views of all tensors that a checkpoint holds. An auxiliary loss's tensors are prefixed with its name."""
        groups = {"model": weights(self.model), "optim": self.optimizer.state()}
        tensors_by_name = {
            f"{group}.{name}": shard for group, shards in groups.items() for name, shard in shards.items()
        }
        return tensors_by_name | {name.removeprefix(LOSSES): shard for name, shard in loss_tensors(self.model).items()}

    def custom_state(self) -> dict[str, str | None]:
        """A custom optimizer's state, apart from its tensors. Call it on all ranks."""
        if not (custom := self.optimizer.custom):
            return {}
        text, tensors = self.world.on_all_ranks(custom.state)
        digest = xxhash.xxh3_64((text or "").encode())
        if self.mesh and self.mesh.replica.size() > 1:
            for shard in tensors.values():
                if not shard.placement:  # Only one rank's copy is saved.
                    digest.update(shard.local.double().cpu().numpy().tobytes())
        if len(set(self.world.gather(digest.intdigest()))) > 1:
            raise UserError(
                f"optim.name: {self.config.optim.name} cannot be checkpointed, because its state differs between "
                "ranks. Give each tensor of its state its parameter's shape, or train on one rank."
            )
        return {CUSTOM_STATE: text}

    def restore(self, checkpoint: Path) -> None:
        """Load the weights and optimizer state. An auxiliary loss that the checkpoint lacks is newly initialised."""
        self.reset_training_state()
        stored = read_manifest(checkpoint).tensors
        loss_prefixes = tuple(f"{prefix}{loss}." for loss in self.model.losses for prefix in ("", f"optim.{LOSSES}"))
        to_load = {
            name: each for name, each in self.tensors().items() if name in stored or not name.startswith(loss_prefixes)
        }
        manifest = restore(checkpoint, to_load)
        if custom := self.optimizer.custom:
            custom.load(
                manifest.state[CUSTOM_STATE],
                lambda tensors: restore(checkpoint, {f"optim.{name}": shard for name, shard in tensors.items()}),
            )

    def reset_training_state(self) -> None:
        """Return the optimizer and the auxiliary losses to their state before step 1."""
        if self.optimizer.custom:
            self.optimizer.custom.optimizer = None
        for shard in self.optimizer.state().values():
            shard.local.zero_()
        initialise(self.model, loss_tensors(self.model), self.config.run.seed)
