"""Plug-in readers, compared with the same documents stored as JSON Lines."""

import io
import json
import re
import shlex
import subprocess
import sys
import zipfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest

import llmtrain
from llmtrain import registry
from llmtrain.cli import main
from llmtrain.config import plugins
from llmtrain.config.data import SourceConfig
from llmtrain.data.corpus.held_out import HELD_OUT_FILE
from llmtrain.data.files.failures import BadFileError
from llmtrain.data.formats import chunks
from llmtrain.data.reading import sample
from llmtrain.errors import UserError
from llmtrain.storage.remote_files import UnreachableError
from tests.data.corpora import COMPRESSORS, Run, documents, listed, plain, read, tokens_of, write
from tests.helpers import ROOT, assert_same_bits, column, saved_tensors

TEXTS = documents(300)
EXAMPLE = ROOT / "examples/wet_reader.py"


@pytest.fixture(autouse=True)
def own_registry(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(registry._registered, "reader", registry.registered("reader"))
    set_reader(read_records)


@pytest.fixture
def val(val):
    return {"val": SourceConfig(str(val), format="json")}


def set_reader(function, name="rec"):
    """Register a reader, replacing the old one as a new process would after an edit."""
    registry._registered["reader"].pop(name, None)
    llmtrain.register("reader", name)(function)


def read_records(file):
    with io.TextIOWrapper(file, "utf-8") as lines:  # This closes the file.
        for line in lines:
            yield json.loads(line)


def records(path, texts):
    return write(Path(path), "".join(json.dumps(text) + "\n" for text in texts).encode())


def run_of(train="corpus", folder="run", **settings):
    return Run(Path(folder), train, format="rec", **settings)


def shards(count=3):
    for index in range(count):
        records(f"corpus/{index}.rec{'.gz' * (index == 1)}", TEXTS[index::count])


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_compressed_and_remote_files(compression, server, small_chunks):
    path = records(server.folder / f"a.rec{compression}", TEXTS)
    assert read(path, format="rec") == read(f"{server.url}/", format="rec") == sorted(TEXTS)


def test_a_reader_can_seek_and_see_the_file_name():
    def read_zip(file):
        with zipfile.ZipFile(file) as archive:
            return [f"{file.name}: {archive.read(name).decode()}" for name in archive.namelist()]

    read_zip.extensions = ".zip"
    set_reader(read_zip)
    write(Path("corpus/notes.txt"), b"not this")
    with zipfile.ZipFile("corpus/a.zip", "w") as archive:
        archive.writestr("one", "text")
    assert read("corpus", format="rec") == read("corpus/a.zip", format="rec") == ["a.zip: text"]


def test_batches_and_held_out_text_equal_those_of_json_lines():
    for index in range(3):
        records(f"corpus/{index}.rec", [*TEXTS[index::3], ""])
        write(Path(f"json/{index}.jsonl"), [*TEXTS[index::3], ""])
    own, reference = run_of(), Run(Path("reference"), "json")
    assert own.rows(2000) == reference.rows(2000) and own.counts() == reference.counts()
    assert plain(own.validation()["train"].rows) == plain(reference.validation()["train"].rows)


@pytest.mark.parametrize("cache_gb", [0, 1])
def test_ranks_and_resumes_change_no_batch(small_chunks, val, cache_gb):
    shards()
    write(Path("more.jsonl"), documents(50, seed=1))
    mixture = {"own": SourceConfig("corpus", format="rec", weight=4), "json": SourceConfig("more.jsonl")}
    run = Run(Path("run"), mixture, val=val, cache_gb=cache_gb)
    rows = run.rows(2400)
    assert [run.rows(600, rank=rank, ranks=2) for rank in range(2)] == [rows[:600:2], rows[1:600:2]]
    position = None
    for start in range(0, 2400, 400):
        with Run(Path("run"), mixture, val=val, cache_gb=cache_gb, resuming=True).stream(position) as stream:
            assert plain(stream.take(400)) == rows[start : start + 400]
            position = stream.for_checkpoint(stream.position)


def test_an_epoch_has_every_token_once(small_chunks, val):
    shards()
    assert Counter(run_of(val=val).tokens(len(tokens_of(TEXTS)))) == Counter(tokens_of(TEXTS))


def test_the_cache_saves_the_tokenising_and_never_has_stale_tokens(small_chunks, val):
    shards()
    count, replaced = len(tokens_of(TEXTS)), {}  # The reader's own code stays the same, as if a helper were edited.
    set_reader(lambda file: (text.translate(replaced) for text in read_records(file)))
    assert ord("k") in run_of(val=val).tokens(count)
    again = run_of(folder="again", val=val)
    assert ord("k") in again.tokens(count) and again.tokenizer.characters == 0
    replaced[ord("k")] = "K"
    for run in run_of(val=val, resuming=True), run_of(folder="new", val=val):
        assert Counter(run.tokens(count)) == Counter(tokens_of(text.replace("k", "K") for text in TEXTS))


def test_a_resume_with_an_edited_reader_repeats_no_text(val):
    shards()
    with run_of(val=val).stream() as stream:
        before = [token for row in stream.take(500) for token in row.tokens.tolist()]
        position = stream.for_checkpoint(stream.position)
    set_reader(lambda file: [*read_records(file), "added"])
    expected = tokens_of([*TEXTS, *["added"] * 3])
    after = run_of(val=val, resuming=True).tokens(len(expected) - len(before), position=position)
    assert Counter(before + after) == Counter(expected)


def test_an_edited_reader_does_not_train_on_the_held_out_text(caplog):
    shards()
    held = run_of().corpus.held_out["train"].documents
    assert run_of(resuming=True).corpus.held_out["train"].documents == held
    set_reader(lambda file: (text.upper() + "!" for text in read_records(file)))
    now = run_of(resuming=True).corpus.held_out["train"].documents
    assert now and all(text.endswith("!") for text in now) and "holding out other documents" in caplog.text


def test_the_token_estimate_is_right_if_a_reader_loads_entire_files(small_chunks, val, monkeypatch):
    monkeypatch.setattr(sample, "READ_CHUNKS", 16)
    texts = documents(3000)
    for index in range(10):
        records(f"corpus/{index}.rec", texts[index::10])
    set_reader(lambda file: map(json.loads, file.read().splitlines()))
    assert run_of(val=val).counts()["train"] == pytest.approx(len(tokens_of(texts)), rel=0.1)


@pytest.mark.parametrize(
    ("names", "extensions", "settings", "chosen"),
    [
        ("a.rec b.x.REC.gz test.rec notes.txt list.paths README.md get.py", (), {}, "a.rec b.x.REC.gz"),
        ("a.srt b.vtt.gz notes.txt get.py cover.png all.zip", (), {}, "a.srt b.vtt.gz"),
        ("a.jsonl b.jsonl get.log", (), {}, "a.jsonl b.jsonl"),
        ("a.py b.PYI c.rec notes.txt", ("py", ".pyi"), {}, "a.py b.PYI"),
        ("a.rec b.png c.txt", (), {"include": ["*.rec", "*.png"]}, "a.rec b.png"),
    ],
)
def test_which_files_of_a_folder_a_reader_gets(names, extensions, settings, chosen, monkeypatch):
    monkeypatch.setattr(read_records, "extensions", extensions, raising=False)
    for name in names.split():
        records(f"corpus/{name}", ["text"])
    assert listed("corpus", format="rec", **settings) == chosen.split()


@pytest.mark.parametrize("names", [["big.mail"], ["big.mail", "small.rec"]])
def test_the_advice_for_skipped_files_works(names, monkeypatch):
    monkeypatch.setattr(read_records, "extensions", ["rec"], raising=False)
    for name in names:
        records(f"corpus/{name}", TEXTS if "big" in name else ["text"])
    with pytest.raises(UserError, match="reader 'rec'") as error:
        listed("corpus", format="rec")
    patterns = re.search(r"data.include='\[(.*)\]'", str(error.value))[1].split(",")
    assert listed("corpus", format="rec", include=patterns) == names


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda file: ({}[line] for line in file), r"raised KeyError.* at \S*test_readers.py, line \d+"),
        (lambda file: Path("blocklist").read_text(), "raised FileNotFoundError"),
        (lambda file: [float("x" * 1000)], r"raised ValueError.*[^x]x{100,300}\)"),
        (lambda path, options: [], "raised TypeError"),
        (lambda file: file, "should be text, not bytes"),
        (lambda file: ["text", None], "should be text, not NoneType"),
        (lambda file: ["\ud800"], "surrogate"),
        (lambda file: ["x" * 101], "over the limit"),
        (lambda file: "text", "returned str"),
        (lambda file: {"a", "b"}, "returned set"),
        (lambda file: None, "returned NoneType"),
    ],
)
def test_an_error_names_the_file_and_the_reader(function, message, monkeypatch):
    monkeypatch.setattr(chunks, "MAX_DOCUMENT_BYTES", 100)
    set_reader(function)
    with pytest.raises(BadFileError, match=rf"a\.rec.*the reader 'rec'.*{message}"):
        read(records("a.rec", ["text"]), format="rec")


def test_bad_documents_can_be_skipped_and_a_subclass_of_str_is_text(val):
    set_reader(lambda file: [b"bytes", type("Node", (str,), {})("x" * 31)])
    assert run_of(records("a.rec", ["text"]), val=val, skip_bad_rows=True).tokens(32) == tokens_of(["x" * 31])


def test_a_reader_cannot_hide_a_truncated_file_or_an_outage(server):
    def ignoring_errors(file):
        server.fault = lambda: 503
        with suppress(Exception):
            yield from read_records(file)

    set_reader(ignoring_errors)
    path = records(server.folder / "a.rec.gz", TEXTS)
    with pytest.raises(UnreachableError):
        read(f"{server.url}/a.rec.gz", format="rec")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(BadFileError, match="truncated"):
        read(path, format="rec")


@pytest.mark.parametrize("fix", ["file", "reader", "skip"])
def test_a_run_resumes_after_a_corrupt_file(fix, small_chunks, val, monkeypatch):
    monkeypatch.setattr(sample, "READ_CHUNKS", 1)
    texts = documents(1500, seed=1)
    records("corpus/good.rec", TEXTS)
    with records("corpus/long.rec", texts).open("a") as file:
        file.write("damaged\n")
    before, settings = [], {}
    with run_of(val=val).stream() as stream:
        with pytest.raises(BadFileError, match=r"long\.rec: the reader 'rec' raised JSONDecodeError") as failure:
            while True:
                before += stream.take(1)[0].tokens.tolist()
        position = stream.for_checkpoint(stream.position)
    assert before
    if fix == "file":
        records("corpus/long.rec", texts)
    elif fix == "reader":
        set_reader(lambda file: (json.loads(line) for line in file if line.startswith(b'"')))
    else:
        settings["skip_files"] = shlex.split(str(failure.value).rpartition("add ")[2])[0].partition("=")[2]
    run = run_of(val=val, resuming=True, **settings)
    assert [change.action for change in run.corpus.amendments] == {"file": ["repaired"], "skip": ["skipped"]}.get(
        fix, []
    )
    if fix == "skip":
        assert b" 1/" not in bytes(token % 256 or 32 for token in run.tokens(50_000, position=position)[32:])
    else:
        expected = tokens_of([*TEXTS, *texts])
        assert Counter(before + run.tokens(len(expected) - len(before), position=position)) == Counter(expected)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.format=jsonl", r"data.format: there is no reader 'jsonl'. Did you mean json\?"),
        ("data.train={web: {path: a.rec, format: recs}}", r"data.train.web.format: .* Did you mean rec\?.*run.plugins"),
    ],
)
def test_a_misspelt_format_is_refused(setting, message, capsys):
    assert main(["prepare", *["data.train=a.rec"] * ("web" not in setting), setting]) == 1
    assert re.search(message, " ".join(capsys.readouterr().err.split()))


def test_json_lines_do_not_wait_for_pyarrow():
    script = "import sys, llmtrain.cli; assert not llmtrain.cli.main() and 'pyarrow' not in sys.modules"
    arguments = ["prepare", f"data.train={write(Path('a.jsonl').absolute(), TEXTS)}", "--download"]
    subprocess.run([sys.executable, "-c", script, *arguments, f"run.dir={Path.cwd()}/run"], check=True, cwd=ROOT)


def wet(texts):
    bodies = [("warcinfo", b"software: test\r\n"), *(("conversion", text.encode()) for text in texts)]
    record = b"WARC/1.0\r\nWARC-Type: %b\r\nWARC-Target-URI: http://a.example/\r\nContent-Length: %d\r\n\r\n%b\r\n\r\n"
    return b"".join(record % (kind.encode(), len(body), body) for kind, body in bodies)


def unload_wet_plugin():
    registry._registered["reader"].pop("wet", None)
    plugins._import_file.cache_clear()


def test_the_example_trains_like_json_lines_and_its_run_opens_without_it(small_run, capsys):
    unload_wet_plugin()
    texts = [*TEXTS, "a page that quotes\r\n\r\nWARC/1.0\r\n"]
    write(Path("crawl/CC-00000.warc.wet.gz"), wet(texts))
    write(Path("crawl/wet.paths.gz"), b"CC-00000.warc.wet.gz\n")
    common = [setting for setting in small_run if not setting.startswith(("data.train", "data.val"))]
    plugin, own = f"run.plugins={EXAMPLE}", ["data.train=crawl", "data.format=wet"]
    llmtrain.train(*common, f"data.train={write(Path('a.jsonl'), texts)}", "run.dir=reference")
    llmtrain.train(*common, *own, plugin, "run.dir=run", "train.stop_at=4")
    unload_wet_plugin()
    assert main(["train", "run.dir=run"]) == 1 and "run.plugins" in capsys.readouterr().err
    llmtrain.train("run.dir=run", plugin)
    assert_same_bits(saved_tensors("run"), saved_tensors("reference"))
    assert column("run", "val/loss")[-1] == column("reference", "val/loss")[-1]

    unload_wet_plugin()
    for command in "status run", "generate run --max-tokens 1", "eval run", "export run out", "report run":
        assert main(command.split()) == 0
    Path("run", HELD_OUT_FILE).unlink()
    capsys.readouterr()
    for command in ["eval", "run"], ["eval", "run", "data.val=crawl", "data.format=wet"], ["prepare", *own]:
        assert main(command) == 1 and "wet" not in registry.registered("reader")
        message = capsys.readouterr().err
        assert "run.plugins" in message and "repair" not in message
        assert main([*command, plugin]) == 0
        unload_wet_plugin()
    assert "301 documents" in capsys.readouterr().out

    write(Path("cut.wet"), wet(texts)[:-10])
    assert main(["prepare", "data.train=cut.wet", "data.format=wet", plugin]) == 1
    assert "truncated" in " ".join(capsys.readouterr().err.split())
