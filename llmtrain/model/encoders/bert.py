"""The encoder, for `model.objective=masked`."""

from dataclasses import dataclass

from torch import Tensor

from llmtrain.model.batch import Batch
from llmtrain.model.decoder import Decoder
from llmtrain.registry import register


@dataclass(frozen=True, kw_only=True)
class MaskedBatch(Batch):
    scored: Tensor  # The indices of the tokens that have a target, padded to a fixed count with other tokens' indices.


@register("model", "encoder")
class Encoder(Decoder):
    """A bidirectional encoder: `Decoder` with `config.causal` false. The loss covers only the masked tokens."""

    def scored_tokens(self, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        if isinstance(batch, MaskedBatch):
            return hidden[batch.scored], batch.targets[batch.scored]
        return hidden, batch.targets

    def targets_per_token(self, batch: Batch) -> float:
        return self.config.noise.fraction
