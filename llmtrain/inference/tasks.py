"""Generation for each training objective: tokenize a prompt, run the model, and decode the result."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from llmtrain.errors import UserError
from llmtrain.inference.decoding import Generation, check_finite, decode
from llmtrain.inference.sampling import Sampling
from llmtrain.inference.tokens import MASK, decode_continuation, encode, encode_continuation, split_at_masks
from llmtrain.model import Model
from llmtrain.model.packing import pack
from llmtrain.tokenizer import Tokenizer


@dataclass
class CausalTask:
    """Continues the prompt."""

    model: Model
    tokenizer: Tokenizer
    context_length: int

    def start(self, prompt: str, max_tokens: int) -> Generation:
        tokens = [*self.tokenizer.prefix_ids, *encode(self.tokenizer, prompt)] or [self.tokenizer.bos_id]
        return Generation(tokens, max_tokens, self.tokenizer.stop_ids, self.context_length)

    def run(
        self, generations: Sequence[Generation], sampling: Sampling, batch_size: int, use_cache: bool = True
    ) -> Iterator[None]:
        return decode(self.model, generations, sampling, batch_size, use_cache)

    def text(self, generation: Generation, prompt: str) -> str:
        return decode_continuation(self.tokenizer, generation.prompt, generation.output)


class SpanTask(CausalTask):
    """Fills each mask with any number of tokens. If the prompt has no mask, one is appended."""

    def start(self, prompt: str, max_tokens: int) -> Generation:
        parts = split_at_masks(self.tokenizer, prompt if MASK in prompt else prompt + MASK)
        sentinels, num_masks = range(self.tokenizer.vocab_size, self.model.vocab_size), len(parts) - 1
        if num_masks >= len(sentinels):
            raise UserError(f"has {num_masks} masks, and this model can fill at most {len(sentinels) - 1}.")
        decoder_prompt, source = [self.tokenizer.bos_id, sentinels[0]], _join(parts, sentinels[:num_masks])
        return Generation(decoder_prompt, max_tokens, sentinels[num_masks:], self.context_length, source=source)

    def text(self, generation: Generation, prompt: str) -> str:
        first_sentinel = self.tokenizer.vocab_size
        spans: dict[int, list[int]] = {}
        for token in (first_sentinel, *generation.output):
            if token >= first_sentinel:
                span = spans.setdefault(token, [])
            else:
                span.append(token)
        if MASK not in prompt:
            return decode_continuation(self.tokenizer, generation.source[:-1], spans[first_sentinel])
        unfilled = encode_continuation(self.tokenizer, f" {MASK}")
        parts = (spans.get(token, unfilled) if token >= first_sentinel else [token] for token in generation.source)
        return self.tokenizer.decode(token for part in parts for token in part)


class MaskedTask(CausalTask):
    """Fills each mask with one token, all in one forward pass."""

    def start(self, prompt: str, max_tokens: int) -> Generation:
        parts = split_at_masks(self.tokenizer, prompt)
        if len(parts) == 1:
            raise UserError(f"has no mask, and a masked model cannot continue a text. Put {MASK} for each token.")
        masks = [self.tokenizer.vocab_size] * (len(parts) - 1)
        # Documents end with EOS in training, and the exported tokenizer appends it too.
        return Generation([*_join(parts, masks), self.tokenizer.eos_id], len(masks), (), self.context_length)

    def run(
        self, generations: Sequence[Generation], sampling: Sampling, batch_size: int, use_cache: bool = True
    ) -> Iterator[None]:
        mask_id, device = self.tokenizer.vocab_size, self.model.embedding.device
        for start in range(0, len(generations), batch_size):
            group = generations[start : start + batch_size]
            batch = pack([sequence.prompt for sequence in group]).to(device)
            with torch.no_grad():
                logits = check_finite(self.model(batch, batch.tokens == mask_id)[:, :mask_id], self.model)
            masks = [
                (sequence, f"{sequence.rng_key} {index}") for sequence in group for index in range(sequence.max_tokens)
            ]
            for (generation, _), token in zip(masks, sampling.sample(logits, [key for _, key in masks]), strict=True):
                generation.append(token)
                generation.stopped = generation.done
            yield

    def text(self, generation: Generation, prompt: str) -> str:
        output, mask_id = iter(generation.output), self.tokenizer.vocab_size
        return self.tokenizer.decode(next(output) if token == mask_id else token for token in generation.prompt)


def _join(parts: Sequence[list[int]], separators: Sequence[int]) -> list[int]:
    tokens = list(parts[0])
    for separator, part in zip(separators, parts[1:], strict=True):
        tokens += [separator, *part]
    return tokens


TASKS = {"causal": CausalTask, "span": SpanTask, "masked": MaskedTask}
