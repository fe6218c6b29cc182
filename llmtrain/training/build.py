"""From settings to a model that is ready to train."""

import torch
from torch.distributed.device_mesh import DeviceMesh

from llmtrain.config.schema import Config
from llmtrain.kernels.attention.backends import BACKENDS
from llmtrain.model.transformer import Transformer
from llmtrain.parallel.compilation import compile_model
from llmtrain.parallel.recomputation import recompute
from llmtrain.parallel.sharding import shard
from llmtrain.runtime.shards import Shard, local, shard_of
from llmtrain.training.choices import Choices
from llmtrain.training.initialise import initialise


def build(config: Config, mesh: DeviceMesh | None, choices: Choices, device: torch.device) -> Transformer:
    """No rank ever holds more than its shards: memory comes last."""
    attend = BACKENDS[choices.attention].load()
    with torch.device("meta"):
        model = Transformer(config.model, config.tokenizer.vocab_size, config.data.seq_len, attend, choices.dtype)
    recompute(model, choices.recomputation)
    if choices.compile:
        compile_model(model)
    if mesh is not None:
        shard(model, mesh)
    model.to_empty(device=device)
    if local(model.embedding).untyped_storage().device.type != "meta":  # Fake and meta tensors have no values.
        initialise(model, weights(model), config.run.seed)
    return model


def weights(model: Transformer) -> dict[str, Shard]:
    return {name: shard_of(parameter) for name, parameter in model.named_parameters()}
