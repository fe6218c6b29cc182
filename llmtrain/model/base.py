"""The base class of all models. It holds the embedding, the output layer and the losses."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llmtrain.kernels import loss
from llmtrain.model.batch import Batch
from llmtrain.model.flops import FLOPS_PER_WEIGHT, AttentionCost, attention_costs, flops_per_token
from llmtrain.model.init import Initializer, Normal, embedding_std, has_shared_direction, set_default_values
from llmtrain.model.layer_config import LayerConfig
from llmtrain.model.linear import Linear, Parts, embedding_lookup
from llmtrain.model.losses import LOSSES, Z_LOSS, Losses, Outputs, loss_terms
from llmtrain.model.plugins import create
from llmtrain.model.precision import without_autocast
from llmtrain.registry import registered

VOCAB_MULTIPLE = 128  # The vocabulary is padded to a multiple of this, because matmuls are much slower on odd sizes.
# The scale of the vector added to every embedding at initialisation (see `has_shared_direction`). The random part of an
# embedding has std 1.
SHARED_DIRECTION = 0.7


class Model(nn.Module):
    """Base class for models. A subclass implements `hidden_states`, and keeps its blocks in `self.blocks`.

    Each block is sharded, compiled and activation-checkpointed as one unit.
    """

    blocks: nn.ModuleDict
    optimizer_groups: ClassVar = {"embedding": "embedding"}

    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.config, self.vocab_size, self.dtype = config, config.vocab_size, config.dtype
        padded = VOCAB_MULTIPLE * math.ceil(self.vocab_size / VOCAB_MULTIPLE)
        self.embedding = nn.Parameter(torch.empty(padded, config.dim))
        # With tied embeddings `head` is None instead of an alias, so no later transform can untie them.
        self.head = None if config.tie_embeddings else nn.Parameter(torch.empty(padded, config.dim))
        self.positions = create("positions", config.positions, config)
        self.dropout = nn.Dropout(config.dropout)
        self.losses = nn.ModuleDict()  # Auxiliary losses. They are used only in training, and are not exported.
        self.loss_weights: Mapping[str, float] = {}
        # Compilation and tensor parallelism replace this.
        self.loss_kernel: loss.ChunkKernel = loss.chunk_cross_entropy
        # (index of this rank's slice, number of slices), when tensor or context parallelism splits a batch's tokens.
        self.token_slice = (0, 1)
        self.can_use_cache = True  # False if the generation cache might change a plug-in's output.
        set_default_values(self)

    def hidden_states(self, batch: Batch) -> Tensor:
        """Return the input of the output layer, [tokens, dim]. `batch` is the result of `prepare`."""
        raise NotImplementedError(f"{type(self).__name__} must implement hidden_states(batch).")

    def forward(self, batch: Batch, logits_at: slice | Tensor | None = None) -> Any:
        """Return the batch's `Losses`, or the logits at the token indices `logits_at`.

        Both are computed here because FSDP all-gathers the output layer only during `forward`.
        """
        batch = self.prepare(batch)
        return self.output(self.hidden_states(batch), batch, logits_at)

    def prepare(self, batch: Batch) -> Batch:
        """Return a copy of the batch for `hidden_states`, with RoPE's rotation filled in and `extras` empty."""
        rotation = getattr(self.positions, "rotation", lambda _: None)(batch.positions)
        return replace(batch, rotation=rotation, extras=[], targets_per_token=self.targets_per_token(batch))

    def embed(self, batch: Batch) -> Tensor:
        return self.dropout(self.positions(self.embed_tokens(batch.tokens), batch.positions))

    def targets_per_token(self, batch: Batch) -> float:
        """The expected number of prediction targets per input token."""
        return 1

    # The output layer and the losses.

    def output(self, hidden: Tensor, batch: Batch, logits_at: slice | Tensor | None) -> Any:
        if logits_at is not None:
            return self.logits(hidden, logits_at)
        scored_hidden, targets = self.scored_tokens(hidden, batch)
        z_weight = self.loss_weights.get(Z_LOSS, 0.0) if self.training else 0.0
        result = self.cross_entropy(scored_hidden, targets, z_weight)
        terms = loss_terms(Outputs(self, batch, hidden), self.losses) if self.training else {}
        if result.z_loss is not None:
            # This term has no gradient of its own: the gradient of `result.loss` already includes z-loss.
            terms[Z_LOSS] = result.z_loss
        weighted = [self.loss_weights.get(name, 1.0) * term for name, term in terms.items()]
        statistics = {"log_z": result.log_z} | {f"losses/{name}": term.detach() for name, term in terms.items()}
        auxiliary = sum(weighted[1:], weighted[0]) if weighted else None
        return Losses(result.loss, (targets != loss.IGNORED).sum(), statistics, auxiliary)

    def scored_tokens(self, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """The hidden states and the targets that go into the cross-entropy."""
        return hidden, batch.targets

    def add_losses(self, weights: Mapping[str, float]) -> None:
        """Set the auxiliary losses' weights, and create the modules of the registered losses among them.

        `weights` may name registered losses, z-loss, and the terms that layers return.
        """
        self.loss_weights = weights
        for name in sorted(weights.keys() & registered("loss").keys()):
            self.losses[name] = create("loss", name, self.config)

    # Only the next three methods use the vocabulary matrices. Tensor parallelism and INT8 replace them.

    def embed_tokens(self, tokens: Tensor) -> Tensor:
        return embedding_lookup(self.embedding, tokens).to(self.dtype)

    def logits(self, hidden: Tensor, at: slice | Tensor) -> Tensor:
        return F.linear(hidden[at], self.output_matrix().to(self.dtype))[:, : self.vocab_size].float()

    def cross_entropy(self, hidden: Tensor, targets: Tensor, z_weight: float = 0.0) -> loss.CrossEntropy:
        with without_autocast(hidden.device):
            head = self.output_matrix()
            return loss.linear_cross_entropy(
                hidden, head, targets, self.vocab_size, self.loss_kernel, z_weight=z_weight
            )

    def output_matrix(self) -> Tensor:
        return self.embedding if self.head is None else self.head

    # Metadata for initialisation, sharding, optimizers and FLOP counts.

    def initializers(self) -> dict[str, Initializer]:
        config, rows = self.config, self.vocab_size
        shared = torch.full((rows,), SHARED_DIRECTION) if has_shared_direction(config) else None
        return {
            "embedding": Normal(torch.full((rows, 1), embedding_std(config)), shared),
            "head": Normal(torch.full((rows, 1), embedding_std(config, output_layer=True))),
        }

    def padding_parameters(self) -> int:
        """The number of parameters in the rows that pad the vocabulary."""
        return (len(self.embedding) - self.vocab_size) * self.config.dim * (1 if self.head is None else 2)

    def flops_per_token(self) -> float:
        return FLOPS_PER_WEIGHT * self.vocab_size * self.config.dim + sum(map(flops_per_token, self.children()))

    def attention_costs(self) -> list[AttentionCost]:
        return attention_costs(self)

    def all_blocks(self) -> list[nn.Module]:
        """The blocks in execution order. A block that is used several times is listed once."""
        return list(self.blocks.children())

    def fp32_parameters(self) -> set[str]:
        """The names of the parameters that plug-ins define directly. They may need fp32, so they are never cast."""
        library_prefixes = ("llmtrain.", "torch.nn.modules.")
        plugin_layers = {
            prefix: module
            for prefix, module in self.named_modules()
            if not type(module).__module__.startswith(library_prefixes)
            or isinstance(module, nn.ParameterList | nn.ParameterDict)
        }
        names = (name for name, _ in self.named_parameters() if name.rpartition(".")[0] in plugin_layers)
        return set(names) - {"embedding", "head"}

    def linears(self) -> dict[str, Linear]:
        """The built-in linear layers, keyed by weight name."""
        return {f"{name}.weight": layer for name, layer in self.named_modules() if isinstance(layer, Linear)}

    def fused_parts(self) -> dict[str, Parts]:
        """The layout of each weight that fuses several matrices, keyed by weight name."""
        fused = {name: layer.parts for name, layer in self.linears().items() if len(layer.parts.names) > 1}
        return {name: parts for name, parts in fused.items() if not name.startswith(LOSSES)}
