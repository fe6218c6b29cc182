"""Faults in the data, in complete training runs."""

import re
import shutil

import pytest

from llmtrain.data.reading import sample
from llmtrain.data.stream.row_stream import Stream
from llmtrain.errors import UserError
from tests.data.corpora import documents, serialised, write
from tests.helpers import CPU, assert_same_bits, column, command, events, run, saved_tensors


@pytest.mark.usefixtures("small_chunks")
def test_a_long_outage_saves_then_fails_and_the_same_command_resumes(small_run, tmp_path, server, monkeypatch):
    write(server.folder / "a.jsonl", documents(400))
    settings = (
        *small_run,
        f"data.train={server.url}/a.jsonl",
        "data.cache_gb=0",
        "train.batch_tokens=2048",
        "train.steps=20",
    )
    run(CPU, *settings, f"run.dir={tmp_path}/reference")
    take = Stream.take

    def take_then_go_down(*arguments, **options):
        taken = take(*arguments, **options)
        server.fault = lambda: 502
        return taken

    with monkeypatch.context() as patch:
        patch.setattr(Stream, "take", take_then_go_down)
        with pytest.raises(UserError, match=r"data.train: cannot reach .*HTTP 502"):
            run(CPU, *settings, f"run.dir={tmp_path}/run")
    assert "save" in [event["event"] for event in events(tmp_path / "run")]
    server.fault = lambda: None
    run(CPU, *settings, f"run.dir={tmp_path}/run")
    assert_same_bits(saved_tensors(tmp_path / "run"), saved_tensors(tmp_path / "reference"))


def test_a_stop_in_the_middle_of_a_parquet_file_exits_cleanly(small_run, tmp_path):
    path = write(tmp_path / "a.parquet", [f"{n} {'to be or not ' * 700}" for n in range(3000)])
    done = command("train", *small_run, f"data.train={path}", "train.stop_at=2", f"run.dir={tmp_path}/run")
    assert done.returncode == 0, done.stdout
    assert 0 < column(tmp_path / "run", "data/train/epochs")[-1] < 0.01


def test_a_bad_row_stops_every_rank_and_names_its_file_and_line(small_run, tmp_path):
    path = write(tmp_path / "a.jsonl", serialised(documents(40), "jsonl") + b"oops\n")
    done = command("train", *small_run, f"data.train={path}", f"run.dir={tmp_path}/run", ranks=2)
    assert done.returncode != 0
    assert "a.jsonl, line 41: not valid JSON" in done.stdout


@pytest.mark.usefixtures("small_chunks")
def test_a_repaired_file_resumes_from_the_remote_on_an_empty_disk(small_run, tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "READ_CHUNKS", 1)
    monkeypatch.setattr(sample, "SAMPLE_CHUNKS", 1)
    intact = "\n".join(f"Line {number} of a play." for number in range(1500)).encode()
    path = write(tmp_path / "a.txt.gz", intact)
    settings = *small_run, f"data.train={path}", "data.text_split=line", "train.batch_tokens=2048", "train.steps=12"
    run(CPU, *settings, f"run.dir={tmp_path}/reference")
    write(path, intact.replace(b"Line 1400", b"Line\x001400"))
    settings += f"run.dir={tmp_path}/disk/run", f"checkpoint.remote={tmp_path}/remote"
    with pytest.raises(UserError, match="line 1401: a NUL byte"):
        run(CPU, *settings)
    shutil.rmtree(tmp_path / "disk")
    write(path, intact)
    folder = run(CPU, *settings).folder
    _, second = (event for event in events(folder) if event["event"] == "start")
    assert second["step"] > 0 and [change["action"] for change in second["changes"]] == ["repaired"]
    assert_same_bits(saved_tensors(folder), saved_tensors(tmp_path / "reference"))


def test_the_printed_override_accepts_a_removed_file_and_the_epoch_continues(small_run, tmp_path):
    for number in range(4):
        write(tmp_path / f"corpus/{number}.jsonl", documents(12, number))
    settings = *small_run, f"data.train={tmp_path}/corpus", f"run.dir={tmp_path}/run"
    run(CPU, *settings, "train.stop_at=5")
    (tmp_path / "corpus/1.jsonl").unlink()
    with pytest.raises(UserError, match=r"missing: 1\.jsonl") as refusal:
        run(CPU, *settings)
    folder = run(CPU, *settings, *re.findall(r"data\.accept_changes=\S+", str(refusal.value))).folder
    epochs = column(folder, "data/train/epochs")
    assert len(epochs) == 10 and epochs == sorted(epochs)
