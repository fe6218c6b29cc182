"""Stop gracefully. A signal, a file or the time budget sets a flag, which the ranks check after each step."""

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

if TYPE_CHECKING:  # The command line installs the signal handlers before it imports torch.
    from llmtrain.runtime.world import World

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
# In order of priority: if several reasons apply, the last in this tuple is reported.
REASONS = (None, "callback", "time budget", "signal", "pause file", "stop file")


@dataclass
class SignalListener:
    start_time: float = field(default_factory=time.monotonic)
    signalled: bool = False
    old_handlers: dict[int, Any] = field(default_factory=dict)

    def catch(self, *signal_numbers: int) -> None:
        for number in set(signal_numbers) - self.old_handlers.keys():
            under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if threading.current_thread() is threading.main_thread() and not under_nohup:
                self.old_handlers[number] = signal.signal(number, self._handle)

    def _handle(self, *_: object) -> None:
        if not self.signalled and os.environ.get("RANK", "0") == "0":
            # Write directly to stderr, because the code that the signal interrupted may hold the logger's locks.
            with suppress(OSError):
                os.write(2, b"\nSaving and stopping at the end of this step.\n")
        self.signalled = True


_listeners: list[SignalListener] = []  # At most one, since a process has one handler per signal.


@contextmanager
def handling_signals(*, then_exit: bool = False) -> Iterator[SignalListener]:
    """Catch SIGUSR1, which Slurm sends before the time limit.

    The other signals still kill the process until training starts, because there is nothing to save yet.
    """
    if _listeners:
        yield _listeners[0]
        return
    _listeners.append(listener := SignalListener())
    try:
        listener.catch(signal.SIGUSR1)
        yield listener
    finally:
        _listeners.clear()
        for number, handler in listener.old_handlers.items():  # A repeated signal must not interrupt a clean exit.
            signal.signal(number, signal.SIG_IGN if then_exit and listener.signalled else handler)


@dataclass
class StopController:
    """Collects the reasons to stop on each rank, and makes all ranks stop after the same step."""

    listener: SignalListener
    deadline: float
    flags: Flags
    world: "World"
    reason: str | None = None  # The reason that all ranks have agreed on.
    _local_reason: int = 0  # An index into REASONS.

    @contextmanager
    def during_training(self) -> Iterator[None]:
        """The context of the training loop, in which every signal in `SIGNALS` triggers a graceful stop."""
        self.listener.catch(*SIGNALS)
        phase.begin("taking the first step")
        try:
            yield
        finally:
            phase.begin(phase.FINISHING)

    def should_stop_locally(self, check_files: bool = True) -> bool:
        """Whether this rank knows of a reason to stop."""
        applies = {
            "time budget": time.monotonic() >= self.deadline,
            "signal": self.listener.signalled,
            "pause file": check_files and self.flags.pause.exists(),
            "stop file": check_files and self.flags.stop.exists(),
        }
        self._local_reason = max([self._local_reason, *(REASONS.index(name) for name in applies if applies[name])])
        return self._local_reason > 0

    def request(self) -> None:
        """Stop at a callback's request. All ranks call this together."""
        self._local_reason = max(self._local_reason, REASONS.index("callback"))
        self.reason = self.reason or "callback"

    def should_stop(self) -> bool:
        """Whether any rank has a reason to stop. All ranks call this at the end of each step."""
        self.should_stop_locally(check_files=self.world.is_rank_zero)
        self.reason = REASONS[int(self.world.max(self._local_reason))]
        phase.step_ended()
        return self.reason is not None


@contextmanager
def watch_for_stop(job: JobConfig, run: RunFolder, world: "World") -> Iterator[StopController]:
    """Yield the job's controller. This clears the previous job's flag files, so lock the run folder first."""
    flags = Flags(run.path)
    if world.is_rank_zero:
        flags.clear()
    with handling_signals() as listener:
        yield StopController(listener, listener.start_time + 60 * (job.minutes or float("inf")), flags, world)
