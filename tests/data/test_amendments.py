"""Files that are repaired, skipped, edited or removed during a run."""

import gzip
import json
import os
import random
import re
import shlex
import shutil
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest

from llmtrain.config.changes import FileChange
from llmtrain.config.compose import compose
from llmtrain.config.data import SourceConfig
from llmtrain.data import format1, load_corpus
from llmtrain.data.corpus.branch import pin_branch, position_for_branch
from llmtrain.data.corpus.held_out import HELD_OUT_FILE, LOCATIONS_FILE
from llmtrain.data.corpus.pin import with_files_skipped
from llmtrain.data.reading import sample
from llmtrain.data.reading.order import seeded_rng
from llmtrain.data.sources import checksums, listing, splits
from llmtrain.errors import UserError
from llmtrain.storage import remote_files as remote
from llmtrain.storage.redaction import redacted
from tests.data.corpora import EOS, ByteTokenizer, Run, documents, plain, serialised, write

pytestmark = pytest.mark.usefixtures("small_chunks")

KINDS = ["jsonl", "jsonl.gz", "jsonl.zst", "json", "csv", "parquet", "arrow"]


@pytest.fixture
def short_scan(monkeypatch):
    """Make the start-up scan read little, as in a large corpus, so that damage is only found in mid-run."""
    monkeypatch.setattr(sample, "READ_CHUNKS", 1)
    monkeypatch.setattr(sample, "SAMPLE_CHUNKS", 1)


class UniqueIdTokenizer(ByteTokenizer):
    """Gives every character of every text its own id, so a test can tell exactly which text was read."""

    def __init__(self):
        super().__init__(1 << 22)
        self.ids, self.next = {}, EOS + 1

    def learn(self, texts):
        for text in texts:
            self.ids[text] = np.arange(self.next, self.next + len(text), dtype=np.int32)
            self.next += len(text)
        return texts

    def encode(self, texts):
        return [self.ids[text] for text in texts]

    def of(self, texts):
        return {int(token) for text in texts for token in self.ids[text]}


def suggested_setting(error):
    """The override at the end of an error message, parsed as a shell and the command line would parse it."""
    (override,) = shlex.split(str(error).rpartition(" add ")[2])
    key = override.partition("=")[0].removeprefix("data.")
    return {key: getattr(compose(override).data, key)}


def resumed(run, train=None, **settings):
    settings = {"val": run.data.val, "seq_len": run.data.seq_len, "cache_gb": run.data.cache_gb} | settings
    return Run(run.folder, train or run.data.train, resuming=True, tokenizer=run.tokenizer, **settings)


def refusal(run, train=None, **settings):
    """Return the error of a refused resume, and check that the run folder is unchanged."""
    before = {path.name: path.read_bytes() for path in run.folder.iterdir()}
    with pytest.raises(UserError) as error:
        resumed(run, train, **settings)
    assert {path.name: path.read_bytes() for path in run.folder.iterdir()} == before
    return error.value


def accepted(run, train=None, **settings):
    return resumed(run, train, **settings, **suggested_setting(refusal(run, train, **settings)))


def train(run, position, rows, ranks=1, seed=0):
    """Take `rows` rows, or stop at an error. Return the rows, the position for a checkpoint, and the error."""
    taken, error = [], None
    with ExitStack() as stack:
        streams = [stack.enter_context(run.stream(position, seed, rank, ranks)) for rank in range(ranks)]
        while len(taken) < rows and not error:
            shares = []
            for stream in streams:
                try:
                    shares += plain(stream.take(ranks))
                except UserError as raised:
                    error = raised
            taken += shares
        positions = [stream.for_checkpoint(stream.position) for stream in streams]
    assert all(each == positions[0] for each in positions)
    return taken, positions[0], error


def rest_of_epoch(run, position, seed=0):
    """Return the tokens left in epoch 0, the row that straddles the next epoch, and the epoch fraction at the start."""
    with run.stream(position, seed) as stream:
        tokens, shares = [], []
        while stream.position["cursors"]["train"]["mark"]["epoch"] == 0:
            tokens.append(stream.take(1)[0].tokens.tolist())
            shares.append(stream.progress()["data/train/epochs"])
    assert shares == sorted(shares)
    return [token for row in tokens[:-1] for token in row], tokens[-1], shares[0]


def ids(rows):
    return [token for tokens, _, _ in rows for token in tokens]


def assert_read_once(tokens, last_row, wanted):
    counts = Counter(token for token in tokens if token in wanted)
    assert set(counts.values()) <= {1}
    assert wanted - counts.keys() <= set(last_row)


def numbered_corpus(folder, rng, tokenizer, files, sizes=(1, 2, 30, 90)):
    texts = {f"{n}.{rng.choice(KINDS)}": tokenizer.learn(documents(rng.choice(sizes), seed=n)) for n in range(files)}
    for name, some in texts.items():
        write(folder / name, some)
    return texts


@pytest.mark.parametrize("seed", range(8))
def test_unchanged_files_are_read_exactly_once_whenever_others_are_removed_or_edited(tmp_path, val, seed):
    rng, tokenizer, corpus = random.Random(seed), UniqueIdTokenizer(), tmp_path / "corpus"
    texts = numbered_corpus(corpus, rng, tokenizer, rng.choice([5, 12, 40]))
    run = Run(tmp_path / "run", corpus, val=val, tokenizer=tokenizer, seq_len=rng.choice([16, 100]), cache_gb=0)
    rows = len(tokenizer.of(tokenizer.ids)) // run.data.seq_len
    seen, position, banned = [], None, set()
    for name in rng.sample(sorted(texts), 3):
        left = len(tokenizer.of(text for some in texts.values() for text in some) - set(seen)) // run.data.seq_len
        taken, position, _ = train(
            run, position, min(left // 2, rng.choice([0, 1, rows // 20, rows // 3])), rng.choice([1, 2])
        )
        seen += ids(taken)
        assert banned.isdisjoint(ids(taken))
        old, kept, action = texts.pop(name), [], rng.choice(["remove", "empty", "edit", "skip"])
        if action == "skip":
            run = resumed(run, skip_files=name)
        else:
            if action == "edit":
                kept = old[1:] + tokenizer.learn(documents(rng.choice([0, 40]), seed=name))
                write(corpus / name, kept)
            else:
                (corpus / name).unlink() if action == "remove" else (corpus / name).write_bytes(b"")
            run = accepted(run)
        banned |= tokenizer.of(old) - tokenizer.of(kept)
    tokens, last_row, _ = rest_of_epoch(run, position)
    assert banned.isdisjoint(tokens)
    assert_read_once(seen + tokens, last_row, tokenizer.of(text for some in texts.values() for text in some))

    # Resuming in the rest of the shuffle buffer gives the same rows, with or without the list of its documents.
    expected, _, _ = train(run, position, 30)
    with run.stream(position) as stream:
        stream.take(3)
        for later in (stream.position, stream.for_checkpoint(stream.position)):
            assert train(resumed(run), later, 27)[0] == expected[3:]


def test_an_older_checkpoint_is_still_valid_and_an_edited_files_read_rows_are_not_repeated(tmp_path, val):
    tokenizer = UniqueIdTokenizer()
    texts = {name: tokenizer.learn(documents(3, seed=name)) for name in "abcd"}
    for name, some in texts.items():
        write(tmp_path / f"corpus/{name}.jsonl.gz", some)
    run = Run(tmp_path / "run", tmp_path / "corpus", val=val, tokenizer=tokenizer, seq_len=8)
    first, older, _ = train(run, None, 40)
    with run.stream(older | {"cursors": {"train": older["cursors"]["train"] | {"contents": None}}}) as stream:
        assert stream.for_checkpoint(stream.position) == older  # This happens when the guard has reopened the stream.
        stream.take(1)
        share = stream.progress()["data/train/epochs"]
    write(tmp_path / "corpus/a.jsonl.gz", texts["a"][1:])
    train(accepted(run), older, 10)
    (tmp_path / "corpus/b.jsonl.gz").unlink()
    run = accepted(run)
    tokens, last_row, share_now = rest_of_epoch(run, older)
    assert_read_once(ids(first) + tokens, last_row, tokenizer.of(texts["a"][1:] + texts["c"] + texts["d"]))
    assert share_now == pytest.approx(share, abs=0.02)
    assert load_corpus(run.data, run.folder).amendments == (
        FileChange("data.train", "a.jsonl.gz", "edited"),
        FileChange("data.train", "b.jsonl.gz", "removed"),
    )


def test_no_file_of_a_partly_read_bundle_is_lost(tmp_path, val):
    tokenizer = UniqueIdTokenizer()
    texts = {name: tokenizer.learn([f"{name}{n}" + "x" * 4000 for n in range(8)]) for name in "ab"}
    for name, some in texts.items():
        write(tmp_path / f"corpus/{name}.jsonl.zst", "\n".join(json.dumps({"text": text}) for text in some).encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("llmtrain.data.sources.source.MIN_FILE_COST", 1)
        run = Run(tmp_path / "run", tmp_path / "corpus", val=val, tokenizer=tokenizer, seq_len=500)
        assert run.corpus.train["train"].is_bundle(0)
        taken, position, _ = train(run, None, 40)
        (tmp_path / "corpus/a.jsonl.zst").unlink()
        tokens, last_row, _ = rest_of_epoch(accepted(run), position)
    assert tokenizer.of(texts["b"]) <= {*ids(taken), *tokens, *last_row}


def damaged(path):
    content = path.read_bytes()
    if path.suffix == ".txt":
        return content[:-9] + b"\0" + content[-8:]
    if path.suffix == ".csv":
        return content[:-3] + b"\xff" + content[-2:]
    return content[:-9] + b"\xff\xff" + content[-7:] if path.suffix == ".bin" else content[:-20]


def corpus_with_damage(tmp_path, val, kind, rows=12, bad_files=1, files=40):
    """A run on intact files, a run on a copy with damage that the start-up scan misses, and the damaged files."""
    for number in range(files):
        texts = [f"{number}/{n} {random.Random(number * 99 + n).randbytes(30).hex()}" for n in range(rows)]
        content = {"txt": "\n".join(texts).encode(), "bin": np.array([*"".join(texts).encode(), EOS], "<u2").tobytes()}
        write(tmp_path / f"intact/{number}.{kind}", content.get(kind, texts))
    reference = Run(tmp_path / "reference", tmp_path / "intact", val=val, cache_gb=0)
    corpus, bad = shutil.copytree(tmp_path / "intact", tmp_path / "corpus"), []
    source = reference.corpus.train["train"]
    late = [source.units[unit][0] for unit in seeded_rng(0, "train", 0).permutation(len(source.units))[::-1]]
    for path in (corpus / file.name for file in late[::2]):
        path.write_bytes(damaged(path))
        try:
            run = Run(tmp_path / "run", corpus, val=val)
            run.rows(1)
        except UserError:
            shutil.copy(tmp_path / "intact" / path.name, path)
            continue
        bad.append(path.name)
        if len(bad) == bad_files:
            return reference, run, bad
    raise AssertionError("The first start reads too much of the corpus.")


@pytest.mark.usefixtures("short_scan")
@pytest.mark.parametrize("kind", [*KINDS, "txt", "bin"])
def test_a_repaired_run_equals_the_run_on_intact_files(tmp_path, val, kind):
    reference, run, bad = corpus_with_damage(tmp_path, val, kind, bad_files=2)
    rows, position = [], None
    for ranks in (1, 2):
        taken, position, error = train(run, position, 10**6, ranks)
        rows += taken
        name = suggested_setting(error)["skip_files"].removeprefix("train:")
        assert "the same command works" in str(error) and name in bad
        shutil.copy(tmp_path / "intact" / name, tmp_path / "corpus")
        run = resumed(run)
        assert run.corpus.amendments[-1] == FileChange("data.train", name, "repaired")
    rows += train(run, position, 1200 - len(rows))[0]
    assert rows == reference.rows(1200)


@pytest.mark.usefixtures("short_scan")
@pytest.mark.parametrize(("kind", "rows"), [("jsonl.gz", 12), ("parquet", 12), ("jsonl", 2), ("bin", 12)])
def test_the_printed_override_skips_each_bad_file_for_the_rest_of_the_run(tmp_path, val, monkeypatch, kind, rows):
    monkeypatch.setattr("llmtrain.data.sources.source.MIN_FILE_COST", 1)  # So that the files of 2 rows are bundled.
    monkeypatch.setattr(sample, "SAMPLE_CHUNKS", 0.1)
    _, run, bad = corpus_with_damage(tmp_path, val, kind, rows, bad_files=2, files=40 if rows > 2 else 120)
    position = None
    for _ in bad:
        _, position, error = train(run, position, 10**6)
        run = resumed(run, **suggested_setting(error))
    assert sorted(run.data.skip_files) == sorted(f"train:{name}" for name in bad)
    (tmp_path / "corpus" / bad[0]).unlink()
    run = resumed(run)
    assert [each.action for each in run.corpus.amendments] == ["skipped"] * 2
    assert train(run, position, 4000)[2] is None


@pytest.mark.usefixtures("short_scan")
def test_a_repaired_truncated_file_is_read_to_its_end_in_the_same_epoch(tmp_path, val):
    tokenizer = UniqueIdTokenizer()
    texts = tokenizer.learn(documents(700))
    content = serialised(texts, "jsonl")
    cut = content.index(b'"text"', len(content) // 3)
    run = Run(tmp_path / "run", write(tmp_path / "a.jsonl", content[:cut]), val=val, tokenizer=tokenizer, seq_len=200)
    taken, position, error = train(run, None, 10**6, seed=1)
    assert taken and "skip_files" not in str(error)  # Skipping the only file would leave nothing to train on.
    write(tmp_path / "a.jsonl", content)
    tokens, last_row, _ = rest_of_epoch(resumed(run), position, seed=1)
    assert_read_once(ids(taken) + tokens, last_row, tokenizer.of(texts))


@pytest.mark.usefixtures("short_scan")
def test_only_a_failed_or_truncated_file_is_accepted_without_an_override(tmp_path, val):
    _, run, (name,) = corpus_with_damage(tmp_path, val, "jsonl.gz")
    path, other = tmp_path / "corpus" / name, tmp_path / "corpus/23.jsonl.gz"
    write(path, ["other text"])
    assert f"changed: {name}" in str(refusal(run))
    shutil.copy(tmp_path / "intact" / name, path)
    run = resumed(run)
    other.write_bytes(other.read_bytes() + gzip.compress(b'{"text": "appended"}\n'))
    assert "changed: 23.jsonl.gz" in str(refusal(run))


def test_a_bad_file_can_be_skipped_at_the_first_start_whatever_its_name(tmp_path):
    write(tmp_path / "corpus/a.jsonl", documents(50))
    for name in ("it's bad, [1].parquet", "é $b.jsonl.gz"):
        (tmp_path / "corpus" / name).write_bytes(b"damaged")
    settings = {}
    for _ in range(2):
        with pytest.raises(UserError) as error:
            Run(tmp_path / "run", tmp_path / "corpus", **settings)
        settings = suggested_setting(error.value)
    assert Run(tmp_path / "run", tmp_path / "corpus", **settings).rows(50)


@pytest.fixture
def two_sources(tmp_path):
    for seed, path in enumerate(["web/a", "web/b", "code/a", "val/a", "val/b"]):
        write(tmp_path / f"{path}.jsonl", documents(40, seed))
    sources = {name: SourceConfig(str(tmp_path / name)) for name in ("web", "code")}
    return Run(tmp_path / "run", sources, val=tmp_path / "val")


def test_skip_files_takes_a_name_or_a_path_and_refuses_an_ambiguous_one(tmp_path, two_sources):
    assert "has no file c.jsonl" in str(refusal(two_sources, skip_files="c.jsonl"))
    assert "Write train.web:a.jsonl or train.code:a.jsonl or val:a.jsonl" in str(
        refusal(two_sources, skip_files="a.jsonl")
    )
    assert "nothing is left to validate on" in str(refusal(two_sources, skip_files=["val:a.jsonl", "val:b.jsonl"]))
    for _ in range(2):
        run = resumed(two_sources, skip_files=[str(tmp_path / "web/a.jsonl"), "val:b.jsonl"])
        assert [(each.key, each.file) for each in run.corpus.amendments] == [
            ("data.train.web", "a.jsonl"),
            ("data.val", "b.jsonl"),
        ]


def test_one_value_accepts_all_changes_and_no_later_ones(tmp_path, two_sources):
    _, position, _ = train(two_sources, None, 20)
    shutil.rmtree(tmp_path / "code")
    (tmp_path / "val/a.jsonl").unlink()
    write(tmp_path / "web/a.jsonl", documents(39))
    error = refusal(two_sources)
    assert re.findall(r"(?m)^(\S+): .*\((.*)\)", str(error)) == [
        ("data.train.web", "changed: a.jsonl"),
        ("data.train.code", "missing: a.jsonl"),
        ("data.val", "missing: a.jsonl"),
    ]
    for _ in range(2):
        run = resumed(two_sources, **suggested_setting(error))
    assert run.corpus.shares == {"web": 1} and len(run.corpus.amendments) == 3
    assert train(run, position, 20)[2] is None
    assert run.validation()["val"].text_bytes == len("".join(documents(40, 4)).encode())
    write(tmp_path / "web/a.jsonl", documents(38))
    assert suggested_setting(refusal(run, **suggested_setting(error))) != suggested_setting(error)


def test_validation_files_can_be_replaced_but_some_must_be_left(tmp_path, two_sources):
    shutil.rmtree(tmp_path / "val")
    assert "Or point data.val at other text" in str(refusal(two_sources))
    run = accepted(two_sources, val=write(tmp_path / "new.csv", ["new text"]))
    assert resumed(run).validation()["val"].text_bytes == 8


def test_remote_files_are_amended_after_a_restore_on_an_empty_disk(tmp_path, server, val):
    tokenizer = UniqueIdTokenizer()
    texts = {name: tokenizer.learn(documents(60, seed=name)) for name in "abc"}
    for name, some in texts.items():
        write(server.folder / f"{name}.jsonl", some)
    run = Run(tmp_path / "run", f"{server.url}/", val=val, tokenizer=tokenizer, seq_len=100)
    taken, position, _ = train(run, None, 70)
    shutil.rmtree(tmp_path / "token-cache")
    stored = run.folder / "data-listing.json"
    stored.write_text(json.dumps(redacted(json.loads(stored.read_text()))))
    (server.folder / "a.jsonl").unlink()
    write(server.folder / "b.jsonl", texts["b"][:30])
    tokens, last_row, _ = rest_of_epoch(accepted(run), position)
    assert tokenizer.of(texts["a"] + texts["b"][30:]).isdisjoint(tokens)
    assert_read_once(ids(taken) + tokens, last_row, tokenizer.of(texts["b"][:30] + texts["c"]))


@pytest.fixture
def large_files(tmp_path, val, monkeypatch):
    """Files too large for their fingerprints to cover every byte."""
    monkeypatch.setattr(listing, "FINGERPRINTED_BYTES", 1)
    for name in "ab":
        write(tmp_path / f"corpus/{name}.jsonl", [f"{name} row {number:04}" for number in range(800)])
    return lambda **settings: Run(tmp_path / "run", tmp_path / "corpus", val=val, **settings)


def edit_keeping_size_and_mtime(path):
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(b"row 0200", b"ROW 0200"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_same_size_edit_gets_no_stale_tokens_and_only_changed_text_is_tokenised(tmp_path, large_files):
    assert ord("W") not in large_files().tokens(18_000)
    edit_keeping_size_and_mtime(tmp_path / "corpus/a.jsonl")
    shutil.copytree(tmp_path / "corpus", tmp_path / "copy", copy_function=shutil.copy)
    run = large_files()
    assert ord("W") in run.tokens(18_000)
    assert 0 < run.tokenizer.characters < 2048
    copy = Run(tmp_path / "other", tmp_path / "copy")
    copy.tokens(18_000)
    assert copy.tokenizer.characters == 0


def test_a_checksum_tells_a_same_size_edit_from_a_touch_or_a_copy(tmp_path, large_files, caplog):
    run = large_files()
    run.rows(1)
    os.utime(tmp_path / "corpus/a.jsonl", (1, 1))
    assert resumed(run).corpus.amendments == ()
    copy = shutil.copytree(tmp_path / "corpus", tmp_path / "copy")
    edit_keeping_size_and_mtime(copy / "a.jsonl")
    error = refusal(run, copy)
    assert "(changed: a.jsonl)" in str(error)
    copy = shutil.copytree(copy, tmp_path / "copy of the next job", copy_function=shutil.copy)
    run = resumed(run, copy, **suggested_setting(error))
    run.rows(1)
    (copy / "a.jsonl").chmod(0o400)
    assert len(resumed(run).corpus.amendments) == 1 and "may have changed" not in caplog.text


def test_without_checksums_new_timestamps_mean_an_edit_unless_all_files_have_them(tmp_path, large_files, monkeypatch):
    monkeypatch.setattr(checksums, "MAX_BYTES", 0)
    run = large_files()
    run.rows(1)
    for path in (tmp_path / "corpus").iterdir():
        os.utime(path, (1, 1))
    assert resumed(run).corpus.amendments == ()
    edit_keeping_size_and_mtime(tmp_path / "corpus/a.jsonl")
    assert "(rewritten with the same size: a.jsonl)" in str(refusal(run))


def as_format_1(run, position):
    """Rewrite the listing and the position as llmtrain 0.3.1 wrote them."""
    stored = json.loads((run.folder / "data-listing.json").read_text())
    for role in ("train", "val"):
        for name, source in stored[role].items():
            stored[role][name] = {"settings": source["settings"], "files": [file[:8] for file in source["files"]]}
    del stored["amendments"]
    (run.folder / "data-listing.json").write_text(json.dumps(stored | {"format": 1}))
    for path in [*run.folder.glob("data-failure-*"), *run.folder.glob("data-checksums.json")]:
        path.unlink()
    for cursor in position["cursors"].values():
        del cursor["amendments"], cursor["contents"], cursor["mark"]["place"]["counts"]
    return position | {"format": 1}


@pytest.mark.usefixtures("short_scan")
@pytest.mark.parametrize("kind", ["jsonl.gz", "parquet", "jsonl"])
def test_a_format_1_run_stuck_on_a_truncated_file_resumes_once_the_file_is_complete(tmp_path, val, kind):
    reference, run, (name,) = corpus_with_damage(tmp_path, val, kind)
    taken, position, _ = train(run, None, 10**6)
    position = as_format_1(run, position)
    shutil.copy(tmp_path / "intact" / name, tmp_path / "corpus")
    assert taken + train(resumed(run), position, 500)[0] == reference.rows(len(taken) + 500)


@pytest.mark.parametrize("seed", range(4))
def test_a_format_1_position_loses_no_text_and_repeats_at_most_its_shuffle_buffer(tmp_path, val, seed):
    rng, tokenizer = random.Random(seed), UniqueIdTokenizer()
    texts = numbered_corpus(tmp_path / "corpus", rng, tokenizer, 12, sizes=(90, 150))
    run = Run(tmp_path / "run", tmp_path / "corpus", val=val, tokenizer=tokenizer, seq_len=200, cache_gb=0)
    taken, position, _ = train(run, None, rng.randrange(150, 250))
    row = position["cursors"]["train"]["row"]
    position = as_format_1(run, position)
    del texts[name := rng.choice(sorted(texts))]
    (tmp_path / "corpus" / name).unlink()
    tokens, last_row, _ = rest_of_epoch(accepted(run), position)
    assert tokenizer.of(text for some in texts.values() for text in some) <= {*ids(taken), *tokens, *last_row}
    assert set(ids(taken[:-row])) & set(tokens) <= {EOS}


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("path", ["data/web", "*/*/*.jsonl", "**/a.jsonl", "../start/data/w*", "data/web/a.jsonl"])
def test_a_relative_path_resumes_from_another_folder(tmp_path, monkeypatch, path, old):
    write(tmp_path / "start/data/web/a.jsonl", documents(40))
    write(tmp_path / "other/data/web/b.csv", documents(9, seed=1))
    monkeypatch.chdir(tmp_path / "start")
    run = Run(tmp_path / "run", path)
    expected = run.rows(9)
    if old:
        as_format_1(run, {"cursors": {}})
    for folder in ("other", "."):
        monkeypatch.chdir(tmp_path / folder)
        assert resumed(run).rows(9) == expected
    monkeypatch.chdir((tmp_path / "start").rename(tmp_path / "moved"))
    if not path.startswith(".."):
        assert resumed(run).rows(9) == expected


def make_branch(parent, folder, train, **settings):
    branch = Run.__new__(Run)
    branch.folder, branch.tokenizer = folder, parent.tokenizer
    branch.data = replace(parent.data, train=str(train), **settings)
    folder.mkdir(exist_ok=True)
    branch.corpus = pin_branch(branch.data, folder, parent.folder)
    return branch


@pytest.fixture
def parent(tmp_path):
    tokenizer = UniqueIdTokenizer()
    for number in range(6):
        write(tmp_path / f"corpus/{number}.jsonl", tokenizer.learn(documents(80, number)))
    return Run(tmp_path / "run", tmp_path / "corpus", tokenizer=tokenizer, seq_len=200)


@pytest.mark.parametrize("path", ["corpus", "copy"])
def test_a_branch_accepts_a_removed_file_and_keeps_its_position_and_held_out_text(tmp_path, parent, path):
    taken, position, _ = train(parent, None, 100)
    (tmp_path / "corpus/0.jsonl").unlink()
    shutil.copytree(tmp_path / "corpus", tmp_path / "copy")
    with pytest.raises(UserError, match=r"missing: 0\.jsonl") as error:
        make_branch(parent, tmp_path / "branch", tmp_path / path)
    assert not any((tmp_path / "branch").iterdir())
    branch = make_branch(parent, tmp_path / "branch", tmp_path / path, **suggested_setting(error.value))
    held_out = parent.corpus.held_out["train"].documents
    left = [text for number in range(1, 6) for text in documents(80, number)]
    assert branch.corpus.held_out["train"].documents == [text for text in held_out if text in left]
    tokens, last_row, _ = rest_of_epoch(resumed(branch), position_for_branch(position, branch.folder))
    assert_read_once(ids(taken) + tokens, last_row, parent.tokenizer.of(set(left) - set(held_out)))


@pytest.mark.parametrize("change", ["subset", "renamed", "resharded", "mostly new"])
def test_a_branch_never_validates_on_text_that_its_parent_trained_on(tmp_path, parent, change):
    texts, other = [documents(80, number) for number in range(6)], tmp_path / "other"
    if change == "resharded":
        write(other / "all.parquet", [text for some in texts[:4] for text in some])
    for number in {"subset": [0], "renamed": range(6), "mostly new": [1, *range(6, 12)]}.get(change, ()):
        write(other / f"part-{number}.jsonl", documents(80, number))
    branch = make_branch(parent, tmp_path / "branch", other)
    trained = {text for some in texts for text in some} - set(parent.corpus.held_out["train"].documents)
    for run in (branch, resumed(branch)):
        validation = run.corpus.held_out["train"].documents
        assert validation and trained.isdisjoint(validation)


def test_a_branch_needs_validation_text_if_its_parent_held_nothing_out(tmp_path, val):
    parent = Run(tmp_path / "run", write(tmp_path / "a.jsonl", documents(80)), val=val)
    with pytest.raises(UserError, match=r"data\.val: the parent trained on all of data\.train"):
        make_branch(parent, tmp_path / "branch", parent.data.train, val=None)
    assert make_branch(parent, tmp_path / "branch", parent.data.train).validation()


def test_a_remote_file_replaced_while_open_is_not_reported_as_damaged(tmp_path, server, val, monkeypatch):
    monkeypatch.setattr("llmtrain.data.files.file.REQUEST_BYTES", 1000)
    write(server.folder / "a.jsonl.gz", documents(1500))
    run = Run(tmp_path / "run", f"{server.url}/a.jsonl.gz", val=val, seq_len=1000)
    with run.stream() as stream:
        stream.take(1)
        write(server.folder / "a.jsonl.gz", documents(2000, seed=1))
        with pytest.raises(UserError, match="has changed since the run listed it"):
            stream.take(1000)
    assert "changed: a.jsonl.gz" in str(refusal(run))


def test_skip_files_also_works_when_evaluating_a_run_whose_validation_file_is_gone(tmp_path, two_sources):
    (tmp_path / "val/a.jsonl").unlink()
    two_sources.corpus = load_corpus(two_sources.data, two_sources.folder)
    with pytest.raises(UserError) as error:
        two_sources.validation()
    two_sources.corpus = with_files_skipped(
        two_sources.corpus, replace(two_sources.data, **suggested_setting(error.value))
    )
    assert two_sources.validation()["val"].text_bytes == len("".join(documents(40, 4)).encode())


def test_training_files_never_replace_removed_validation_files(tmp_path):
    write(tmp_path / "corpus/train.jsonl", documents(20))
    val = write(tmp_path / "corpus/val.jsonl", documents(5, 1))
    run = Run(tmp_path / "run", tmp_path / "corpus", val=tmp_path / "corpus")
    val.unlink()
    assert "nothing to validate on" in str(refusal(run))


def test_a_skipped_validation_file_can_stay_in_the_command_after_it_is_replaced(tmp_path):
    write(tmp_path / "checks/a.jsonl", documents(5, 1))
    run = Run(tmp_path / "run", write(tmp_path / "train.jsonl", documents(20)), val=tmp_path / "checks")
    write(tmp_path / "checks/b.jsonl", documents(5, 2))
    for _ in range(2):
        run = resumed(run, skip_files="val:a.jsonl")
        assert [file.name for file in run.corpus.val["val"].files] == ["b.jsonl"]


@pytest.mark.parametrize("moves", [{"b": "c"}, {"a": "far/away/a"}, {"a": "x/y/a", "b": "z/b"}])
def test_each_path_of_a_list_can_move_on_its_own(tmp_path, moves):
    for seed, folder in enumerate("ab"):  # The same names and sizes in both, as shards have.
        for shard in range(2):
            write(tmp_path / f"{folder}/{shard}.jsonl", [f"{seed} {shard} {n:090}" for n in range(40)])
    run = Run(tmp_path / "run", [str(tmp_path / folder) for folder in "ba"])
    rows, validation = run.rows(100), plain(run.validation()["train"].rows)
    for old, new in moves.items():
        os.renames(tmp_path / old, tmp_path / new)
    for _ in range(2):
        run = resumed(run, [str(tmp_path / moves.get(folder, folder)) for folder in "ba"], cache_gb=0)
        assert (run.rows(100), plain(run.validation()["train"].rows)) == (rows, validation)


@pytest.mark.parametrize("listed", [False, True])
def test_a_branch_that_is_pointed_at_more_files_reads_them(tmp_path, parent, listed):
    shutil.copytree(tmp_path / "corpus", tmp_path / "more")
    added = write(tmp_path / "more/new.jsonl", documents(3 if listed else 400, 9))
    data = replace(parent.data, train=[str(tmp_path / "corpus"), str(added)] if listed else str(tmp_path / "more"))
    (tmp_path / "branch").mkdir()
    files = pin_branch(data, tmp_path / "branch", parent.folder).train["train"].files
    assert len(files) == 7


def test_a_branch_on_resharded_text_can_rebuild_its_validation_text(tmp_path, parent, monkeypatch):
    monkeypatch.setattr(format1, "MAX_EXTRA_CHUNKS", 0)  # As in a large corpus, no search finds it by chance.
    other = write(tmp_path / "all.jsonl", [text for number in range(6) for text in documents(80, number)])
    branch = make_branch(parent, tmp_path / "branch", other)
    (branch.folder / HELD_OUT_FILE).unlink()
    assert resumed(branch).corpus.held_out["train"].documents == branch.corpus.held_out["train"].documents


def test_a_branch_on_some_of_its_parents_token_files_validates_on_the_others(tmp_path):
    def shard(seed):
        return np.random.RandomState(seed).randint(EOS + 1, size=3000).astype("<u2").tobytes()

    for seed in range(5):
        write(tmp_path / f"new/{seed}.bin", shard(seed))
    parent = Run(tmp_path / "run", write(tmp_path / "old.bin", shard(0)))
    branch = make_branch(parent, tmp_path / "branch", tmp_path / "new")
    again = resumed(branch)
    assert {at.file for at in again.corpus.held_out["train"].locations.values()} == {f"{n}.bin" for n in range(1, 5)}
    assert plain(again.validation()["train"].rows) == plain(branch.validation()["train"].rows)


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_a_format_1_run_keeps_its_held_out_text_when_another_file_is_removed(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(format1, "MAX_EXTRA_CHUNKS", 8)  # Far less than the corpus.
    for number in range(5):
        write(tmp_path / f"corpus/{number}.{kind}", documents(300, number))
    run = Run(tmp_path / "run", tmp_path / "corpus")
    held = format1.draw_sample(run.corpus.train["train"]).documents[:30]
    assert {text[0] for text in held} > {"0"}
    (run.folder / LOCATIONS_FILE).unlink()
    old = {"documents": held, "tail_share": 1.0, "undivided": False}
    (run.folder / HELD_OUT_FILE).write_text(json.dumps({"train": old}))
    (tmp_path / f"corpus/0.{kind}").unlink()
    now = accepted(run).corpus.held_out["train"]
    # Without the parquet footer the old sample order is unknown, so no document can be traced to that file.
    assert now.documents == [text for text in held if text[0] != "0" or kind == "parquet"]


@pytest.mark.usefixtures("short_scan")
def test_a_test_split_is_not_mistaken_for_a_repair_of_the_only_training_file(tmp_path, val):
    write(tmp_path / "corpus/test.jsonl", documents(5, 1))
    broken = write(tmp_path / "corpus/train.jsonl", serialised(documents(600), "jsonl")[:-9])
    run = Run(tmp_path / "run", tmp_path / "corpus", val=val)
    assert train(run, None, 10**6)[2]
    broken.unlink()
    assert "missing: train.jsonl" in str(refusal(run))


def test_a_branch_is_told_if_it_validates_on_a_training_file_of_its_parent(tmp_path, parent, caplog):
    make_branch(parent, tmp_path / "branch", parent.data.train, val=str(tmp_path / "corpus/2.jsonl"))
    assert "2.jsonl, which the parent run trains on" in caplog.text


def test_a_renamed_file_is_still_read_and_validated_on(tmp_path, parent):
    rows, held_out = parent.rows(300), parent.corpus.held_out["train"].documents
    for number in range(3):
        os.renames(tmp_path / f"corpus/{number}.jsonl", tmp_path / f"corpus/new/{9 - number}.jsonl")
    for _ in range(2):
        (parent.folder / HELD_OUT_FILE).unlink()
        run = resumed(parent, cache_gb=0)
        assert (run.rows(300), run.corpus.held_out["train"].documents) == (rows, held_out)
    write(tmp_path / "corpus/new/9.jsonl", documents(70, 0))
    assert "changed: 0.jsonl" in str(refusal(run))


def test_an_old_run_that_reads_a_test_split_is_told_how_to_skip_it(tmp_path, val, monkeypatch, caplog):
    for seed, name in enumerate(("train", "test", "dev")):
        write(tmp_path / f"corpus/{name}.jsonl", documents(20, seed))
    with monkeypatch.context() as patch:
        patch.setattr(splits, "other_splits", lambda *_: set())
        run = Run(tmp_path / "run", tmp_path / "corpus", val=val)
    resumed(run)
    settings = suggested_setting(caplog.messages[-1])
    caplog.clear()
    assert [file.name for file in resumed(run, **settings).corpus.train["train"].files] == ["train.jsonl"]
    assert "different split" not in caplog.text


def test_a_url_without_its_signature_is_explained_and_one_without_an_etag_resumes_quietly(
    tmp_path, server, val, monkeypatch, caplog
):
    monkeypatch.setattr(remote, "version_of", lambda _: "")
    write(server.folder / "a.jsonl", documents(200))
    run = Run(tmp_path / "run", f"{server.url}/a.jsonl?sig=old", val=val)
    resumed(run, f"{server.url}/a.jsonl?sig=new")
    assert "may have changed" not in caplog.text
    server.fault = lambda: 403
    assert "give the complete URL" in str(refusal(run, redacted(run.data.train)))
