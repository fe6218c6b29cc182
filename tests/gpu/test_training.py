"""`scripts/gpu-check` runs these."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from llmtrain.kernels.attention.backends import BACKENDS
from llmtrain.kernels.attention.interface import Spans
from llmtrain.kernels.attention.probe import why_unusable
from llmtrain.kernels.attention.timing import time_backend
from llmtrain.runtime.device import make_deterministic
from llmtrain.runtime.world import World
from llmtrain.step.stepper import Stepper
from llmtrain.training.auto_settings import choose_runtime_settings
from tests.helpers import (
    assert_same_bits,
    column,
    command,
    make_stepper,
    on_ranks,
    random_rows,
    run,
    saved_tensors,
    settings,
    take_steps,
)
from tests.kernels.cases import CASES, worst_error

pytestmark = pytest.mark.gpu

GPU = World(torch.device("cuda", 0))
ON_GPU = [name for name, backend in BACKENDS.items() if "cuda" in backend.devices]
FAST = ("model.dim=128", "model.ffn_dim=256", "train.precision=auto", "train.compile=auto")


def installed(name, dtype=torch.bfloat16):
    if reason := BACKENDS[name].why_unsupported(GPU.device, dtype, settings("model.head_dim=64").model):
        pytest.skip(f"{name} {reason}")
    try:
        return BACKENDS[name].load()
    except ModuleNotFoundError:
        pytest.skip(f"{name} is not installed")


def losses(reports):
    return [report["loss"] for report in reports]


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, torch.bfloat16) for name in ON_GPU), ("sdpa", torch.float32)], ids=str
)
def test_a_backend_matches_the_reference_and_passes_its_probe(name, dtype):
    attend = installed(name, dtype)
    errors = {case: worst_error(attend, "cuda", dtype, head_dim=64, **options) for case, options in CASES.items()}
    assert all(error < (1e-2 if dtype == torch.bfloat16 else 1e-5) for error in errors.values()), errors
    assert why_unusable(name, settings("model.head_dim=128", "model.window=999").model, dtype, GPU.device) is None


@pytest.mark.parametrize("window", [None, 512])
@pytest.mark.parametrize("name", ON_GPU)
def test_a_backends_memory_is_linear_in_length(name, window):
    def peak(length):
        q, k, v = (
            torch.randn(length, 2, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in range(3)
        )
        spans = Spans.of([0, length], [0, length], length, length).to(GPU.device)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        installed(name)(q, k, v, spans, causal=True, window=window).sum().backward()
        return torch.cuda.max_memory_allocated() - before

    assert peak(32768) < 4.5 * peak(8192)


@pytest.mark.parametrize("name", ON_GPU)
def test_a_backend_can_be_timed(name):
    installed(name)
    model, spans = settings("model.head_dim=64").model, Spans.of_lengths([700, 324, 0], [700, 324, 0])
    assert np.isfinite(time_backend(name, model, spans, torch.bfloat16, GPU.device))


@pytest.mark.parametrize("optim", ["muon", "adamw"])
def test_fp32_equals_the_cpu(optim):
    config = settings(f"optim={optim}")
    for actual, expected in zip(take_steps(make_stepper(config, GPU)), take_steps(make_stepper(config)), strict=True):
        assert actual == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "setting",
    [
        "run.seed=0",
        "parallel.activation_checkpointing=full",
        "model.attention=sdpa",
        "model.window=8",
        "model=mixtral",
        "model=switch",
        "model=bert_base",
    ],
)
def test_compiled_bf16_matches_fp32_on_the_cpu(setting):
    actual = take_steps(make_stepper(settings(*FAST, setting), GPU))
    exact = take_steps(make_stepper(settings(*FAST, setting, "train.precision=fp32", "train.compile=false")))
    assert losses(actual) == pytest.approx(losses(exact), abs=0.03)


def with_and_without_cuda_graphs(_, *overrides):
    make_deterministic(True)
    config = settings(*FAST, "train.steps=30", "train.compile=false", *overrides)
    runtime = choose_runtime_settings(config, 30, GPU)
    assert runtime.cuda_graphs
    steppers = [Stepper(config, None, replace(runtime, cuda_graphs=on), 1, GPU) for on in (True, False)]
    return [take_steps(stepper) + losses_with_new_batch_shapes(stepper) for stepper in steppers]


def losses_with_new_batch_shapes(stepper):
    """A new batch shape frees the captured graphs, which are then captured again."""
    seq_len = stepper.config.data.seq_len
    rows = random_rows(stepper.config.train.batch_tokens // seq_len, seq_len)
    short = [replace(row, lengths=np.ones(len(row.tokens), np.int32)) for row in rows]
    return [stepper.step(each, 30, 30)["loss"].item() for each in (short, rows, short, rows, short)]


@pytest.mark.parametrize("setting", ["run.seed=0", "train.losses.z=0.1", "train.micro_batch_size=2"])
def test_cuda_graphs_replay_the_same_bits(setting):
    replayed, launched = on_ranks(1, with_and_without_cuda_graphs, setting)
    assert replayed == launched


def test_a_non_finite_gradient_changes_nothing():
    stepper = make_stepper(settings("train.precision=bf16", "train.micro_batch_size=4", "train.cuda_graphs=false"), GPU)
    take_steps(stepper, [1, 2])
    before = {name: shard.local.clone() for name, shard in stepper.tensors().items()}
    with stepper.model.embedding.register_hook(lambda grad: grad + torch.nan):
        assert take_steps(stepper, [3])[0]["applied"] == 0
    assert_same_bits({name: shard.local for name, shard in stepper.tensors().items()}, before)


def losses_with_no_host_sync(world, *overrides):
    """Ten steps, of which the last may neither synchronise nor compile."""
    torch.cuda.set_device(world.device)
    stepper = make_stepper(settings(*FAST, "train.micro_batch_size=2", "train.cuda_graphs=false", *overrides), world)
    reports = take_steps(stepper, range(1, 10))
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.compiler.set_stance("fail_on_recompile"):
            report = stepper.step(random_rows(7, 32, seed=10)[world.rank :: world.size], 10, 10)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return [*losses(reports), report["loss"].item()]


@pytest.mark.parametrize(
    ("ranks", "setting"),
    [
        (1, "run.seed=0"),
        (2, "parallel.activation_checkpointing=selective"),
        (2, "parallel.replicate=2"),
        (2, "parallel.zero_stage=2"),
        (2, "parallel.zero_stage=3"),
    ],
)
def test_compiled_bf16_fsdp_over_nccl_equals_one_process_with_no_host_sync(ranks, setting):
    actual = on_ranks(ranks, losses_with_no_host_sync, setting, device="cuda:0")
    assert actual == pytest.approx(losses_with_no_host_sync(GPU), abs=0.02)


def test_fp32_over_nccl_resumes_on_other_ranks_with_the_same_losses(small_run, tmp_path):
    on_ranks(2, run, *small_run, f"run.dir={tmp_path}/sharded", "train.stop_at=4", device="cuda:0")
    on_ranks(3, run, *small_run, f"run.dir={tmp_path}/sharded", device="cuda:0")
    run(GPU, *small_run, f"run.dir={tmp_path}/alone")
    for key in ("train/loss", "train/grad_norm"):
        assert column(tmp_path / "sharded", key) == pytest.approx(column(tmp_path / "alone", key), abs=1e-4)


def test_a_deterministic_resume_is_bit_equal(small_run, tmp_path):
    arguments = [*small_run, *FAST, "data.seq_len=512", "train.batch_tokens=2048", "run.deterministic=true"]
    for name, stop_at in (("straight", "null"), ("resumed", 5), ("resumed", "null")):
        result = command("train", *arguments, f"run.dir={tmp_path}/{name}", f"train.stop_at={stop_at}")
        assert result.returncode == 0, result.stdout
    assert_same_bits(saved_tensors(tmp_path / "resumed"), saved_tensors(tmp_path / "straight"))


def test_a_resumed_run_peaks_no_higher(small_run, tmp_path):
    for stop_at in (5, "null"):
        result = command("train", *small_run, "model.dim=512", f"run.dir={tmp_path}", f"train.stop_at={stop_at}")
        assert result.returncode == 0, result.stdout
    peaks = column(tmp_path, "perf/peak_memory_gib")
    assert peaks[9] <= 1.001 * peaks[4]


def test_doctor():
    result = command("doctor")
    assert result.returncode == 0 and "nccl" in result.stdout, result.stdout
