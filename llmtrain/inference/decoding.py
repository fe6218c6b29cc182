"""The loops that write drafts to their ends."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from llmtrain.errors import UserError
from llmtrain.inference.cache import make_cache, next_logits
from llmtrain.inference.drafts import Draft
from llmtrain.inference.sampling import Sampling
from llmtrain.model import Model
from llmtrain.model.packing import pack

PROMPT_TOKENS_PER_BATCH = 2048  # Bounds the activations, unless one prompt is longer.


def write(
    model: Model, drafts: Sequence[Draft], sampling: Sampling, batch_size: int, use_cache: bool = True
) -> Iterator[None]:
    """Yield after each pass, which adds a token to every running draft. A finished one's slot goes to the next."""
    cache, slots = make_cache(model, drafts, batch_size) if use_cache and model.can_use_cache else (None, batch_size)
    waiting = deque(drafts)
    running: list[Draft] = []  # By slot.
    while running or waiting:
        # Without a cache, every forward pass computes the running drafts' tokens again.
        repeated = 0 if cache else sum(len(draft.in_view) + len(draft.source) for draft in running)
        fresh = _admit(waiting, slots - len(running), repeated)
        logits = checked(next_logits(model, running, fresh, cache), model)
        running += fresh
        tokens = sampling.draw(logits, [draft.next_draw for draft in running])
        for slot, (draft, token) in reversed(list(enumerate(zip(running, tokens, strict=True)))):
            start = draft.in_view.start
            draft.add(token)
            if draft.done or draft.in_view.start != start:
                running[slot] = running[-1]
                running.pop()
                if cache and slot < len(running):
                    cache.move(len(running), slot)
                if not draft.done:  # It has outgrown the context, and its newer half is read again.
                    waiting.appendleft(draft)
        yield


def _admit(waiting: deque[Draft], free_slots: int, tokens: int) -> list[Draft]:
    fresh: list[Draft] = []
    while waiting and len(fresh) < free_slots and tokens < PROMPT_TOKENS_PER_BATCH:
        fresh.append(draft := waiting.popleft())
        tokens += len(draft.in_view) + len(draft.source)
    return fresh


@torch.no_grad()
def write_uncached(
    model: Model, draft: Draft, sampling: Sampling, device: torch.device, agree: Callable[[int], int] = int
) -> None:
    """A whole pass for each token, which a model can take however it is sharded. Ranks `agree` on each token."""
    while not draft.done:
        batch = pack([draft.recent()], sources=[draft.source] if draft.source else [])
        logits = model(batch.to(device), logits_at=slice(-1, None))
        draft.add(agree(sampling.draw(logits, [draft.next_draw])[0]))


def checked(logits: Tensor, model: Model) -> Tensor:
    if not logits.amax().isfinite():
        cause = "fp16 has too little range for it. Use bf16" if model.dtype == torch.float16 else "its weights are bad"
        raise UserError(f"The model's logits are not finite: {cause}.")
    return logits
