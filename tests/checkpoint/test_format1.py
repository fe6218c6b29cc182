"""`format1/` was written by version 0.1.0, on two ranks. Every later version must resume it: never regenerate it."""

import shutil
from pathlib import Path

import pytest

from llmtrain.cli import main
from tests.helpers import column

UNINTERRUPTED = [5.6349, 5.61504, 5.58994, 5.53386, 5.54025, 5.43902, 5.43596, 5.40496]


def test_a_format_1_run_goes_on_as_it_would_have(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format1"), tmp_path / "copy"))
    assert main(["train", "run.dir=run"]) == 0
    assert column("run", "train/loss") == pytest.approx(UNINTERRUPTED, abs=1e-4)
