"""`format2/` was written by version 0.4.0, on two ranks. Every later version must resume it: never regenerate it.

The run finished 4 steps, was lengthened to 8, and stopped after step 3.
"""

import shutil
from pathlib import Path

import pytest

from llmtrain.cli import main
from tests.helpers import column

UNINTERRUPTED = [5.63503, 5.58316, 5.52179, 5.4221, 5.32373, 5.19736, 5.13077, 5.11652]
SET_ASIDE = [5.63503, 5.58316, 5.52179, 5.44987]


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format2"), tmp_path / "copy"))


@pytest.mark.parametrize("restored", [False, True])
def test_a_format_2_run_resumes_with_the_same_losses(restored):
    if restored:
        Path("run/data-held-out.json").unlink()  # A remote has only the locations.
    assert main(["train", "run.dir=run"]) == 0
    assert column("run", "train/loss") == pytest.approx(UNINTERRUPTED, abs=1e-4)
    assert column("run", "val/loss")[-1] == pytest.approx(5.069, abs=1e-3)


def test_its_set_aside_history_can_be_returned_to():
    assert main(["train", "run.dir=run", "train.steps=4"]) == 0
    assert column("run", "train/loss") == pytest.approx(SET_ASIDE, abs=1e-5)
    assert Path("run/checkpoints/step-00000004").exists()
