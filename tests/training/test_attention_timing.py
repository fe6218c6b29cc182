"""The choice between fused backends, with stand-ins that advance a fake clock."""

import logging
from contextlib import contextmanager
from unittest import mock

import pytest

from llmtrain.kernels.attention import blocked, timing
from llmtrain.kernels.attention.backends import BACKENDS, Backend
from llmtrain.runtime.device import emulating_device
from llmtrain.training.auto_settings import choose_runtime_settings
from tests.helpers import CPU, on_ranks, random_rows, settings

ROWS = random_rows(3, 32)
TOKENS = 7 * 32


@contextmanager
def backends(**seconds):
    """A time of None passes the probe, but fails at full size. Yields the heads and the spans of each call."""
    clock, calls = [0.0], []

    def backend(cost):
        def attend(q, k, v, spans, **options):
            if len(q) == TOKENS:
                calls.append((q.size(1), k.size(1), spans))
                clock[0] += cost + 100 * (len(calls) == 1)  # The first call compiles.
            return blocked.attend(q, k, v, spans, **options)

        return Backend(lambda: attend, devices=("cpu",), fused_on=range(100))

    with (
        mock.patch.dict(BACKENDS, {name: backend(cost) for name, cost in seconds.items()}, clear=True),
        mock.patch.object(Backend, "why_unsupported", return_value=None),
        mock.patch.object(timing, "perf_counter", lambda: clock[0]),
        emulating_device("cuda"),
    ):
        yield calls


def choose(*overrides, earlier=None, world=CPU):
    return choose_runtime_settings(settings(*overrides), 1, world, earlier, ROWS)


@pytest.mark.parametrize(
    ("flash3", "flash2", "expected"), [(1, 2, "flash3"), (2, 1, "flash2"), (1.04, 1, "flash3"), (None, 9, "flash2")]
)
def test_the_fastest_backend_wins_and_a_near_tie_goes_to_the_first(caplog, flash3, flash2, expected):
    with backends(flash3=flash3, flash2=flash2) as calls, caplog.at_level(logging.INFO, "llmtrain"):
        assert choose().attention == expected
    assert f"Using {expected}." in caplog.text
    assert calls[-1][2].query_lengths[: len(ROWS[0].lengths)] == tuple(ROWS[0].lengths)


def test_a_fast_backend_with_wrong_results_is_not_timed():
    with backends(flash3=2, flash2=1) as calls:
        BACKENDS["flash2"] = Backend(lambda: lambda q, k, v, *_, **__: q + k.sum() + v.sum(), ("cpu",), range(100))
        assert choose().attention == "flash3" and not calls


def test_nothing_is_timed_in_a_resume_a_deterministic_run_or_for_a_named_backend():
    with backends(flash3=2, flash2=1):
        earlier = choose().to_save()
    with backends(flash3=1, flash2=2) as calls:
        assert choose(earlier=earlier).attention == choose("model.attention=flash2").attention == "flash2"
        assert choose("run.deterministic=true").attention == "flash3" and not calls


def on_unequal_ranks(world):
    with backends(flash3=(1, 5)[world.rank], flash2=(3, 2)[world.rank]) as calls:
        return world.gather(choose("parallel.context=2", world=world).attention), calls[-1][:2]


def test_ranks_time_their_own_heads_and_agree_on_the_slowest_ranks_times():
    assert on_ranks(2, on_unequal_ranks) == (["flash2", "flash2"], (2, 1))
