"""Build a model from its settings, and apply parallelism, activation checkpointing and compilation."""

from collections.abc import Mapping

import torch

from llmtrain.config.schema import Config
from llmtrain.kernels.attention.backends import BACKENDS
from llmtrain.model import DotProductAttention, Model
from llmtrain.model.losses import LOSSES
from llmtrain.model.meta import meta_model
from llmtrain.model.tensors import buffers_moved_to, replace_parameters, stored_tensors
from llmtrain.parallel.activation_checkpointing import checkpoint_activations
from llmtrain.parallel.compilation import compile_model
from llmtrain.parallel.context import split_context
from llmtrain.parallel.fp8 import use_fp8
from llmtrain.parallel.mesh import Mesh
from llmtrain.parallel.sharding import shard
from llmtrain.parallel.tensor import split_tensors
from llmtrain.parallel.tokens import split_tokens
from llmtrain.runtime.shards import Shard, shard_of
from llmtrain.step.plugin_support import check_plugins
from llmtrain.step.settings import RuntimeSettings


def build(
    config: Config,
    mesh: Mesh | None,
    runtime: RuntimeSettings,
    device: torch.device,
    *,
    losses: Mapping[str, float] | None = None,
    parameter_dtype: torch.dtype = torch.float32,
) -> Model:
    """Return a model with uninitialised parameters. Their memory is allocated last, after sharding."""
    model = meta_model(config.model, config.tokenizer.vocab_size, config.data.seq_len, runtime.dtype, losses)
    if has_real_tensors(device):
        check_plugins(model, config.parallel, device)
    backend = BACKENDS[runtime.attention].load()
    for module in model.modules():
        if isinstance(module, DotProductAttention):
            module.backend = backend
    if not model.fp32_parameters():
        for parameter in model.parameters():
            parameter.data = parameter.data.to(parameter_dtype)
    if config.parallel.fp8:
        use_fp8(model, config.parallel.fp8_scaling, device)
    if mesh is not None:
        _split(model, mesh)
    checkpoint_activations(model, runtime.recomputation)
    if runtime.compile:
        compile_model(model)
    with buffers_moved_to(model, device):  # FSDP offloads only parameters.
        if mesh is not None:
            shard(model, mesh, config.parallel.offload, runtime.zero_stage)
            model.to_empty(device="cpu" if config.parallel.offload else device)
        else:
            replace_parameters(model, lambda _, old: torch.empty_like(old, device=device))
    return model


def has_real_tensors(device: torch.device) -> bool:
    """False during a memory estimate, whose fake tensors have no values."""
    return device.type != "meta" and torch._guards.active_fake_mode() is None


def _split(model: Model, mesh: Mesh) -> None:
    if mesh.tensor is not None:
        split_tensors(model, mesh.tensor)
    if mesh.context is not None:
        split_context(model, mesh.context)
    if mesh.layout.group > 1:
        split_tokens(model, mesh)


def weights(model: Model) -> dict[str, Shard]:
    """This rank's shards of the model's parameters and persistent buffers, without the auxiliary losses'."""
    return {name: shard_of(tensor) for name, tensor in stored_tensors(model).items() if not name.startswith(LOSSES)}


def loss_tensors(model: Model) -> dict[str, Shard]:
    """This rank's shards of the auxiliary losses' parameters and buffers, which exist only in training."""
    return {LOSSES + name: shard_of(tensor) for name, tensor in stored_tensors(model.losses).items()}
