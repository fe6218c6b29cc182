"""Where a run stores its held-out text, and how the text is recovered from its recorded locations."""

import json
import stat
from dataclasses import replace

import numpy as np
import pytest

from llmtrain.data import load_corpus, validation_sets
from llmtrain.data.corpus.held_out import (
    HELD_OUT_FILE,
    LOCATIONS_FILE,
    load_held_out,
    refresh_held_out,
    save_held_out,
)
from llmtrain.data.sources.discovery import list_sources
from llmtrain.errors import UserError
from tests.data.corpora import Run, plain, write

pytestmark = pytest.mark.usefixtures("small_chunks")


def texts_of(file, count=60):
    return [f"PRIVATE {file} {n:0150}" for n in range(count)]


@pytest.fixture
def run(tmp_path):
    """Large files, and small ones that are read together."""
    for file in range(8):
        write(tmp_path / f"corpus/{file}.jsonl", texts_of(file, 60 if file < 3 else 2))
    return Run(tmp_path / "run", tmp_path / "corpus")


def refreshed(run):
    train = list_sources(run.data, "train", run.folder)
    save_held_out(refresh_held_out(load_held_out(run.folder, train), train), run.folder)
    return load_held_out(run.folder, train)["train"]


def files_with(text, folder):
    return {file.name: stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir() if text in file.read_text()}


def test_only_the_owner_can_read_the_text(run):
    assert files_with("PRIVATE", run.folder) == {HELD_OUT_FILE: 0o600}


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.zst", "a.parquet", "a.csv", "a.txt", "a.bin"])
def test_the_text_is_rebuilt_from_its_locations(tmp_path, name):
    texts = texts_of(0, 400)
    content = {"a.txt": "\n".join(texts).encode(), "a.bin": (np.arange(40_000) % 251).astype("<u2").tobytes()}
    run = Run(tmp_path / "run", write(tmp_path / name, content.get(name, texts)))
    rows, stored = plain(run.validation()["train"].rows), (run.folder / HELD_OUT_FILE).read_bytes()
    (run.folder / HELD_OUT_FILE).unlink()

    run.corpus = load_corpus(run.data, run.folder)  # This is what `llmtrain eval` sees if it may not read the text.
    assert plain(run.validation()["train"].rows) == rows
    assert not (run.folder / HELD_OUT_FILE).exists()
    refreshed(run)
    assert (run.folder / HELD_OUT_FILE).read_bytes() == stored


def test_without_the_text_and_the_corpus_the_error_suggests_a_working_fix(run, tmp_path, val):
    (run.folder / HELD_OUT_FILE).unlink()
    (tmp_path / "corpus").rename(tmp_path / "gone")
    run.corpus = load_corpus(run.data, run.folder)
    with pytest.raises(UserError, match=r"(?s)held-out text is missing or private.*set data\.val"):
        run.validation()
    corpus = replace(run.corpus, val=list_sources(replace(run.data, val=str(val)), "val", run.folder))
    assert validation_sets(corpus, run.tokenizer, run.data, run.folder, 100)["val"].rows


@pytest.mark.parametrize("restored", [False, True])
def test_removed_text_is_deleted_from_the_run_folder_and_moved_text_stays(run, tmp_path, restored):
    before = run.corpus.held_out["train"]
    in_file = [[text for text in before.documents if text in texts_of(file)] for file in range(3)]
    assert in_file[1] and len(in_file[0]) > 1
    (tmp_path / "corpus/1.jsonl").unlink()
    write(tmp_path / "corpus/0.jsonl", [text for text in reversed(texts_of(0)) if text != in_file[0][0]])
    if restored:
        (run.folder / HELD_OUT_FILE).unlink()
    after, gone = refreshed(run), [*in_file[1], in_file[0][0]]
    assert after.documents == [text for text in before.documents if text not in gone]
    assert after.hashes.tolist() == before.hashes.tolist()  # The batches depend on them.
    assert not any(files_with(text, run.folder) for text in gone)


def test_other_documents_are_held_out_once_none_is_left(tmp_path, caplog):
    run = Run(tmp_path / "run", write(tmp_path / "a.jsonl", texts_of(0)))
    write(tmp_path / "a.jsonl", texts_of(1, 80))
    assert set() < set(refreshed(run).documents) < set(texts_of(1, 80))
    assert "may have trained on" in caplog.text


def test_a_format_1_run_gains_locations_and_a_private_file(run):
    documents = [texts_of(1)[7], texts_of(5)[1], texts_of(0)[59]]
    (run.folder / LOCATIONS_FILE).unlink()
    old = run.folder / HELD_OUT_FILE
    old.write_text(json.dumps({"train": {"documents": documents, "tail_share": 0.5, "undivided": False}}))
    old.chmod(0o644)
    held = refreshed(run)
    assert [location.file for location in held.locations.values()] == ["1.jsonl", "5.jsonl", "0.jsonl"]
    assert files_with("PRIVATE", run.folder) == {HELD_OUT_FILE: 0o600}
    old.unlink()
    held = refreshed(run)
    assert (held.documents, held.tail_fraction, held.format1_sampling) == (documents, 0.5, True)


def test_a_format_1_run_never_trains_on_held_out_text_from_a_file_with_separators(tmp_path):
    texts = texts_of(0, 6)
    content = "\n<|endoftext|>\n".join(texts)
    run = Run(tmp_path / "run", write(tmp_path / "a.txt", content.encode()))
    (run.folder / LOCATIONS_FILE).unlink()
    old = {"documents": [content], "tail_share": 0.4, "undivided": False}
    (run.folder / HELD_OUT_FILE).write_text(json.dumps({"train": old}))
    resumed = Run(run.folder, tmp_path / "a.txt", resuming=True)
    held = resumed.corpus.held_out["train"]
    assert [text.strip() for text in held.documents] == texts[4:] and all(held.locations.values())
    assert "0004" not in resumed.tokenizer.decode(resumed.tokens(3000))
