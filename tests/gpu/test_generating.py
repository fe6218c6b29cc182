import pytest
import torch
from torch.profiler import record_function

from llmtrain.config.monitoring import ProfileConfig
from llmtrain.monitor.profiler import Profiler
from llmtrain.runtime.world import World
from tests.inference.models import PROMPTS, VARIANTS, random_model

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("int8", [False, True])
def test_a_gpu_generates_the_same_text_as_a_cpu(variant, int8):
    cpu, gpu = (random_model(*VARIANTS[variant], int8=int8, device=device) for device in ("cpu", "cuda"))
    assert gpu.generate(PROMPTS, max_tokens=40, batch_size=3) == cpu.generate(PROMPTS, max_tokens=40)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_mostly_agrees(variant, dtype):
    models = random_model(*VARIANTS[variant]), random_model(*VARIANTS[variant], dtype=dtype, device="cuda")
    exact, half = (model.generate(PROMPTS, max_tokens=2, temperature=0, batch_size=3) for model in models)
    assert sum(a == b for a, b in zip(exact, half, strict=True)) > len(PROMPTS) / 2


def test_the_profiler_sees_kernels_and_the_allocator(tmp_path):
    x = torch.ones(2048, 2048, device="cuda")
    with Profiler(ProfileConfig(1), tmp_path, range(1, 2), World(x.device)).watching(1), record_function("forward"):
        x @ x
    stem = tmp_path / "profile/step-00000001-rank-00000"
    summary = stem.with_suffix(".txt").read_text()
    assert "%  forward" in summary and "%  matmuls" in summary and "aten::matmul" in summary
    assert stem.with_suffix(".memory.pickle").stat().st_size
