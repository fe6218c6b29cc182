import json
import struct

import pytest
from wandb.proto.wandb_internal_pb2 import Record

from llmtrain.config.compose import compose
from llmtrain.config.monitoring import WandbConfig
from llmtrain.monitor import wandb_process
from llmtrain.runs.folder import RunFolder
from tests.helpers import CPU, column, run


def records(path):
    """Parse a .wandb file, which is a LevelDB log: 32 KiB blocks of records, each with a 7-byte header."""
    content, at, parts = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", content, at)
        parts, at = parts + content[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield Record.FromString(parts)
            parts = b""


def test_one_offline_run_across_restarts_gets_every_row_and_no_text(small_run, tmp_path, monkeypatch):
    monkeypatch.setattr(wandb_process, "SECONDS_TO_FINISH", 120)
    for stop_at in (4, "null"):
        run(CPU, *small_run, "wandb.mode=null", f"run.dir={tmp_path}", f"train.stop_at={stop_at}")
    files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    logged = [record for file in files for record in records(file)]
    assert len({record.run.run_id for record in logged if record.HasField("run")}) == 1
    rows = [{"".join(i.nested_key) or i.key: json.loads(i.value_json) for i in r.history.item} for r in logged]
    assert [(row["step"], row["train/loss"]) for row in rows if row] == list(
        enumerate(column(tmp_path, "train/loss"), 1)
    )
    assert any(record.metric.step_metric == "step" for record in logged)
    assert not any(record.HasField("output_raw") or record.HasField("output") for record in logged)


def test_wandb_gets_the_changed_settings_even_if_a_save_renames_their_file_first(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(wandb_process, "SECONDS_TO_FINISH", 120)
    folder, changed = RunFolder(tmp_path / "run"), compose("optim.lr=0.5", "wandb.mode=offline")
    with folder.claim():
        folder.write_config(changed, trained_with=compose())
        folder.metrics_file.touch()
        process = wandb_process.WandbProcess(changed, folder)
        folder.mark_saved("history")
        process.close()
    assert not folder.pending_config_file.exists() and "wandb has failed" not in caplog.text
    [file] = folder.path.glob("wandb/offline-run-*/*.wandb")
    config = {item.key: item.value_json for record in records(file) for item in record.run.config.update}
    assert json.loads(config["optim"])["lr"] == 0.5


@pytest.mark.parametrize("program", ["raise SystemExit('no key')", "import time; time.sleep(600)"])
def test_training_continues_if_wandb_fails_or_hangs(small_run, tmp_path, monkeypatch, caplog, program):
    (tmp_path / "script.py").write_text(program)
    monkeypatch.setattr(wandb_process, "SCRIPT", tmp_path / "script.py")
    monkeypatch.setattr(wandb_process, "SECONDS_TO_FINISH", 1)
    run(CPU, *small_run, "wandb.mode=offline", f"run.dir={tmp_path}/run")
    assert column(tmp_path / "run", "step") == list(range(1, 11))
    assert sum(message.startswith("wandb") for message in caplog.messages) == 1


def test_nothing_is_uploaded_by_default(monkeypatch):
    assert wandb_process.wandb_mode(WandbConfig()) == "offline"
    assert wandb_process.wandb_mode(WandbConfig(project="mine")) == "online"
    monkeypatch.setenv("WANDB_MODE", "disabled")
    assert wandb_process.wandb_mode(WandbConfig(project="mine")) == "disabled"
