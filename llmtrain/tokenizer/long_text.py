"""Encode a long text in parts. On one long string, tokenizers slow down and need tens of bytes per character."""

import itertools
import re
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from llmtrain.tokenizer.interface import Tokenizer

PART_CHARACTERS = 1 << 15
CUT_CONTEXT = 256  # Characters on each side of a cut that are encoded to check it.
TRIES_PER_PATTERN = 2
# Cut between two words if possible, or else after a line or at the end of a word.
CUT_PATTERNS = (re.compile(r"(?<=\w) (?=\w)"), re.compile(r"(?<=\n)(?=\S)|(?<=\w)(?=\W)"))
# A text with nowhere to cut is encoded in overlapping parts if it is longer than this.
MAX_UNSPLIT_CHARACTERS = 1 << 19
OVERLAP = 1 << 11
MAX_OVERLAP_SHIFTS = 256

Ids = NDArray[np.int32]
Encode = Callable[[list[str]], list[Ids]]


def split_for_encoding(text: str, tokenizer: Tokenizer) -> list[str]:
    """Split a text so that the parts' ids, concatenated, are the text's ids. Each cut is checked in its context."""
    parts, start = [], 0
    for near in range(PART_CHARACTERS, len(text) - PART_CHARACTERS // 2, PART_CHARACTERS):
        if cut := _safe_cut(text, near, tokenizer):
            parts.append(text[start : cut[0]])
            start = cut[1]
    return [*parts, text[start:]]


def _safe_cut(text: str, near: int, tokenizer: Tokenizer) -> tuple[int, int] | None:
    """Find a cut after `near` that changes no token. Return where the left part ends and the right part starts."""
    for pattern in CUT_PATTERNS:
        for match in itertools.islice(pattern.finditer(text, near, near + PART_CHARACTERS // 4), TRIES_PER_PATTERN):
            end = match.start()
            # Also try dropping the space, for tokenizers that add one before every text.
            for start in dict.fromkeys(match.span()):
                first, last = end - CUT_CONTEXT, end + CUT_CONTEXT
                whole, left, right = tokenizer.encode([text[first:last], text[first:end], text[start:last]])
                if np.array_equal(whole, np.concatenate([left, right])):
                    return end, start
    return None


def encode_bounded(encode: Encode, texts: list[str]) -> list[Ids]:
    """Like `encode(texts)`, but with bounded memory even if a text is one long word."""
    short = iter(encode([text for text in texts if len(text) <= MAX_UNSPLIT_CHARACTERS]))
    return [next(short) if len(text) <= MAX_UNSPLIT_CHARACTERS else _encode_overlapping(encode, text) for text in texts]


def _encode_overlapping(encode: Encode, text: str) -> Ids:
    """Encode a text in overlapping parts.

    Two neighbouring parts are joined in the middle of their overlap, once both agree with the overlap encoded alone.
    """
    finished_ids: list[Ids] = []
    start, end, first_kept = 0, PART_CHARACTERS, 0
    (ids,) = encode([text[:end]])
    while end < len(text):
        if next_part := _next_part(encode, text, ids, end):
            start, next_ids, num_dropped, num_skipped = next_part
            finished_ids.append(ids[first_kept : len(ids) - num_dropped])
            ids, end, first_kept = next_ids, end + PART_CHARACTERS, num_skipped
        else:
            end += end - start
            (ids,) = encode([text[start:end]])
    return np.concatenate([*finished_ids, ids[first_kept:]])


def _next_part(encode: Encode, text: str, ids: Ids, end: int) -> tuple[int, Ids, int, int] | None:
    """Encode the part that follows `ids`. Return None if the two parts cannot be joined.

    Otherwise return the new part's start offset, its ids, the number of tokens to drop from the end of `ids`, and the
    number to skip at the start of the new ids.
    """
    # In a repetitive text, the tokens agree only if the overlap starts on a token boundary.
    for start in range(end - OVERLAP, end - OVERLAP - MAX_OVERLAP_SHIFTS, -1):
        (overlap,) = encode([text[start:end]])
        num_skipped = len(overlap) // 2
        num_dropped = len(overlap) - num_skipped
        if np.array_equal(ids[len(ids) - num_dropped :], overlap[num_skipped:]):
            (next_ids,) = encode([text[start : end + PART_CHARACTERS]])
            if np.array_equal(next_ids[:num_skipped], overlap[:num_skipped]):
                return start, next_ids, num_dropped, num_skipped
            break
    return None
