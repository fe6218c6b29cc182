"""From a stored model to the training model's own modules, with their weights in the precision asked for."""

import torch
from torch import Tensor, nn

from llmtrain.checkpoint.models import StoredModel
from llmtrain.inference.threads import use_all_threads
from llmtrain.kernels.attention import sdpa
from llmtrain.model.transformer import Transformer
from llmtrain.runtime.imports import import_quietly
from llmtrain.runtime.shards import shard_of


def materialise(stored: StoredModel, dtype: torch.dtype, int8: bool, device: torch.device) -> Transformer:
    """A block at a time, so that a model fits if its INT8 weights do."""
    with torch.device("meta"):
        model = Transformer(stored.config, stored.vocab_size, stored.seq_len, sdpa.attend, dtype)
    if int8:
        import_quietly("torchao")  # It takes seconds.
        from llmtrain.inference import int8 as quantised

    names = {parameter: name for name, parameter in model.named_parameters()}
    groups = [[names.pop(parameter) for parameter in block.parameters()] for block in model.all_blocks()]
    matrices = {"embedding", "head", *model.linears()}
    for group in [[name] for name in names.values()] + groups:
        tensors = {name: torch.empty(model.get_parameter(name).shape, dtype=dtype, device=device) for name in group}
        stored.fill({name: shard_of(tensor) for name, tensor in tensors.items()})
        for name, tensor in tensors.items():
            owner, _, leaf = name.rpartition(".")
            weight = quantised.matrix(tensor) if int8 and name in matrices else tensor
            setattr(model.get_submodule(owner), leaf, nn.Parameter(weight, requires_grad=False))
    if int8:
        quantised.adapt(model)
    elif device.type == "cpu" and dtype == torch.float32:
        use_all_threads(model)

    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):  # `to_empty` would import sympy.
            setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype, device=device))
    model.fill_buffers()
    return model.eval()


def held_bytes(tensor: Tensor) -> int:
    """A quantised tensor wraps its integers and their scales."""
    if hasattr(tensor, "__tensor_flatten__"):
        return sum(held_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return tensor.nbytes
