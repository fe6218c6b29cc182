"""Z-loss, the speedrun style and the example plug-ins, compiled in bf16 on a GPU, against eager fp32 on the CPU."""

import pytest
import torch

import llmtrain
from llmtrain.config.plugins import import_plugins
from llmtrain.runtime.world import World
from tests.helpers import CPU, column, make_stepper, run, settings, take_steps

pytestmark = pytest.mark.gpu

GPU = World(torch.device("cuda", 0))
MODEL = ("model.dim=128", "model.ffn_dim=256")
COMPILED_BF16 = ("train.precision=bf16", "train.compile=true")
EXAMPLES = {
    "gated_attention": "model.layer_types=[gated]",
    "recurrent_mixer": "model.layer_types=[min_gru,attention]",
    "multi_token_loss": "train.losses.second_token=0.3",
}
PROMPTS = ["To be", "", "O my lord, what is the", "What", "And so"]


def test_compiled_z_loss_in_a_cuda_graph_matches_fp32():
    z_loss = "train.losses.z=0.01"  # Without its gradient, the last z-loss would be over 20% higher.
    stepper = make_stepper(settings(*MODEL, z_loss, *COMPILED_BF16), GPU)
    actual, expected = take_steps(stepper), take_steps(make_stepper(settings(*MODEL, z_loss)))
    for key in ("loss", "losses/z"):
        assert [step[key] for step in actual] == pytest.approx([step[key] for step in expected], rel=0.02), key
    assert stepper.cuda_graph.graphs


@pytest.mark.parametrize("micro_batch_size", [7, 2])
def test_the_compiled_speedrun_style_in_cuda_graphs_matches_fp32(micro_batch_size):
    model = *MODEL, "model.style=speedrun", f"train.micro_batch_size={micro_batch_size}"
    stepper = make_stepper(settings(*model, *COMPILED_BF16), GPU)
    actual, expected = take_steps(stepper), take_steps(make_stepper(settings(*model)))
    assert [step["loss"] for step in actual] == pytest.approx([step["loss"] for step in expected], rel=0.02)
    assert stepper.cuda_graph.graphs


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_matches_fp32_and_generates_the_same_with_and_without_the_cache(example, small_run, tmp_path):
    import_plugins([plugin := f"examples.{example}"])
    common = *small_run, *MODEL, f"run.plugins={plugin}", EXAMPLES[example]
    fast = run(GPU, *common, *COMPILED_BF16, f"run.dir={tmp_path}/fast").folder
    exact = run(CPU, *common, f"run.dir={tmp_path}/exact").folder
    assert column(fast, "train/loss") == pytest.approx(column(exact, "train/loss"), abs=0.03)

    def matching_texts(dtype, **options):
        model = llmtrain.load(fast, plugins=plugin, dtype=dtype, device=GPU.device)
        assert model.transformer.can_use_cache
        cached, uncached = (model.generate(PROMPTS, batch_size=2, use_cache=on, **options) for on in (True, False))
        return sum(a == b for a, b in zip(cached, uncached, strict=True))

    assert matching_texts("fp32", max_tokens=20) == len(PROMPTS)
    assert matching_texts("bf16", max_tokens=2, temperature=0) > len(PROMPTS) / 2  # Rounding may flip a near tie.
