"""What a prompt means to a model of each objective: how it becomes a draft, and how the draft becomes text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from llmtrain.errors import UserError
from llmtrain.inference.decoding import checked, write
from llmtrain.inference.drafts import Draft
from llmtrain.inference.sampling import Sampling
from llmtrain.inference.texts import BLANK, around_blanks, continuation, encode, encode_within, filled
from llmtrain.model import Model
from llmtrain.model.packing import pack
from llmtrain.tokenizer import Tokenizer


@dataclass
class Causal:
    """The prompt is continued."""

    model: Model
    tokenizer: Tokenizer
    context: int

    def draft(self, prompt: str, max_tokens: int) -> Draft:
        """An error's message goes on from the prompt's name."""
        tokens = [*self.tokenizer.prefix_ids, *encode(self.tokenizer, prompt)] or [self.tokenizer.bos_id]
        return Draft(tokens, max_tokens, self.tokenizer.stop_ids, self.context)

    def write(
        self, drafts: Sequence[Draft], sampling: Sampling, batch_size: int, use_cache: bool = True
    ) -> Iterator[None]:
        return write(self.model, drafts, sampling, batch_size, use_cache)

    def text(self, draft: Draft, prompt: str) -> str:
        return continuation(self.tokenizer, draft.prompt, draft.written)


class Span(Causal):
    """Each blank is filled with any number of tokens. A prompt with none is taken to end in one."""

    def draft(self, prompt: str, max_tokens: int) -> Draft:
        parts = around_blanks(self.tokenizer, prompt if BLANK in prompt else prompt + BLANK)
        sentinels, blanks = range(self.tokenizer.vocab_size, self.model.vocab_size), len(parts) - 1
        if blanks >= len(sentinels):
            raise UserError(f"has {blanks} blanks, and this model can fill {len(sentinels) - 1}.")
        source = filled(parts, [[sentinel] for sentinel in sentinels[:blanks]])
        return Draft([self.tokenizer.bos_id, sentinels[0]], max_tokens, sentinels[blanks:], self.context, source=source)

    def text(self, draft: Draft, prompt: str) -> str:
        first = self.tokenizer.vocab_size
        spans: dict[int, list[int]] = {}
        for token in (first, *draft.written):
            if token >= first:
                span = spans.setdefault(token, [])
            else:
                span.append(token)
        if BLANK not in prompt:
            return continuation(self.tokenizer, draft.source[:-1], spans[first])
        unreached = encode_within(self.tokenizer, f" {BLANK}")
        parts = (spans.get(token, unreached) if token >= first else [token] for token in draft.source)
        return self.tokenizer.decode(token for part in parts for token in part)


class Masked(Causal):
    """Each blank is filled with one token, all in one pass."""

    def draft(self, prompt: str, max_tokens: int) -> Draft:
        parts = around_blanks(self.tokenizer, prompt)
        if len(parts) == 1:
            raise UserError(f"has no blank, and a masked model cannot continue a text. Put {BLANK} for each token.")
        masks = [[self.tokenizer.vocab_size]] * (len(parts) - 1)
        # It ends as a document does in training, and as the export's tokenizer ends it.
        return Draft([*filled(parts, masks), self.tokenizer.eos_id], len(masks), (), self.context)

    def write(
        self, drafts: Sequence[Draft], sampling: Sampling, batch_size: int, use_cache: bool = True
    ) -> Iterator[None]:
        mask, device = self.tokenizer.vocab_size, self.model.embedding.device
        for start in range(0, len(drafts), batch_size):
            some = drafts[start : start + batch_size]
            batch = pack([draft.prompt for draft in some]).to(device)
            with torch.no_grad():
                logits = checked(self.model(batch, batch.tokens == mask)[:, :mask], self.model)
            blanks = [(draft, f"{draft.name} {index}") for draft in some for index in range(draft.max_tokens)]
            for (draft, _), token in zip(blanks, sampling.draw(logits, [name for _, name in blanks]), strict=True):
                draft.add(token)
                draft.ended = draft.done
            yield

    def text(self, draft: Draft, prompt: str) -> str:
        written = iter(draft.written)
        return self.tokenizer.decode(next(written) if t == self.tokenizer.vocab_size else t for t in draft.prompt)


TASKS = {"causal": Causal, "span": Span, "masked": Masked}
