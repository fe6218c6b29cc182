"""A complete run on a URL with secrets: which files contain them, and what still works after a restore."""

import shutil
from pathlib import Path

from llmtrain.cli import main
from llmtrain.config.compose import compose
from llmtrain.data.corpus.held_out import HELD_OUT_FILE
from llmtrain.runs.folder import RunFolder
from tests.data.corpora import write


def files_containing(text, *folders):
    files = (file for folder in folders for file in folder.rglob("*") if file.is_file())
    return {(file.name, file.stat().st_mode & 0o777) for file in files if text.encode() in file.read_bytes()}


def test_secrets_and_text_stay_in_private_files_and_the_run_survives_a_lost_disk(small_run, server, tmp_path, capsys):
    write(server.folder / "a.jsonl", Path(compose(*small_run).data.train).read_bytes())
    url = server.url.replace("://", "://me:SECRET@") + "/a.jsonl?jwt=SECRET&sig=SECRET"
    run, remote = tmp_path / "run", tmp_path / "remote"
    places = [f"run.dir={run}", f"checkpoint.remote={remote}"]
    command = ["train", *small_run, f"data.train={url}", "data.val=null", *places]
    assert main([*command, "train.stop_at=2"]) == 0
    server.fault = lambda: 403
    assert main(command) == 1
    server.fault = lambda: None
    assert main(["train", f"run.dir={run}", "train.stop_at=4"]) == 0
    assert main(["report", str(run), "--no-model"]) == 0

    assert files_containing("SECRET", run, remote) == {("data-listing.json", 0o600)}
    assert "SECRET" not in "".join(capsys.readouterr())
    text = (run / HELD_OUT_FILE).read_text()
    assert files_containing(text[text.index('["') + 2 :][:200], run, remote) == {(HELD_OUT_FILE, 0o600)}

    shutil.rmtree(run)
    assert main(["train", *places]) == 1
    assert "Give the complete URL" in capsys.readouterr().err
    assert main([*command, "train.stop_at=5"]) == 0
    assert RunFolder(run).saved_steps()[-1] == 5
    assert (run / HELD_OUT_FILE).read_text() == text
