import pytest

from llmtrain.runs.folder import RunFolder
from llmtrain.runs.status import read_status


@pytest.mark.parametrize(
    ("logged", "speed"), [([], None), ([1], 10), ([1, 2, 3], 100), (range(1, 21), 100), (range(1, 99), 100)]
)
def test_the_evaluation_before_the_first_step_has_no_speed(tmp_path, logged, speed):
    run = RunFolder(tmp_path)
    run.record("start", step=0, steps=5)
    run.append_metrics({"step": 0, "tokens": 0, "val/loss": 3.0})
    for step in logged:
        run.append_metrics({"step": step, "tokens": 8 * step, "perf/tokens_per_s": 10 if step == 1 else 100})
    status = read_status(run)
    assert (status.step, status.val_loss, status.tokens_per_s) == (len(logged), 3.0, speed)
