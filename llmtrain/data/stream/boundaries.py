"""Give pre-tokenised documents the form that tokenised text has: no start token, and one end token.

Files mark their documents as `text </s>`, `<s> text </s>`, `<s> text` or `</s> text`, or only in an index. A "marker"
here is a start token or an end token. The batch builder adds the start token itself, so one left in the data would
be learned twice.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmtrain.data.formats.chunks import Chunk, Document
from llmtrain.tokenizer import Tokenizer

Ids = NDArray[Any]
Lengths = NDArray[np.int32]


def is_marker(ids: Ids, tokenizer: Tokenizer) -> NDArray[np.bool_]:
    return np.asarray((ids == tokenizer.eos_id) | (ids == tokenizer.bos_id))


def is_packed(documents: list[Document], tokenizer: Tokenizer) -> bool:
    """Whether these are not documents but packed sequences: most have one length, and markers occur inside them."""
    if len(documents) < 2 or any(isinstance(document, str) for document in documents):
        return False
    length = np.median([len(document) for document in documents])
    sequences = [document for document in documents if len(document) == length]
    if 2 * len(sequences) <= len(documents):
        return False
    text = ~is_marker(np.stack(sequences), tokenizer)
    text_before, text_after = np.maximum.accumulate(text, 1), np.maximum.accumulate(text[:, ::-1], 1)[:, ::-1]
    return bool((~text & text_before & text_after).any())


def without_outer_markers(
    tokens: Ids, lengths: Lengths, pretokenised: NDArray[np.bool_], tokenizer: Tokenizer
) -> tuple[Ids, Lengths]:
    """Remove the markers from both ends of each pre-tokenised document. Padding with the end token goes too."""
    markers, ends = np.flatnonzero(is_marker(tokens, tokenizer)), np.cumsum(lengths)
    owners = np.searchsorted(ends, markers, side="right")
    starts, ends, numbers = (ends - lengths)[owners], ends[owners], np.arange(len(markers))
    leading = markers - starts == numbers - np.searchsorted(markers, starts)
    trailing = ends - markers == np.searchsorted(markers, ends) - numbers
    return _without(tokens, lengths, markers[(leading | trailing) & pretokenised[owners]])


def with_end_tokens_only(tokens: Ids, lengths: Lengths, tokenizer: Tokenizer) -> tuple[Ids, Lengths]:
    """For undivided tokens: each group of adjacent markers becomes one end token."""
    markers = np.flatnonzero(is_marker(tokens, tokenizer))
    # An end token at the very start closes the previous chunk's document. A start token there closes nothing.
    opens = len(tokens) > 0 and tokens[0] != tokenizer.eos_id
    repeated = np.diff(markers, prepend=-1 if opens else -2) == 1
    tokens[markers] = tokenizer.eos_id
    return _without(tokens, lengths, markers[repeated])


def with_file_edges(ids: Ids, chunk: Chunk, tokenizer: Tokenizer) -> Ids:
    """A file that begins with a marker has its markers before its documents, so its last document has none after it."""
    if chunk.starts_file:
        ids = ids[np.argmin(is_marker(ids, tokenizer)) :]
    if chunk.first_id_of_file in (tokenizer.bos_id, tokenizer.eos_id):
        ids = np.append(ids, tokenizer.eos_id)
    return ids


def _without(tokens: Ids, lengths: Lengths, places: NDArray[np.intp]) -> tuple[Ids, Lengths]:
    removed = np.diff(np.searchsorted(places, np.cumsum(lengths)), prepend=0)
    return np.delete(tokens, places) if len(places) else tokens, (lengths - removed).astype(np.int32)
