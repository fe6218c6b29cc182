"""Tokenizers need tens of bytes of memory a character, and slow down, on one long text. So it is given in parts."""

import itertools
import re
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from llmtrain.tokenizer.interface import Tokenizer

PART_CHARACTERS = 1 << 15
CONTEXT = 256
TRIES = 2
# Between two words; failing that, after a line or at the end of a word.
PLACES = (re.compile(r"(?<=\w) (?=\w)"), re.compile(r"(?<=\n)(?=\S)|(?<=\w)(?=\W)"))
# For a text with no such place.
LONGEST_WHOLE = 1 << 19
OVERLAP = 1 << 11
SHIFTS = 256

Ids = NDArray[np.int32]
Encode = Callable[[list[str]], list[Ids]]


def split_for_encoding(text: str, tokenizer: Tokenizer) -> list[str]:
    """Parts whose ids, end to end, are the text's. Each cut is checked on the text around it."""
    parts, start = [], 0
    for near in range(PART_CHARACTERS, len(text) - PART_CHARACTERS // 2, PART_CHARACTERS):
        if cut := _harmless_cut(text, near, tokenizer):
            parts.append(text[start : cut[0]])
            start = cut[1]
    return [*parts, text[start:]]


def _harmless_cut(text: str, near: int, tokenizer: Tokenizer) -> tuple[int, int] | None:
    for places in PLACES:
        for place in itertools.islice(places.finditer(text, near, near + PART_CHARACTERS // 4), TRIES):
            end = place.start()
            # A tokenizer that puts a space before every text needs the space taken away.
            for start in dict.fromkeys(place.span()):
                first, last = end - CONTEXT, end + CONTEXT
                whole, left, right = tokenizer.encode([text[first:last], text[first:end], text[start:last]])
                if np.array_equal(whole, np.concatenate([left, right])):
                    return end, start
    return None


def encode_bounded(encode: Encode, texts: list[str]) -> list[Ids]:
    """`encode(texts)`, in bounded memory even if a text is one long word."""
    short = iter(encode([text for text in texts if len(text) <= LONGEST_WHOLE]))
    return [next(short) if len(text) <= LONGEST_WHOLE else _encode_overlapping(encode, text) for text in texts]


def _encode_overlapping(encode: Encode, text: str) -> Ids:
    """Encode overlapping parts, and join each two at a token where both agree with the overlap's own ids."""
    done: list[Ids] = []
    start, end, used = 0, PART_CHARACTERS, 0
    (ids,) = encode([text[:end]])
    while end < len(text):
        if joint := _next_part(encode, text, ids, end):
            start, following, dropped, skipped = joint
            done.append(ids[used : len(ids) - dropped])
            ids, end, used = following, end + PART_CHARACTERS, skipped
        else:
            end += end - start
            (ids,) = encode([text[start:end]])
    return np.concatenate([*done, ids[used:]])


def _next_part(encode: Encode, text: str, ids: Ids, end: int) -> tuple[int, Ids, int, int] | None:
    """Its start and ids, how many of `ids` to drop from their end, and how many of its own to skip."""
    # In a repetitive text, the tokens agree only if the overlap starts in step with them.
    for start in range(end - OVERLAP, end - OVERLAP - SHIFTS, -1):
        (overlap,) = encode([text[start:end]])
        skipped = len(overlap) // 2
        dropped = len(overlap) - skipped
        if np.array_equal(ids[len(ids) - dropped :], overlap[skipped:]):
            (following,) = encode([text[start : end + PART_CHARACTERS]])
            if np.array_equal(following[:skipped], overlap[:skipped]):
                return start, following, dropped, skipped
            break
    return None
