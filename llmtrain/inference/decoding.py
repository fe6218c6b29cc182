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

PROMPT_TOKENS_PER_BATCH = 2048  # Limits the activations' memory. A longer prompt still runs in one forward pass.
CACHE_MEMORY_FRACTION = 0.5  # Of the device's free memory. If the cache would need more, the batch size is reduced.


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
        """The positions of the tokens in the model's context. Whenever it overflows, its older half is dropped."""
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
    """Yield after each step, which adds a token to every running sequence. A finished sequence frees its slot."""
    cache, slots = None, batch_size
    if use_cache and model.can_use_cache:
        cache, slots = make_cache(model, generations, batch_size)
    waiting = deque(generations)
    running: list[Generation] = []  # Indexed by cache slot.
    while running or waiting:
        # Without a cache, every step computes all the tokens of the running sequences again.
        prefill_tokens = 0 if cache else sum(len(each.context_range) + len(each.source) for each in running)
        new: list[Generation] = []
        while waiting and len(running) + len(new) < slots and prefill_tokens < PROMPT_TOKENS_PER_BATCH:
            new.append(waiting.popleft())
            prefill_tokens += len(new[-1].context_range) + len(new[-1].source)

        logits = check_finite(next_logits(model, running, new, cache), model)
        running += new
        tokens = sampling.sample(logits, [each.next_rng_key for each in running])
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
    longest = max(min(each.context_length, len(each.prompt) + each.max_tokens) for each in generations)
    longest_source = max(len(each.source) for each in generations)
    max_lengths = {
        module: longest_source if isinstance(module, CrossDotProductAttention) else longest
        for module in modules_with_cache(model)
    }
    device, bytes_per_slot = model.embedding.device, Cache(max_lengths, 1, "meta").nbytes
    slots_that_fit = int(CACHE_MEMORY_FRACTION * free_memory_bytes(device) / max(1, bytes_per_slot))
    slots = max(1, min(batch_size, len(generations), slots_that_fit))
    return Cache(max_lengths, slots, device), slots


@torch.no_grad()
def next_logits(model: Model, running: Sequence[Generation], new: Sequence[Generation], cache: Cache | None) -> Tensor:
    """The logits of each sequence's next token. With a cache, a running sequence computes only its last token."""
    inputs = [each.output[-1:] if cache else each.context_tokens() for each in running]
    inputs += [each.context_tokens() for each in new]
    sources = [each.source for each in (*running, *new) if each.source]
    if cache:
        cache.begin_pass([len(each.context_range) - 1 for each in running], len(new))
    device, last = model.embedding.device, torch.tensor([*accumulate(map(len, inputs))]) - 1
    with sdpa_kernel([*sdpa.KERNELS, SDPBackend.MATH]):
        logits: Tensor = model(pack(inputs, sources, cache).to(device), upload(last, device))
    return logits


def check_finite(logits: Tensor, model: Model) -> Tensor:
    if not logits.amax().isfinite():
        cause = "it overflows in fp16. Use bf16" if model.dtype == torch.float16 else "its weights may have diverged"
        raise UserError(f"The model's logits are not finite: {cause}.")
    return logits
