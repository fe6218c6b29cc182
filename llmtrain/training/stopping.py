"""A signal only sets a flag. The ranks agree on it at the end of a step, then save and stop."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)


@contextmanager
def stop_requests(say_so: bool) -> Iterator[threading.Event]:
    requested = threading.Event()

    def request(*_: object) -> None:
        if say_so and not requested.is_set():
            with suppress(OSError):  # Not through the log, whose locks the interrupted code may hold.
                os.write(2, b"\nSaving and stopping at the end of this step.\n")
        requested.set()

    with ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup means go on.
                    handlers.callback(signal.signal, number, signal.signal(number, request))
        yield requested
