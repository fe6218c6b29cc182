import shutil
from dataclasses import replace

import pytest

from llmtrain.cli import main
from llmtrain.monitor.layer_norms import layer_metrics
from llmtrain.report import charts, compare, metrics
from llmtrain.report.run import read_runs
from llmtrain.runs.folder import RunFolder
from tests.helpers import CPU, column, run


def warnings(*paths):
    return [text.partition(" differ")[0] for text, _ in compare.warnings(read_runs(list(paths)))]


def test_differing_and_shared_settings_are_separated(runs):
    differing, shared = compare.settings(read_runs([runs["plain"], runs["eventful"]]))
    assert differing["optim.lr"][1] == "0.01" and all(key.startswith("optim.") for key in differing)
    assert shared["model.dim"] == "32" and not any(key.startswith("slurm.") for key in shared)
    # The old run does not record this setting.
    assert compare.settings(read_runs([runs["plain"], runs["released"]]))[1]["model.norm"] == "rms"


def test_the_token_cache_beside_the_runs_is_skipped(runs):
    assert [each.name for each in read_runs([runs["plain"], runs["plain"].with_name("token-cache")])] == ["plain"]


def test_tokenizers_and_validation_sets_are_compared_by_content(runs, small_run, tmp_path):
    assert warnings(runs["plain"], runs["eventful"]) == []
    assert warnings(runs["plain"], runs["span"]) == ["The objectives or their noise settings"]
    assert warnings(runs["plain"], runs["released"]) == [
        f"The {x}" for x in ("tokenizers", "validation sets", "context lengths")
    ]
    text = next(setting for setting in small_run if setting.startswith("data.val=")).partition("=")[2]
    for name, wanted in (("moved", []), ("edited", ["The validation sets"])):
        copy = shutil.copyfile(text, tmp_path / f"{name}.jsonl")
        copy.write_text(copy.read_text().replace("o", "a") if name == "edited" else copy.read_text())
        run(CPU, *small_run, f"data.val={copy}", f"run.dir={tmp_path / name}", "train.steps=1", "data.seq_len=112")
        assert warnings(runs["plain"], tmp_path / name) == wanted


def test_a_long_curve_is_downsampled_and_keeps_its_spikes():
    outliers = {777: None, 31_415: 99.0}
    rows = ({"step": step, "tokens": 8 * step, "train/loss": outliers.get(step, 2.0)} for step in range(1, 50_001))
    curve = metrics.Metrics(rows).curve("train/loss")
    assert len(curve["mean"]) == metrics.MAX_POINTS and curve["step"][-1] == 50_000
    assert set(curve["low"]) == {2} and set(curve["high"]) == {2, 99}
    assert 0 <= curve["step"][curve["high"].index(99)] - 31_415 < 25


def with_losses(runs, *events):
    """Step 10 was logged by a release that had no mean or maximum."""
    rows = [{"step": 10, "tokens": 80, "train/loss": 5.0}]
    rows += [
        {"step": step, "tokens": 8 * step, "train/loss": 1.0, "train/loss_mean": mean, "train/loss_max": highest}
        for step, mean, highest in ((20, 4.0, 9.0), (30, 3.0, 3.5))
    ]
    events = [{"event": kind, "time": "", **details} for kind, details in (("start", {"step": 0}), *events)]
    return replace(read_runs([runs["plain"]])[0], metrics=metrics.Metrics(rows), events=events)


def test_the_training_loss_is_drawn_as_its_mean_shaded_up_to_its_maximum(runs):
    curves = charts.chart_data(with_losses(runs))["curves"]
    assert list(curves) == ["train/loss"]
    assert curves["train/loss"]["mean"] == [5, 4, 3] and curves["train/loss"]["high"] == [5, 9, 3.5]


def test_a_skipped_step_is_drawn_at_its_own_loss_unless_it_was_undone(runs):
    events = [("skip", {"step": step, "loss": loss}) for step, loss in ((12, 9.0), (15, None), (23, 7.0))]
    events += [("rollback", {"step": 30, "to": 20}), ("skip", {"step": 27, "loss": 3.4})]
    skips = charts.chart_data(with_losses(runs, *events))["markers"]["skip"]
    assert (skips["step"], skips["loss"]) == ([12, 15, 27], [9, 4.5, 3.4])


def test_unknown_events_are_ignored_and_an_old_run_shows_no_secret(runs, tmp_path):
    url = "https://me:hunter2@example.invalid/a.jsonl?code=hunter2"
    old = RunFolder(shutil.copytree(runs["plain"], tmp_path / "old"))
    old.config_file.write_text(old.config_file.read_text() + f"\nnote: {url}\n")
    with (old.path / "events.jsonl").open("a") as events:
        events.write(f'{{"time": "", "event": "failure", "reason": "403 for {url}"}}\n')
        events.write('{"time": "", "event": "from-the-future", "step": 3, "to": {}}\n')
    assert main(["report", str(old.path), "--no-model"]) == 0
    page = (old.path / "report.html").read_text()
    assert page.count("example.invalid") == 2 and "hunter2" not in page and "from-the-future" not in page


def test_the_number_of_layer_norm_records_grows_logarithmically():
    kept = [step for step in range(10, 10**6, 10) if layer_metrics(step, 10, lambda: {"head": (1, 2)})]
    assert kept[:200] == list(range(10, 2001, 10)) and kept[-1] > 990_000 and len(kept) < 1500


def test_layer_norms_add_up_to_the_total_and_are_not_repeated_after_a_resume(runs):
    rows = RunFolder(runs["eventful"]).metrics()
    assert [row["step"] for row in rows if "layers/update_norm/head" in row] == list(range(1, 11))
    totals = [sum(x**2 for key, x in row.items() if key.startswith("layers/grad_norm/")) ** 0.5 for row in rows]
    assert totals == pytest.approx(column(runs["eventful"], "train/grad_norm"), rel=1e-3)


def test_a_live_run_with_no_checkpoint_and_a_partly_written_line_is_reported(runs, tmp_path, capsys):
    live = RunFolder(shutil.copytree(runs["plain"], tmp_path / "live", ignore=shutil.ignore_patterns("checkpoints")))
    for text in (live.metrics_file.read_text() + '{"step": 11, "tok', ""):
        live.metrics_file.write_text(text)
        with live.claim():
            assert main(["report", str(live.path)]) == 0
        assert capsys.readouterr().out == f"{live.path}/report.html\n"
        page = (live.path / "report.html").read_text()
        assert "<td>running</td>" in page and "no checkpoint yet" in page


def test_the_last_sample_is_shown_without_the_model(runs, tmp_path):
    assert main(["report", str(runs["plain"]), "--no-model", "-o", str(tmp_path / "page.html")]) == 0
    assert "Sample without a prompt, at step 10" in (tmp_path / "page.html").read_text()


def test_a_folder_that_is_not_a_run_and_an_output_that_is_not_a_report_are_refused(runs, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (theirs := tmp_path / "report.html").write_text("mine")
    assert main(["report", str(runs["plain"]), str(runs["span"])]) == main(["report", str(tmp_path)]) == 1
    errors = capsys.readouterr().err
    assert "is not a report" in errors and "is not a run folder" in errors and theirs.read_text() == "mine"
