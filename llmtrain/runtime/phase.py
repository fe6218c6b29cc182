"""The phase that the main thread is in, so that the watchdog can tell a slow job from a stuck one."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

FINISHING = "finishing"


@dataclass(frozen=True, eq=False)
class Phase:
    """A training step or a slow operation. The start of a new phase shows that the job is making progress."""

    slow: str | None  # The name of the slow operation, such as "saving". None during an ordinary step.
    expected_s: float
    start_time: float


current = Phase("setting up", 0.0, time.monotonic())


def begin(slow: str | None, expected_s: float = 0.0, spent_s: float = 0.0) -> None:
    global current
    current = Phase(slow, expected_s, time.monotonic() - spent_s)


def step_ended() -> None:
    """Begin the next step, which is expected to take as long as this one did."""
    begin(None, time.monotonic() - current.start_time)


@contextmanager
def slow_phase(name: str) -> Iterator[None]:
    """Mark a slow operation, whose timeout is `job.slow_timeout_s`. All ranks must enter, even if they only wait."""
    previous, spent_s = current, time.monotonic() - current.start_time
    begin(name)
    try:
        yield
    finally:
        begin(previous.slow, previous.expected_s, spent_s)
