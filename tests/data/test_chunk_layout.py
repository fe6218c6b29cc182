"""How files are split into chunks, at the real chunk size.

A saved data position counts units, segments and chunks. If a number here changes, existing checkpoints resume at
the wrong position, with no error. So keep these numbers, or introduce a new `LISTING_FORMAT`.
"""

import gzip

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from llmtrain.config.data import DataConfig
from llmtrain.data.files import file as files
from llmtrain.data.formats import chunks, text
from llmtrain.data.sources import source
from llmtrain.data.sources.discovery import list_sources
from tests.data.corpora import serialised, write, write_megatron

MIB = 1 << 20
TEXTS = [f"{n:04} " + "x" * 995 for n in range(5000)]
LINES = "".join(f"{n:06} {'x' * 92}\n" for n in range(50_000)).encode()


def source_of(path, **settings):
    return list_sources(DataConfig(train=str(path), **settings), "train", path / "no such run")["train"]


def layout(path, measure=len, **settings):
    """For each segment of the only unit: its estimated number of chunks, and `measure` of each chunk's records."""
    found = source_of(path, **settings)
    assert len(found.units) == 1
    return [
        (expected, [measure(list(chunk.records)) for chunk in found.read(0, segment)])
        for segment, expected in enumerate(found.segments(0))
    ]


def lengths(documents):
    return [len(document) for document in documents]


def test_the_constants():
    assert (chunks.CHUNK_BYTES, text.max_unsplit_bytes()) == (2 * MIB, MIB)
    assert (source.MIN_FILE_COST, files.TYPICAL_COMPRESSION_RATIO) == (2048, 3)


def test_json_lines_are_split_at_the_first_line_break_after_each_2_mib(tmp_path):
    content = "".join(f'{{"text": "{each}"}}\n' for each in TEXTS).encode()  # 1,013 bytes per line.
    assert layout(write(tmp_path / "a.jsonl", content)) == [(1, [2071]), (1, [2070]), (1, [859])]
    # Level 0, so that the size does not depend on the zlib version.
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(content, compresslevel=0))
    assert layout(tmp_path / "a.jsonl.gz") == [(8, [2071, 2070, 859])]


@pytest.mark.parametrize("extension", ["json", "csv", "tsv", "arrow", "feather"])
def test_sequential_formats_fill_2_mib_counting_one_extra_character_per_row(tmp_path, extension):
    assert layout(write(tmp_path / f"a.{extension}", TEXTS)) == [(3, [2096, 2096, 808])]


def test_a_huge_row_counts_as_several_chunks(tmp_path):
    assert layout(write(tmp_path / "a.csv", ["a", "x" * 7 * MIB, "b"])) == [(4, [2, 0, 0, 1])]


def test_a_text_file_of_up_to_1_mib_is_one_document(tmp_path):
    assert layout(write(tmp_path / "a.txt", LINES[:MIB]), lengths) == [(1, [[MIB]])]
    parts = [205_800, 137_600, 139_100, 259_400, 7000, 299_677]
    assert layout(write(tmp_path / "b.txt", LINES[: MIB + 1]), lengths) == [(1, [parts])]


def test_a_large_text_file_is_split_by_the_content_of_its_lines(tmp_path):
    assert layout(write(tmp_path / "a.txt", LINES), lengths) == [
        (1, [[205_800, 137_600, 139_100, 259_400, 7000, 305_100, 345_600, 58_700, 376_700, 255_400, 402_500]]),
        (1, [[124_200, 134_400, 292_100, 61_600, 284_800, 392_300, 42_300, 137_600, 810_400]]),
        (1, [[220_100, 7300]]),
    ]


def test_text_with_no_split_point_overruns_a_chunk_by_4_mib(tmp_path):
    path = write(tmp_path / "a.txt", LINES[:100] * 70_000)
    assert layout(path, lengths) == [(1, [[6_291_500]]), (1, [[708_500]]), (1, [[]]), (1, [[]])]


def test_text_by_line_and_by_paragraph(tmp_path):
    path = write(tmp_path / "a.txt", LINES.replace(b"x\n", b"\n\n"))
    assert layout(path, text_split="line") == [(1, [20_972]), (1, [20_972]), (1, [8056])]
    path = write(tmp_path / "b.txt", (LINES[:999] + b"\n\n") * 5000)
    assert layout(path, text_split="paragraph") == [(1, [2096]), (1, [2095]), (1, [809])]


@pytest.mark.parametrize(
    ("group_rows", "expected"),
    [(600, [(1, [1800]), (1, [1800]), (1, [1400])]), (4500, [(3, [2096, 2096, 308]), (1, [500])])],
)
def test_a_parquet_segment_is_the_row_groups_that_fit_in_2_mib_or_one_large_one(tmp_path, group_rows, expected):
    pq.write_table(pa.table({"text": TEXTS}), tmp_path / "a.parquet", row_group_size=group_rows, use_dictionary=False)
    assert layout(tmp_path / "a.parquet") == expected


def test_a_token_file_is_split_into_equal_ranges(tmp_path):
    path = write(tmp_path / "a.bin", np.full(2_500_001, 7, "<u2").tobytes())
    assert layout(path, lengths) == [(1, [[833_333]]), (1, [[833_334]]), (1, [[833_334]])]


def test_a_megatron_file_is_split_into_equal_numbers_of_documents(tmp_path):
    path = write_megatron(tmp_path / "a", [[np.full(50 * n, 7)] for n in range(1, 321)])
    assert layout(path) == [(1, [106]), (1, [107]), (1, [107])]


def test_files_of_up_to_512_kib_are_bundled_in_name_order(tmp_path):
    sizes = {"a.txt": MIB // 2, "b.txt": MIB // 2 + 1, "c.bin": 2, "d.txt": 0, "e.txt": MIB // 2}
    sizes |= {"f.txt": MIB // 2, "g.txt": MIB // 2, "h.txt": 1, "i.txt.gz": MIB // 6, "j.txt.gz": MIB // 6 + 1}
    for name, size in sizes.items():
        (tmp_path / name).write_bytes(b"x" * size)
    assert ["".join(file.name[0] for file in unit) for unit in source_of(tmp_path, include=["*.*"]).units] == [
        "aefg",
        "b",
        "c",
        "hi",
        "j",
    ]


def test_a_bundle_has_at_most_1024_files(tmp_path):
    for number in range(1030):
        write(tmp_path / f"{number}.txt", b"x")
    assert lengths(source_of(tmp_path).units) == [1024, 6]


def test_a_bundle_that_is_larger_than_estimated_is_split_at_3_mib(tmp_path):
    for name in ("a.jsonl.gz", "b.jsonl.gz"):
        write(tmp_path / name, serialised(TEXTS[:2000], "jsonl"))
    assert layout(tmp_path) == [(1, [3143, 857])]
