"""From settings to a model that is ready to train."""

import torch

from llmtrain.config.schema import Config
from llmtrain.kernels.attention.backends import BACKENDS
from llmtrain.model.transformer import Transformer
from llmtrain.parallel.activation_checkpointing import checkpoint_activations
from llmtrain.parallel.compilation import compile_model
from llmtrain.parallel.context import split_context
from llmtrain.parallel.fp8 import use_fp8
from llmtrain.parallel.mesh import Mesh
from llmtrain.parallel.sharding import shard
from llmtrain.parallel.tensor import split_tensors
from llmtrain.parallel.tokens import divide_tokens
from llmtrain.runtime.shards import Shard, local, shard_of
from llmtrain.step.initialise import initialise
from llmtrain.step.settings import RuntimeSettings


def build(
    config: Config, mesh: Mesh | None, runtime: RuntimeSettings, device: torch.device, draw: bool = True
) -> Transformer:
    """Without `draw`, the weights are left empty, for a caller that loads them."""
    model = assemble(config, mesh, runtime, device, torch.float32)
    if not draw:
        model.fill_buffers()
    elif local(model.embedding).untyped_storage().device.type != "meta":  # Fake and meta tensors have no values.
        initialise(model, weights(model), config.run.seed)
    return model


def assemble(
    config: Config, mesh: Mesh | None, runtime: RuntimeSettings, device: torch.device, held: torch.dtype
) -> Transformer:
    """With empty parameters of the type `held`. No rank ever holds more than its shards: memory comes last."""
    attend = BACKENDS[runtime.attention].load()
    with torch.device("meta"):
        model = Transformer(config.model, config.tokenizer.vocab_size, config.data.seq_len, attend, runtime.dtype)
    for parameter in model.parameters():  # Not the buffers: rotary angles need fp32.
        parameter.data = parameter.data.to(held)
    if config.parallel.fp8:
        use_fp8(model, config.parallel.fp8_scaling, device)
    if mesh is not None:
        _split(model, mesh)
    checkpoint_activations(model, runtime.recomputation)
    if runtime.compile:
        compile_model(model)
    if mesh is not None:
        shard(model, mesh, config.parallel.offload)
    model.to_empty(device="cpu" if config.parallel.offload else device)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):  # FSDP fetches only parameters.
            setattr(module, name, buffer.to(device))
    return model


def _split(model: Transformer, mesh: Mesh) -> None:
    if mesh.tensor is not None:
        split_tensors(model, mesh.tensor)
    if mesh.context is not None:
        split_context(model, mesh.context)
    if mesh.layout.group > 1:
        divide_tokens(model, mesh)


def weights(model: Transformer) -> dict[str, Shard]:
    return {name: shard_of(parameter) for name, parameter in model.named_parameters()}
