"""What the main thread is doing, so that the watchdog can tell slow from stuck."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

FINISHING = "finishing"


@dataclass(frozen=True, eq=False)
class Stretch:
    """A new one begins whenever the main thread shows that it is getting on."""

    slow: str | None  # What it does that may rightly take long. None in an ordinary step.
    expected_s: float
    began: float


current = Stretch("setting up", 0.0, time.monotonic())


def begin(slow: str | None, expected_s: float = 0.0, spent_s: float = 0.0) -> None:
    global current
    current = Stretch(slow, expected_s, time.monotonic() - spent_s)


def step_ended() -> None:
    """The next is expected to take as long."""
    begin(None, time.monotonic() - current.began)


@contextmanager
def slow_phase(doing: str) -> Iterator[None]:
    """Allow `job.slow_timeout_s` for this. Every rank must say so, since those that wait are as slow."""
    before, spent_s = current, time.monotonic() - current.began
    begin(doing)
    try:
        yield
    finally:
        begin(before.slow, before.expected_s, spent_s)
