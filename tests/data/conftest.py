import re
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import stamina

from llmtrain.data.formats import chunks
from tests.data.corpora import CHUNK_BYTES, write


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", CHUNK_BYTES)


@pytest.fixture
def val(tmp_path):
    """A `data.val`, so that no training documents are held out."""
    return write(tmp_path / "elsewhere/val.jsonl", ["some validation text"])


class Handler(SimpleHTTPRequestHandler):
    """Serves `server.folder`. `server.fault()` can return an HTTP status, "cut" to truncate the body, or "hang"."""

    def __init__(self, request, address, server):
        super().__init__(request, address, server, directory=server.folder)

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        self.server.requests.append(self.path)
        fault, path = self.server.fault(), Path(self.translate_path(self.path))
        if fault == "hang":
            self.server.closing.wait()
        elif isinstance(fault, int):
            self.send_error(fault)
        elif path.is_file():
            self.send_file(path, cut=fault == "cut")
        else:
            getattr(super(), f"do_{self.command}")()

    def send_file(self, path, cut=False):
        content = whole = path.read_bytes()
        if asked := self.server.ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            content = whole[int(asked[1]) : int(asked[2]) + 1]
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {asked[1]}-{asked[2]}/{len(whole)}")
        else:
            self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", f'"{path.stat().st_mtime_ns}"')
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content[: len(content) // 2] if cut else content)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    no_retry_waits = stamina.set_testing(True, attempts=100, cap=True)
    with no_retry_waits, ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.url = tmp_path / "served", f"http://127.0.0.1:{server.server_port}"
        server.fault, server.ranges, server.requests, server.closing = lambda: None, True, [], threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()
