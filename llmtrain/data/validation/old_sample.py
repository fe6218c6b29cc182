"""The sample as llmtrain drew it up to 0.3.1. Runs begun then keep their validation text, which came from it."""

from collections.abc import Generator
from itertools import islice

import numpy as np

from llmtrain.data.formats import chunks, format_for
from llmtrain.data.formats.chunks import Chunk, Document, size_of
from llmtrain.data.sources.source import Address, Source, blaming
from llmtrain.data.stream.order import Order
from llmtrain.data.stream.position import first_count
from llmtrain.data.stream.reading import addressed_chunks
from llmtrain.data.validation.sample import SAMPLE_CHUNKS, Sample, hashes_of

MAX_EXTRA_CHUNKS = 64  # Where most rows are empty, or chunks are small.


def draw_old_sample(source: Source, size: int = 0) -> Sample:
    size = max(size, SAMPLE_CHUNKS * chunks.CHUNK_BYTES)
    documents: list[Document] = []
    gathered, stored, whole, undivided = 0, 0.0, True, False
    with blaming(source.key):
        for _, chunk, whole in islice(in_old_order(source), most_chunks(size)):  # noqa: B007
            usable = source.usable(chunk).documents
            documents += usable
            gathered += sum(map(size_of, usable))
            stored += chunk.stored_bytes
            undivided |= chunk.undivided
            if gathered >= size:
                break
    scale = 1.0 if whole else max(1.0, source.stored_bytes / max(stored, 1))
    return Sample([documents[at] for at in np.argsort(hashes_of(documents), kind="stable")], whole, scale, undivided)


def most_chunks(size: int = 0) -> int:
    """How many chunks a sample of this size can have come from."""
    return MAX_EXTRA_CHUNKS + max(SAMPLE_CHUNKS, size // chunks.CHUNK_BYTES)


def in_old_order(source: Source) -> Generator[tuple[Address, Chunk, bool], None, None]:
    return addressed_chunks(source, _UnamendedOrder(source, "sample"))


def is_order_known(source: Source) -> bool:
    """The number of segments that a parquet file or a JSON array had does not follow from its size."""
    return not any(
        format_for(each.old, source.options) == "parquet" or each.old.name.lower().endswith(".json")
        for each in source.amendments
    )


class _UnamendedOrder(Order):
    """An amended file keeps its first number of segments. Another would shuffle the files beside it differently."""

    def count_segments(self, units: list[int]) -> dict[int, int]:
        amended = self._source.amended_units(0).keys() & units
        counts = super().count_segments([unit for unit in units if unit not in amended])
        return counts | {unit: first_count(self._source, unit) for unit in amended}
