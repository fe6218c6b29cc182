"""How much of a text a tokenizer loses: to `<unk>`, to lowercasing, or with the whitespace that it drops."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from llmtrain.tokenizer.interface import Tokenizer

log = logging.getLogger(__name__)

# Many byte-level tokenizers lack a few control characters. Dropping the newlines of web text loses several times this.
MAX_LOST_SHARE = 0.001
SAMPLE_CHARACTERS = 1 << 17
EXCERPT_CHARACTERS = 512


@dataclass(frozen=True)
class TextLoss:
    share: float  # Of the text's bytes.
    characters: list[str]  # The most often lost.

    @property
    def matters(self) -> bool:
        return self.share > MAX_LOST_SHARE

    def __str__(self) -> str:
        most = f" (most often {', '.join(map(repr, self.characters))})" if self.characters else ""
        return f"{self.share:.1%} of the text{most}"


def excerpts(documents: Iterable[object]) -> list[str]:
    """A bounded part of these documents, taken at even intervals through all their text. Token arrays are skipped."""
    texts = [document for document in documents if isinstance(document, str)]
    total = sum(map(len, texts))
    stride = max(EXCERPT_CHARACTERS, total * EXCERPT_CHARACTERS // SAMPLE_CHARACTERS)
    taken, offset = [], 0
    for text in texts:
        # A short document can span no start of an interval, so each has what lies within one.
        for start in range(-(offset % stride), len(text), stride):
            if start + EXCERPT_CHARACTERS > 0:
                taken.append(text[max(start, 0) : start + EXCERPT_CHARACTERS])
        offset += len(text)
    return taken


def measure_loss(tokenizer: Tokenizer, texts: list[str]) -> TextLoss:
    """Encode and decode, and count the characters that are missing or, if there are more of those, new."""
    missing, lost, total = Counter[str](), 0, 0
    for text, ids in zip(texts, tokenizer.encode(texts), strict=True):
        total += (size := len(text.encode()))
        if (decoded := tokenizer.decode(ids.tolist())) != text:
            # Neither a space at the edge, such as a dummy prefix, nor another encoding of an accent changes a text.
            before, after = (Counter(unicodedata.normalize("NFC", each.strip(" "))) for each in (text, decoded))
            missing += (gone := before - after)
            gone_bytes = sum(len(character.encode()) * count for character, count in gone.items())
            lost += min(size, max(gone_bytes, (after - before).total()))
    return TextLoss(lost / max(total, 1), [character for character, _ in missing.most_common(4)])


def spelled_share(tokenizer: Tokenizer, documents: Iterable[object], key: str) -> float:
    """The share of a validation set's bytes that bits per byte may count: a model pays nothing for the rest."""
    loss = measure_loss(tokenizer, excerpts(documents))
    if not loss.matters:
        return 1.0
    log.warning(
        f"{key}: the tokenizer loses {loss} in validation. Bits per byte counts only the bytes that it keeps, "
        "and cannot be compared with another tokenizer's."
    )
    return 1 - loss.share
