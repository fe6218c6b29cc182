import codecs
import csv
import gzip
import io
import json
import random
import struct
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from llmtrain.config.data import DataConfig, SourceConfig
from llmtrain.data.formats import chunks
from llmtrain.errors import UserError
from tests.data.corpora import (
    CHUNK_BYTES,
    COMPRESSORS,
    EOS,
    ByteTokenizer,
    Run,
    documents,
    read,
    serialised,
    write,
    write_megatron,
)

pytestmark = pytest.mark.usefixtures("small_chunks")

TEXTS = [*documents(120), "  spaces and a newline  \n", "x" * 5 * CHUNK_BYTES, "NaN", "null"]
LINES = [f"line {n} " + "é" * random.Random(n).randrange(40) for n in range(1500)]


def with_bom_and_crlf(content):
    return codecs.BOM_UTF8 + content.replace(b"\n", b"\r\n")


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("extension", ["jsonl", "json", "csv", "tsv", "parquet", "arrow", "feather"])
def test_every_format_gives_the_same_documents(tmp_path, extension, compression):
    assert read(write(tmp_path / f"a.{extension}{compression}", TEXTS)) == sorted(TEXTS)


@pytest.mark.parametrize("compression", ["", ".gz"])
@pytest.mark.parametrize("extension", ["jsonl", "json", "csv", "tsv"])
def test_a_byte_order_mark_crlf_blank_lines_and_odd_names_change_nothing(tmp_path, extension, compression):
    content = with_bom_and_crlf(b"\n" + serialised(TEXTS, extension) + b"\n\n")
    path = write(tmp_path / "dätä [1]" / f"a *b? #1.v2.{extension}{compression}".upper(), content)
    assert read(path) == read(path.parent) == sorted(TEXTS)


def test_json_lines_may_be_named_json_and_other_columns_may_hold_anything(tmp_path):
    rows = ['{"text": "a", "m": 1}', '{"m": {"text": [1]}, "text": "b"}', '{"text": "c\\r\\n", "score": NaN}']
    assert read(write(tmp_path / "a.json", "\n".join(rows).encode())) == ["a", "b", "c\r\n"]


@pytest.mark.parametrize("content", ['["a", "b"]', '[{"text":"a"},{"text":"b"}]', '{\n"text": "a"\n}\n{\n"text": "b"}'])
def test_other_shapes_of_json(tmp_path, content):
    assert read(write(tmp_path / "a.json", content.encode())) == ["a", "b"]


def test_a_spreadsheet_with_semicolons(tmp_path):
    assert read(write(tmp_path / "a.csv", b'sep=;\nid; Text ;\n1;one, two;\n2;"x;y"\n;;\n')) == ["one, two", "x;y"]


@pytest.mark.parametrize("kind", [pa.large_string(), pa.binary(), pa.dictionary(pa.int32(), pa.string())])
def test_parquet_columns_of_other_types(tmp_path, kind):
    table = pa.table({"meta": [{"text": 1}] * 3, "text": pa.array(["a", None, "b"]).cast(kind)})
    pq.write_table(table, tmp_path / "a.parquet")
    pq.write_table(table.slice(0, 0), tmp_path / "empty.parquet")
    pq.write_table(pa.table({"text": ["c"], "meta": [0.5]}), tmp_path / "b.parquet")
    assert read(tmp_path) == ["a", "b", "c"]


@pytest.mark.parametrize("extension", ["jsonl", "json", "csv", "parquet", "arrow"])
def test_empty_rows_are_skipped_and_counted(tmp_path, val, extension):
    run = Run(tmp_path / "run", write(tmp_path / f"a.{extension}", ["a" * 31, "", None, "b" * 31]), val=val)
    with run.stream() as stream:
        assert sorted(row.tokens[0] for row in stream.take(2)) == [ord("a"), ord("b")]
        assert stream.progress()["data/train/empty_rows"] == 2


@pytest.mark.parametrize("compression", ["", ".zst"])
@pytest.mark.parametrize("saved", [bytes, with_bom_and_crlf])
def test_text_by_line_and_by_paragraph(tmp_path, saved, compression):
    paragraphs = ["\n".join(LINES[start : start + 3]) for start in range(0, 300, 3)] + ["\n".join(LINES[300:600])]
    paragraphs += ["  indented\n\tlines "]
    path = write(tmp_path / f"a.txt{compression}", saved("\n \n\n".join(paragraphs).encode()))
    assert read(path, text_split="paragraph") == sorted(paragraphs)
    assert read(path, text_split="line") == sorted("\n".join(paragraphs).split("\n"))


def test_a_small_text_file_is_one_document(tmp_path):
    texts = [f"# Title {n}\n\n{'words ' * n}\n" for n in range(150)]
    for number, text in enumerate(texts):
        write(tmp_path / f"{number}.md", with_bom_and_crlf(text.encode()) if number % 2 else text.encode())
    assert read(tmp_path) == sorted(texts)


def test_a_large_text_file_is_split_at_the_same_lines_however_it_is_saved(tmp_path, caplog):
    content = "".join(line + "\n" for line in LINES)
    with caplog.at_level("INFO"):
        parts = read(write(tmp_path / "a.txt", content.encode()))
    assert "split at line breaks" in caplog.text
    assert len(parts) > 30
    assert "".join(sorted(parts, key=content.index)) == content
    assert all(part.endswith("\n") for part in parts)
    assert read(write(tmp_path / "b.txt", with_bom_and_crlf(content.encode()))) == parts
    assert read(write(tmp_path / "c.txt.xz", content.encode())) == parts


def test_a_text_file_of_one_repeated_line_is_split_too(tmp_path):
    parts = read(write(tmp_path / "a.txt", b"again\n" * 10_000))
    assert "".join(parts) == "again\n" * 10_000
    assert max(map(len, parts)) < 4 * CHUNK_BYTES


@pytest.mark.parametrize("compress", [gzip.compress, zstandard.compress])
def test_concatenated_gzip_and_zstd_files(tmp_path, compress):
    path = tmp_path / ("a.jsonl.gz" if compress is gzip.compress else "a.jsonl.zst")
    path.write_bytes(compress(serialised(TEXTS[:50], "jsonl")) + compress(serialised(TEXTS[50:], "jsonl")))
    assert read(path) == sorted(TEXTS)


@pytest.mark.parametrize("compression", ["", ".gz"])
@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b'{"text": 5}', "should be text, not int"),
        (b'{"body": "a"}', r"no column 'text' \(the columns: body\)"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"text": "\\ud800"}', "surrogate"),
        (b'{"text": "a", "deep": ' + b"[" * 5000, "not valid JSON"),
    ],
    ids=["truncated", "number", "column", "latin-1", "surrogate", "deep"],
)
def test_a_broken_row_is_named_by_file_and_line_and_skipping_it_is_opt_in(tmp_path, line, problem, compression):
    content = serialised(TEXTS[:100], "jsonl") + line + b"\n" + serialised(TEXTS[100:], "jsonl")
    path = write(tmp_path / f"b.jsonl{compression}", content)
    with pytest.raises(UserError, match=rf"{path.name}, line 101: .*{problem}.*data.skip_bad_rows=true"):
        read(path)
    assert read(path, skip_bad_rows=True) == sorted(TEXTS)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"one\ntwo\ncaf\xe9\n", "a.txt, line 3: not UTF-8"),
        ("a.txt", "text".encode("utf-16"), "a.txt, line 1: .*UTF-16"),
        ("a.tsv", b'id\ttext\n1\t"Hi," she said\n', r"a.tsv, line 2: broken quotes\. [^\t]*data.quoted=no"),
        ("a.jsonl", b'{"text": "cut', r"not valid JSON \(Unterminated string\)"),
        ("a.json", b'[{"text": "a\tb"}]', r"not valid JSON \(Invalid control character\)"),
        ("a.json", b'{"id": {"0": 0}, "text": {"0": "a"}}', "not dict.*orient='records', lines=True"),
        ("a.json", b'{\n "data": [{"text": "a"}]}', "no column 'text'.*orient='records', lines=True"),
        ("a.csv", b"text\nfine\ncaf\xe9\n", "a.csv, line 3: not UTF-8"),
        ("a.csv", b'id,text\n1,"two\nlines"\n2,not, quoted\n', "a.csv, line 4: 3 fields"),
        ("a.csv", b'id,text\n1,fine\n2,"never closed\n3,more\n', "a.csv, line 3: broken quotes"),
        ("a.csv", b"id,body\n1,a\n", r"no column 'text' \(the columns: id, body\).*data.text_column"),
        ("a.json", b'[\n{"text": "a"},\n{"text": oops}\n]', "a.json, line 3: not valid JSON"),
        ("a.json", b'[\n{"text": "a"},\n', "a.json, line 3: not valid JSON"),
        ("a.json", b'[["id", "a text"]]', "a.json, line 1: expected one array of rows"),
        ("a.parquet", b"not parquet", "a.parquet is not a complete parquet file"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "a.parquet is a Git LFS pointer"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\n", "a.txt is a Git LFS pointer"),
    ],
)
def test_errors_name_the_file_and_the_problem(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(write(tmp_path / name, content))


def unquoted_tsv(path, unusual):
    texts = [unusual.get(n, f"line {n}") for n in range(100)]
    return write(path, ("id\ttext\n" + "".join(f"{n}\t{text}\n" for n, text in enumerate(texts))).encode()), texts


def read_with(path, **settings):
    return read({"web": SourceConfig(path=str(path), **settings)})


@pytest.mark.parametrize(("later", "last_line"), [({}, 101), ({60: 'He said "hi" twice'}, 62)])
def test_a_stray_quote_that_spans_other_rows_is_never_skipped(tmp_path, later, last_line):
    path, texts = unquoted_tsv(tmp_path / "a.tsv", {10: '"Well, she began', **later})
    with pytest.raises(UserError, match=f"a.tsv, line 12: broken quotes, continuing to line {last_line}.*quoted=no"):
        read(path, skip_bad_rows=True)
    assert read_with(path, quoted="no") == sorted(texts)


def test_broken_quotes_within_a_line_cost_only_that_row(tmp_path):
    assert read(write(tmp_path / "a.csv", b'id,text\n1,a\n2,"Hi," she said\n3,b\n'), skip_bad_rows=True) == ["a", "b"]


def test_a_tsv_that_can_be_read_two_ways_needs_the_setting(tmp_path):
    path, texts = unquoted_tsv(tmp_path / "a.tsv", {10: '"Well, she began', 60: 'and that is all."'})
    with pytest.raises(UserError, match=r"a.tsv, line 12: the 51 lines .*data.quoted=no.*data.quoted=yes"):
        read(path, skip_bad_rows=True)
    assert read_with(path, quoted="no") == sorted(texts)
    assert len(read_with(path, quoted="yes")) == 50


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        (b'\ttext\n0\t"a\n\nb"\n1\t"c\n\td"\n', ["a\n\nb", "c\n\td"]),
        (b'text\n"a\nb"\n"""c"""\n', ['"c"', "a\nb"]),
    ],
    ids=["with an index", "one column"],
)
def test_a_tsv_from_pandas_needs_no_setting(tmp_path, content, texts):
    assert read(write(tmp_path / "a.tsv", content)) == texts


@pytest.mark.parametrize(
    ("split", "texts"),
    [("file", ["a\nb\n\n\nc\n"]), ("paragraph", ["a\nb", "c"]), ("line", ["a", "b", "c"])],
)
def test_only_the_lines_that_are_not_utf8_are_skipped_and_each_is_counted(tmp_path, val, split, texts):
    path = write(tmp_path / "a.txt", b"a\ncaf\xe9\nb\n\n\xff\n\nc\n\xe9 \xe9\n")
    source = Run(tmp_path / "run", path, val=val, text_split=split, skip_bad_rows=True).corpus.train["train"]
    (usable,) = map(source.usable, source.read(0, 0))
    assert (usable.documents, usable.empty_rows) == (texts, 0)
    assert [row.where() for row in usable.bad_rows] == ["line 2", "line 5", "line 8"]


def test_a_large_text_file_loses_only_its_bad_line(tmp_path):
    lines = [f"{line}\n".encode() for line in LINES]
    path = write(tmp_path / "a.txt", b"".join([*lines[:700], b"caf\xe9\n", *lines[700:]]))
    with pytest.raises(UserError, match=r"a.txt, line 701: not UTF-8"):
        read(path)
    assert sorted("".join(read(path, skip_bad_rows=True)).splitlines()) == sorted(LINES)


@pytest.mark.parametrize(("content", "line"), [("one\ntwo".encode("utf-16-le"), 1), (b"one\ntwo\0", 2)])
def test_a_text_file_with_nul_bytes_is_refused_even_when_skipping(tmp_path, content, line):
    with pytest.raises(UserError, match=f"a.txt, line {line}: a NUL byte.*UTF-16 or an archive"):
        read(write(tmp_path / "a.txt", content), skip_bad_rows=True)


@pytest.mark.parametrize(
    ("name", "content", "setting"),
    [
        ("a.jsonl", b'{"body": "a"}', "text_column"),
        ("a.tsv", b'id\ttext\n1\t"a" b\n', "quoted"),
        ("a.bin", np.arange(500, dtype="<u4").tobytes(), "token_dtype"),
    ],
    ids=["column", "quotes", "ids"],
)
def test_in_a_mixture_an_error_names_the_sources_own_setting(tmp_path, val, name, content, setting):
    path = write(tmp_path / name, content)
    with pytest.raises(UserError, match=rf"^data.train: .*[Ss]et data.{setting}\b"):
        Run(tmp_path / "run", path, val=val)
    with pytest.raises(UserError, match=rf"^data.train.code: .*[Ss]et data.train.code.{setting}\b") as error:
        Run(tmp_path / "run", {"web": SourceConfig(path=str(val)), "code": SourceConfig(path=str(path))}, val=val)
    assert "code.skip_bad_rows" not in str(error.value)


def test_a_setting_cannot_be_used_as_a_source_name():
    (problem,) = DataConfig(train={"path": SourceConfig(path="splits"), "split": SourceConfig(path="train")}).problems()
    assert problem.endswith("Write data.train='{NAME: {path: ..., split: ...}}'.")


def test_a_missing_parquet_column_lists_the_columns(tmp_path):
    pq.write_table(pa.table({"contents": ["a"], "id": [1]}), tmp_path / "a.parquet")
    with pytest.raises(UserError, match=r"the columns: contents, id.*data.text_column"):
        read(tmp_path)
    with pytest.raises(UserError, match="'id' holds int64"):
        read(tmp_path, text_column="id")
    assert read(tmp_path, text_column="contents") == ["a"]


@pytest.mark.parametrize(
    "name", ["jsonl.gz", "jsonl.zst", "jsonl.xz", "jsonl.bz2", "csv.gz", "json.zst", "parquet", "arrow"]
)
def test_a_truncated_file_is_an_error_that_names_it(tmp_path, name):
    path = write(tmp_path / f"cut.{name}", TEXTS)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(UserError, match=f"cut.{name} is (truncated|not a complete)"):
        read(path, skip_bad_rows=True)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.json", "a.csv", "a.parquet", "a.txt"])
def test_a_document_over_the_limit_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(chunks, "MAX_DOCUMENT_BYTES", 10_000)
    text = "x" * 300_000
    with pytest.raises(UserError, match=rf"{name}, (line|row) \d: .*over the limit"):
        read(write(tmp_path / name, text.encode() if name == "a.txt" else ["short", text]))


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.csv", "a.parquet"])
def test_huge_documents_do_not_make_a_huge_shuffle_buffer(tmp_path, val, name):
    texts = [f"{n} " + "x" * 10 * CHUNK_BYTES for n in range(12)]
    run = Run(tmp_path / "run", write(tmp_path / name, texts), val=val)
    run.rows(1)
    assert run.tokenizer.characters < 3 * len(texts[0])  # Two shuffle buffers, of 4 and 8 chunks.


def table_file(path, **columns):
    """The same columns in whichever format the extension names."""
    table = pa.table(columns)
    if path.suffix == ".parquet":
        pq.write_table(table, path)
    elif path.suffix == ".arrow":
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table)
    elif path.suffix == ".csv":
        with path.open("w") as file:
            csv.writer(file).writerows([table.column_names, *(row.values() for row in table.to_pylist())])
    else:
        rows = table.to_pylist()
        path.write_text(json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))
    return path


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet", "a.arrow"])
def test_every_format_finds_its_column_by_one_rule(tmp_path, name):
    path = tmp_path / name
    assert read(table_file(path, id=[1], TEXT=["a"])) == ["a"]
    assert read(table_file(path, **{" Body ": ["a"]}), text_column="body") == ["a"]
    assert read(table_file(path, Text=["a"], text=["b"], input_ids=[[1]])) == ["b"]
    with pytest.raises(UserError, match=r"could be 'Text' or 'TEXT'. Set data.text_column"):
        read(table_file(path, Text=["a"], TEXT=["b"]))
    assert read(path, text_column="TEXT") == ["b"]
    assert read(table_file(path, input_ids=[[1, 2, 0], [3]], attention_mask=[[1, 1, 0], [1]])) == [[1, 2], [3]]
    with pytest.raises(UserError, match="no column 'body'"):
        read(path, text_column="body")
    with pytest.raises(UserError, match=r"(row 1|line \d): 2 token ids with an attention mask of 1"):
        read(table_file(path, input_ids=[[1, 2]], attention_mask=[[1]]))
    for ids in ([1, None], [1.5], [[1]]):
        with pytest.raises(UserError, match="token id"):
            read(table_file(path, input_ids=[ids]))


@pytest.mark.parametrize("title", ["Reviews 2026\n", "Reviews,\nExported today,\n,\n", "\nReviews\n\n"])
def test_a_title_above_the_header_is_skipped(tmp_path, title):
    assert read(write(tmp_path / "a.csv", f"{title}id,text\n1,a\n".encode())) == ["a"]
    with pytest.raises(UserError, match=f"line {title.count(chr(10)) + 2}: 3 fields"):
        read(write(tmp_path / "a.csv", f"{title}id,text\n1,a,b\n".encode()))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"Text,\nid,text\n1,a\n", "line 1 and line 2 could each be the header"),
        (b"Text\n\nid;text\n1;a\n", "line 1 and line 3 could each be the header"),
        ("id,text\n1,a\n".encode("utf-16-le"), "line 1: not UTF-8"),
        (b"text,text\na,b\n", "2 columns are named 'text'"),
        (b"id,body\n1,text\n2,b\n", "no column 'text'"),
        (b"7,A private sentence from the corpus\n", r"\(the columns: 7, 1 not shown\).*add a header"),
    ],
)
def test_a_bad_or_ambiguous_header_is_an_error(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read(write(tmp_path / "a.csv", content))


def test_rows_that_mention_the_column_are_not_taken_for_a_header(tmp_path):
    content = b'text\n"id,text"\n"a table:\nid, text, more\n| id | text |"\n'
    assert read(write(tmp_path / "a.csv", content)) == ["a table:\nid, text, more\n| id | text |", "id,text"]


def test_a_flipped_bit_fails_a_parquet_page_checksum(tmp_path):
    path = tmp_path / "a.parquet"
    settings = {"use_dictionary": False, "compression": "none", "write_statistics": False}
    pq.write_table(pa.table({"text": ["the king"]}), path, write_page_checksum=True, **settings)
    assert read(path) == ["the king"]
    path.write_bytes(path.read_bytes().replace(b"king", b"jing"))
    with pytest.raises(UserError, match=r"a.parquet is .*corrupt.*checksum"):
        read(path)


@pytest.mark.parametrize(
    ("name", "start", "filler", "end"),
    [
        ("a.csv.zst", b"text\na\n", b"\n", b"b\n"),
        ("a.csv", b"id,text\n1,a\n", b",\r\n", b"2,b\n"),
        ("a.json.zst", b'["a",', b" ", b'"b"]'),
        ("a.jsonl.gz", b'"a"', b"\n", b'"b"'),
        ("a.txt.gz", b"a\n", b" \n", b"b"),
    ],
)
def test_endless_blank_space_is_refused(tmp_path, monkeypatch, name, start, filler, end):
    monkeypatch.setattr(chunks, "MAX_DOCUMENT_BYTES", 50_000)
    assert read(write(tmp_path / name, start + filler * 15_000 + end), text_split="line") == ["a", "b"]
    with pytest.raises(UserError, match=f"{name}, byte .* of blank space"):
        read(write(tmp_path / name, start + filler * 300_000 + end), text_split="line")


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_deep_nesting_is_refused(tmp_path, name):
    row = b'{"text": "a", "m": ' + b"[" * 100_000 + b"]" * 100_000 + b"}"
    with pytest.raises(UserError, match=r"line 1: not valid JSON \(nested too deeply\)"):
        read(write(tmp_path / name, b"[" + row + b"]" if name == "a.json" else row))


STORIES = [f"  Story {n}.\n\n" + "\n".join(LINES[n : n + n % 23 + 1]) + "." for n in range(200)]


@pytest.mark.parametrize("count", [2, 200])
@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
@pytest.mark.parametrize(
    "layout",
    ["{}\n<|endoftext|>\n", "<|endoftext|>\n{}\n\n", "{}<|endoftext|>", "<|startoftext|>{} <|endoftext|>\n"],
)
def test_separators_end_the_documents_of_a_text_file(tmp_path, layout, name, count):
    content = "".join(map(layout.format, STORIES[:count])).encode()
    assert read(write(tmp_path / name, content)) == sorted(STORIES[:count])
    path = write(tmp_path / name, with_bom_and_crlf(content))
    assert read(path) == sorted(STORIES[:count])
    paragraphs = [paragraph for story in STORIES[:count] for paragraph in story.split("\n\n")]
    assert read(path, text_split="paragraph") == sorted(paragraphs)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", 'GPT-2 puts <|endoftext|> between texts: "<|endoftext|>"\n</s>\n'),
        ("a.md", "    print(end)  # <|endoftext|>\n"),
        ("a.py", 'END = """\n<|endoftext|>\n"""\n'),
    ],
)
def test_a_separator_that_is_only_mentioned_stays_text(tmp_path, name, text):
    assert read(write(tmp_path / name, text.encode())) == [text]


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


IDS = np.random.default_rng(0).integers(0, 50_000, 5000)


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("nanogpt.bin", IDS.astype("<u2").tobytes(), {}),
        ("wide.bin", IDS.astype("<u4").tobytes(), {"token_dtype": "uint32"}),
        ("llmc.bin", struct.pack("<iii", 20240520, 1, 5000).ljust(1024, b"\0") + IDS.astype("<u2").tobytes(), {}),
        ("llmc3.bin", struct.pack("<iii", 20240801, 7, 5000).ljust(1024, b"\0") + IDS.astype("<u4").tobytes(), {}),
        ("flat.npy", npy(IDS), {}),
        ("rows.npy", npy(IDS.astype(">u2").reshape(50, 100)), {}),
        ("headerless.npy", IDS.astype("<u2").tobytes(), {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_token_files(tmp_path, name, content, settings):
    ranges = read(write(tmp_path / name, content), **settings)
    assert len(ranges) > 1
    in_order = sorted(ranges, key=lambda ids: str(IDS.tolist()).index(str(ids)[1:-1]))
    assert [token for ids in in_order for token in ids] == IDS.tolist()


@pytest.mark.parametrize("dtype", ["<u2", "<i4"])
def test_megatron_documents_come_from_the_index(tmp_path, dtype):
    sequences = [[[n] * (1 + n % 50), [7] * (n % 3)] for n in range(200)] + [[[9] * 5000]]
    expected = sorted([token for sequence in document for token in sequence] for document in sequences)
    path = write_megatron(tmp_path / "web_text_document", sequences, dtype)
    for name in (path, path.with_suffix(""), path.with_suffix(".idx"), tmp_path, tmp_path / "*.bin"):
        assert read(name) == expected
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(UserError, match=r"does not match web_text_document.idx"):
        read(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.bin", IDS.astype("<u4").tobytes(), "32-bit ids.*data.token_dtype"),
        ("a.bin", b"odd", "3 bytes do not make"),
        ("a.npy", npy(IDS)[:-8], "truncated"),
        ("a.npy", npy(np.zeros(9)), "holds float64"),
        ("a.bin.gz", b"ab", "decompress it first"),
    ],
    ids=["wide", "odd", "truncated", "floats", "compressed"],
)
def test_bad_token_files(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(write(tmp_path / name, content))


def test_an_id_outside_the_tokenizer_is_refused_with_both_numbers(tmp_path, val):
    run = Run(tmp_path / "run", write(tmp_path / "a.npy", npy(np.array([1, 2, 300]))), val=val)
    with pytest.raises(UserError, match=r"a.npy: .*id 300.* 257 tokens"):
        run.counts()


def test_eos_tokens_split_a_token_file_and_none_is_added(tmp_path, val):
    ids = [1, 2, EOS, 3, EOS, 4, 5, 6]
    run = Run(tmp_path / "run", write(tmp_path / "a.npy", npy(np.array(ids))), val=val, seq_len=8)
    ((tokens, lengths, _),) = run.rows(1)
    parts = np.split(tokens, np.cumsum(lengths)[:-1])
    assert sorted(part.tolist() for part in parts) == [[1, 2, EOS], [3, EOS], [4, 5, 6]]


def test_id_128255_survives_the_cache_the_stream_and_validation(tmp_path):
    class Wide(ByteTokenizer):
        def encode(self, texts):
            return [ids + 128_255 - ord("z") for ids in super().encode(texts)]

    text = write(tmp_path / "a.jsonl", json.dumps({"text": "z" * 31}).encode())
    for train in (text, write(tmp_path / "a.npy", npy(np.array([128_255] * 31 + [EOS])))):
        run = Run(tmp_path / "run", train, val=train, tokenizer=Wide(128_256))
        assert run.tokens(32) == run.tokens(32) == [128_255] * 31 + [EOS]
        assert run.validation()["val"].rows[0].tokens[0] == 128_255


FLIP_FOOTER_BITS = """
import sys
from pathlib import Path
import pyarrow as pa, pyarrow.parquet as pq
from llmtrain.data.files.file import local_file
from llmtrain.data.formats import parquet
from llmtrain.data.formats.chunks import ReadOptions
from llmtrain.errors import UserError

texts, folder, options = [f"row {n}" for n in range(20)], Path(sys.argv[1]), ReadOptions()
pq.write_table(pa.table({"text": texts}), folder / "good", row_group_size=10, store_schema=False)
good = (folder / "good").read_bytes()
for at in range(len(good) - 8 - int.from_bytes(good[-8:-4], "little"), len(good) - 8):
    for bit in (1, 4, 16, 32):
        (path := folder / f"{at}-{bit}").write_bytes(good[:at] + bytes([good[at] ^ bit]) + good[at + 1 :])
        file = local_file("a.parquet", str(path))
        try:
            segments = range(len(parquet.segments(file, options)))
            rows = [row for each in segments for chunk in parquet.read(file, options, each) for row in chunk.records]
        except UserError as error:
            assert str(path) in str(error)
        else:
            assert len(rows) == len(texts), path
"""


def test_a_corrupt_parquet_footer_neither_aborts_the_process_nor_loses_rows(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", FLIP_FOOTER_BITS, tmp_path], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
