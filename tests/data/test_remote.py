import itertools
import threading
import uuid

import fsspec
import pytest
from rich.progress import Progress

from llmtrain.data import files
from llmtrain.data.prepare import download
from llmtrain.errors import UserError
from tests.data.corpora import Run, documents, plain, read, serialised, write, write_megatron

pytestmark = pytest.mark.usefixtures("small_chunks")

TEXTS = documents(100)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
def test_passing_faults_are_retried_with_the_same_rows(tmp_path, server, monkeypatch, name):
    monkeypatch.setattr(files, "REQUEST_BYTES", 1000)  # So that faults come in mid-stream.
    expected = Run(tmp_path / "local", write(server.folder / name, TEXTS), cache_gb=0).rows(500)
    faults = itertools.cycle([502, None, None, 429, None, "cut", None, None])
    server.fault = lambda: next(faults)
    assert Run(tmp_path / "run", f"{server.url}/{name}", cache_gb=0).rows(500) == expected


def test_a_lasting_outage_fails_and_the_position_stays_good(tmp_path, server):
    write(server.folder / "a.jsonl", TEXTS)
    run = Run(tmp_path / "run", f"{server.url}/a.jsonl?signature=secret", cache_gb=0)
    expected = run.rows(2000)
    with run.stream() as stream:
        stream.take(5)
        server.fault = lambda: 503
        with pytest.raises(UserError, match=r"cannot reach http.*/a.jsonl \(HTTP 503\)") as failure:
            stream.take(1995)
        assert "secret" not in str(failure.value)
    server.fault = lambda: None
    assert run.rows(1995, position=stream.position) == expected[5:]


def test_an_outage_that_only_the_reading_ahead_saw_does_not_end_the_run(tmp_path, server):
    expected = Run(tmp_path / "local", write(server.folder / "a.jsonl", TEXTS), cache_gb=0).rows(500)
    run, before = Run(tmp_path / "run", f"{server.url}/a.jsonl", cache_gb=0), set(threading.enumerate())

    def let_it_read_ahead():
        for thread in set(threading.enumerate()) - before:
            if thread.name == "data":
                thread.join(30)

    with run.stream() as stream:
        let_it_read_ahead()
        server.fault = lambda: 503
        first = stream.take(1)
        let_it_read_ahead()
        server.fault = lambda: None
        assert plain(first + stream.take(499)) == expected


def test_a_server_that_hangs_does_not_hold_up_a_stop(tmp_path, server):
    write(server.folder / "a.jsonl", TEXTS)
    run, asked = Run(tmp_path / "run", f"{server.url}/a.jsonl"), threading.Event()
    server.fault = lambda: asked.set() or "hang"
    with run.stream():
        assert asked.wait(30)
    assert [thread.daemon for thread in threading.enumerate() if thread.name == "data"] == [True]


def test_a_missing_file_is_not_retried(server):
    with pytest.raises(UserError, match=r"cannot read .*gone.jsonl \(HTTP 404\)"):
        read(f"{server.url}/gone.jsonl")
    assert len(server.requests) <= 2  # HEAD, then GET.


def test_a_web_folder_and_a_pattern(server):
    write(server.folder / "set/a b.jsonl", TEXTS[:50])
    write(server.folder / "set/deep/b.jsonl.zst", TEXTS[50:])
    write(server.folder / "set/README.md", b"About")
    assert read(f"{server.url}/set/") == sorted(TEXTS)
    assert read(f"{server.url}/set/*.jsonl") == sorted(TEXTS[:50])


def test_a_remote_megatron_file_finds_its_index(server):
    write_megatron(server.folder / "a", [[[1, 2]], [[3]]])
    assert read(f"{server.url}/a.bin") == [[1, 2], [3]]


def test_a_server_without_ranges_is_downloaded_from(tmp_path, server):
    server.ranges = False
    write(server.folder / "a.parquet", TEXTS)
    assert read(f"{server.url}/a.parquet", cache_dir=str(tmp_path / "cache")) == sorted(TEXTS)


def test_an_object_store():
    bucket = f"memory://{uuid.uuid4().hex}"
    for name, texts in {"a.parquet": TEXTS[:50], "deep/b.jsonl": TEXTS[50:], ".hidden/c.jsonl": ["no"]}.items():
        with fsspec.open(f"{bucket}/{name}", "wb") as file:
            file.write(serialised(texts, name.rsplit(".")[-1]))
    assert read(bucket) == sorted(TEXTS)
    assert read(f"{bucket}/*.parquet") == read(f"{bucket}/a.parquet") == sorted(TEXTS[:50])
    with pytest.raises(UserError, match="nothing matches"):
        read(f"{bucket}/*.csv")


def test_a_resume_refuses_a_changed_remote_file_and_accepts_a_local_copy(tmp_path, server):
    path = write(server.folder / "a.jsonl", TEXTS)
    expected = Run(tmp_path / "run", f"{server.url}/a.jsonl").rows(50)
    copy = write(tmp_path / "a.jsonl", TEXTS)
    path.write_bytes(path.read_bytes().replace(b"king", b"ring"))
    with pytest.raises(UserError, match=r"changed: a.jsonl"):
        Run(tmp_path / "run", f"{server.url}/a.jsonl", resuming=True)
    assert Run(tmp_path / "run", copy, resuming=True).rows(50) == expected


def test_after_a_download_a_run_needs_no_network_and_a_stale_copy_is_not_used(tmp_path, server):
    expected = Run(tmp_path / "local", write(server.folder / "a.jsonl", TEXTS), cache_gb=0).rows(500)
    url = f"{server.url}/a.jsonl"
    first = Run(tmp_path / "first", url)
    download(first.corpus, first.data, first.folder, Progress(disable=True), rank=0, ranks=1)
    server.fault = lambda: 503
    assert Run(tmp_path / "run", url).rows(500) == Run(tmp_path / "run", url, resuming=True).rows(500) == expected
    server.fault = lambda: None
    write(server.folder / "a.jsonl", ["z" * 100])
    assert Run(tmp_path / "run", url).tokens(1) == [ord("z")]
