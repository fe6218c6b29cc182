"""Retry the errors of a network filesystem, which often pass."""

import logging
from collections.abc import Callable
from typing import TypeVar

ATTEMPTS = 5  # About four seconds in all.
FIRST_WAIT_S = 0.25

T = TypeVar("T")


def with_retries(action: Callable[[], T], final: tuple[type[OSError], ...] = (FileNotFoundError, PermissionError)) -> T:
    """Errors of the `final` types are raised at once."""
    import stamina

    logging.getLogger("stamina").setLevel(logging.ERROR)
    retry = stamina.retry(
        on=lambda error: isinstance(error, OSError) and not isinstance(error, final),
        attempts=ATTEMPTS, timeout=None, wait_initial=FIRST_WAIT_S, wait_jitter=FIRST_WAIT_S / 2,
    )  # fmt: skip
    return retry(lambda: action())()
