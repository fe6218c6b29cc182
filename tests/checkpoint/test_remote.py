"""These tests use a folder as the remote. `test_s3.py` uses a real server."""

import json
import shutil
import threading

import pytest
from fsspec.implementations.local import LocalFileSystem

from llmtrain.checkpoint.connect import Connection
from llmtrain.checkpoint.remote import download_config, metadata_files, without_credentials
from llmtrain.config.compose import compose, compose_jobs
from llmtrain.errors import UserError
from llmtrain.runs.folder import RunFolder
from llmtrain.runs.naming import separate_sweep_jobs
from llmtrain.storage import retry
from llmtrain.storage.remote_files import UnreachableError
from llmtrain.training.saver import Saver
from tests.helpers import CPU, assert_same_bits, column, events, on_ranks, run, saved_tensors


@pytest.fixture(scope="module")
def uploaded(small_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("uploaded")
    for stop_at in (6, 8, 10):
        run(CPU, *small_run, f"run.dir={folder}/run", f"checkpoint.remote={folder}/remote", f"train.stop_at={stop_at}")
    return folder


@pytest.fixture
def remote(uploaded, tmp_path):
    return RunFolder(shutil.copytree(uploaded / "remote", tmp_path / "remote"))


@pytest.fixture
def same(small_run, tmp_path):
    """The command of the uploaded run, on an empty disk."""
    return (*small_run, f"run.dir={tmp_path}/run", f"checkpoint.remote={tmp_path}/remote")


def starts(folder):
    return [event["step"] for event in events(folder) if event["event"] == "start"]


def disconnect(monkeypatch, *methods):
    def unreachable(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(retry, "FIRST_WAIT_S", 0.001)
    for method in methods:
        monkeypatch.setattr(LocalFileSystem, method, unreachable)


@pytest.mark.parametrize("missing", ["manifest.json", "rank-00000.safetensors"])
def test_an_unfinished_or_damaged_upload_falls_back_to_the_previous_checkpoint(uploaded, remote, same, missing):
    (remote.checkpoint(10) / missing).unlink()
    folder = run(CPU, *same).folder
    assert starts(folder) == [0, 6, 8, 8]
    assert column(folder, "train/loss") == column(uploaded / "run", "train/loss")
    assert RunFolder(folder).identity().id == RunFolder(uploaded / "run").identity().id
    assert_same_bits(saved_tensors(remote.path), saved_tensors(uploaded / "run"))


def test_ranks_share_the_download_and_a_longer_run_finds_its_decay_start_there(remote, same):
    history = f"checkpoint.history={remote.lineage().current.id}"
    folder = on_ranks(2, run, *same, "train.steps=12", "checkpoint.keep=1", history).folder
    assert starts(folder)[-1] == 4 and remote.saved_steps() == [4, 12]
    assert len(list(remote.checkpoints_folder.glob("*.superseded-*/manifest.json"))) == 3


def test_a_damaged_local_checkpoint_is_downloaded_from_the_remote(uploaded, remote, same, tmp_path):
    here = RunFolder(shutil.copytree(uploaded / "run", tmp_path / "run"))
    (here.checkpoint(10) / "rank-00000.safetensors").write_bytes(b"")
    assert starts(run(CPU, *same).folder)[-1] == 10


def test_an_unreachable_or_emptied_remote_never_restarts_from_step_0(remote, same, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"checkpoint\.remote: cannot reach"):
        disconnect(patch, "ls")
        run(CPU, *same)
    with pytest.raises(UserError, match="Mount it"):
        run(CPU, *same, f"checkpoint.remote={tmp_path}/disk/remote")
    shutil.rmtree(remote.checkpoints_folder)
    with pytest.raises(UserError, match="they are gone"):
        run(CPU, *same)
    assert not (tmp_path / "run").exists()


def test_training_continues_through_an_outage_and_the_next_start_catches_up(small_run, same, tmp_path, monkeypatch):
    run(CPU, *same, "train.stop_at=2")
    with monkeypatch.context() as patch, pytest.raises(UserError, match="but not in its remote"):
        disconnect(patch, "ls", "put_file")
        run(CPU, *same)
    assert RunFolder(tmp_path / "run").saved_steps() == [2, 4, 10]
    run(CPU, *small_run, f"run.dir={tmp_path}/run")  # It remembers its remote.
    assert RunFolder(tmp_path / "remote").saved_steps() == [2, 4, 10]
    assert compose(file=tmp_path / "run/config.yaml").checkpoint.remote is None
    run(CPU, *same, "checkpoint.remote=none")
    assert RunFolder(tmp_path / "run").identity().remote is None


def test_a_slow_upload_blocks_nothing_keeps_its_files_and_sends_the_manifest_last(same, tmp_path, monkeypatch):
    put, prune, sending, saved_the_last = LocalFileSystem.put_file, Saver.prune, threading.Event(), threading.Event()
    remote, manifests = RunFolder(tmp_path / "remote"), []

    def slow_put(self, source, target):
        sending.set()
        assert saved_the_last.wait(100)
        manifests.append(self.exists(f"{target.rpartition('/')[0]}/manifest.json"))
        put(self, source, target)

    def spy_prune(saver, state):
        prune(saver, state)
        assert sending.wait(100)
        if state.step == 10:
            saved_the_last.set()

    monkeypatch.setattr(LocalFileSystem, "put_file", slow_put)
    monkeypatch.setattr(Saver, "prune", spy_prune)
    folder = run(CPU, *same, "checkpoint.every=1", "checkpoint.keep=1").folder
    assert [event["step"] for event in events(folder) if event["event"] == "upload"] == [1, 10, 4]
    assert remote.saved_steps() == [4, 10] and not any(manifests)


def test_another_runs_remote_and_a_users_files_are_left_alone(small_run, remote, same, tmp_path):
    run(CPU, *small_run, f"run.dir={tmp_path}/run", "train.stop_at=1")
    with pytest.raises(UserError, match="holds another run"):
        run(CPU, *same)
    remote.identity_file.unlink()
    with pytest.raises(UserError, match=r"is not a run folder, and already holds config\.yaml"):
        run(CPU, *same)
    assert remote.saved_steps() == [4, 6, 8, 10]


@pytest.mark.parametrize("setting", ["optim.lr=0.001", "run.seed=1", "data.train=other", "checkpoint.from_step=4"])
def test_a_new_experiment_does_not_take_over_the_remote_of_the_command_it_was_copied_from(remote, same, setting):
    other = remote.path.with_name("other")
    with pytest.raises(UserError, match=r"would change it|other fixed settings"):
        run(CPU, *same, f"run.dir={other}", setting)
    assert not other.exists()
    assert compose(file=download_config(str(remote.path), other)).model.dim == 32
    assert starts(run(CPU, *same, f"run.dir={other}").folder)[-1] == 10


def test_a_restore_without_the_runs_plugins_asks_for_them(same, tmp_path):
    (plugin := tmp_path / "empty_plugin.py").write_text("")
    plugins = f"run.plugins=[{plugin}]"
    shutil.rmtree(run(CPU, *same, plugins, "train.stop_at=1").folder)
    with pytest.raises(UserError, match=r"run\.plugins: .*empty_plugin"):
        run(CPU, *same)
    assert starts(run(CPU, *same, plugins, "train.stop_at=2").folder) == [0, 1]


def test_a_stale_disk_does_not_overwrite_a_remote_that_was_unreachable_at_the_start(same, tmp_path, monkeypatch):
    stale = shutil.copytree(run(CPU, *same, "train.stop_at=2").folder, tmp_path / "stale")
    run(CPU, *same)

    reach = Connection.open

    def unreachable_at_first(connection, here, *, may_restore):
        if may_restore:
            raise UnreachableError
        return reach(connection, here, may_restore=may_restore)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="is further along"):
        patch.setattr(Connection, "open", unreachable_at_first)
        run(CPU, *same, f"run.dir={stale}", "train.stop_at=3")
    assert column(tmp_path / "remote", "step") == list(range(1, 11))
    assert starts(run(CPU, *same, f"run.dir={stale}").folder) == [0, 2, 2, 10]


def test_runs_named_automatically_or_swept_get_their_own_remote_folders(small_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = [run(CPU, *small_run, "checkpoint.remote=remote", f"train.steps={steps}").folder.name for steps in (1, 2)]
    assert {path.name for path in (tmp_path / "remote").iterdir()} == set(names)
    for folder in ("run.dir=sweep", "run.dir=sweep/${optim.lr}"):
        jobs = compose_jobs([folder, "checkpoint.remote=s3://b/r", "optim.lr=1,2"], None, None, multirun=True)
        assert len({config.checkpoint.remote for config in separate_sweep_jobs(jobs).values()}) == 2


def test_no_credentials_and_no_local_flags_are_uploaded(uploaded, tmp_path):
    here = RunFolder(shutil.copytree(uploaded / "run", tmp_path / "run"))
    url = "https://me:hunter2@example.com/a.jsonl?X-Amz-Signature=hunter2"
    (here.path / "data-listing.json").write_text(json.dumps({"train": {"path": url, "files": [["a.jsonl", url]]}}))
    here.log_file.write_text(f"ClientError: url='{url}'")
    here.record("failure", reason=f"cannot get {url}")
    here.config_file.write_text("slurm: {setup: [export TOKEN=hunter2]}\nrun: {seed: 1}")
    for name in ("stop", "pinned", "lease", "private.jsonl", "data-mine.json", "tokenizer-notes.txt"):
        (here.path / name).write_text("hunter2")
    sent = {path.name: without_credentials(path.name, path.read_bytes()) for path in metadata_files(here)}
    assert b"https://example.com/a.jsonl" in sent["data-listing.json"] and "data-held-out.json" not in sent
    assert not any(b"hunter2" in content for content in sent.values())
