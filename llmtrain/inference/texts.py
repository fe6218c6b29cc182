"""Prompts to tokens and back, for models that continue a text and for those that fill its blanks."""

import re
from collections.abc import Sequence

from llmtrain.errors import UserError
from llmtrain.tokenizer import Tokenizer

BLANK = "<mask>"
# A word's token holds the space before it, so the blank does too.
BLANK_PATTERN = re.compile(rf" ?{BLANK}")


def encode(tokenizer: Tokenizer, text: str) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError("is not valid UTF-8.") from None
    ids: list[int] = tokenizer.encode([text])[0].tolist()
    return ids


def around_blanks(tokenizer: Tokenizer, prompt: str) -> list[list[int]]:
    """The tokens before the first blank, between each two, and after the last."""
    first, *others = BLANK_PATTERN.split(prompt)
    return [encode(tokenizer, first), *(encode_within(tokenizer, text) for text in others)]


def encode_within(tokenizer: Tokenizer, text: str) -> list[int]:
    """Without the space that some tokenizers put at a text's start."""
    line_end, ids = encode(tokenizer, "\n"), encode(tokenizer, f"\n{text}")
    return ids[len(line_end) :] if ids[: len(line_end)] == line_end else encode(tokenizer, text)


def encode_pair(tokenizer: Tokenizer, context: str, continuation: str) -> tuple[list[int], list[int]]:
    """The joined text's tokens, as training would see them, split after the last that lies wholly in the context."""
    if not continuation:
        return encode(tokenizer, context), []
    joined = encode(tokenizer, context + continuation)
    context = context.rstrip(" ")  # A space belongs to the next word, whether or not they share a token.
    alone, split = encode(tokenizer, context), 0
    while split < min(len(alone), len(joined)) and alone[split] == joined[split]:
        split += 1
    # The continuation may have changed how the context's last word is tokenized.
    while split < len(joined) - 1 and joined[:split] != alone:
        if not context.startswith(tokenizer.decode(joined[: split + 1])):
            break
        split += 1
    return joined[:split], joined[split:]


def filled(parts: Sequence[list[int]], blanks: Sequence[list[int]]) -> list[int]:
    return [token for part, blank in zip(parts, [*blanks, []], strict=True) for token in part + blank]


def continuation(tokenizer: Tokenizer, prompt: list[int], written: list[int]) -> str:
    """Decoded with the prompt, since on its own the first token would lose its space."""
    before, whole = tokenizer.decode(prompt), tokenizer.decode(prompt + written)
    if whole.startswith(before):
        return whole[len(before) :]
    return tokenizer.decode(written)  # Stray bytes have spoiled the prompt's last character.


def label(tokenizer: Tokenizer, token: int) -> str:
    """One token, for a person to read."""
    if token >= tokenizer.vocab_size:
        return BLANK
    if token in (tokenizer.bos_id, tokenizer.eos_id):
        return "<start>" if token == tokenizer.bos_id else "<end>"
    return continuation(tokenizer, encode(tokenizer, "a"), [token])
