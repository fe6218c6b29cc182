"""From a stored model to the training model's own modules, with their weights in the precision asked for."""

import torch
from torch import Tensor

from llmtrain.checkpoint.models import StoredModel
from llmtrain.inference.threads import use_all_threads
from llmtrain.model import Model
from llmtrain.model.meta import meta_model
from llmtrain.model.plugin_checks import apply_findings
from llmtrain.model.tensors import buffers_moved_to, persistent_buffers, replace_parameters, stored_tensors
from llmtrain.runtime.imports import import_quietly
from llmtrain.runtime.shards import shard_of


def materialise(stored: StoredModel, dtype: torch.dtype, int8: bool, device: torch.device) -> Model:
    """It loads and quantises one block at a time, so a model fits in memory if its INT8 weights do."""
    model = meta_model(stored.config, stored.vocab_size, stored.seq_len, dtype).requires_grad_(False)
    apply_findings(model, device)
    if int8:
        import_quietly("torchao")  # The import takes seconds, so only INT8 pays for it.
        from llmtrain.inference import int8 as quantised

    names = {parameter: name for name, parameter in model.named_parameters()}
    by_block = [[names.pop(each) for each in block.parameters() if each in names] for block in model.all_blocks()]
    to_quantise = {"embedding", "head", *model.linears()} if int8 else set()
    loaded: dict[str, Tensor] = {}
    for group in [[name] for name in names.values()] + by_block:
        tensors = {name: torch.empty(model.get_parameter(name).shape, dtype=dtype, device=device) for name in group}
        stored.fill({name: shard_of(tensor) for name, tensor in tensors.items()})
        loaded |= {name: quantised.matrix(each) if name in to_quantise else each for name, each in tensors.items()}
    with buffers_moved_to(model, device):
        replace_parameters(model, lambda name, _: loaded[name])
    if buffers := persistent_buffers(model):
        stored.fill({name: shard_of(each) for name, each in stored_tensors(model).items() if name in buffers})

    if int8:
        quantised.adapt(model)
    elif device.type == "cpu" and dtype == torch.float32:
        use_all_threads(model)
    return model.eval()


def held_bytes(tensor: Tensor) -> int:
    """A quantised tensor wraps its integers and their scales."""
    if hasattr(tensor, "__tensor_flatten__"):
        return sum(held_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return tensor.nbytes
