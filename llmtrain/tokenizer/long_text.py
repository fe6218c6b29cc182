"""Tokenizers need tens of bytes of memory a character, and slow down, on one long text. So it is given in parts."""

import itertools
import re

import numpy as np

from llmtrain.tokenizer.interface import Tokenizer

PART_CHARACTERS = 1 << 15
CONTEXT = 256
TRIES = 2
# Between two words; failing that, after a line or at the end of a word.
PLACES = (re.compile(r"(?<=\w) (?=\w)"), re.compile(r"(?<=\n)(?=\S)|(?<=\w)(?=\W)"))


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
