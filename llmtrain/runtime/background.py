"""Run a function on a daemon thread.

A `ThreadPoolExecutor` joins its threads at exit, so a server or a disk that hangs would keep the process alive.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_background(function: Callable[[], T], name: str) -> Future[T]:
    """Start `function` on a new thread called `name`. The future holds its result, or the exception that it raised."""
    future = Future[T]()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future
