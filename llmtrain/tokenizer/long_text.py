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
    """The end of one part and the start of the next, at a cut after `near` that changes no token."""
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
    """`encode(texts)`, in bounded memory even if a text is one long word."""
    short = iter(encode([text for text in texts if len(text) <= MAX_UNSPLIT_CHARACTERS]))
    return [next(short) if len(text) <= MAX_UNSPLIT_CHARACTERS else _encode_overlapping(encode, text) for text in texts]


def _encode_overlapping(encode: Encode, text: str) -> Ids:
    """Encode overlapping parts, and join neighbours at a token where both agree with the ids of the overlap itself."""
    done: list[Ids] = []
    start, end, used = 0, PART_CHARACTERS, 0
    (ids,) = encode([text[:end]])
    while end < len(text):
        if next_part := _next_part(encode, text, ids, end):
            start, following, dropped, skipped = next_part
            done.append(ids[used : len(ids) - dropped])
            ids, end, used = following, end + PART_CHARACTERS, skipped
        else:
            end += end - start
            (ids,) = encode([text[start:end]])
    return np.concatenate([*done, ids[used:]])


def _next_part(encode: Encode, text: str, ids: Ids, end: int) -> tuple[int, Ids, int, int] | None:
    """The next part's start and ids, how many tokens to drop from the end of `ids`, and how many of its own to skip."""
    # In a repetitive text, the tokens agree only if the overlap starts on a token boundary.
    for start in range(end - OVERLAP, end - OVERLAP - MAX_OVERLAP_SHIFTS, -1):
        (overlap,) = encode([text[start:end]])
        skipped = len(overlap) // 2
        dropped = len(overlap) - skipped
        if np.array_equal(ids[len(ids) - dropped :], overlap[skipped:]):
            (following,) = encode([text[start : end + PART_CHARACTERS]])
            if np.array_equal(following[:skipped], overlap[:skipped]):
                return start, following, dropped, skipped
            break
    return None
