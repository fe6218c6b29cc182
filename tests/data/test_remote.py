import itertools
import os
import shutil
import subprocess
import sys
import threading
import uuid
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import fsspec
import pytest
import xxhash
from rich.progress import Progress

from llmtrain.config.data import DataConfig
from llmtrain.data import load_corpus
from llmtrain.data.files import file as files
from llmtrain.data.files.downloads import Downloads
from llmtrain.data.prepare import download
from llmtrain.data.sources import listing
from llmtrain.data.sources.discovery import list_sources
from llmtrain.errors import UserError
from llmtrain.monitor.console import log_to_file
from llmtrain.storage import remote_files as remote
from tests.data.conftest import Handler
from tests.data.corpora import EOS, Run, documents, plain, read, serialised, write, write_megatron

pytestmark = pytest.mark.usefixtures("small_chunks")

TEXTS = documents(100)


def fetch(run):
    download(run.corpus, run.data, run.folder, Progress(disable=True), rank=0, ranks=1)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
def test_transient_faults_are_retried_with_the_same_rows(tmp_path, server, monkeypatch, name):
    monkeypatch.setattr(files, "REQUEST_BYTES", 1000)  # So that faults come in mid-stream.
    expected = Run(tmp_path / "local", write(server.folder / name, TEXTS), cache_gb=0).rows(500)
    faults = itertools.cycle([502, None, None, 429, None, "cut", None, None])
    server.fault = lambda: next(faults)
    assert Run(tmp_path / "run", f"{server.url}/{name}", cache_gb=0).rows(500) == expected


def test_a_persistent_outage_fails_and_the_position_stays_good(tmp_path, server):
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


def test_an_outage_during_prefetch_only_does_not_end_the_run(tmp_path, server):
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


def test_a_server_that_hangs_does_not_block_a_stop(tmp_path, server):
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
    fetch(first)
    server.fault = lambda: 503
    assert Run(tmp_path / "run", url).rows(500) == Run(tmp_path / "run", url, resuming=True).rows(500) == expected
    server.fault = lambda: None
    write(server.folder / "a.jsonl", ["z" * 100])
    assert Run(tmp_path / "run", url).tokens(1) == [ord("z")]


class Script(Handler):
    """Answers `get.jsonl?id=N` with all of `N.jsonl`, and sends no ETag."""

    def do_GET(self):
        content = (self.server.folder / f"{parse_qs(urlsplit(self.path).query)['id'][0]}.jsonl").read_bytes()
        self.send_response(200)
        if self.server.sends_size:
            self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)


@pytest.mark.parametrize("sends_size", [True, False])
def test_urls_that_differ_in_their_query_are_different_files(tmp_path, server, sends_size):
    server.RequestHandlerClass, server.sends_size = Script, sends_size
    write(server.folder / "1.jsonl", ["t" * 50] * 9)
    write(server.folder / "2.jsonl", ["v" * 50] * 9)
    run = Run(tmp_path / "run", f"{server.url}/get.jsonl?id=1", val=f"{server.url}/get.jsonl?id=2")
    assert set(run.tokens(200)) == {ord("t"), EOS}
    assert set(run.validation()["val"].rows[0].tokens) == {ord("v")}
    assert load_corpus(run.data, run.folder).train["train"].files[0].downloaded


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://KEY:SECRET@bucket/a?.txt", "s3://bucket/a?.txt"),
        ("sftp://me:password@host/a", "sftp://host/a"),
        ("https://me:password@host/a?code=secret", "https://host/a"),
        ("hf://datasets/acme/set@main/a", "hf://datasets/acme/set@main/a"),
    ],
)
def test_no_password_is_shown(url, shown):
    assert remote.display_url(url) == shown


def test_a_file_replaced_during_a_run_is_refused_and_not_cached(tmp_path, server):
    path = write(server.folder / "a.jsonl", ["good" * 20] * 300)
    run, listed, content = Run(tmp_path / "run", f"{server.url}/a.jsonl"), path.stat(), path.read_bytes()
    path.write_bytes(content.replace(b"good", b"evil"))
    with pytest.raises(UserError, match=r"a.jsonl has changed"):
        run.rows(3)
    with pytest.raises(UserError, match=r"a.jsonl has changed"):
        fetch(run)
    path.write_bytes(content)
    os.utime(path, ns=(listed.st_atime_ns, listed.st_mtime_ns))
    assert set(run.tokens(200)) - {EOS} == set(b"good")


def test_a_resume_takes_a_new_signature_and_refuses_a_new_etag(tmp_path, server):
    path = write(server.folder / "a.jsonl", [f"row {number:04}" for number in range(3000)])
    Run(tmp_path / "run", f"{server.url}/a.jsonl?sig=old")
    (file,) = Run(tmp_path / "run", f"{server.url}/a.jsonl?sig=new", resuming=True).corpus.train["train"].files
    assert file.location.endswith("sig=new")
    path.write_bytes(path.read_bytes().replace(b"row 0700", b"ROW 0700"))  # Between the samples.
    with pytest.raises(UserError, match=r"changed: a.jsonl"):
        Run(tmp_path / "run", f"{server.url}/a.jsonl?sig=newer", resuming=True)


def test_unsampled_files_that_moved_give_a_warning_and_get_real_samples(tmp_path, server, monkeypatch, caplog):
    monkeypatch.setattr(listing, "MAX_FINGERPRINTED_URLS", 1)
    for name in "ab":
        write(server.folder / f"{name}.txt", name.encode() * 500)
    Run(tmp_path / "run", f"{server.url}/")
    moved = Run(tmp_path / "run", server.folder, resuming=True).corpus.train["train"].files
    assert [file.fingerprint for file in moved] == [xxhash.xxh3_64_hexdigest(name * 500) for name in (b"a", b"b")]
    assert "a.txt, b.txt may have changed" in caplog.text


@pytest.mark.parametrize("sampled_urls", [0, 256])
def test_a_server_without_ranges_is_downloaded_again_if_the_copy_is_gone(tmp_path, server, monkeypatch, sampled_urls):
    monkeypatch.setattr(listing, "MAX_FINGERPRINTED_URLS", sampled_urls)
    monkeypatch.setattr(files, "REQUEST_BYTES", 1000)
    expected = Run(tmp_path / "local", write(server.folder / "a.jsonl", TEXTS), cache_gb=0).rows(500)
    server.ranges = False
    run = Run(tmp_path / "run", f"{server.url}/a.jsonl")
    shutil.rmtree(tmp_path / "token-cache")
    assert run.rows(500) == expected


def test_a_damaged_copy_is_fetched_again_or_named(tmp_path, server):
    content = write(server.folder / "a.jsonl", [f"row {number:04}" for number in range(3000)]).read_bytes()
    run = Run(tmp_path / "run", f"{server.url}/a.jsonl", cache_gb=0)
    expected, copy = run.rows(900), Path(run.corpus.train["train"].files[0].copy)
    fetch(run)
    copy.write_bytes(bytes(100) + content[100:])
    assert run.rows(900) == expected
    fetch(run)
    assert copy.read_bytes() == content
    copy.write_bytes(content[:20_000] + bytes(100) + content[20_100:])  # Between the samples.
    with pytest.raises(UserError, match=f"downloaded as {copy}; delete that"):
        run.rows(900)


def test_the_path_of_a_download_is_not_saved(tmp_path, server):
    write_megatron(server.folder / "a", [[[1, 2]], [[3]]])
    listed = list_sources(DataConfig(train=f"{server.url}/a.bin"), "train", tmp_path / "run")["train"].files
    saved = files.to_saved(listed)
    assert "token-cache" not in str(saved)
    assert Downloads(tmp_path / "token-cache").from_saved(saved) == listed


def test_a_server_that_hangs_does_not_block_the_exit(tmp_path, server):
    write(server.folder / "a.parquet", TEXTS)
    run, asked = Run(tmp_path / "run", f"{server.url}/a.parquet"), threading.Event()
    server.fault = lambda: asked.set() or "hang"
    script = f"""
import pathlib, sys, threading
from llmtrain.config.data import DataConfig
from llmtrain.data import load_corpus
from llmtrain.data.reading.order import ChunkOrder
from llmtrain.data.reading.chunk_reader import read_in_order
source = load_corpus(DataConfig(), pathlib.Path({str(run.folder)!r})).train["train"]
threading.Thread(target=list, args=(read_in_order(source, ChunkOrder(source, 'sample')),), daemon=True).start()
sys.stdin.read()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as process:
        try:
            assert asked.wait(30)
            process.stdin.close()
            assert process.wait(15) == 0
        finally:
            process.kill()


@pytest.mark.parametrize("settings", [{}, {"format": "text"}])
def test_an_index_page_asks_for_a_slash(server, settings):
    write(server.folder / "set/a.jsonl", TEXTS)
    with pytest.raises(UserError, match=r"set is a web page.*end the URL with /"):
        read(f"{server.url}/set", **settings)


@pytest.mark.parametrize("status", [403, 503])
def test_a_refused_url_leaves_no_secret_in_the_error_or_the_log(tmp_path, server, status):
    server.fault = lambda: status
    url = server.url.replace("://", "://me:my SECRET@") + '/a.jsonl?jwt=a "SECRET&sig=SECRET'
    with pytest.raises(UserError, match=f"HTTP {status}") as refusal, log_to_file(tmp_path / "train.log"):
        Run(tmp_path / "run", url)
    assert "SECRET" not in str(refusal.value) + (tmp_path / "train.log").read_text()


def test_a_download_is_private(tmp_path, server):
    write(server.folder / "a.jsonl", ["text"])
    assert remote.download(f"{server.url}/a.jsonl", -1, "", tmp_path / "copy")
    assert (tmp_path / "copy").stat().st_mode & 0o077 == 0


def by_last_character(handler, path):
    return f"{handler.directory}/{path[-1]}.jsonl"


def test_urls_that_differ_only_in_their_queries_are_different_files(server, monkeypatch):
    for number in (1, 2):
        write(server.folder / f"{number}.jsonl", [f"shard {number}"])
    monkeypatch.setattr(server.RequestHandlerClass, "translate_path", by_last_character)
    urls = [f"{server.url}/get.jsonl?key={number}" for number in (1, 2)]
    assert read(urls) == ["shard 1", "shard 2"]


def test_downloads_that_differ_only_in_a_value_named_key_are_kept_apart(server, tmp_path, monkeypatch):
    for number in (1, 2):
        os.utime(write(server.folder / f"{number}.jsonl", [f"shard {number}"]), (0, 0))  # One size and one ETag.
    monkeypatch.setattr(server.RequestHandlerClass, "translate_path", by_last_character)
    server.ranges = False
    for number in (1, 2):
        assert read(f"{server.url}/get.jsonl?key={number}", cache_dir=str(tmp_path / "cache")) == [f"shard {number}"]
