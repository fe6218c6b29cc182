"""End the job and report the cause when a rank is dead, unresponsive or stuck.

Every second (one tick), each rank writes a heartbeat to the `torch.distributed` store and reads only the next rank's
heartbeat, so the work per rank is constant. The first cause of failure that any rank finds is also written to the
store, and every rank exits with that message.

Timeouts count ticks instead of wall-clock time, so that suspending the entire job does not look like a hang. While any
rank is stopped in a debugger, all ranks keep their tick counts at zero.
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
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import msgspec
import torch.distributed as dist

from llmtrain.config.launching import JobConfig
from llmtrain.errors import UserError
from llmtrain.runtime import phase
from llmtrain.runtime.background import in_background
from llmtrain.runtime.world import World
from llmtrain.storage.redaction import scrub

TICK_S = 1.0
CONFIRM_TICKS = 3  # How long to watch every rank's heartbeat before naming the silent ones.
GRACE_TICKS = 10  # After one rank fails, how long the others get to exit normally before the watchdog ends them.
JOIN_MARGIN_S = 300.0  # Extra time for ranks to join, since imports can be slow on some nodes.
PACKAGE = Path(__file__).resolve().parents[1]
IN_A_COLLECTIVE = "waiting for other ranks"
# The file and function where a thread waits at a breakpoint: in pdb and its subclasses, and in debugpy and PyCharm.
# `sys.gettrace` cannot detect a debugger, because coverage tools set it too.
DEBUGGER_FRAMES = {("pdb.py", "interaction"), ("pydevd.py", "do_wait_suspend")}


class Heartbeat(msgspec.Struct, frozen=True):
    host: str
    location: str  # The line of code that the main thread is at.
    time: float


@contextmanager
def watch_rendezvous(job: JobConfig) -> Iterator[None]:
    """Time out the rendezvous. There are no heartbeats until the ranks have joined, and NCCL can wait forever."""
    seconds = job.timeout_s + JOIN_MARGIN_S
    cause = (
        f"Rank {os.environ.get('RANK', 0)} on {socket.gethostname()} could not join the others in {seconds:.0f} s. "
        "A node may have failed to start, or be unreachable: check MASTER_ADDR, NCCL_SOCKET_IFNAME and "
        "GLOO_SOCKET_IFNAME. If it was only slow, raise job.timeout_s."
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
def watch_job(job: JobConfig, world: World, record: Callable[[str], None]) -> Iterator[None]:
    """Run a watchdog during the block. `record` logs the cause of a failure that the watchdog diagnoses."""
    phase.begin("setting up")
    watchdog = Watchdog(job, world, record)
    try:
        yield
        world.any(False)  # A barrier. Without it, a rank that finished early would look dead.
    except Exception as error:
        if cause := watchdog.explain(error):
            raise UserError(cause) from error
        raise
    finally:
        watchdog.close()
    world.any(False)  # A barrier. The store may live in rank 0's process, which must outlast every rank's watchdog.


class Watchdog:
    def __init__(self, job: JobConfig, world: World, record: Callable[[str], None]) -> None:
        self.job, self.world, self.record = job, world, record
        # Use a separate connection to the store, because the main thread may be blocking the original one.
        connection = world.store.clone() if world.store else dist.HashStore()  # type: ignore[attr-defined]
        self.store = dist.PrefixStore("watchdog", connection)
        self.main_thread = threading.get_ident()
        self.closed = threading.Event()
        self.ticks_without_store = 0
        self.debugger_ticks = 0  # The total ticks that all ranks have spent in a debugger, as last read from the store.
        self._beat()
        world.any(False)
        self.thread = _start_thread(self._watch, "watchdog")
        _start_thread(self._watch_store, "store watchdog")

    def close(self) -> None:
        self.closed.set()
        self.thread.join(GRACE_TICKS * TICK_S)

    def explain(self, error: Exception) -> str | None:
        """If `error` is a broken connection, return the underlying cause. Report any other error to the other ranks."""
        if self.world.size == 1:
            return None
        is_connection_error = isinstance(error, dist.DistError) or (
            isinstance(error, RuntimeError) and "/gloo/" in str(error)
        )
        try:
            if not is_connection_error:
                kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
                message = f"{self._describe_ranks([self.world.rank])} failed: {kind}{error}"
                self.store.compare_set("cause", "", scrub(message))
                return None
            if not (cause := self._known_cause() or self._find_silent_ranks()):
                return None
            return self._agree_on_cause(cause)
        except dist.DistError:
            return self._record_cause(self._describe_lost_store()) if is_connection_error else None

    def _watch(self) -> None:
        neighbour = (self.world.rank + 1) % self.world.size
        heartbeat, current_phase = None, phase.current
        silent_ticks = stuck_ticks = ticks_since_failure = 0
        with suppress(dist.DistError):  # `_watch_store` handles this.
            while not self.closed.wait(TICK_S):
                self._beat()
                previous_heartbeat, heartbeat = heartbeat, self._heartbeats([neighbour])[0]
                silent_ticks = silent_ticks + 1 if heartbeat == previous_heartbeat else 0
                previous_phase, current_phase = current_phase, phase.current
                stuck_ticks = stuck_ticks + 1 if current_phase is previous_phase else 0
                # A rank that is finishing may still need to complete a save.
                ticks_since_failure += current_phase.slow != phase.FINISHING and self._known_cause() is not None
                self.ticks_without_store = 0
                if self._being_debugged():
                    silent_ticks = stuck_ticks = ticks_since_failure = 0
                limit = self.job.slow_timeout_s if current_phase.slow else self.job.timeout_s + current_phase.expected_s
                if (
                    silent_ticks * TICK_S >= self.job.timeout_s
                    or stuck_ticks * TICK_S >= limit
                    or ticks_since_failure > GRACE_TICKS
                ):
                    cause = (
                        self._known_cause()
                        or self._find_silent_ranks()
                        or self._describe_hang(current_phase, stuck_ticks)
                    )
                    # While that check ran, a rank may have reached a breakpoint or made progress.
                    if self._being_debugged():
                        silent_ticks = stuck_ticks = ticks_since_failure = 0
                    elif phase.current is current_phase or silent_ticks:
                        self._abort(self._agree_on_cause(cause))

    def _watch_store(self) -> None:
        """Abort if the store is unreachable. This has a separate thread, as store calls block on a dead network."""
        while not self.closed.wait(TICK_S):
            self.ticks_without_store = 0 if _stopped_in_debugger() else self.ticks_without_store + 1
            if (self.ticks_without_store - CONFIRM_TICKS) * TICK_S > self.job.timeout_s:
                self._abort(self._record_cause(self._describe_lost_store()))

    def _beat(self) -> None:
        heartbeat = Heartbeat(socket.gethostname(), _code_location(self.main_thread), time.time())
        self.store.set(str(self.world.rank), msgspec.json.encode(heartbeat).decode())
        if _stopped_in_debugger():
            self.store.add("debugger ticks", 1)  # A counter, since a killed rank would leave a flag set.

    def _being_debugged(self) -> bool:
        """Whether any rank has been stopped in a debugger since the last call."""
        before, self.debugger_ticks = self.debugger_ticks, self.store.add("debugger ticks", 0)
        return self.debugger_ticks != before

    def _heartbeats(self, ranks: list[int]) -> list[Heartbeat]:
        return [msgspec.json.decode(value, type=Heartbeat) for value in self.store.multi_get(list(map(str, ranks)))]

    def _known_cause(self) -> str | None:
        return self.store.get("cause").decode() if self.store.check(["cause"]) else None

    def _find_silent_ranks(self) -> str | None:
        """Describe the ranks whose heartbeats have stopped, if there are any."""
        all_ranks = list(range(self.world.size))
        before = self._heartbeats(all_ranks)
        for _ in range(CONFIRM_TICKS):
            time.sleep(TICK_S)
            self._beat()
            self.ticks_without_store = 0
        if silent := [rank for rank, heartbeat in enumerate(self._heartbeats(all_ranks)) if heartbeat == before[rank]]:
            return (
                f"{self._describe_ranks(silent)} stopped responding: killed (out of memory?), frozen or cut off. "
                "Rerun the command to resume from the last checkpoint. To wait longer, raise job.timeout_s."
            )
        return None

    def _describe_hang(self, current: phase.Phase, ticks: int) -> str:
        """Describe a hang, grouping the ranks by the line of code that they are at.

        Small groups that are not in a collective are listed first, because they are the likely cause.
        """
        ranks = defaultdict(list)
        for rank, heartbeat in enumerate(self._heartbeats(list(range(self.world.size)))):
            ranks[heartbeat.location].append(rank)
        locations = sorted(ranks, key=lambda location: (location.startswith(IN_A_COLLECTIVE), len(ranks[location])))
        key = "job.slow_timeout_s" if current.slow else "job.timeout_s"
        return (
            f"The job hung for {ticks * TICK_S:.0f} s while {current.slow or 'taking a step'}. "
            + "".join(f"{self._describe_ranks(ranks[location])}: {location}. " for location in locations[:4])
            + f"Rerun the command to resume from the last checkpoint. If it was only slow, raise {key}."
        )

    def _describe_lost_store(self) -> str:
        return (
            f"Rank {self.world.rank} on {socket.gethostname()} lost contact with the job's first node, which has died "
            "or is cut off. Rerun the command to resume from the last checkpoint."
        )

    def _describe_ranks(self, ranks: list[int]) -> str:
        names = [
            f"{rank} on {heartbeat.host}" for rank, heartbeat in zip(ranks, self._heartbeats(ranks[:4]), strict=False)
        ]
        return f"Rank{'s' * (len(ranks) > 1)} {', '.join(names)}" + f" and {len(ranks) - 4} more" * (len(ranks) > 4)

    def _agree_on_cause(self, cause: str) -> str:
        """Publish `cause` unless another rank has already published one. Return the first published cause."""
        first = self.store.compare_set("cause", "", cause).decode()
        if self.store.add("recorders", 1) == 1 or self.world.is_rank_zero:
            self._record_cause(first)
        time.sleep(2 * TICK_S)  # Let the other ranks read it before the launcher or the store exits.
        return first

    def _record_cause(self, cause: str) -> str:
        """Log the cause, and return it."""
        # Use a thread, because the filesystem may be what is hanging.
        wait([in_background(lambda: self.record(cause), "record failure")], GRACE_TICKS * TICK_S)
        return cause

    def _abort(self, cause: str) -> NoReturn:
        with suppress(OSError):
            if not _code_location(self.main_thread).startswith(IN_A_COLLECTIVE):
                faulthandler.dump_traceback(2)
        _exit_with(cause)


def _start_thread(target: Callable[[], None], name: str) -> threading.Thread:
    """Start a daemon thread that debugpy does not suspend at a breakpoint, so that the rank does not look dead."""
    thread = threading.Thread(target=target, name=name, daemon=True)
    vars(thread).update(pydev_do_not_trace=True, is_pydev_daemon_thread=True)
    thread.start()
    return thread


def _stopped_in_debugger() -> bool:
    """Whether any thread is stopped in a debugger. The main thread may only be waiting for the stopped thread."""
    return any(
        (frame.f_code.co_filename.rpartition(os.sep)[2], frame.f_code.co_name) in DEBUGGER_FRAMES
        for innermost in sys._current_frames().values()
        for frame, _ in traceback.walk_stack(innermost)
    )


def _exit_with(cause: str) -> NoReturn:
    """Exit at once with no clean-up, because the main thread may be stuck."""
    with suppress(OSError):
        os.write(2, f"error: {cause}\n".encode(errors="backslashreplace"))
    os._exit(1)


def _code_location(thread: int) -> str:
    """Describe where a thread is: its innermost stack frame, and its innermost frame in llmtrain."""
    frames = [
        (Path(frame.f_code.co_filename), line, frame.f_code.co_name)
        for frame, line in traceback.walk_stack(sys._current_frames()[thread])
    ]
    llmtrain_frame = next(
        (entry for entry in frames if entry[0].is_relative_to(PACKAGE) and entry[0].stem != "world"), frames[0]
    )
    lines = [
        f"in {function} ({file.name}:{line})" for file, line, function in dict.fromkeys([frames[0], llmtrain_frame])
    ]
    return f"{IN_A_COLLECTIVE} {lines[-1]}" if "distributed" in frames[0][0].parts else ", ".join(lines)
