"""Bring pre-tokenised documents into the same form as tokenised text: no BOS token, and one EOS token at the end.

Token files delimit documents as `text </s>`, `<s> text </s>`, `<s> text` or `</s> text`, or only in an index. "Special"
here means BOS or EOS. The batch builder adds BOS itself, so a BOS left in the data would appear twice.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmtrain.data.formats.chunks import Chunk, Document
from llmtrain.tokenizer import Tokenizer

Ids = NDArray[Any]
Lengths = NDArray[np.int32]


def is_special(ids: Ids, tokenizer: Tokenizer) -> NDArray[np.bool_]:
    return np.asarray((ids == tokenizer.eos_id) | (ids == tokenizer.bos_id))


def is_packed(documents: list[Document], tokenizer: Tokenizer) -> bool:
    """Whether these are already packed sequences: most have the same length, and special tokens occur inside them."""
    if len(documents) < 2 or any(isinstance(document, str) for document in documents):
        return False
    length = np.median([len(document) for document in documents])
    sequences = [document for document in documents if len(document) == length]
    if 2 * len(sequences) <= len(documents):
        return False
    is_text = ~is_special(np.stack(sequences), tokenizer)
    text_before, text_after = np.maximum.accumulate(is_text, 1), np.maximum.accumulate(is_text[:, ::-1], 1)[:, ::-1]
    return bool((~is_text & text_before & text_after).any())


def strip_special_tokens(
    tokens: Ids, lengths: Lengths, pretokenised: NDArray[np.bool_], tokenizer: Tokenizer
) -> tuple[Ids, Lengths]:
    """Remove the special tokens from both ends of each pre-tokenised document, including any EOS padding."""
    special_indices, ends = np.flatnonzero(is_special(tokens, tokenizer)), np.cumsum(lengths)
    document_of = np.searchsorted(ends, special_indices, side="right")
    starts, ends, ordinals = (ends - lengths)[document_of], ends[document_of], np.arange(len(special_indices))
    # A special token is leading if every token before it in its document is special too, and likewise trailing.
    leading = special_indices - starts == ordinals - np.searchsorted(special_indices, starts)
    trailing = ends - special_indices == np.searchsorted(special_indices, ends) - ordinals
    return _delete(tokens, lengths, special_indices[(leading | trailing) & pretokenised[document_of]])


def merge_special_tokens(tokens: Ids, lengths: Lengths, tokenizer: Tokenizer) -> tuple[Ids, Lengths]:
    """Replace each run of adjacent special tokens with one EOS, in tokens not yet split into documents."""
    special_indices = np.flatnonzero(is_special(tokens, tokenizer))
    # An EOS at the very start ends the previous chunk's last document, so it stays. A BOS there is dropped.
    starts_without_eos = len(tokens) > 0 and tokens[0] != tokenizer.eos_id
    repeated = np.diff(special_indices, prepend=-1 if starts_without_eos else -2) == 1
    tokens[special_indices] = tokenizer.eos_id
    return _delete(tokens, lengths, special_indices[repeated])


def fix_file_ends(ids: Ids, chunk: Chunk, tokenizer: Tokenizer) -> Ids:
    """Fix both ends of a file that has a special token before each document instead of after it.

    Drop the special tokens at the start of the file, and add an EOS after its last document.
    """
    if chunk.starts_file:
        ids = ids[np.argmin(is_special(ids, tokenizer)) :]
    if chunk.first_id_of_file in (tokenizer.bos_id, tokenizer.eos_id):
        ids = np.append(ids, tokenizer.eos_id)
    return ids


def _delete(tokens: Ids, lengths: Lengths, indices: NDArray[np.intp]) -> tuple[Ids, Lengths]:
    removed = np.diff(np.searchsorted(indices, np.cumsum(lengths)), prepend=0)
    return np.delete(tokens, indices) if len(indices) else tokens, (lengths - removed).astype(np.int32)
