"""End the job and report the cause when a rank is dead, unresponsive or stuck.

Every second, each rank writes a heartbeat to the store and reads only its neighbour's, so the work per rank is
constant. The first cause of failure that any rank finds is written to the store too, and every rank exits with it.
Time is counted in ticks instead of read from a clock, so that suspending the entire job does not count as a hang.
While any rank is stopped in a debugger, all ranks keep their counts at zero.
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
GRACE_TICKS = 10  # How long a rank has to exit by its own exception after another has failed.
JOIN_MARGIN_S = 300.0  # Extra time for ranks to join, since imports can be slow on some nodes.
PACKAGE = Path(__file__).resolve().parents[1]
IN_A_COLLECTIVE = "waiting for other ranks"
# The file and function where a thread waits at a breakpoint: in pdb and its subclasses, and in debugpy and PyCharm.
# `sys.gettrace` cannot detect a debugger, because coverage tools set it too.
DEBUGGER_WAITS = {("pdb.py", "interaction"), ("pydevd.py", "do_wait_suspend")}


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
        world.any(False)  # A barrier, or a rank that finished early would look dead.
    except Exception as error:
        if cause := watchdog.explain(error):
            raise UserError(cause) from error
        raise
    finally:
        watchdog.close()
    world.any(False)  # A barrier, because the store may live in rank 0's process.


class Watchdog:
    def __init__(self, job: JobConfig, world: World, record: Callable[[str], None]) -> None:
        self.job, self.world, self.record = job, world, record
        # A separate connection, because the main thread may be blocked on its own.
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
        """Return the cause if `error` is a broken connection. Tell the other ranks about any other error."""
        if self.world.size == 1:
            return None
        broken = isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "/gloo/" in str(error))
        try:
            if not broken:
                kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
                message = f"{self._describe_ranks([self.world.rank])} failed: {kind}{error}"
                self.store.compare_set("cause", "", scrub(message))
                return None
            if not (cause := self._known_cause() or self._find_silent_ranks()):
                return None
            return self._agree_on_cause(cause)
        except dist.DistError:
            return self._recorded(self._describe_lost_store()) if broken else None

    def _watch(self) -> None:
        neighbour = (self.world.rank + 1) % self.world.size
        heartbeat, current = None, phase.current
        silent = stuck = since_failure = 0  # Counts of ticks.
        with suppress(dist.DistError):  # `_watch_the_store` handles this.
            while not self.closed.wait(TICK_S):
                self._beat()
                before, heartbeat = heartbeat, self._heartbeats([neighbour])[0]
                silent = silent + 1 if heartbeat == before else 0
                previous, current = current, phase.current
                stuck = stuck + 1 if current is previous else 0
                # A rank that is finishing may still need to complete a save.
                since_failure += current.slow != phase.FINISHING and self._known_cause() is not None
                self.ticks_without_store = 0
                if self._being_debugged():
                    silent = stuck = since_failure = 0
                limit = self.job.slow_timeout_s if current.slow else self.job.timeout_s + current.expected_s
                if silent * TICK_S >= self.job.timeout_s or stuck * TICK_S >= limit or since_failure > GRACE_TICKS:
                    cause = self._known_cause() or self._find_silent_ranks() or self._describe_hang(current, stuck)
                    # While that check ran, a rank may have reached a breakpoint or made progress.
                    if self._being_debugged():
                        silent = stuck = since_failure = 0
                    elif phase.current is current or silent:
                        self._end(self._agree_on_cause(cause))

    def _watch_the_store(self) -> None:
        """A second thread is needed, because calls to the store block while the network is down."""
        while not self.closed.wait(TICK_S):
            self.ticks_without_store = 0 if _stopped_in_debugger() else self.ticks_without_store + 1
            if (self.ticks_without_store - CONFIRM_TICKS) * TICK_S > self.job.timeout_s:
                self._end(self._recorded(self._describe_lost_store()))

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
        return [msgspec.json.decode(each, type=Heartbeat) for each in self.store.multi_get(list(map(str, ranks)))]

    def _known_cause(self) -> str | None:
        return self.store.get("cause").decode() if self.store.check(["cause"]) else None

    def _find_silent_ranks(self) -> str | None:
        """Describe the ranks whose heartbeats have stopped, if there are any."""
        everyone = list(range(self.world.size))
        before = self._heartbeats(everyone)
        for _ in range(CONFIRM_TICKS):
            time.sleep(TICK_S)
            self._beat()
            self.ticks_without_store = 0
        if silent := [rank for rank, heartbeat in enumerate(self._heartbeats(everyone)) if heartbeat == before[rank]]:
            return (
                f"{self._describe_ranks(silent)} stopped responding: killed (out of memory?), frozen or cut off. "
                "Rerun the command to resume from the last checkpoint. To wait longer, raise job.timeout_s."
            )
        return None

    def _describe_hang(self, current: phase.Phase, ticks: int) -> str:
        """Group the ranks by line of code. Small groups that are not in a collective come first, as likely causes."""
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
        """Publish `cause` unless another rank already has published one. Return whichever came first."""
        first = self.store.compare_set("cause", "", cause).decode()
        if self.store.add("recorders", 1) == 1 or self.world.is_rank_zero:
            self._recorded(first)
        time.sleep(2 * TICK_S)  # Let the other ranks read it before the launcher or the store exits.
        return first

    def _recorded(self, cause: str) -> str:
        """Log the cause, and return it."""
        # Use a thread, because the filesystem may be what is hanging.
        wait([in_background(lambda: self.record(cause), "record failure")], GRACE_TICKS * TICK_S)
        return cause

    def _end(self, cause: str) -> NoReturn:
        with suppress(OSError):
            if not _code_location(self.main_thread).startswith(IN_A_COLLECTIVE):
                faulthandler.dump_traceback(2)
        _exit_with(cause)


def _start_thread(target: Callable[[], None], name: str) -> threading.Thread:
    """Without these attributes, debugpy would suspend the thread at a breakpoint, and the rank would look dead."""
    thread = threading.Thread(target=target, name=name, daemon=True)
    vars(thread).update(pydev_do_not_trace=True, is_pydev_daemon_thread=True)
    thread.start()
    return thread


def _stopped_in_debugger() -> bool:
    """Check every thread, since the main thread may be waiting for the one that is stopped."""
    return any(
        (frame.f_code.co_filename.rpartition(os.sep)[2], frame.f_code.co_name) in DEBUGGER_WAITS
        for innermost in sys._current_frames().values()
        for frame, _ in traceback.walk_stack(innermost)
    )


def _exit_with(cause: str) -> NoReturn:
    """Exit at once with no clean-up, because the main thread may be stuck."""
    with suppress(OSError):
        os.write(2, f"error: {cause}\n".encode(errors="backslashreplace"))
    os._exit(1)


def _code_location(thread: int) -> str:
    """The thread's innermost stack frame, and its innermost frame in llmtrain."""
    frames = [
        (Path(frame.f_code.co_filename), line, frame.f_code.co_name)
        for frame, line in traceback.walk_stack(sys._current_frames()[thread])
    ]
    ours = next((each for each in frames if each[0].is_relative_to(PACKAGE) and each[0].stem != "world"), frames[0])
    lines = [f"in {function} ({file.name}:{line})" for file, line, function in dict.fromkeys([frames[0], ours])]
    return f"{IN_A_COLLECTIVE} {lines[-1]}" if "distributed" in frames[0][0].parts else ", ".join(lines)
