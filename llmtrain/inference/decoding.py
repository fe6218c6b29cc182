"""The decoding loop, with continuous batching."""

from collections import deque
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from llmtrain.errors import UserError
from llmtrain.inference.sampling import Sampling
from llmtrain.kernels.attention import sdpa
from llmtrain.model import Model
from llmtrain.model.cache import Cache, modules_with_cache
from llmtrain.model.encoders.t5 import CrossDotProductAttention
from llmtrain.model.packing import pack
from llmtrain.runtime.device import free_memory_bytes, upload

PROMPT_TOKENS_PER_BATCH = 2048  # Limits activation memory. A longer prompt still runs in one forward pass.
# The fraction of free device memory that the KV cache may use. If it would need more, the batch size is reduced.
CACHE_MEMORY_FRACTION = 0.5


@dataclass(eq=False)
class Generation:
    """The state of one sequence that is being generated."""

    prompt: list[int]  # The decoder's first tokens.
    max_tokens: int
    stop_ids: Container[int]
    context_length: int
    rng_key: str = ""  # With the seed, this determines the sequence's random numbers.
    source: list[int] = field(default_factory=list)  # The encoder's input, in an encoder-decoder.
    output: list[int] = field(default_factory=list)  # Without the stop token.
    stopped: bool = False

    @property
    def done(self) -> bool:
        return self.stopped or len(self.output) >= self.max_tokens

    @property
    def next_rng_key(self) -> str:
        return f"{self.rng_key} {len(self.output)}"

    @property
    def context_range(self) -> range:
        """The positions of the tokens in the context window. When the window overflows, its older half is dropped."""
        length, half = len(self.prompt) + len(self.output), max(1, self.context_length // 2)
        return range(max(0, (length - self.context_length + half - 1) // half * half), length)

    def context_tokens(self) -> list[int]:
        return (self.prompt + self.output)[self.context_range.start :]

    def append(self, token: int) -> None:
        if token in self.stop_ids:
            self.stopped = True
        else:
            self.output.append(token)


def decode(
    model: Model, generations: Sequence[Generation], sampling: Sampling, batch_size: int, use_cache: bool
) -> Iterator[None]:
    """Generate the sequences, yielding after each step.

    A step adds one token to every running sequence. When a sequence finishes, a waiting one takes its batch slot.
    """
    cache, slots = None, batch_size
    if use_cache and model.can_use_cache:
        cache, slots = make_cache(model, generations, batch_size)
    waiting = deque(generations)
    running: list[Generation] = []  # Indexed by cache slot.
    while running or waiting:
        # Without a cache, every step computes all the tokens of the running sequences again.
        prefill_tokens = 0 if cache else sum(len(sequence.context_range) + len(sequence.source) for sequence in running)
        new: list[Generation] = []
        while waiting and len(running) + len(new) < slots and prefill_tokens < PROMPT_TOKENS_PER_BATCH:
            new.append(waiting.popleft())
            prefill_tokens += len(new[-1].context_range) + len(new[-1].source)

        logits = check_finite(next_logits(model, running, new, cache), model)
        running += new
        tokens = sampling.sample(logits, [sequence.next_rng_key for sequence in running])
        for slot, (generation, token) in reversed(list(enumerate(zip(running, tokens, strict=True)))):
            start = generation.context_range.start
            generation.append(token)
            if generation.done or generation.context_range.start != start:
                running[slot] = running[-1]
                running.pop()
                if cache and slot < len(running):
                    cache.move(len(running), slot)
                if not generation.done:  # The context overflowed, so its newer half is prefilled again.
                    waiting.appendleft(generation)
        yield


def make_cache(model: Model, generations: Sequence[Generation], batch_size: int) -> tuple[Cache, int]:
    """Return a cache whose slots are long enough for any of the sequences, and its number of slots."""
    max_length = max(
        min(sequence.context_length, len(sequence.prompt) + sequence.max_tokens) for sequence in generations
    )
    max_source_length = max(len(sequence.source) for sequence in generations)
    max_lengths = {
        module: max_source_length if isinstance(module, CrossDotProductAttention) else max_length
        for module in modules_with_cache(model)
    }
    device, bytes_per_slot = model.embedding.device, Cache(max_lengths, 1, "meta").nbytes
    slots_that_fit = int(CACHE_MEMORY_FRACTION * free_memory_bytes(device) / max(1, bytes_per_slot))
    slots = max(1, min(batch_size, len(generations), slots_that_fit))
    return Cache(max_lengths, slots, device), slots


@torch.no_grad()
def next_logits(model: Model, running: Sequence[Generation], new: Sequence[Generation], cache: Cache | None) -> Tensor:
    """The logits of each sequence's next token. With a cache, only the last token of a running sequence is input."""
    inputs = [sequence.output[-1:] if cache else sequence.context_tokens() for sequence in running]
    inputs += [sequence.context_tokens() for sequence in new]
    sources = [sequence.source for sequence in (*running, *new) if sequence.source]
    if cache:
        cache.begin_forward([len(sequence.context_range) - 1 for sequence in running], len(new))
    device, last_positions = model.embedding.device, torch.tensor([*accumulate(map(len, inputs))]) - 1
    with sdpa_kernel([*sdpa.KERNELS, SDPBackend.MATH]):
        logits: Tensor = model(pack(inputs, sources, cache).to(device), upload(last_positions, device))
    return logits


def check_finite(logits: Tensor, model: Model) -> Tensor:
    if not logits.amax().isfinite():
        cause = "it overflows in fp16. Use bf16" if model.dtype == torch.float16 else "its weights may have diverged"
        raise UserError(f"The model's logits are not finite: {cause}.")
    return logits
