"""Convert a user's text or token ids to validated tokens, and tokens back to text.

Error messages here start with a verb. The caller prefixes them with a subject, such as "Prompt 2".
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llmtrain.errors import UserError
from llmtrain.tokenizer import Tokenizer

Ids = Tensor | NDArray[Any] | Sequence[int] | Sequence[Sequence[int]]

MASK = "<mask>"
MASK_PATTERN = re.compile(rf" ?{MASK}")  # A word's token includes the space before it, so a mask does too.


def as_ids(ids: Ids, vocab_size: int) -> Tensor:
    """Check the ids, and return them as an int64 tensor on the CPU."""
    if isinstance(ids, str):
        raise UserError("must be token ids, not text. Get them from `model.encode(text)`.")
    try:
        array = np.asarray(ids.cpu() if isinstance(ids, Tensor) else ids)
    except (ValueError, TypeError, RuntimeError):
        raise UserError("must be integer token ids, in rows of equal length.") from None
    if array.size and array.dtype.kind not in "iu":
        raise UserError(f"must be integer token ids, not {array.dtype.name}.")
    if (unknown := array[(array < 0) | (array >= vocab_size)]).size:
        raise UserError(f"has the token id {unknown[0]}, and the model's ids are 0 to {vocab_size - 1}.")
    return torch.from_numpy(array.astype(np.int64))


def encode(tokenizer: Tokenizer, text: str) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError("is not valid UTF-8.") from None
    ids: list[int] = tokenizer.encode([text])[0].tolist()
    return ids


def split_at_masks(tokenizer: Tokenizer, prompt: str) -> list[list[int]]:
    """The tokens before the first mask, between the masks, and after the last."""
    first, *others = MASK_PATTERN.split(prompt)
    return [encode(tokenizer, first), *(encode_continuation(tokenizer, text) for text in others)]


def encode_continuation(tokenizer: Tokenizer, text: str) -> list[int]:
    """Encode without the space that some tokenizers add at the start of a text."""
    line_end, ids = encode(tokenizer, "\n"), encode(tokenizer, f"\n{text}")
    return ids[len(line_end) :] if ids[: len(line_end)] == line_end else encode(tokenizer, text)


def encode_pair(tokenizer: Tokenizer, context: str, continuation: str) -> tuple[list[int], list[int]]:
    """Tokenize the joined text, as training would, and split it after the last token that is fully in the context."""
    if not continuation:
        return encode(tokenizer, context), []
    joined = encode(tokenizer, context + continuation)
    context = context.rstrip(" ")  # A space belongs to the next word, whether or not they share a token.
    context_ids, split = encode(tokenizer, context), 0
    while split < min(len(context_ids), len(joined)) and context_ids[split] == joined[split]:
        split += 1
    # The continuation may have changed how the context's last word is tokenized.
    while split < len(joined) - 1 and joined[:split] != context_ids:
        if not context.startswith(tokenizer.decode(joined[: split + 1])):
            break
        split += 1
    return joined[:split], joined[split:]


def decode_continuation(tokenizer: Tokenizer, prompt: list[int], output: list[int]) -> str:
    """Decode `output` together with the prompt, because on its own its first token would lose a leading space."""
    prompt_text, joined = tokenizer.decode(prompt), tokenizer.decode(prompt + output)
    if joined.startswith(prompt_text):
        return joined[len(prompt_text) :]
    return tokenizer.decode(output)  # Invalid bytes in the output changed the prompt's last character.


def token_label(tokenizer: Tokenizer, token: int) -> str:
    """A token as readable text."""
    if token >= tokenizer.vocab_size:
        return MASK
    if token in (tokenizer.bos_id, tokenizer.eos_id):
        return "<start>" if token == tokenizer.bos_id else "<end>"
    return decode_continuation(tokenizer, encode(tokenizer, "a"), [token])
