"""End the job, with the cause, when a rank is dead, silent or stuck.

Each rank writes a pulse to the store every second and reads its neighbour's, so the work does not grow with the ranks.
The first cause that any rank finds goes to the store too, and every rank ends with it.
Time is counted in ticks, not read from a clock, so that a job that was suspended as a whole goes on.
While any rank is stopped in a debugger, every rank keeps its counts at zero.
"""

import faulthandler
import os
import socket
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import msgspec
import torch.distributed as dist

from llmtrain.config.launching import JobConfig
from llmtrain.errors import UserError
from llmtrain.runtime import phase
from llmtrain.runtime.world import World
from llmtrain.storage.redaction import scrub

TICK_S = 1.0
ROLL_CALL_TICKS = 3
GRACE_TICKS = 10  # For a rank to end by its own exception, once another has failed.
IMPORT_S = 300.0  # How much later than another a rank may come to join.
PACKAGE = Path(__file__).resolve().parents[1]
IN_A_COLLECTIVE = "waiting for other ranks"
# The file and function in which a stopped thread waits: under pdb and its subclasses, and under debugpy and PyCharm.
# A trace function would be no sign of a debugger, since coverage tools set one too.
DEBUGGER_WAITS = {("pdb.py", "interaction"), ("pydevd.py", "do_wait_suspend")}


class Pulse(msgspec.Struct, frozen=True):
    host: str
    place: str  # Of the main thread.
    time: float


@contextmanager
def joining(job: JobConfig) -> Iterator[None]:
    """Until the ranks have met there are no pulses, and NCCL can wait for ever."""
    seconds = job.timeout_s + IMPORT_S
    cause = (
        f"Rank {os.environ.get('RANK', 0)} on {socket.gethostname()} has not met the others in {seconds:.0f} s. A node "
        "may have failed to start, or cannot be reached: check MASTER_ADDR, NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME. "
        "If it was only slow, raise job.timeout_s."
    )
    joined = threading.Event()

    def watch() -> None:
        ticks = 0
        while not joined.wait(TICK_S):
            ticks = 0 if _stopped_in_debugger() else ticks + 1
            if ticks * TICK_S >= seconds:
                _exit_with(cause)

    _start_thread(watch, "join watchdog")
    try:
        yield
    finally:
        joined.set()


@contextmanager
def watched(job: JobConfig, world: World, record: Callable[[str], None]) -> Iterator[None]:
    """`record` keeps the cause of a failure that no exception told."""
    phase.begin("setting up")
    dog = Watchdog(job, world, record)
    try:
        yield
        world.any(False)  # Or a rank that is done would be taken for dead.
    except Exception as error:
        if cause := dog.explain(error):
            raise UserError(cause) from error
        raise
    finally:
        dog.close()
    world.any(False)  # The store may be rank 0's, and end with it.


class Watchdog:
    def __init__(self, job: JobConfig, world: World, record: Callable[[str], None]) -> None:
        self.job, self.world, self.record = job, world, record
        # A connection of its own, since the main thread's may be waiting.
        own = world.store.clone() if world.store else dist.HashStore()  # type: ignore[attr-defined]
        self.store = dist.PrefixStore("watchdog", own)
        self.main_thread = threading.get_ident()
        self.closed = threading.Event()
        self.ticks_without_store = 0
        self.debugger_ticks = 0  # The sum over all ranks, when it was last read.
        self._beat()
        world.any(False)
        self.watching = _start_thread(self._watch, "watchdog")
        _start_thread(self._watch_the_store, "store watchdog")

    def close(self) -> None:
        self.closed.set()
        self.watching.join(GRACE_TICKS * TICK_S)

    def explain(self, error: Exception) -> str | None:
        """The cause of a broken connection. Any other error is its own cause, which the other ranks are told."""
        if self.world.size == 1:
            return None
        broken = isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "/gloo/" in str(error))
        try:
            if not broken:
                kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
                self.store.compare_set("cause", "", scrub(f"{self._named([self.world.rank])} failed: {kind}{error}"))
                return None
            if not (cause := self._known_cause() or self._roll_call()):
                return None
            return self._settle(cause)
        except dist.DistError:
            return self._recorded(self._store_is_lost()) if broken else None

    def _watch(self) -> None:
        neighbour = (self.world.rank + 1) % self.world.size
        pulse, stretch = None, phase.current
        silent = stuck = warned = 0
        with suppress(dist.DistError):  # Left to `_watch_the_store`.
            while not self.closed.wait(TICK_S):
                self._beat()
                before, pulse = pulse, self._pulses([neighbour])[0]
                silent = silent + 1 if pulse == before else 0
                stuck, stretch = stuck + 1 if phase.current is stretch else 0, phase.current
                # A rank that is finishing may have a checkpoint to see out.
                warned += stretch.slow != phase.FINISHING and self._known_cause() is not None
                self.ticks_without_store = 0
                if self._being_debugged():
                    silent = stuck = warned = 0
                limit = self.job.slow_timeout_s if stretch.slow else self.job.timeout_s + stretch.expected_s
                if silent * TICK_S >= self.job.timeout_s or stuck * TICK_S >= limit or warned > GRACE_TICKS:
                    cause = self._known_cause() or self._roll_call() or self._hang(stretch, stuck)
                    # During the roll call, a rank may have reached a breakpoint or made progress.
                    if self._being_debugged():
                        silent = stuck = warned = 0
                    elif phase.current is stretch or silent:
                        self._end(self._settle(cause))

    def _watch_the_store(self) -> None:
        """A call to the store does not return while the link to it is cut."""
        while not self.closed.wait(TICK_S):
            self.ticks_without_store = 0 if _stopped_in_debugger() else self.ticks_without_store + 1
            if (self.ticks_without_store - ROLL_CALL_TICKS) * TICK_S > self.job.timeout_s:
                self._end(self._recorded(self._store_is_lost()))

    def _beat(self) -> None:
        pulse = Pulse(socket.gethostname(), _place(self.main_thread), time.time())
        self.store.set(str(self.world.rank), msgspec.json.encode(pulse).decode())
        if _stopped_in_debugger():
            self.store.add("debugger ticks", 1)  # Not a flag, which a rank that is killed would leave set.

    def _being_debugged(self) -> bool:
        """Whether any rank has been stopped in a debugger since the last call."""
        before, self.debugger_ticks = self.debugger_ticks, self.store.add("debugger ticks", 0)
        return self.debugger_ticks != before

    def _pulses(self, ranks: list[int]) -> list[Pulse]:
        return [msgspec.json.decode(each, type=Pulse) for each in self.store.multi_get(list(map(str, ranks)))]

    def _known_cause(self) -> str | None:
        return self.store.get("cause").decode() if self.store.check(["cause"]) else None

    def _roll_call(self) -> str | None:
        everyone = list(range(self.world.size))
        before = self._pulses(everyone)
        for _ in range(ROLL_CALL_TICKS):
            time.sleep(TICK_S)
            self._beat()
            self.ticks_without_store = 0
        if silent := [rank for rank, pulse in enumerate(self._pulses(everyone)) if pulse == before[rank]]:
            return (
                f"{self._named(silent)} gave no sign of life: killed (for lack of memory?), frozen or cut off. "
                "The same command resumes from the last checkpoint. A rank may be silent for job.timeout_s."
            )
        return None

    def _hang(self, stretch: phase.Stretch, ticks: int) -> str:
        """The ranks by where they are. Those at fault are likely to be the few that wait for nobody."""
        ranks = defaultdict(list)
        for rank, pulse in enumerate(self._pulses(list(range(self.world.size)))):
            ranks[pulse.place].append(rank)
        places = sorted(ranks, key=lambda place: (place.startswith(IN_A_COLLECTIVE), len(ranks[place])))
        key = "job.slow_timeout_s" if stretch.slow else "job.timeout_s"
        return (
            f"The job hung for {ticks * TICK_S:.0f} s while {stretch.slow or 'taking a step'}. "
            + "".join(f"{self._named(ranks[place])}: {place}. " for place in places[:4])
            + f"The same command resumes from the last checkpoint. If it was only slow, raise {key}."
        )

    def _store_is_lost(self) -> str:
        return (
            f"Rank {self.world.rank} on {socket.gethostname()} lost contact with the job's first node, which has died "
            "or is cut off. The same command resumes from the last checkpoint."
        )

    def _named(self, ranks: list[int]) -> str:
        names = [f"{rank} on {pulse.host}" for rank, pulse in zip(ranks, self._pulses(ranks[:4]), strict=False)]
        return f"Rank{'s' * (len(ranks) > 1)} {', '.join(names)}" + f" and {len(ranks) - 4} more" * (len(ranks) > 4)

    def _settle(self, cause: str) -> str:
        """The job's first cause, which may be this one."""
        first = self.store.compare_set("cause", "", cause).decode()
        if self.store.add("recorders", 1) == 1 or self.world.is_rank_zero:
            self._recorded(first)
        time.sleep(2 * TICK_S)  # For the others to read it, before the launcher or the store goes.
        return first

    def _recorded(self, cause: str) -> str:
        # On a thread, since the filesystem may be what hangs.
        recording = threading.Thread(target=self.record, args=(cause,), daemon=True)
        recording.start()
        recording.join(GRACE_TICKS * TICK_S)
        return cause

    def _end(self, cause: str) -> NoReturn:
        with suppress(OSError):
            if not _place(self.main_thread).startswith(IN_A_COLLECTIVE):
                faulthandler.dump_traceback(2)
        _exit_with(cause)


def _start_thread(target: Callable[[], None], name: str) -> threading.Thread:
    """At a breakpoint, debugpy suspends every thread without these marks, and the rank would seem dead."""
    thread = threading.Thread(target=target, name=name, daemon=True)
    vars(thread).update(pydev_do_not_trace=True, is_pydev_daemon_thread=True)
    thread.start()
    return thread


def _stopped_in_debugger() -> bool:
    """Any thread counts, since the main one may be waiting for it."""
    return any(
        (frame.f_code.co_filename.rpartition(os.sep)[2], frame.f_code.co_name) in DEBUGGER_WAITS
        for innermost in sys._current_frames().values()
        for frame, _ in traceback.walk_stack(innermost)
    )


def _exit_with(cause: str) -> NoReturn:
    """The main thread cannot be reached, so nothing is unwound."""
    with suppress(OSError):
        os.write(2, f"error: {cause}\n".encode(errors="backslashreplace"))
    os._exit(1)


def _place(thread: int) -> str:
    """The innermost line, and llmtrain's own innermost."""
    frames = [
        (Path(frame.f_code.co_filename), line, frame.f_code.co_name)
        for frame, line in traceback.walk_stack(sys._current_frames()[thread])
    ]
    ours = next((each for each in frames if each[0].is_relative_to(PACKAGE) and each[0].stem != "world"), frames[0])
    lines = [f"in {function} ({file.name}:{line})" for file, line, function in dict.fromkeys([frames[0], ours])]
    return f"{IN_A_COLLECTIVE} {lines[-1]}" if "distributed" in frames[0][0].parts else ", ".join(lines)
