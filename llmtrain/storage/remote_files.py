"""Files behind a URL, through fsspec, with passing failures retried."""

import io
import logging
import re
import threading
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import IO, Any, TypeVar, cast

from llmtrain.errors import UserError
from llmtrain.storage.redaction import has_secrets, is_redacted, redacted, scrub

ATTEMPTS = 10  # About two minutes in all.
FIRST_WAIT_S = 0.5
LONGEST_WAIT_S = 30.0
SILENCE_S = 30.0
PARALLEL_REQUESTS = 16
PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
VERSION_KEYS = ("blob_id", "ETag", "etag", "Last-Modified", "mtime", "created")

Item = TypeVar("Item")
Result = TypeVar("Result")


class UnreachableError(UserError):
    """The server did not answer, or went on failing."""


class RefusedError(UserError):
    """The server answered that the file is missing or forbidden."""


class NoRangesError(UserError):
    """The server sends only whole files."""


def is_url(path: str) -> bool:
    return "://" in path and re.match(r"[A-Za-z][\w+]+://", path) is not None


def is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def is_pinned(url: str) -> bool:
    """Whether it names a commit on the Hub, so that the file cannot change."""
    return re.match(r"hf://datasets/[^@]+@[0-9a-f]{40}/", url) is not None


def shown(location: str) -> str:
    """A URL fit for a log: without its password, or its query, where a secret can go by any name."""
    address: str = redacted(location)
    return address.partition("?")[0] if is_web(address) else address


def filesystem(url: str) -> Any:
    import fsspec

    if is_redacted(url):
        raise UserError(
            f"{redacted(url)} has hidden values, as in a run's config or its remote copy. "
            "Give the complete URL on the command line."
        )
    protocol = url.split("://")[0]
    try:
        if not is_web(url):
            return fsspec.filesystem(protocol)
        from aiohttp import ClientTimeout

        timeout = ClientTimeout(sock_connect=SILENCE_S, sock_read=SILENCE_S)
        # Ranges count stored bytes, so the server must not compress them on the way.
        client = {"timeout": timeout, "trust_env": True, "headers": {"Accept-Encoding": "identity"}}
        return fsspec.filesystem(protocol, client_kwargs=client)
    except (ImportError, ValueError) as error:
        fix = f"Run `pip install {PACKAGES[protocol]}`." if protocol in PACKAGES else "Check the URL."
        raise UserError(f"cannot open {shown(url)}: {error}. {fix}") from error


def retried(url: str, action: Callable[[], Result], attempts: int | None = None) -> Result:
    import stamina

    logging.getLogger("stamina").setLevel(logging.ERROR)
    with_retries = stamina.retry(
        on=_may_pass, attempts=attempts or ATTEMPTS, timeout=None,
        wait_initial=FIRST_WAIT_S, wait_max=LONGEST_WAIT_S, wait_jitter=FIRST_WAIT_S,
    )  # fmt: skip
    try:
        return with_retries(lambda: action())()
    except UserError:
        raise
    except Exception as error:  # Each store's client has errors of its own.
        cause = _cause(error)
        reason = f"HTTP {_status(cause)}" if _status(cause) else f"{type(cause).__name__}: {cause}"
        # A traceback quotes the URL, and `scrub` takes a space or a quote in it for its end.
        shown_cause = None if has_secrets(url) and re.search(r'[\s"]', url) else error
        reason = scrub(reason.replace(url, shown(url)))
        if _may_pass(error):
            raise UnreachableError(f"cannot reach {shown(url)} ({reason}). Run again when it is back.") from shown_cause
        raise RefusedError(
            f"cannot read {shown(url)} ({reason}). Check the address and your credentials."
        ) from shown_cause


def in_parallel(action: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """On daemon threads. An executor's are joined at exit, which a silent server would hold up for minutes."""
    results = [Future[Result]() for _ in items]
    jobs = iter(list(zip(items, results, strict=True)))

    def work() -> None:
        for item, result in jobs:
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(action(item))
                except BaseException as error:
                    result.set_exception(error)

    for _ in items[:PARALLEL_REQUESTS]:
        threading.Thread(target=work, name="request", daemon=True).start()
    try:
        return [result.result() for result in results]
    finally:
        for result in results:
            result.cancel()


def _cause(error: BaseException) -> BaseException:
    # fsspec reports every failed look-up of a web address as a missing file.
    return error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error


def _status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore's
        return cast(int | None, response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
    return getattr(error, "status", None) or getattr(response, "status_code", None)


def _may_pass(error: BaseException) -> bool:
    cause = _cause(error)
    if status := _status(cause):
        return status >= 500 or status in (408, 429)
    final = UserError | FileNotFoundError | PermissionError | NotADirectoryError | FileExistsError | ValueError
    return isinstance(cause, Exception) and not isinstance(cause, final)


def stamp_of(info: dict[str, Any]) -> str:
    version = next((info[key] for key in VERSION_KEYS if info.get(key)), "")
    # A store may give a time as a number in a listing, and as a date for one file.
    return str(version.timestamp() if isinstance(version, datetime) else version)


def has_changed(url: str, size: int, stamp: str) -> bool:
    """Whether the server now gives another size or version."""
    if is_pinned(url):
        return False
    store = filesystem(url)
    store.invalidate_cache(url)
    now = retried(url, lambda: store.info(url))
    resized = size >= 0 and now["size"] not in (size, None)
    return resized or (bool(stamp) and stamp_of(now) not in (stamp, ""))


def open_url(url: str, size: int, request_bytes: int, download: Callable[[], Path] | None = None) -> IO[bytes]:
    """If the server turns out to send only whole files, reading goes on in the copy that `download` makes."""
    return io.BufferedReader(_Ranges(url, size, download), request_bytes)


def sends_ranges(url: str, size: int) -> bool:
    try:
        if is_web(url) and size > 1:
            with open_url(url, size, 1) as file:
                file.seek(size - 1)
                file.read(1)
    except NoRangesError:
        return False
    return True


class _Ranges(io.RawIOBase):
    """Each read is a request of its own, so that a failure repeats only that read, even beneath a decompressor."""

    def __init__(self, url: str, size: int, download: Callable[[], Path] | None) -> None:
        self.url, self.size, self.offset = url, size, 0
        self._download = download
        self._copy: IO[bytes] | None = None

    def close(self) -> None:
        if self._copy:
            self._copy.close()
        super().close()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.offset = offset + (0, self.offset, self.size)[whence]
        return self.offset

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self.size - self.offset))
        if count:
            buffer[:count] = self._read(count)
            self.offset += count
        return count

    def _read(self, count: int) -> bytes:
        if self._copy is None:
            try:
                return retried(self.url, lambda: self._fetch(count))
            except NoRangesError:
                if self._download is None:
                    raise
                self._copy = self._download().open("rb")
        self._copy.seek(self.offset)
        return self._copy.read(count)

    def _fetch(self, count: int) -> bytes:
        with filesystem(self.url).open(self.url, cache_type="none", size=self.size) as file:
            file.seek(self.offset)
            try:
                content: bytes = file.read(count)
            except ValueError as error:
                raise NoRangesError(
                    f"the server of {shown(self.url)} cannot send parts of files. Download it."
                ) from error
        if len(content) < count:
            raise ConnectionError(f"got {len(content)} bytes of {count}")
        return content[:count]


def download(url: str, size: int, stamp: str, target: Path) -> bool:
    """Copy a whole file in one request, which any server can answer. False if it is no longer that version."""
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")

    def copy() -> bool:
        partial.touch(0o600)  # The store may show it to fewer people than this folder does.
        filesystem(url).get_file(url, str(partial))
        if has_changed(url, size, stamp):
            return False
        if size >= 0 and partial.stat().st_size != size:
            raise ConnectionError(f"got {partial.stat().st_size} bytes of {size}")
        return True

    try:
        if current := retried(url, copy):
            partial.replace(target)
        return current
    finally:
        with suppress(OSError):
            partial.unlink()
