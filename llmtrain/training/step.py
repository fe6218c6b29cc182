"""One update: forward and backward over a rank's passes, then the optimizer. The host never waits for the device."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from llmtrain.config.schema import Config
from llmtrain.data.rows import Row
from llmtrain.kernels.loss import IGNORED
from llmtrain.model.batch import Batch
from llmtrain.model.linear import Parts
from llmtrain.model.transformer import Transformer
from llmtrain.objectives import causal_batches
from llmtrain.optim.optimizer import Optimizer
from llmtrain.parallel.sharding import sum_across_replicas
from llmtrain.runtime.shards import Shard
from llmtrain.runtime.world import World
from llmtrain.training.build import build, weights
from llmtrain.training.choices import Choices
from llmtrain.training.replay import Replay

# Scalars on the device, the same on every rank: loss, grad_norm, lr, taken, attended, and the model's statistics.
Report = dict[str, Tensor]


class Stepper:
    """A model with its optimizer."""

    def __init__(self, config: Config, mesh: DeviceMesh | None, choices: Choices, bos_id: int, world: World) -> None:
        self.config, self.choices, self.bos_id, self.world = config, choices, bos_id, world
        self.model: Transformer = build(config, mesh, choices, world.device)
        self.optimizer = Optimizer(self.model, config.optim, mesh)
        self.replay = Replay(lambda batch: self._update([batch])) if choices.cuda_graphs else None

    def batches(self, rows: Sequence[Row], passes: int) -> list[Batch]:
        made = causal_batches(rows, passes, self.choices.micro_batch_size, self.config.data.seq_len, self.bos_id)
        return [batch.to(self.world.device) for batch in made]

    def step(self, rows: Sequence[Row], step: int, steps: int) -> Report:
        """Take step `step` of `steps` on this rank's share of the rows."""
        self.optimizer.schedule(step, steps)
        batches = self.batches(rows, self.choices.passes)
        return self.replay(batches[0]) if self.replay else self._update(batches)

    def _update(self, batches: list[Batch]) -> Report:
        sums = torch.zeros((), dtype=torch.float64, device=self.world.device)
        for batch in batches:
            sum_across_replicas(self.model, batch is batches[-1])
            losses = self.model(batch)
            losses.total.backward()
            summed = {"loss": losses.total.detach(), "attended": self._attended(batch), **losses.statistics}
            sums = sums + torch.stack([value.double() for value in (losses.targets, *summed.values())])

        sums = self.world.sum(torch.cat([self.optimizer.squared_gradient_norm()[None], sums])).float()
        squared_norm, targets, *totals = sums.unbind()
        grad_norm = squared_norm.sqrt() / targets
        taken = grad_norm.isfinite().float()
        self.optimizer.step(targets, grad_norm, taken)
        means = {name: total / targets for name, total in zip(summed, totals, strict=True)}
        return means | {"grad_norm": grad_norm, "lr": self.optimizer.lr.clone(), "taken": taken}

    def _attended(self, batch: Batch) -> Tensor:
        """The query-key pairs that were not masked, which MFU counts."""
        seen = (batch.positions + 1).clamp(max=self.config.model.window or self.config.data.seq_len)
        return (seen * (batch.targets != IGNORED)).sum()

    def parts(self) -> dict[str, Parts]:
        return {name: layer.parts for name, layer in self.model.linears().items() if len(layer.parts.names) > 1}

    def tensors(self) -> dict[str, Shard]:
        """Views of all that a checkpoint holds."""
        groups = {"model": weights(self.model), "optim": self.optimizer.state()}
        return {f"{group}.{name}": shard for group, shards in groups.items() for name, shard in shards.items()}
