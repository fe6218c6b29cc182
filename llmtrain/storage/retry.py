"""The retry policy for disks and servers: exponential backoff with jitter. Callers set the number of attempts."""

import logging
from collections.abc import Callable
from typing import TypeVar

FIRST_WAIT_S = 0.5
LONGEST_WAIT_S = 30.0
DISK_ATTEMPTS = 4  # About four seconds in total.

T = TypeVar("T")


def retry(action: Callable[[], T], is_transient: Callable[[BaseException], bool], attempts: int) -> T:
    import stamina

    logging.getLogger("stamina").setLevel(logging.ERROR)
    with_retries = stamina.retry(
        on=is_transient, attempts=attempts, timeout=None,
        wait_initial=FIRST_WAIT_S, wait_max=LONGEST_WAIT_S, wait_jitter=FIRST_WAIT_S,
    )  # fmt: skip
    return with_retries(lambda: action())()


def retry_disk(action: Callable[[], T], fatal: tuple[type[OSError], ...] = (FileNotFoundError, PermissionError)) -> T:
    """Retry any `OSError` except the `fatal` types. On a network filesystem, such errors are often transient."""
    return retry(action, lambda error: isinstance(error, OSError) and not isinstance(error, fatal), DISK_ATTEMPTS)
