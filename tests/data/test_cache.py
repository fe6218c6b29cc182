import json
import os
import shutil
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import pytest

from llmtrain.config.data import DataConfig
from llmtrain.data.sources.source import Source
from llmtrain.data.stream import shard_loader
from llmtrain.data.stream.shard_loader import LoaderContext, ShardLoader
from llmtrain.data.token_cache import TokenCache
from tests.data.corpora import EOS, ByteTokenizer, Run, documents, tokens_of, write

pytestmark = pytest.mark.usefixtures("small_chunks")

TEXTS = documents(400)


def stored_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.entry"))


def load_epoch(run, rank=0, ranks=1):
    """Load every shard, and return how many characters this rank tokenised."""
    tokenizer = ByteTokenizer()
    with ThreadPoolExecutor(1) as threads:
        context = LoaderContext(tokenizer, TokenCache(run.data, run.folder, ranks), threads, rank, ranks)
        shards = list(ShardLoader(run.corpus.train["train"], context).epoch(8))
    assert sum(len(shard.documents(tokenizer).tokens) for shard in shards) == len(tokens_of(TEXTS))
    return tokenizer.characters


def test_sibling_runs_share_the_cache(tmp_path, val):
    path = write(tmp_path / "a.jsonl.gz", TEXTS)
    assert load_epoch(Run(tmp_path / "runs/one", path)) == sum(map(len, TEXTS))
    assert load_epoch(Run(tmp_path / "runs/two", path, val=val, seq_len=99)) == 0


def test_ranks_share_the_work_of_tokenising(tmp_path, monkeypatch):
    monkeypatch.setattr(shard_loader, "MIN_WAIT_S", 60)
    run = Run(tmp_path / "run", write(tmp_path / "a.jsonl.zst", TEXTS))
    with ThreadPoolExecutor(3) as ranks:
        characters = list(ranks.map(lambda rank: load_epoch(run, rank, 3), range(3)))
    assert sum(characters) == sum(map(len, TEXTS))
    assert min(characters) > sum(characters) / 6


def test_a_rank_working_alone_reads_a_compressed_file_only_once(tmp_path, monkeypatch):
    run = Run(tmp_path / "run", write(tmp_path / "a.jsonl.gz", TEXTS))
    starts, read = [], Source.read
    monkeypatch.setattr(Source, "read", lambda *arguments: starts.append(arguments) or read(*arguments))
    assert load_epoch(run, rank=1, ranks=4) == sum(map(len, TEXTS))
    assert len(starts) == 1


def test_a_stale_entry_is_never_used(tmp_path):
    class Capitals(ByteTokenizer):
        def encode(self, texts):
            return super().encode([text.upper() for text in texts])

    def letters(**settings):
        return "".join(
            sorted(set(map(chr, Run(tmp_path / "run", path, val=both, **settings).tokens(200))) - {chr(EOS)})
        )

    row = json.dumps({"text": "a" * 40, "other": "b" * 40}).encode()
    path, both = write(tmp_path / "a.jsonl", row), write(tmp_path / "val.jsonl", row)
    assert letters() == "a"
    assert letters(text_column="other") == "b"
    assert letters(format="text") == "".join(sorted(set(row.decode())))
    assert letters(tokenizer=Capitals(300)) == "A"
    before = path.stat()
    path.write_bytes(row.replace(b"aaaa", b"cccc"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert letters() == "c"


def test_a_damaged_entry_is_rebuilt(tmp_path):
    run = Run(tmp_path / "run", write(tmp_path / "a.jsonl", TEXTS))
    load_epoch(run)
    *_, first, second = sorted((tmp_path / "token-cache").rglob("*.entry"), key=lambda path: path.stat().st_size)
    first.write_bytes(second.read_bytes())
    assert 0 < load_epoch(run) < 4096
    assert load_epoch(run) == 0


def test_the_cache_is_bounded_and_evicts_only_its_own_least_used_entries(tmp_path):
    cache = TokenCache(DataConfig(cache_dir=str(tmp_path), cache_gb=1e-5), tmp_path)
    mine = write(tmp_path / "entries/notes.txt", b"mine")
    cache.put("used", b"x" * 1000)
    for number in range(50):
        cache.put(str(number), b"x" * 1000)
        os.utime(tmp_path / f"entries/{number}.entry", (number, number))
        assert cache.get("used") == b"x" * 1000
        assert stored_bytes(tmp_path) <= 10_000
    cache.put("too large", b"x" * 20_000)
    assert [cache.get(key) is None for key in ("0", "49", "too large")] == [True, False, True]
    assert mine.exists()


def test_the_cache_leaves_half_of_a_small_disk_free(tmp_path, monkeypatch):
    usage = namedtuple("usage", "free")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage(40_000 - stored_bytes(tmp_path)))
    load_epoch(Run(tmp_path / "run", write(tmp_path / "a.jsonl", TEXTS)))
    assert 0 < stored_bytes(tmp_path) <= 20_000


def test_an_unwritable_cache_gives_one_warning(tmp_path, caplog):
    path = write(tmp_path / "a.jsonl", TEXTS)
    run = Run(tmp_path / "run", path, cache_dir=path / "cache")
    assert load_epoch(run) == load_epoch(run) == sum(map(len, TEXTS))
    assert caplog.text.count("without writing to the cache") == 1


def test_a_smaller_limit_does_not_evict_a_prepared_cache(tmp_path, caplog):
    prepared = TokenCache(DataConfig(cache_gb=1), tmp_path / "run")
    for number in range(50):
        prepared.put(str(number), b"x" * 1000)
    for _ in range(3):
        small = TokenCache(DataConfig(cache_gb=1e-5), tmp_path / "run")
        small.put("new", b"x")
    assert all(small.get(str(number)) for number in range(50))
    assert (small.get("new"), small.writable) == (None, False)
    assert caplog.text.count("data.cache_gb is 1e-05. Raise that") == 1
