"""Small corpora in every format, and a run over them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

from llmtrain.config.data import DataConfig
from llmtrain.data import Stream, count_tokens, pin_corpus, validation_sets
from llmtrain.data.reading.chunk_reader import read_in_order
from llmtrain.data.reading.order import ChunkOrder
from llmtrain.data.sources.discovery import list_sources

CHUNK_BYTES = 2048  # For the `small_chunks` fixture: a few kilobytes then fill many chunks and shuffle buffers.
EOS = 256
WORDS = [
    "the",
    "king",
    "naïve",
    "漢字",
    "🙂",
    '"quoted"',
    "a,b",
    "tab\there",
    "line\nbreak",
    "2024-01-02",
    "</s>",
    "\u2028",
]
COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".zst": zstandard.compress,
    ".xz": lambda content: lzma.compress(content, preset=0),
    ".bz2": bz2.compress,
}


class ByteTokenizer:
    """One token per byte, so that a test knows which tokens to expect."""

    bos_id = eos_id = EOS

    def __init__(self, vocab_size=257):
        self.vocab_size = vocab_size
        self.files = {"tokenizer.model": str(vocab_size).encode()}
        self.characters = 0

    def encode(self, texts):
        self.characters += sum(map(len, texts))
        return [np.frombuffer(text.encode(), np.uint8).astype(np.int32) for text in texts]

    def decode(self, ids):
        return bytes(int(token) for token in ids if token < EOS).decode(errors="ignore")


def documents(count, seed=0, longest=60):
    rng = random.Random(seed)
    return [f"{seed}/{n} " + " ".join(rng.choices(WORDS, k=rng.choice([1, 5, longest]))) for n in range(count)]


def tokens_of(texts):
    return [token for text in texts for token in (*text.encode(), EOS)]


def serialised(texts, extension):
    rows = [{"id": n, "text": text} for n, text in enumerate(texts)]
    if extension == "jsonl":
        return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
    if extension == "json":
        return json.dumps(rows, indent=1).encode()
    if extension in ("csv", "tsv"):
        text = io.StringIO()
        writer = csv.DictWriter(
            text, ["id", "text"], delimiter={"csv": ",", "tsv": "\t"}[extension], lineterminator="\n"
        )
        writer.writeheader()
        writer.writerows(rows)
        return text.getvalue().encode()
    table, sink = pa.table({"id": range(len(texts)), "text": pa.array(texts, pa.string())}), io.BytesIO()
    if extension == "parquet":
        pq.write_table(table, sink, row_group_size=17)
    else:
        with {"arrow": pa.ipc.new_stream, "feather": pa.ipc.new_file}[extension](sink, table.schema) as writer:
            writer.write_table(table, max_chunksize=17)
    return sink.getvalue()


def write(path, content):
    """`content` is a list of texts, or the file's bytes before compression."""
    compression = path.suffix.lower() if path.suffix.lower() in COMPRESSORS else ""
    if not isinstance(content, bytes):
        content = serialised(content, path.name.lower().removesuffix(compression).rsplit(".", 1)[1])
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(COMPRESSORS[compression](content))
    return path


def write_megatron(prefix, sequences_by_document, dtype="<u2"):
    sequences = [np.array(sequence, dtype) for document in sequences_by_document for sequence in document]
    bounds = np.cumsum([0, *map(len, sequences_by_document)], dtype="<i8")
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, {"<u2": 8, "<i4": 4}[dtype], len(sequences), len(bounds))
    sizes = np.array([len(sequence) for sequence in sequences], "<i4")
    offsets = np.cumsum([0, *(sequence.nbytes for sequence in sequences[:-1])], dtype="<i8")
    write(prefix.with_suffix(".idx"), header + sizes.tobytes() + offsets.tobytes() + bounds.tobytes())
    return write(prefix.with_suffix(".bin"), np.concatenate(sequences).tobytes())


def read(path, **settings):
    """Every document under the path, sorted."""
    data = DataConfig(train=path if isinstance(path, dict | list) else str(path), **settings)
    (source,) = list_sources(data, "train", Path("no such run")).values()
    read = read_in_order(source, ChunkOrder(source, "sample"))
    found = [document for _, chunk, _ in read for document in source.usable(chunk).documents]
    return sorted(document if isinstance(document, str) else document.tolist() for document in found)


def listed(path, role="train", **settings):
    """The names of the selected files."""
    data = DataConfig(**{role: path if isinstance(path, dict | list) else str(path)}, **settings)
    (source,) = list_sources(data, role, Path("no such run")).values()
    return [file.name for file in source.files]


class Run:
    def __init__(self, folder, train, *, resuming=False, tokenizer=None, seq_len=32, **settings):
        self.folder, self.tokenizer = folder, tokenizer or ByteTokenizer()
        settings = {key: str(value) if isinstance(value, Path) else value for key, value in settings.items()}
        self.data = DataConfig(
            train=train if isinstance(train, dict | list) else str(train), seq_len=seq_len, **settings
        )
        folder.mkdir(parents=True, exist_ok=True)
        self.corpus = pin_corpus(self.data, folder, resuming=resuming)

    def stream(self, position=None, seed=0, rank=0, ranks=1, **settings):
        data, position = replace(self.data, **settings), json.loads(json.dumps(position))
        return Stream(
            self.corpus, self.tokenizer, data, self.folder, seed=seed, rank=rank, ranks=ranks, position=position
        )

    def rows(self, count, **options):
        with self.stream(**options) as stream:
            return plain(stream.take(count))

    def tokens(self, count, **options):
        rows = self.rows(-(-count // self.data.seq_len), **options)
        return [token for tokens, _, _ in rows for token in tokens][:count]

    def counts(self):
        return count_tokens(self.corpus, self.tokenizer, self.data, self.folder)

    def validation(self, max_tokens=10**9):
        return validation_sets(self.corpus, self.tokenizer, self.data, self.folder, max_tokens)


def plain(rows):
    return [(row.tokens.tolist(), row.lengths.tolist(), row.before) for row in rows]
