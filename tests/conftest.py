import os

import pytest

os.environ.pop("WANDB_MODE", None)
os.environ.update(
    WANDB_ERROR_REPORTING="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    AWS_EC2_METADATA_DISABLED="true",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",  # Tests run side by side, and are small.
)


# Real processes, servers, compilers and long runs.
SLOW = {
    *("slurm/test_cluster.py", "report/test_in_a_browser.py", "inference/test_smollm.py", "monitor/test_wandb.py"),
    *("launching/test_watchdog.py", "launching/test_two_hosts.py", "launching/test_stopping.py"),
    *("checkpoint/test_histories_at_random.py", "checkpoint/test_chaos.py", "checkpoint/test_s3.py"),
    *(
        "training/test_layouts.py",
        "training/test_presets_learn.py",
        "training/test_variants.py",
        "memory/test_auto_batch.py",
    ),
    *("parallel/test_compiled.py", "parallel/test_axes.py", "parallel/test_token_shift.py", "step/test_zero_stages.py"),
    *("memory/test_estimate.py", "plan/test_recipes.py", "plan/test_command.py", "plan/test_scale.py"),
    *("data/test_in_training.py", "hf/test_hub.py", "optim/test_custom.py"),
    *("plugins/test_examples.py", "plugins/test_sharded.py", "tests/test_docs.py"),
}


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the slow tests; naming their files does so too")


def pytest_ignore_collect(collection_path, config):
    wanted = config.getoption("--slow") or config.args_source is pytest.Config.ArgsSource.ARGS
    return (not wanted and "/".join(collection_path.parts[-2:]) in SLOW) or None


def pytest_collection_modifyitems(items):
    """These mostly wait, so they begin at once and the others run beside them."""
    items.sort(key=lambda item: item.path.name != "test_cluster.py")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def small_run(tmp_path_factory):
    """The settings of a run that takes a second: uneven documents, odd sizes, and a tokenizer made once."""
    from tests.helpers import make_small_run

    return make_small_run(tmp_path_factory.mktemp("small run"))
