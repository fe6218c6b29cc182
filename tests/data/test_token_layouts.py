"""Training must see the same tokens as from raw text, however a token file marks its documents."""

import json
import struct
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from llmtrain.data.files.file import local_file
from llmtrain.data.formats import chunks
from llmtrain.data.stream.special_tokens import fix_file_ends
from llmtrain.errors import UserError
from tests.data.corpora import EOS, ByteTokenizer, Run, documents, listed, read, write, write_megatron

BOS = 257
TEXTS = documents(60)
IDS = [list(text.encode()) for text in TEXTS]
EXPECTED = sorted([*ids, EOS] for ids in IDS)
MARKERS = {
    "text </s>": ([], [EOS]),
    "<s> text </s>": ([BOS], [EOS]),
    "<s> text": ([BOS], []),
    "</s> text": ([EOS], []),
    "</s> text </s>": ([EOS], [EOS]),
}


class TokenizerWithBos(ByteTokenizer):
    bos_id = BOS

    def __init__(self):
        super().__init__(258)


def marked(before, after):
    return [[*before, *ids, *after] for ids in IDS]


def write_flat(folder, rows):
    write(folder / "a.bin", np.concatenate(rows).astype("<u2").tobytes())


def write_indexed(folder, rows):
    write_megatron(folder / "a", [[row] for row in rows])


def write_dolma(folder, rows, dtype="<u4"):
    ends = np.cumsum([len(row) for row in rows])
    lines = (f"{end - len(row)},{end},id,a.json.gz,1\r\n" for row, end in zip(rows, ends, strict=True))
    write(folder / "part-0-00000.csv.gz", "".join(lines).encode())
    write(folder / "part-0-00000.npy", np.concatenate(rows).astype(dtype).tobytes())


def write_datatrove(folder, rows, dtype="<u4"):
    ends = np.cumsum([len(row) for row in rows], dtype="<u8")
    write(folder / "00000_unshuffled.ds", np.concatenate(rows).astype(dtype).tobytes())
    write(folder / "00000_unshuffled.ds.index", ends.tobytes())
    write(folder / "00000_unshuffled.ds.loss", b"\1" * int(ends[-1]))
    write(folder / "00000_unshuffled.ds.metadata", f"gpt2|{dtype[-1]}\n{ends[-1]}\n1 kT".encode())
    for name in ("executor.json", "stats/00000.json"):
        write(folder / "logs" / name, b"{}")


def write_litdata(folder, rows, dtype="<i4", data_format="no_header_tensor:16", sized=False, compressed=False):
    for number, part in enumerate((rows[:7], rows[7:])):
        items = [np.array(row, dtype).tobytes() for row in part]
        items = [struct.pack("<I", len(item)) * sized + item for item in items]
        offsets = np.cumsum([4 * (len(items) + 2), *map(len, items)])
        content = np.array([len(items), *offsets], "<u4").tobytes() + b"".join(items)
        name = f"chunk-0-{number}{'.zstd' * compressed}.bin"
        write(folder / name, zstandard.compress(content) if compressed else content)
    write(folder / "index.json", json.dumps({"chunks": [], "config": {"data_format": [data_format]}}).encode())


def write_parquet(folder, rows):
    folder.mkdir()
    pq.write_table(pa.table({"n": range(len(rows)), "input_ids": rows}), folder / "a.parquet", row_group_size=9)


def write_json_lines(folder, rows):
    write(folder / "a.jsonl", "\n".join(json.dumps({"input_ids": row}) for row in rows).encode())


def split(row):
    return sorted(part.tolist() for part in np.split(row.tokens, np.cumsum(row.lengths)[:-1]))


def trained_on(folder, val):
    """The documents of one epoch, as the batch builder gets them."""
    run = Run(folder.parent / "run", folder, val=val, tokenizer=TokenizerWithBos(), seq_len=sum(map(len, EXPECTED)))
    with run.stream() as stream:
        return split(*stream.take(1))


@pytest.mark.parametrize("markers", MARKERS)
@pytest.mark.parametrize("writer", [write_flat, write_dolma])
def test_bos_and_eos_tokens_alone_give_the_original_documents(tmp_path, val, writer, markers):
    writer(tmp_path / "data", marked(*MARKERS[markers]))
    assert trained_on(tmp_path / "data", val) == EXPECTED


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("markers", [*MARKERS, "text"])
@pytest.mark.parametrize("writer", [write_indexed, write_datatrove, write_litdata, write_parquet, write_json_lines])
def test_an_index_gives_the_original_documents(tmp_path, val, writer, markers):
    writer(tmp_path / "data", marked(*MARKERS.get(markers, ([], []))))
    assert trained_on(tmp_path / "data", val) == EXPECTED


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("markers", MARKERS)
def test_chunks_that_split_documents_leave_no_bos_token(tmp_path, val, markers):
    write_flat(tmp_path / "data", marked(*MARKERS[markers]))
    assert (tmp_path / "data/a.bin").stat().st_size > 5 * chunks.CHUNK_BYTES
    expected = np.concatenate(EXPECTED)
    run = Run(tmp_path / "run", tmp_path / "data", val=val, tokenizer=TokenizerWithBos(), seq_len=len(expected))
    assert sorted(run.tokens(len(expected))) == sorted(expected)


@pytest.mark.parametrize("writer", [write_dolma, write_indexed, write_parquet])
def test_validation_sees_the_original_documents_too(tmp_path, val, writer):
    writer(tmp_path / "data", marked([BOS], [EOS]))
    run = Run(tmp_path / "run", val, val=tmp_path / "data", tokenizer=TokenizerWithBos(), seq_len=10**5)
    assert split(*run.validation()["val"].rows) == EXPECTED


@pytest.mark.parametrize("writer", [write_indexed, write_litdata, write_parquet])
def test_packed_sequences_are_joined_and_split_at_eos(tmp_path, val, writer):
    stream = np.concatenate(marked([BOS], [EOS])).tolist()
    writer(tmp_path / "data", [stream[start : start + 64] for start in range(0, len(stream), 64)])
    found = trained_on(tmp_path / "data", val)
    # One document is split between litdata's two files.
    assert sum(document not in found for document in EXPECTED) <= (writer is write_litdata)


def test_a_format_1_run_keeps_its_tokens_if_eos_starts_each_document(tmp_path, val):
    write_flat(tmp_path / "data", [[EOS, 1, 2], [EOS, 3]])
    source = Run(tmp_path / "run", tmp_path / "data", val=val).corpus.train["train"]
    (chunk,) = replace(source, files=[local_file("a.bin", source.files[0].location)]).read(0, 0)
    assert fix_file_ends(*chunk.records, chunk, ByteTokenizer()).tolist() == [EOS, 1, 2, EOS, 3]


def test_padding_and_empty_documents_are_dropped(tmp_path, val):
    width = max(map(len, IDS)) + 1
    write_parquet(tmp_path / "data", [ids + [EOS] * (width - len(ids)) for ids in [*IDS, []]])
    assert trained_on(tmp_path / "data", val) == EXPECTED


def test_an_eos_token_inside_an_indexed_document_does_not_split_it(tmp_path, val):
    rows = [[1, EOS, 2, EOS], [3, 4, EOS], [5, EOS]]
    write_indexed(tmp_path / "data", rows)
    with Run(tmp_path / "run", tmp_path / "data", val=val, seq_len=9).stream() as stream:
        assert split(*stream.take(1)) == rows


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": "<u2", "data_format": "no_header_numpy:5"},
        {"dtype": "u1", "data_format": "no_header_tensor:11"},
        {"dtype": "<i8", "data_format": "no_header_tensor:18", "sized": True},
        {"compressed": True},
    ],
)
def test_litdata_variants(tmp_path, settings):
    write_litdata(tmp_path, IDS, **settings)
    assert read(tmp_path) == read(tmp_path / "*.bin") == sorted(IDS)


def test_litdata_that_holds_no_tokens_is_refused(tmp_path):
    write_litdata(tmp_path, IDS, data_format="jpeg")
    with pytest.raises(UserError, match=r"index.json: this litdata dataset holds items of jpeg.*TokensLoader"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("writer", "name"), [(write_litdata, "chunk-0-1.bin"), (write_datatrove, "00000_unshuffled.ds")]
)
def test_a_truncated_token_file_is_an_error_that_names_it(tmp_path, writer, name):
    writer(tmp_path, IDS)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-8])
    with pytest.raises(UserError, match=f"{name}.* is truncated"):
        read(tmp_path)


@pytest.mark.parametrize("dtype", ["<u2", "<u4"])
@pytest.mark.parametrize("writer", [write_dolma, write_datatrove])
def test_sidecar_files_are_not_data_even_with_a_format(tmp_path, writer, dtype):
    writer(tmp_path, IDS, dtype)
    assert len(listed(tmp_path)) == len(listed(tmp_path, format="tokens")) == 1
    assert sum(map(len, read(tmp_path))) == sum(map(len, IDS))


@pytest.mark.parametrize("writer", [write_dolma, write_datatrove, write_litdata])
def test_token_folders_on_a_server(server, tmp_path, writer):
    writer(server.folder, IDS)
    assert read(f"{server.url}/", cache_dir=str(tmp_path / "cache")) == read(server.folder)
