"""A signal only sets a flag. The ranks agree on it at the end of a step, then save and stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    requested = threading.Event()
    with ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                handlers.callback(signal.signal, number, signal.signal(number, lambda *_: requested.set()))
        yield requested
