"""Logging to the console and to `train.log`, and the progress line."""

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


class FailSafeConsole(Console):
    """A console that discards output once its terminal or pipe is closed, so that the run can still save."""

    def _check_buffer(self) -> None:
        try:
            super()._check_buffer()
        except OSError:
            self.on_broken_pipe()

    def on_broken_pipe(self) -> None:
        self.quiet = True


console = FailSafeConsole(stderr=True, soft_wrap=True)  # Standard output is kept for results.

SECONDS_BETWEEN_LINES = 5
SECONDS_PER_YEAR = 365 * 86400
CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Replace control characters, so that model output cannot send escape sequences to the terminal."""
    return CONTROL_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", text)


def duration(seconds: float) -> str:
    years = seconds / SECONDS_PER_YEAR  # An effectively endless run would overflow a timedelta.
    return f"{years:,.0f} years" if years > 2 else str(timedelta(seconds=round(seconds)))


class ScrubbedStream:
    """A text stream that redacts the credentials in URLs."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(scrub(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def scrub_stderr() -> None:
    """Redact URLs in tracebacks, warnings and libraries' logs. This is never undone, so it covers errors at exit."""
    if sys.stderr is not None and not isinstance(sys.stderr, ScrubbedStream):
        sys.stderr = ScrubbedStream(sys.stderr)


class ScrubbingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return scrub(super().format(record))


class ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = printable(scrub(record.getMessage()))
        console.print(Text(f"warning: {message}", "yellow") if record.levelno >= logging.WARNING else Text(message))


class FailSafeFileHandler(logging.FileHandler):
    """A file handler that ignores I/O errors. On a full disk, each log line would otherwise print a traceback."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)

    def close(self) -> None:
        with suppress(OSError):
            super().close()


@contextmanager
def _using_handler(handler: logging.Handler) -> Iterator[None]:
    log.setLevel(logging.DEBUG)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        handler.close()


@contextmanager
def log_to_console() -> Iterator[None]:
    """Log to the console: information from rank 0, and only warnings from the other ranks."""
    handler = ConsoleHandler(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.WARNING)
    with _using_handler(handler):
        yield


@contextmanager
def log_to_file(path: Path, may_write: Callable[[], bool] = lambda: True) -> Iterator[None]:
    """Log everything to a file, including the traceback of an error."""
    handler = FailSafeFileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(ScrubbingFormatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    handler.addFilter(lambda _: may_write())
    with _using_handler(handler):
        try:
            yield
        except Exception as error:
            log.debug("Failed: %s", error, exc_info=True)
            raise


class ProgressLine:
    """The progress line. It is redrawn in place on a terminal, and otherwise printed every few seconds."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.eta_start: tuple[float, int] | None = None  # The time and step of the first line, after compilation.
        self.live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)
        self.last_print_time = -float("inf")

    def show(self, metrics: dict[str, float]) -> None:
        line = self._line(metrics)
        keep_line = "val/loss" in metrics
        if console.is_interactive:
            self.live.start()
            self.live.update(Text(line, no_wrap=True), refresh=True)
        else:
            keep_line |= time.monotonic() - self.last_print_time >= SECONDS_BETWEEN_LINES
        if keep_line and metrics["step"] > 0:
            self.last_print_time = time.monotonic()
        log.log(logging.INFO if keep_line else logging.DEBUG, line)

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
        self.eta_start = self.eta_start or (time.monotonic(), step)
        start_time, first_step = self.eta_start
        if first_step < step < self.steps:
            seconds = (time.monotonic() - start_time) / (step - first_step) * (self.steps - step)
            parts.append(f"{duration(seconds)} left")
        return "  ".join(parts)
