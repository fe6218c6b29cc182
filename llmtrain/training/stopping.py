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
# If several reasons apply, the last one is reported.
REASONS = (None, "callback", "time budget", "signal", "pause file", "stop file")


@dataclass
class SignalListener:
    began: float = field(default_factory=time.monotonic)
    signalled: bool = False
    old_handlers: dict[int, Any] = field(default_factory=dict)

    def catch(self, *numbers: int) -> None:
        for number in set(numbers) - self.old_handlers.keys():
            under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if threading.current_thread() is threading.main_thread() and not under_nohup:
                self.old_handlers[number] = signal.signal(number, self._handle)

    def _handle(self, *_: object) -> None:
        if not self.signalled and os.environ.get("RANK", "0") == "0":
            with suppress(OSError):  # The interrupted code may hold the logger's locks.
                os.write(2, b"\nSaving and stopping at the end of this step.\n")
        self.signalled = True


_listeners: list[SignalListener] = []  # At most one, since a process has one handler per signal.


@contextmanager
def handling_signals(*, then_exit: bool = False) -> Iterator[SignalListener]:
    """Catch SIGUSR1, Slurm's warning. Other signals kill the process until training starts, with nothing to lose."""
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
class Stop:
    listener: SignalListener
    deadline: float
    flags: Flags
    world: "World"
    reason: str | None = None  # The reason that all ranks have agreed on.
    _local_reason: int = 0  # An index into REASONS.

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Wraps the training loop, during which every signal in `SIGNALS` asks for a graceful stop."""
        self.listener.catch(*SIGNALS)
        phase.begin("taking the first step")
        try:
            yield
        finally:
            phase.begin(phase.FINISHING)

    def asked(self, look_for_files: bool = True) -> bool:
        """Whether this rank knows of a reason to stop."""
        applies = {
            "time budget": time.monotonic() >= self.deadline,
            "signal": self.listener.signalled,
            "pause file": look_for_files and self.flags.pause.exists(),
            "stop file": look_for_files and self.flags.stop.exists(),
        }
        self._local_reason = max([self._local_reason, *(REASONS.index(name) for name in applies if applies[name])])
        return self._local_reason > 0

    def request(self) -> None:
        """Stop at a callback's request. All ranks call this together."""
        self._local_reason = max(self._local_reason, REASONS.index("callback"))
        self.reason = self.reason or "callback"

    def agreed(self) -> bool:
        """Whether any rank has a reason to stop. All ranks call this at the end of each step."""
        self.asked(look_for_files=self.world.is_rank_zero)
        self.reason = REASONS[int(self.world.max(self._local_reason))]
        phase.step_ended()
        return self.reason is not None


@contextmanager
def watch_for_stop(job: JobConfig, run: RunFolder, world: "World") -> Iterator[Stop]:
    """Call this after taking the run's lease, since it clears the previous job's flags."""
    flags = Flags(run.path)
    if world.is_rank_zero:
        flags.clear()
    with handling_signals() as listener:
        yield Stop(listener, listener.began + 60 * (job.minutes or float("inf")), flags, world)
