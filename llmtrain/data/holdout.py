"""The documents that are kept out of training when there is no `data.val`."""

import itertools
import json
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmtrain.data.formats.chunks import Document, size_of
from llmtrain.data.sample import Sample, draw_sample, hash_of
from llmtrain.data.source import Source
from llmtrain.data.stored import read_stored
from llmtrain.runtime.files import write_atomically

HELD_OUT_FILE = "data-held-out.json"
MAX_SHARE = 0.05
MAX_SHARE_OF_SAMPLE = 0.25
MAX_DOCUMENTS = 20_000
CHARACTERS_PER_TOKEN = 4


@dataclass(frozen=True)
class HeldOut:
    """Known by their hashes, so that a copy elsewhere in the source is kept out too."""

    documents: list[Document] = field(default_factory=list)
    tail_share: float = 1.0  # Of the first document, only this much is held out: its end.
    undivided: bool = False
    others: tuple["HeldOut", ...] = ()  # Those of the other sources, whose text may be in this one too.

    @cached_property
    def hashes(self) -> NDArray[np.uint64]:
        return np.array([hash_of(document) for document in self.documents], np.uint64)

    def kept_lengths(self, lengths: NDArray[np.int32], hashes: NDArray[np.uint64]) -> NDArray[np.int32]:
        """How many of each document's tokens are left for training."""
        return reduce(np.minimum, (each.lengths_before(lengths, hashes) for each in (self, *self.others)))

    def lengths_before(self, lengths: NDArray[np.int32], hashes: NDArray[np.uint64]) -> NDArray[np.int32]:
        """How many of each document's tokens come before what this source holds out."""
        kept = np.where(np.isin(hashes, self.hashes), 0, lengths)
        if self.tail_share < 1:
            cut = hashes == self.hashes[0]
            kept[cut] = np.maximum(1, lengths[cut] - np.ceil(lengths[cut] * self.tail_share))
        return kept

    def removed_from(self, documents: list[Document]) -> list[Document]:
        """The same, for documents that are not tokenised yet."""
        lengths = np.array([len(document) for document in documents], np.int32)
        kept = self.kept_lengths(lengths, np.array([hash_of(document) for document in documents], np.uint64))
        return [document[:length] for document, length in zip(documents, kept.tolist(), strict=True) if length]

    def to_json(self) -> dict[str, Any]:
        documents = [document if isinstance(document, str) else document.tolist() for document in self.documents]
        return {"documents": documents, "tail_share": self.tail_share, "undivided": self.undivided}

    @staticmethod
    def from_json(saved: dict[str, Any]) -> "HeldOut":
        documents: list[Document] = [
            each if isinstance(each, str) else np.array(each, np.int64) for each in saved["documents"]
        ]
        return HeldOut(documents, saved["tail_share"], saved["undivided"])


def choose_held_out(train: dict[str, Source], val: dict[str, Source]) -> tuple[dict[str, HeldOut], int]:
    """What each training source holds out, and an estimate of the corpus's bytes of text."""
    for source in val.values():
        draw_sample(source, size=1)  # A wrong column shows now, and not after the tokenizer is trained.
    held_out, text_bytes = {}, 0.0
    for name, source in train.items():
        sample = draw_sample(source)
        held_out[name] = HeldOut() if val else hold_out(sample, source.config.min_tokens)
        sizes = (
            len(each.encode()) if isinstance(each, str) else CHARACTERS_PER_TOKEN * len(each)
            for each in sample.documents
        )
        text_bytes += sample.scale * sum(sizes)
    return across_sources(held_out), round(text_bytes)


def save_held_out(held_out: dict[str, HeldOut], folder: Path) -> None:
    saved = {name: each.to_json() for name, each in held_out.items()}
    write_atomically(folder / HELD_OUT_FILE, json.dumps(saved).encode())


def load_held_out(folder: Path, train: dict[str, Source]) -> dict[str, HeldOut]:
    saved = read_stored(folder / HELD_OUT_FILE)
    return across_sources({name: HeldOut.from_json(saved[name]) for name in train})


def across_sources(held_out: dict[str, HeldOut]) -> dict[str, HeldOut]:
    return {
        name: replace(own, others=tuple(other for other in held_out.values() if other is not own))
        for name, own in held_out.items()
    }


def hold_out(sample: Sample, min_tokens: int) -> HeldOut:
    """The lowest-hash documents that fit in the budget; where documents are few and large, the end of one."""
    eligible = [each for each in sample.documents if len(each) >= min_tokens * CHARACTERS_PER_TOKEN] or sample.documents
    share = min(MAX_SHARE * sample.scale, MAX_SHARE_OF_SAMPLE)
    budget = share * sum(map(size_of, eligible))
    most = min(MAX_DOCUMENTS, max(1, int(share * len(eligible))))
    documents: list[Document] = []
    size = count = 0
    for _, group in itertools.groupby(eligible, hash_of):
        copies = list(group)
        cost = sum(map(size_of, copies))
        if size + cost > budget:
            if size < budget / 2:
                return HeldOut([copies[0], *documents], (budget - size) / cost, sample.undivided)
            break
        if documents and count + len(copies) > most:
            break
        documents.append(copies[0])
        size, count = size + cost, count + len(copies)
    return HeldOut(documents, 1.0, sample.undivided)
