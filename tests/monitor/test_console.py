import logging
from pathlib import Path

from llmtrain.monitor.console import ProgressLine, log, log_to_file


def test_logging_to_a_full_disk_prints_no_traceback(capsys):
    with log_to_file(Path("/dev/full")):
        log.debug("A line.")
    assert capsys.readouterr().err == ""


def test_the_evaluation_before_the_first_step_is_shown(tmp_path):
    with log_to_file(tmp_path / "log"):
        ProgressLine(30).show({"step": 0, "tokens": 0, "val/loss": 2.5})
    assert "step 0/30  val 2.500" in (tmp_path / "log").read_text()


def test_the_time_left_of_an_endless_run_is_shown(caplog):
    progress = ProgressLine(10**18)
    with caplog.at_level(logging.DEBUG, "llmtrain"):
        for step in (1, 2):
            progress.show({"step": step, "train/loss": 1.0, "perf/tokens_per_s": 1.0})
    progress.close()
    assert "years left" in caplog.text
