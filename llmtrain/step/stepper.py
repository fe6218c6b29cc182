"""One update: forward and backward for each micro-batch, then the optimizer. The host waits only for a custom one."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import xxhash
from torch import Tensor
from torch.profiler import record_function

from llmtrain.checkpoint.restore import restore
from llmtrain.config.schema import Config
from llmtrain.data.rows import Row
from llmtrain.errors import UserError
from llmtrain.model.batch import Batch
from llmtrain.model.transformer import Transformer
from llmtrain.objectives import make_batches
from llmtrain.objectives.attended import attended_pairs
from llmtrain.optim.optimizer import Optimizer
from llmtrain.parallel.mesh import Mesh
from llmtrain.parallel.sharding import sum_across_replicas
from llmtrain.parallel.tensor import sum_unsplit_gradients
from llmtrain.runtime.shards import Shard, shard_of
from llmtrain.runtime.world import World
from llmtrain.step.build import build, weights
from llmtrain.step.cuda_graph import CudaGraph
from llmtrain.step.settings import RuntimeSettings

# Scalars on the device, the same on every rank: loss, grad_norm, lr, taken, attended, and the model's statistics.
Report = dict[str, Tensor]
CUSTOM_STATE = "optimizer"  # The key, in a manifest's state, of a custom optimizer's state dict.


class Stepper:
    """A model with its optimizer."""

    def __init__(
        self,
        config: Config,
        mesh: Mesh | None,
        runtime: RuntimeSettings,
        bos_id: int,
        world: World,
        *,
        draw: bool = True,
    ) -> None:
        self.config, self.mesh, self.runtime, self.bos_id, self.world = config, mesh, runtime, bos_id, world
        self.model: Transformer = build(config, mesh, runtime, world.device, draw)
        self.optimizer = Optimizer(
            self.model, config.optim, mesh, world.device, config.parallel.offload, config.run.seed
        )
        # From the loss and the gradient norm to 1 if the step is to be taken, else 0. The guard puts in its own.
        self.judge: Callable[[Tensor, Tensor], Tensor] = lambda _, grad_norm: grad_norm.isfinite().float()
        self.pairs, self.tokens = torch.zeros(2, dtype=torch.float64, device=world.device)
        self.replay = CudaGraph(lambda batch: self._update([batch])) if runtime.cuda_graphs else None

    def batches(self, rows: Sequence[Row], passes: int) -> list[Batch]:
        made = make_batches(rows, passes, self.runtime.micro_batch_size, self.config, self.bos_id)
        return [batch.to(self.world.device) for batch in made]

    def step(self, rows: Sequence[Row], step: int, steps: int) -> Report:
        """Take step `step` of `steps` on this rank's share of the rows."""
        self.optimizer.schedule(step, steps)
        self.pairs.fill_(attended_pairs(rows, self.config.model))
        self.tokens.fill_(sum(len(row.tokens) for row in rows))
        if self.config.model.dropout or self.config.model.attention_dropout:  # So that a resume drops the same.
            torch.manual_seed(xxhash.xxh3_64_intdigest(f"{self.config.run.seed} {step} {self.world.rank}".encode()))
        batches = self.batches(rows, self.runtime.accumulation_steps)
        return self.replay(batches[0]) if self.replay else self._update(batches)

    def _update(self, batches: list[Batch]) -> Report:
        sums = counts = torch.zeros((), dtype=torch.float64, device=self.world.device)
        for batch in batches:
            # Until replicas have summed a gradient it stays on the device, which offload is there to prevent.
            sum_across_replicas(self.model, batch is batches[-1] or self.config.parallel.offload)
            with record_function("forward"):
                losses = self.model(batch)
            with record_function("backward"):
                (losses.total if losses.penalty is None else losses.total + losses.penalty).backward()
            summed = {"loss": losses.total.detach(), **losses.statistics}
            sums = sums + torch.stack([value.double() for value in (losses.targets, *summed.values())])
            if losses.expert_counts is not None:
                counts = counts + losses.expert_counts
        if self.mesh and self.mesh.tensor is not None:
            sum_unsplit_gradients(self.optimizer.weights.values(), self.mesh.tensor)

        once = torch.stack([self.optimizer.squared_gradient_norm().double(), self.pairs, self.tokens])
        squared_norm, pairs, tokens, targets, *totals = self.world.sum(torch.cat([once, sums])).float().unbind()
        report = {name: total / targets for name, total in zip(summed, totals, strict=True)}
        grad_norm = squared_norm.sqrt() / targets
        taken = self.judge(report["loss"], grad_norm)
        with record_function("optimizer"):
            self.optimizer.step(targets, grad_norm, taken)
        if self.model.balance:
            report |= self.model.balance.update(self.world.sum(counts), taken)
        return report | {
            "attended": pairs / tokens,
            "grad_norm": grad_norm,
            "lr": self.optimizer.lr.clone(),
            "taken": taken,
        }

    def layer_norms(self) -> dict[str, tuple[float, float]]:
        """The norms of the last step's gradient, before clipping, and of its update. All ranks must ask, and wait."""
        squares = self.world.sum(self.optimizer.squared_norms()).cpu().T
        by_layer = defaultdict[str, Tensor](lambda: torch.zeros(2))
        for name, pair in zip(self.optimizer.weights, squares, strict=True):
            by_layer[re.split(r"\.(?!\d)", name)[0]] += pair
        return {layer: (gradient.item() ** 0.5, update.item() ** 0.5) for layer, (gradient, update) in by_layer.items()}

    def tensors(self) -> dict[str, Shard]:
        """Views of all that a checkpoint holds."""
        groups = {"model": weights(self.model), "optim": self.optimizer.state()}
        if self.model.balance:
            groups["balance"] = {"loads": shard_of(self.model.balance.loads)}
        return {f"{group}.{name}": shard for group, shards in groups.items() for name, shard in shards.items()}

    def custom_state(self) -> dict[str, str | None]:
        """What a checkpoint holds of a custom optimizer, beside its tensors. All ranks must ask."""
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
        """Load the weights and the optimizer's state."""
        self.forget_custom_state()
        manifest = restore(checkpoint, self.tensors())
        if custom := self.optimizer.custom:
            custom.load(
                manifest.state[CUSTOM_STATE],
                lambda tensors: restore(checkpoint, {f"optim.{name}": shard for name, shard in tensors.items()}),
            )

    def forget_custom_state(self) -> None:
        if self.optimizer.custom:
            self.optimizer.custom.optimizer = None
