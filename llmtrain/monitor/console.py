"""The log and the progress line."""

import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TextIO

from rich.console import Console
from rich.live import Live
from rich.text import Text

from llmtrain.storage.redaction import scrub

log = logging.getLogger("llmtrain")


class LastingConsole(Console):
    """Goes quiet when its terminal or pipe is closed, so that the run can still save."""

    def _check_buffer(self) -> None:
        try:
            super()._check_buffer()
        except OSError:
            self.on_broken_pipe()

    def on_broken_pipe(self) -> None:
        self.quiet = True


console = LastingConsole(stderr=True, soft_wrap=True)  # Standard output is kept for results.

SECONDS_BETWEEN_LINES = 5
SECONDS_PER_YEAR = 365 * 86400
CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Text that a terminal will show, not obey."""
    return CONTROL_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", text)


def duration(seconds: float) -> str:
    years = seconds / SECONDS_PER_YEAR  # A timedelta cannot hold that of a run with no real end.
    return f"{years:,.0f} years" if years > 2 else str(timedelta(seconds=round(seconds)))


class ScrubbedStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(scrub(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def scrub_stderr() -> None:
    """Hide secrets in tracebacks, warnings and other libraries' logs. It stays for the traceback at exit."""
    if sys.stderr is not None and not isinstance(sys.stderr, ScrubbedStream):
        sys.stderr = ScrubbedStream(sys.stderr)


class ScrubbingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return scrub(super().format(record))


class ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = printable(scrub(record.getMessage()))
        console.print(Text(f"warning: {message}", "yellow") if record.levelno >= logging.WARNING else Text(message))


class LastingFileHandler(logging.FileHandler):
    """Says nothing of a full disk, which would bury the run's own message under a traceback for every line."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)

    def close(self) -> None:
        with suppress(OSError):
            super().close()


@contextmanager
def _handled_by(handler: logging.Handler) -> Iterator[None]:
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        handler.close()


@contextmanager
def show_log() -> Iterator[None]:
    """Show everything from rank 0, and warnings from the others."""
    log.setLevel(logging.DEBUG)
    handler = ConsoleHandler(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.WARNING)
    with _handled_by(handler):
        yield


@contextmanager
def keep_log(path: Path, may_write: Callable[[], bool] = lambda: True) -> Iterator[None]:
    log.setLevel(logging.DEBUG)
    handler = LastingFileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(ScrubbingFormatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    handler.addFilter(lambda _: may_write())
    with _handled_by(handler):
        try:
            yield
        except Exception as error:
            log.debug("Failed: %s", error, exc_info=True)
            raise


class Progress:
    """One line that is redrawn on a terminal, and printed every few seconds elsewhere."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.first: tuple[float, int] | None = None  # The time and the step of the first line, which ends compiling.
        self.live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)
        self.printed = -float("inf")

    def show(self, metrics: dict[str, float]) -> None:
        line = self._line(metrics)
        lasting = "val/loss" in metrics
        if console.is_interactive:
            self.live.start()
            self.live.update(Text(line, no_wrap=True), refresh=True)
        else:
            lasting |= time.monotonic() - self.printed >= SECONDS_BETWEEN_LINES
        if lasting:
            self.printed = time.monotonic()
        log.log(logging.INFO if lasting else logging.DEBUG, line)

    def close(self) -> None:
        self.live.stop()

    def _line(self, metrics: dict[str, float]) -> str:
        step = int(metrics["step"])
        if "train/loss" not in metrics:  # The evaluation before the first step.
            return f"step {step}/{self.steps}  val {metrics['val/loss']:.3f}"
        parts = [f"step {step}/{self.steps}", f"loss {metrics['train/loss']:.3f}"]
        if "val/loss" in metrics:
            parts.append(f"val {metrics['val/loss']:.3f}")
        parts.append(f"{metrics['perf/tokens_per_s']:,.0f} tokens/s")
        if "perf/mfu" in metrics:
            parts.append(f"MFU {metrics['perf/mfu']:.0%}")
        began, first_step = self.first = self.first or (time.monotonic(), step)
        if first_step < step < self.steps:
            seconds = (time.monotonic() - began) / (step - first_step) * (self.steps - step)
            parts.append(f"{duration(seconds)} left")
        return "  ".join(parts)
