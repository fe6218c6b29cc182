"""Arrow, as a stream (which `save_to_disk` writes) or as a file (Feather)."""

from collections.abc import Iterator

import pyarrow as pa

from llmtrain.data.files.file import DataFile
from llmtrain.data.formats import blocks, chunks, columns
from llmtrain.data.formats.chunks import Chunk, ReadOptions, Record


def segments(file: DataFile, options: ReadOptions) -> list[int]:
    return [blocks.likely_chunks(file)]


def read(file: DataFile, options: ReadOptions, segment: int) -> Iterator[Chunk]:
    stored_so_far = 0.0

    with file.open() as (content, stored), columns.explained(file, "Arrow"):
        settings = pa.ipc.IpcReadOptions(use_threads=False)
        is_file = content.read(6) == b"ARROW1"
        content.seek(0)
        if is_file:
            reader = pa.ipc.open_file(content, options=settings)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pa.ipc.open_stream(content, options=settings)
        names = columns.chosen(file, reader.schema, options.text_column)

        def records() -> Iterator[Record]:
            nonlocal stored_so_far
            rows = 0
            for batch in batches:
                row_bytes = (stored.tell() - stored_so_far) / max(1, batch.num_rows)
                for record in columns.records(file, batch, names, rows):
                    stored_so_far += row_bytes
                    yield record
                rows += batch.num_rows

        yield from chunks.cut(records(), lambda: stored_so_far, chunks.CHUNK_BYTES)
