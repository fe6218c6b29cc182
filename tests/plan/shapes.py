"""Small configs whose peak memory has different causes. The CPU and the GPU tests share them."""

from benchmarks.allocator import peak_of_a_step
from llmtrain.memory.auto_batch import Machine
from llmtrain.memory.estimate import MemoryEstimator
from llmtrain.memory.tracker import PEAK
from tests.helpers import make_stepper, settings, take_steps


def small_config(overrides, scale=1):
    """`scale` multiplies the widths and the lengths."""
    sizes = {"model.dim": 64, "model.ffn_dim": 192, "data.seq_len": 128, "train.batch_tokens": 512, "vocab": 1000}
    given = dict(override.split("=") for override in overrides.split())
    sizes = {key: scale * int(given.pop(key, size)) for key, size in sizes.items()}
    vocab_size = sizes.pop("vocab")
    defaults = {"train.micro_batch_size": 2, "parallel.activation_checkpointing": "none"}
    return settings(*(f"{key}={value}" for key, value in (defaults | sizes | given).items()), vocab_size=vocab_size)


SHAPES = {
    "one micro-batch": "train.micro_batch_size=4 model.layers=3",
    "deep, with gradient accumulation": "model.layers=9 train.batch_tokens=768",
    "full activation checkpointing": "model.layers=8 parallel.activation_checkpointing=full vocab=320",
    "long, with a window": "data.seq_len=1024 train.batch_tokens=1024 train.micro_batch_size=1 model.window=64 "
    "parallel.activation_checkpointing=selective",
    "a large tied vocabulary": "vocab=16000 model.tie_embeddings=true optim=adamw",
    "mostly weights": "model.dim=192 model.ffn_dim=512 model.layers=3 data.seq_len=8 train.batch_tokens=16",
    "experts": "model.experts.count=4 model.experts.top_k=2",
    "an encoder-decoder": "model.objective=span model.norm=layer model.bias=true model.feed_forward=gelu",
}


def real_peak(world, config):
    def make_step():
        stepper = make_stepper(config, world)
        stepper.cuda_graph = None  # The allocator does not see what a CUDA graph replays.
        return lambda: take_steps(stepper, [1])

    return peak_of_a_step(make_step, world.device)


def estimated_peak(config, device_type, dtype, ranks=1, zero_stage=3):
    machine = Machine(device_type, ranks, 0, dtype, config.train.compile is not False)
    choices = config.parallel.activation_checkpointing, config.train.micro_batch_size
    return MemoryEstimator(config, machine).usage(*choices, zero_stage)[PEAK]
