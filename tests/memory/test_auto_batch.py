import logging
from dataclasses import replace

import msgspec
import pytest
import torch

from llmtrain.errors import UserError
from llmtrain.memory import auto_batch
from llmtrain.memory.auto_batch import (
    GIB,
    Choice,
    EstimateFailed,
    Machine,
    check_host_memory,
    choose_micro_batch,
    micro_batch_sizes,
    search,
    search_with_zero_stages,
)
from llmtrain.model.size import state_bytes
from llmtrain.step.settings import AutoSettings
from llmtrain.training import auto_settings
from llmtrain.training.auto_settings import choose_runtime_settings
from llmtrain.training.state import read_saved
from tests.helpers import CPU, ROOT, make_stepper, on_ranks, settings, take_steps
from tests.plan.shapes import real_peak, small_config

AUTO = "train.micro_batch_size=null parallel.activation_checkpointing=auto"
MODES = ("none", "selective", "full")


def made_up_peak(mode, size):
    return 100 + {"none": 40, "selective": 20, "full": 5}[mode] * size + 3 * min(size, 4)


@pytest.fixture
def estimates(monkeypatch):
    """Replace the subprocess with a function that always chooses micro-batch 3, and return the list of its calls."""
    calls = []
    monkeypatch.setattr(
        auto_batch, "search_in_subprocess", lambda *given: calls.append(given) or Choice("selective", 3, 1)
    )
    return calls


def test_the_search_finds_the_least_checkpointing_and_then_the_largest_size():
    sizes = [1, 2, 3, 4, 6, 8, 16]
    for usable in range(90, 800, 3):
        fits = [(mode, size) for mode in MODES for size in reversed(sizes) if made_up_peak(mode, size) <= usable]
        assert search(MODES, sizes, usable, made_up_peak)[:2] == (fits or [("full", 1)])[0]


def test_one_estimate_is_enough_if_the_largest_size_fits():
    tried = []
    assert search(MODES, [1, 2, 4], 10, lambda *given: tried.append(given[:2]) or 10) == Choice("none", 4, 10)
    assert tried == [("none", 4)]


@pytest.mark.parametrize(
    ("usable", "extra", "forced", "expected"),
    [
        (1000, (300, 100), "auto", ("none", 8, 1)),
        (460, (130, 20), "auto", ("none", 4, 1)),  # Half the micro-batch.
        (460, (300, 20), "auto", ("none", 8, 2)),
        (460, (300, 100), "auto", ("none", 8, 3)),
        (150, (20, 10), "auto", ("none", 1, 3)),  # Stage 1 would need activation checkpointing.
        (150, (20, 10), 1, ("selective", 1, 1)),
        (1000, (300, 100), 3, ("none", 8, 3)),
        (50, (300, 100), "auto", ("full", 1, 3)),
    ],
)
def test_the_zero_stage_is_the_lowest_that_costs_little_else(usable, extra, forced, expected):
    config = settings("train.batch_tokens=512", f"parallel.zero_stage={forced}")
    machine = Machine("cuda", 2, usable / auto_batch.USABLE_MEMORY, torch.bfloat16, True)
    mode, size, _, stage = search_with_zero_stages(
        config, machine, lambda mode, size, stage: made_up_peak(mode, size) + (*extra, 0)[stage - 1]
    )
    assert (mode, size, stage) == expected


def test_if_the_user_set_both_the_estimate_only_chooses_the_zero_stage_and_never_refuses(monkeypatch):
    def fail(*_):
        raise EstimateFailed("The memory estimate failed.")

    config = settings("train.micro_batch_size=2", "parallel.activation_checkpointing=none")
    machine = Machine("cuda", 2, 1000, torch.bfloat16, True)
    for estimate, stage in ((lambda *_: Choice("none", 2, 1, 2), 2), (lambda *_: Choice("none", 2, GIB), 3), (fail, 3)):
        monkeypatch.setattr(auto_batch, "search_in_subprocess", estimate)
        assert choose_micro_batch(config, machine).zero_stage == stage


@pytest.mark.parametrize(
    ("rows", "ranks", "sizes"), [(64, 1, [1, 2, 3, 4, 5, 6, 8, 13, 16]), (7, 1, [1, 2, 4, 7]), (7, 3, [1, 3])]
)
def test_a_size_that_would_mostly_add_padding_is_not_tried(rows, ranks, sizes):
    config = settings("data.seq_len=4096", f"train.batch_tokens={rows * 4096}")
    assert micro_batch_sizes(config, Machine("cuda", ranks, 0, torch.bfloat16, True)) == sizes


def test_the_estimate_is_skipped_for_a_small_run_and_if_the_user_set_both(estimates):
    assert choose_runtime_settings(settings(), 1, CPU).micro_batch_size == 7
    given = settings("plan.memory_gib=1e-6", "train.micro_batch_size=2", "parallel.activation_checkpointing=none")
    assert choose_runtime_settings(given, 1, CPU).micro_batch_size == 2
    assert not estimates


@pytest.mark.parametrize(("mib", "expected"), [(30, ("none", 2)), (10.5, ("full", 1))])
def test_a_real_step_stays_within_a_memory_limit_and_gives_the_same_losses(mib, expected, caplog):
    free = small_config(f"{AUTO} model.layers=6 train.batch_tokens=1024")
    limited = replace(free, plan=replace(free.plan, memory_gib=mib / 1024))
    with caplog.at_level(logging.INFO, "llmtrain"):
        stepper = make_stepper(limited)
    assert (stepper.runtime.recomputation, stepper.runtime.micro_batch_size) == expected
    assert f"micro-batch {expected[1]}" in caplog.text
    for found, wanted in zip(take_steps(stepper, [1, 2]), take_steps(make_stepper(free), [1, 2]), strict=True):
        assert found == pytest.approx(wanted, abs=1e-4)

    def peak(mode, size):
        chosen = f"parallel.activation_checkpointing={mode} train.micro_batch_size={size}"
        return real_peak(CPU, small_config(f"model.layers=6 train.batch_tokens=1024 {chosen}")) / 2**20

    next_better = ("none", 3) if expected[0] == "none" else ("selective", 1)
    assert peak(*expected) <= auto_batch.USABLE_MEMORY * mib < peak(*next_better)


def with_one_rank_short_of_memory(world):
    auto_settings.free_memory_bytes = lambda _: 21 * 2**20 if world.rank == 1 else GIB
    stepper = make_stepper(small_config(f"{AUTO} model.layers=6 train.batch_tokens=1920"), world)
    return world.gather(stepper.runtime), take_steps(stepper, [1])


def test_all_ranks_follow_the_one_with_least_memory_and_the_rows_need_not_divide():
    (first, second), reports = on_ranks(2, with_one_rank_short_of_memory)
    assert first == second and (first.recomputation, first.micro_batch_size, first.accumulation_steps) == ("none", 1, 8)
    [alone] = take_steps(make_stepper(small_config(f"{AUTO} model.layers=6 train.batch_tokens=1920")), [1])
    assert reports[0] == pytest.approx(alone, abs=1e-4)


def test_a_run_that_cannot_fit_is_refused_and_a_tight_one_gets_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(auto_batch, "search_in_subprocess", lambda *_: Choice("full", 1, 0.95e-3 * GIB))
    assert choose_runtime_settings(settings("plan.memory_gib=1e-3"), 1, CPU).recomputation == "full"
    assert "tight" in caplog.text
    with pytest.raises(
        UserError, match=r"does not fit.*0\.00095 of 0\.0009 GiB.*llmtrain plan.*train\.micro_batch_size"
    ):
        choose_runtime_settings(settings("plan.memory_gib=0.9e-3"), 1, CPU)


def test_a_host_that_could_not_hold_a_save_is_refused_before_the_first_step(monkeypatch):
    state = state_bytes(settings())
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setattr(auto_batch, "free_host_bytes", lambda: state // 2)  # The node has room for two copies.
    check_host_memory(settings(), 4)
    check_host_memory(settings("parallel.offload=true"), 8)
    with pytest.raises(UserError, match=r"host memory for parallel\.offload.*--mem="):
        check_host_memory(settings("parallel.offload=true"), 4)


def test_a_resume_repeats_its_choices_until_the_layout_changes_or_memory_shrinks(estimates, monkeypatch):
    def resumed(earlier, free_mib, *overrides):
        monkeypatch.setattr(auto_settings, "free_memory_bytes", lambda _: free_mib * 2**20)
        chosen = choose_runtime_settings(settings(*overrides), 1, CPU, earlier).to_save()
        return msgspec.convert(msgspec.to_builtins(chosen), AutoSettings)

    first = resumed(None, 4)
    assert first.micro_batch_size == 3
    assert resumed(resumed(first, 1000), 4) == first and len(estimates) == 1
    assert resumed(first, 1000, "plan.memory_gib=1").micro_batch_size == 7
    assert resumed(resumed(None, 1000), 4).micro_batch_size == 3


def test_the_choices_in_a_format_1_checkpoint_are_still_recognised(monkeypatch):
    earlier = read_saved(ROOT / "tests/checkpoint/format1/run/checkpoints/step-00000004").fitted
    ranks, _, installed, _, _, rows, *_ = earlier.layout.split()
    monkeypatch.setattr(auto_settings, "memory_bytes", lambda _: int(installed.removesuffix("GiB")) * GIB)
    config = settings(f"train.batch_tokens={32 * int(ranks) * int(rows)}")
    chosen = choose_runtime_settings(config, 1, replace(CPU, size=int(ranks)), replace(earlier, recomputation="full"))
    assert (chosen.layout, chosen.recomputation, chosen.zero_stage) == (earlier.layout, "full", 3)


def test_a_resume_keeps_its_zero_stage_unless_the_user_sets_another():
    world = replace(CPU, size=2)
    first = choose_runtime_settings(settings(), 1, world).to_save()
    earlier = msgspec.convert(msgspec.to_builtins(replace(first, zero_stage=2)), AutoSettings)
    assert (first.zero_stage, choose_runtime_settings(settings(), 1, world, earlier).zero_stage) == (1, 2)
    assert choose_runtime_settings(settings("parallel.zero_stage=3"), 1, world, earlier).zero_stage == 3
