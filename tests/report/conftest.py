import shutil

import pytest

from llmtrain.runs.folder import RunFolder
from tests.helpers import CPU, ROOT, run

MARKUP = "</script><img src=x onerror=window.ran=1><b>&amp; {{ 7*7 }}"


@pytest.fixture(scope="session")
def runs(small_run, tmp_path_factory):
    """Four runs: a plain one, an encoder-decoder, one of format 1, and one with events and with HTML in its text."""
    folder = tmp_path_factory.mktemp("runs")
    paths = {name: folder / name for name in ("plain", "span", "released")}
    paths["eventful"] = folder / '<a href="x">a<img src=x onerror=window.ran=1>'
    eventful = (*small_run, f"run.dir={paths['eventful']}", "optim.lr=0.01", "data.seq_len=112")
    run(CPU, *eventful, "train.stop_at=6")
    RunFolder(paths["eventful"]).record("skip", step=3, reason=MARKUP, loss=None)
    RunFolder(paths["eventful"]).record("rollback", step=6, to=4, passed_over=[5, 6], reason="the loss stayed high")
    run(CPU, *eventful)
    RunFolder(paths["eventful"]).append_sample(5, MARKUP)
    run(CPU, *small_run, f"run.dir={paths['plain']}", "data.seq_len=112")
    run(CPU, *small_run, f"run.dir={paths['span']}", "model.objective=span", "train.steps=2", "data.seq_len=112")
    shutil.copytree(ROOT / "tests/checkpoint/format1/run", paths["released"])
    return paths
