"""Measure how much text a tokenizer loses, for example to `<unk>`, to lowercasing, or by dropping whitespace."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from llmtrain.tokenizer.interface import Tokenizer

log = logging.getLogger(__name__)

# This tolerates a few missing control characters, but not a tokenizer that drops the newlines of web text.
MAX_LOST_FRACTION = 0.001
SAMPLE_CHARACTERS = 1 << 17
EXCERPT_CHARACTERS = 512


@dataclass(frozen=True)
class TextLoss:
    fraction: float  # The fraction of the text's bytes that is lost.
    characters: list[str]  # The characters that are lost most often.

    @property
    def is_significant(self) -> bool:
        return self.fraction > MAX_LOST_FRACTION

    def __str__(self) -> str:
        examples = f" (most often {', '.join(map(repr, self.characters))})" if self.characters else ""
        return f"{self.fraction:.1%} of the text{examples}"


def spread_excerpts(documents: Iterable[object]) -> list[str]:
    """Short excerpts at even intervals through these documents, of a fixed total size. Token arrays are skipped."""
    texts = [document for document in documents if isinstance(document, str)]
    total = sum(map(len, texts))
    stride = max(EXCERPT_CHARACTERS, total * EXCERPT_CHARACTERS // SAMPLE_CHARACTERS)
    excerpts, offset = [], 0
    for text in texts:
        # An excerpt may have begun in an earlier document, so start from the last excerpt before this text.
        for start in range(-(offset % stride), len(text), stride):
            if start + EXCERPT_CHARACTERS > 0:
                excerpts.append(text[max(start, 0) : start + EXCERPT_CHARACTERS])
        offset += len(text)
    return excerpts


def measure_text_loss(tokenizer: Tokenizer, texts: list[str]) -> TextLoss:
    """Round-trip each text.

    Its loss is the larger of the number of bytes dropped and the number of characters added.
    """
    missing, lost_bytes, total_bytes = Counter[str](), 0, 0
    for text, ids in zip(texts, tokenizer.encode(texts), strict=True):
        total_bytes += (size := len(text.encode()))
        if (decoded := tokenizer.decode(ids.tolist())) != text:
            # Ignore spaces at either end, such as a dummy prefix, and different encodings of the same accent.
            before, after = (Counter(unicodedata.normalize("NFC", version.strip(" "))) for version in (text, decoded))
            missing += (dropped := before - after)
            dropped_bytes = sum(len(character.encode()) * count for character, count in dropped.items())
            lost_bytes += min(size, max(dropped_bytes, (after - before).total()))
    return TextLoss(lost_bytes / max(total_bytes, 1), [character for character, _ in missing.most_common(4)])


def preserved_fraction(tokenizer: Tokenizer, documents: Iterable[object], key: str) -> float:
    """The fraction of a validation set's bytes that survive tokenising. Only those may count in bits per byte."""
    loss = measure_text_loss(tokenizer, spread_excerpts(documents))
    if not loss.is_significant:
        return 1.0
    log.warning(
        f"{key}: the tokenizer loses {loss} in validation. Bits per byte counts only the bytes that it keeps, "
        "and cannot be compared with another tokenizer's."
    )
    return 1 - loss.fraction
