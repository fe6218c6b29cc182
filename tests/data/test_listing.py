import lzma
import os
import resource
import shutil

import pytest
import zstandard

from llmtrain.config.data import DataConfig, SourceConfig
from llmtrain.data.reading.order import ChunkOrder, EpochCursor
from llmtrain.data.sources.discovery import list_sources
from llmtrain.errors import UserError
from tests.data.corpora import Run, documents, read, serialised, tokens_of, write

pytestmark = pytest.mark.usefixtures("small_chunks")


@pytest.fixture
def corpus(tmp_path):
    for number, name in enumerate(["a.jsonl", "b.parquet", "deep/c.jsonl.gz"]):
        write(tmp_path / "corpus" / name, documents(40, number))
    return tmp_path / "corpus"


def test_files_that_are_not_data_are_skipped_and_logged(tmp_path, caplog):
    for name in ["README.md", "LICENSE.txt", "._a.txt", ".git/x.txt", "sub/readme.txt", "make.py", "a.txt", "sub/b.md"]:
        write(tmp_path / name, name.encode())
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    with caplog.at_level("INFO"):
        assert read(tmp_path) == ["a.txt", "sub/b.md"]
    assert "using 2 text files" in caplog.text
    assert "skipped sub/readme.txt, README.md, make.py and 2 more" in caplog.text
    assert read(tmp_path / "README.md") == ["README.md"]
    assert read(tmp_path / "**/*.txt") == ["a.txt"]
    assert read(tmp_path / "*.py", format="text") == ["make.py"]


def test_a_name_that_is_not_utf8(tmp_path):
    write(tmp_path / "corpus" / os.fsdecode(b"caf\xe9.jsonl"), documents(40))
    first = Run(tmp_path / "run", tmp_path / "corpus").rows(5)
    assert Run(tmp_path / "run", tmp_path / "corpus", resuming=True).rows(5) == first


def test_runs_and_validation_files_inside_the_corpus_are_not_trained_on(corpus):
    Run(corpus / "runs/first", corpus).rows(1)
    write(corpus / "runs/first/metrics.jsonl", b'{"step": 1}')
    run = Run(corpus / "runs/second", corpus, val=corpus / "a.jsonl")
    assert [file.name for file in run.corpus.train["train"].files] == ["b.parquet", "deep/c.jsonl.gz"]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("none/*.jsonl", "nothing matches"),
        ("missing.jsonl", "nothing matches"),
        ("unknown", "no data file.*a.docx.*data.format"),
        ("empty", "found no text"),
        ("blank", "found no text"),
        ("dangling", "cannot read .*a.jsonl"),
    ],
)
def test_an_empty_corpus_fails_at_once(tmp_path, path, message):
    write(tmp_path / "unknown/a.docx", b"?")
    write(tmp_path / "empty/a.jsonl", b"")
    write(tmp_path / "blank/a.jsonl", ["", None])
    (tmp_path / "dangling").mkdir()
    (tmp_path / "dangling/a.jsonl").symlink_to(tmp_path / "gone")
    with pytest.raises(UserError, match=f"^data.train: .*{message}"):
        Run(tmp_path / "run", tmp_path / path)


def test_skipping_every_row_says_why(tmp_path):
    with pytest.raises(UserError, match=r"no row can be used.*the columns: id, text"):
        Run(tmp_path / "run", write(tmp_path / "a.jsonl", ["a"]), text_column="body", skip_bad_rows=True)


def test_a_source_needs_a_path_and_a_mixture_needs_a_weight():
    assert DataConfig(train="a").problems() == []
    first, second = DataConfig(train={"web": SourceConfig(weight=0)}).problems()
    assert "data.train.web needs a path" in first
    assert "every weight is 0" in second


def test_a_copied_corpus_is_accepted_and_added_files_are_reported_and_ignored(tmp_path, corpus, caplog):
    expected = Run(tmp_path / "run", corpus).rows(900)
    shutil.copytree(corpus, tmp_path / "copy", copy_function=shutil.copy)
    shutil.rmtree(corpus)
    write(tmp_path / "copy/0 new.jsonl", ["new"])
    assert Run(tmp_path / "run", tmp_path / "copy", resuming=True).rows(900) == expected
    assert "ignoring 0 new.jsonl" in caplog.text


def test_a_single_file_may_be_renamed(tmp_path, corpus):
    expected = Run(tmp_path / "run", corpus / "a.jsonl").rows(9)
    assert Run(tmp_path / "run", (corpus / "a.jsonl").rename(tmp_path / "z.jsonl"), resuming=True).rows(9) == expected


def test_changed_and_missing_files_are_refused_by_name(tmp_path, corpus):
    Run(tmp_path / "run", corpus)
    (corpus / "a.jsonl").write_bytes((corpus / "a.jsonl").read_bytes().replace(b"king", b"ring", 1))
    (corpus / "b.parquet").unlink()
    with pytest.raises(UserError, match=r"changed: a.jsonl; missing: b.parquet"):
        Run(tmp_path / "run", corpus, resuming=True)


def test_a_file_that_changes_during_the_run_is_refused(tmp_path, corpus):
    run = Run(tmp_path / "run", corpus)
    write(corpus / "a.jsonl", documents(41))
    with pytest.raises(UserError, match=r"a.jsonl has changed"):
        run.rows(900)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"text_column": "id"}, "text_column is 'text' in this run, and cannot become 'id'"),
        ({"val": "somewhere"}, "data.val: the run's sources are none"),
    ],
)
def test_a_resume_refuses_other_settings_by_key(tmp_path, corpus, change, message):
    Run(tmp_path / "run", corpus)
    with pytest.raises(UserError, match=message):
        Run(tmp_path / "run", corpus, resuming=True, **change)


def test_a_listing_from_a_newer_version_is_refused(tmp_path, corpus):
    Run(tmp_path / "run", corpus)
    (tmp_path / "run/data-listing.json").write_text('{"format": 3}')
    with pytest.raises(UserError, match="newer llmtrain"):
        Run(tmp_path / "run", corpus, resuming=True)


def test_a_resume_with_other_sources_lists_both_sets_of_names(tmp_path, corpus):
    Run(tmp_path / "run", {name: SourceConfig(str(corpus)) for name in ("web", "code")})
    with pytest.raises(UserError, match="the run's sources are 'web' and 'code', not 'train'"):
        Run(tmp_path / "run", corpus, resuming=True)


def test_only_real_readmes_and_dataset_states_are_skipped(tmp_path):
    for name in ["README_zh-CN.md", "readme.en.md", "readme_stories.txt"]:
        write(tmp_path / name, name.encode())
    for name in ["saved/state.json", "saved/dataset_info.json", "usa/state.json"]:
        write(tmp_path / name, [name])
    assert read(tmp_path) == ["readme_stories.txt", "usa/state.json"]


@pytest.mark.parametrize(("name", "settings"), [("a.zip", {}), ("a.tar.gz", {}), ("a.tar.gz", {"format": "text"})])
def test_an_archive_must_be_unpacked(tmp_path, name, settings):
    with pytest.raises(UserError, match=f"{name} is an archive. Unpack it"):
        read(write(tmp_path / name, b"?"), **settings)


def zstd_stream(content, window_log):
    parameters = zstandard.ZstdCompressionParameters.from_level(1, window_log=window_log)
    compressor = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    return compressor.compress(content) + compressor.flush()


def test_decompressor_memory_is_read_from_the_header(tmp_path):
    contents = {
        "a.txt.zst": zstd_stream(b"a" * 1000, 27),
        "b.txt.zst": zstandard.compress(b"b" * 1000),
        "c.txt.xz": lzma.compress(b"c", filters=[{"id": lzma.FILTER_LZMA2, "dict_size": 3 << 20}]),
        "d.txt.xz": b"damaged",
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    files = list_sources(DataConfig(train=str(tmp_path)), "train", tmp_path / "run")["train"].files
    assert [file.decompressor_bytes for file in files] == [1 << 27, 1000, 3 << 20, 0]


@pytest.mark.parametrize(("window_log", "most_open"), [(20, 6), (27, 2), (30, 1)])
def test_files_that_need_much_decompressor_memory_are_read_a_few_at_a_time(tmp_path, val, window_log, most_open):
    texts = [documents(200, seed) for seed in range(6)]
    (tmp_path / "corpus").mkdir()
    for number, each in enumerate(texts):
        (tmp_path / f"corpus/{number}.jsonl.zst").write_bytes(zstd_stream(serialised(each, "jsonl"), window_log))
    Run(tmp_path / "run", tmp_path / "corpus", val=val)
    moved = shutil.copytree(tmp_path / "corpus", tmp_path / "copy", copy_function=shutil.copy)
    expected = tokens_of([text for each in texts for text in each])
    run = Run(tmp_path / "run", moved, val=val, resuming=True, seq_len=len(expected))
    plan, _ = ChunkOrder(run.corpus.train["train"], 0).next_chunks(EpochCursor(), 64)
    assert len({address.unit for address in plan}) == most_open
    assert sorted(run.tokens(len(expected))) == sorted(expected)


def test_reading_raises_the_limit_on_open_files(corpus):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft, 1024), hard))
    read(corpus)
    assert resource.getrlimit(resource.RLIMIT_NOFILE) == (hard, hard)
