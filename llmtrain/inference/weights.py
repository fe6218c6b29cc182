"""Build a model for inference from stored weights."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from llmtrain.checkpoint.models import StoredModel
from llmtrain.model import Model
from llmtrain.model.meta import meta_model
from llmtrain.model.plugin_checks import adapt_to_plugins
from llmtrain.model.tensors import buffers_moved_to, persistent_buffers, replace_parameters, stored_tensors
from llmtrain.runtime.imports import import_quietly
from llmtrain.runtime.shards import shard_of

MAX_TOKENS_FOR_SPLIT_MATMUL = 64


def build_model(stored: StoredModel, dtype: torch.dtype, int8: bool, device: torch.device) -> Model:
    """Load the model one block at a time. With `int8`, only the quantised model then has to fit in memory."""
    model = meta_model(stored.config, stored.vocab_size, stored.seq_len, dtype).requires_grad_(False)
    adapt_to_plugins(model, device)
    if int8:
        import_quietly("torchao")  # The import takes seconds, so it is done only for INT8.
        from llmtrain.inference import int8 as quantisation

    names = {parameter: name for name, parameter in model.named_parameters()}
    by_block = [[names.pop(weight) for weight in block.parameters() if weight in names] for block in model.all_blocks()]
    to_quantise = {"embedding", "head", *model.linears()} if int8 else set()
    dtypes = dict.fromkeys(model.fp32_parameters(), torch.float32)
    loaded: dict[str, Tensor] = {}
    for group in [[name] for name in names.values()] + by_block:
        shapes = {name: model.get_parameter(name).shape for name in group}
        tensors = {
            name: torch.empty(shape, dtype=dtypes.get(name, dtype), device=device) for name, shape in shapes.items()
        }
        stored.fill({name: shard_of(tensor) for name, tensor in tensors.items()})
        loaded |= tensors | {name: quantisation.quantise(tensors[name]) for name in group if name in to_quantise}
    with buffers_moved_to(model, device):
        replace_parameters(model, lambda name, _: loaded[name])
    if buffers := persistent_buffers(model):
        stored.fill({name: shard_of(buffer) for name, buffer in stored_tensors(model).items() if name in buffers})

    if int8:
        quantisation.patch_model(model)
    elif device.type == "cpu" and dtype == torch.float32:
        for layer in model.linears().values():
            layer.matmul = _threaded_linear
        model.logits = partial(_threaded_logits, model.output_matrix(), model.vocab_size)  # type: ignore[method-assign]
    return model.eval()


def tensor_bytes(tensor: Tensor) -> int:
    """A tensor's size in bytes. For a quantised tensor, this includes both the integers and the scales."""
    if hasattr(tensor, "__tensor_flatten__"):
        return sum(tensor_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return tensor.nbytes


def _threaded_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` on all CPU threads.

    With few tokens, MKL runs a matmul on one thread but a batched matmul on all threads. So the weight is split into a
    batch of smaller matrices.
    """
    parts = math.gcd(weight.size(0), torch.get_num_threads())
    if parts == 1 or x.size(0) > MAX_TOKENS_FOR_SPLIT_MATMUL:
        return F.linear(x, weight, bias)
    y = torch.bmm(x.expand(parts, -1, -1), weight.view(parts, -1, x.size(1)).mT).transpose(0, 1).flatten(1)
    return y if bias is None else y + bias


def _threaded_logits(head: Tensor, vocab_size: int, x: Tensor, positions: slice | Tensor) -> Tensor:
    return _threaded_linear(x[positions], head)[:, :vocab_size]
