"""Run functions on daemon threads.

`ThreadPoolExecutor` is not used because it joins its threads at exit, so a hung server or disk would keep the process
alive.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

PARALLEL_REQUESTS = 16

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_background(function: Callable[[], Result], name: str) -> Future[Result]:
    """Start `function` on a new thread called `name`. The future holds its result, or the exception that it raised."""
    future = Future[Result]()
    threading.Thread(target=_run, args=(function, future), name=name, daemon=True).start()
    return future


def in_parallel(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Map `function` over `items`, `PARALLEL_REQUESTS` at a time. An exception cancels the remaining calls."""
    futures = [Future[Result]() for _ in items]
    pending = iter(list(zip(items, futures, strict=True)))

    def work() -> None:
        for item, future in pending:
            _run(partial(function, item), future)

    for _ in items[:PARALLEL_REQUESTS]:
        in_background(work, "request")
    try:
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()


def _run(function: Callable[[], Result], future: Future[Result]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
