"""The real `datasets` and `huggingface_hub`, against folders and a mock of the Hub's API on loopback."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from llmtrain.config.data import SourceConfig
from llmtrain.data.sources.hub import dataset_name
from llmtrain.errors import UserError
from tests.data.conftest import Handler
from tests.data.corpora import read, write

CARD = b"""---
configs:
- config_name: small
  data_files:
  - {split: train, path: small/train-*}
  - {split: validation, path: small/val-*}
- config_name: large
  data_files:
  - {split: train, path: large/*}
---
"""
OLD, NEW = "a" * 40, "b" * 40


def write_dataset(folder, version):
    write(folder / "README.md", CARD)
    for name in ("small/train-0", "small/train-1", "small/val-0", "large/all"):
        write(folder / f"{name}.parquet", [f"{version} {name}"])


@pytest.fixture(autouse=True)
def own_datasets_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets-cache")


def test_a_mistyped_local_path_is_not_taken_for_a_hub_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    assert [dataset_name(path) for path in ("data/trian", "gone/a.jsonl", "corpus", "./a/b", "a/b/c")] == [None] * 5
    assert dataset_name("allenai/c4") == dataset_name("hf://datasets/allenai/c4") == "allenai/c4"


def test_a_local_dataset_folder_by_config_and_split(tmp_path):
    write_dataset(tmp_path / "set", "v1")

    def source(**settings):
        return {"set": SourceConfig(str(tmp_path / "set"), **settings)}

    assert read(source(config="small")) == ["v1 small/train-0", "v1 small/train-1"]
    assert read(source(config="small", split="validation")) == ["v1 small/val-0"]
    with pytest.raises(UserError, match="no split 'test', only train, validation"):
        read(source(config="small", split="test"))
    with pytest.raises(UserError, match=r"'smal' not found.*small.*large"):
        read(source(config="smal"))


def test_folders_made_by_save_to_disk(tmp_path):
    from datasets import Dataset, DatasetDict

    train = Dataset.from_dict({"text": ["a", "b", "c", "d"], "id": range(4)}).select([0, 1, 3])
    DatasetDict(train=train, test=Dataset.from_dict({"text": ["e"]})).save_to_disk(
        tmp_path / "set", num_shards={"train": 2}
    )
    assert read(tmp_path / "set") == read(tmp_path / "set/train") == ["a", "b", "d"]
    assert read({"set": SourceConfig(str(tmp_path / "set"), split="test")}) == ["e"]


class Hub(Handler):
    def do_POST(self):
        self.do_GET()

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        body = unquote(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        api = re.fullmatch(r"/api/datasets/acme/set(?:/(revision|tree|paths-info)/(\w+)/?(.*))?", path)
        file = re.fullmatch(r"/datasets/acme/set/resolve/(\w+)/(.+)", path)
        revision = (api and api[2]) or (file and file[1]) or "main"
        self.commit = (self.server.folder / "main").read_text() if revision == "main" else revision
        root = self.server.folder / self.commit
        if file and (root / file[2]).is_file():
            self.send_file(root / file[2])
        elif api and api[1] == "tree":
            self.send_json(root, (root / api[3]).glob("**/*" if "recursive=true" in self.path.lower() else "*"))
        elif api and api[1] == "paths-info":
            self.send_json(root, [root / name for name in re.findall(r"paths=([^&]+)", body) if (root / name).exists()])
        elif api:
            siblings = [{"rfilename": str(each.relative_to(root))} for each in root.rglob("*.*")]
            self.send_content({"id": "acme/set", "sha": self.commit, "siblings": siblings})
        else:
            self.send_content({}, 404, "EntryNotFound" if file else "RepoNotFound")

    def end_headers(self):
        self.send_header("X-Repo-Commit", self.commit)
        super().end_headers()

    def send_json(self, root, paths):
        kinds = {True: "file", False: "directory"}
        entries = [
            {
                "type": kinds[path.is_file()],
                "path": str(path.relative_to(root)),
                "size": path.stat().st_size,
                "oid": str(path),
            }
            for path in paths
        ]
        self.send_content(entries)

    def send_content(self, value, status=200, error=""):
        content = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("X-Error-Code", error)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)


def use_the_hub(folder):
    """Runs in a subprocess, because the client reads its endpoint at import."""
    from rich.progress import Progress

    from llmtrain.data.prepare import download
    from tests.data.corpora import Run

    def start(name, resuming=False, **settings):
        sources = {"set": SourceConfig("acme/set", config="small", **settings)}
        return Run(folder / name, sources, val=sources, resuming=resuming, seq_len=34, cache_gb=0)

    def version(run):
        return run.tokenizer.decode(run.tokens(2))

    first = start("run")
    assert version(first) == "v1"
    assert first.tokenizer.decode(first.validation()["set"].rows[0].tokens) == "v1 small/val-0"
    (folder / "served/main").write_text(NEW)
    assert version(start("run", resuming=True)) == version(start("old", revision=OLD)) == "v1"
    new = start("new")
    assert version(new) == "v2"
    with pytest.raises(UserError, match="no file or folder acme/typo, and as a Hub dataset"):
        read("acme/typo")
    with pytest.raises(UserError, match=r"(?i)config name is missing.*small"):
        read("acme/set")

    download(new.corpus, new.data, new.folder, Progress(disable=True), rank=0, ranks=1)
    sys.modules["huggingface_hub"].constants.HF_HUB_OFFLINE = True
    assert version(start("offline")) == "v2"


def test_a_hub_dataset_is_pinned_at_the_first_start(tmp_path, server):
    server.RequestHandlerClass = Hub
    write_dataset(server.folder / OLD, "v1")
    write_dataset(server.folder / NEW, "v2")
    (server.folder / "main").write_text(OLD)
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    environment |= {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    environment |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    script = f"from tests.data.test_hub import *; use_the_hub(Path({str(tmp_path)!r}))"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
