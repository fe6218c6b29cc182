"""A signal, a file or the time budget only sets a flag. The ranks agree on it at the end of a step, save and stop."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from llmtrain.config.launching import JobConfig
from llmtrain.runs.flags import Flags
from llmtrain.runs.folder import RunFolder
from llmtrain.runtime import phase

if TYPE_CHECKING:  # The command line listens before it imports torch.
    from llmtrain.runtime.world import World

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
REASONS = (None, "callback", "time budget", "signal", "pause file", "stop file")


@dataclass
class Listener:
    began: float = field(default_factory=time.monotonic)
    signalled: bool = False
    replaced: dict[int, Any] = field(default_factory=dict)  # The handlers from before.

    def catch(self, *numbers: int) -> None:
        for number in set(numbers) - self.replaced.keys():
            under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if threading.current_thread() is threading.main_thread() and not under_nohup:
                self.replaced[number] = signal.signal(number, self._hear)

    def _hear(self, *_: object) -> None:
        if not self.signalled and os.environ.get("RANK", "0") == "0":
            with suppress(OSError):  # Not through the log, whose locks the interrupted code may hold.
                os.write(2, b"\nSaving and stopping at the end of this step.\n")
        self.signalled = True


_listeners: list[Listener] = []  # At most one, as a process has one handler for each signal.


@contextmanager
def listening(*, then_exit: bool = False) -> Iterator[Listener]:
    """Until the loop begins there is nothing to save, so only USR1, which is a warning, is held back."""
    if _listeners:
        yield _listeners[0]
        return
    _listeners.append(listener := Listener())
    try:
        listener.catch(signal.SIGUSR1)
        yield listener
    finally:
        _listeners.clear()
        for number, handler in listener.replaced.items():  # A repeated signal must not spoil a clean exit.
            signal.signal(number, signal.SIG_IGN if then_exit and listener.signalled else handler)


@dataclass
class Stop:
    listener: Listener
    deadline: float
    flags: Flags
    world: "World"
    reason: str | None = None  # As all ranks have agreed.
    _mine: int = 0  # An index into REASONS.

    @contextmanager
    def stepping(self) -> Iterator[None]:
        self.listener.catch(*SIGNALS)
        phase.begin("taking the first step")
        try:
            yield
        finally:
            phase.begin(phase.FINISHING)

    def asked(self, look_for_files: bool = True) -> bool:
        """Whether this rank knows of a reason to stop."""
        files = [look_for_files and flag.exists() for flag in (self.flags.pause, self.flags.stop)]
        holds = [True, False, time.monotonic() >= self.deadline, self.listener.signalled, *files]
        self._mine = max(self._mine, *(index for index, held in enumerate(holds) if held))
        return self._mine > 0

    def request(self) -> None:
        """For a callback, on all ranks together."""
        self._mine = max(self._mine, REASONS.index("callback"))
        self.reason = self.reason or "callback"

    def agreed(self) -> bool:
        """Whether any rank does. All call this at the end of each step."""
        self.asked(look_for_files=self.world.is_rank_zero)
        self.reason = REASONS[int(self.world.max(self._mine))]
        phase.step_ended()
        return self.reason is not None


@contextmanager
def watch_for_stop(job: JobConfig, run: RunFolder, world: "World") -> Iterator[Stop]:
    """For the job that has just claimed `run`."""
    flags = Flags(run.path)
    if world.is_rank_zero:
        flags.clear()
    with listening() as listener:
        yield Stop(listener, listener.began + 60 * (job.minutes or float("inf")), flags, world)
