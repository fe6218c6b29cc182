"""Open, read and download files by URL. All use of fsspec starts here, and transient failures are retried."""

import io
import re
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import IO, Any, TypeVar, cast

from llmtrain.errors import UserError
from llmtrain.storage.redaction import has_secrets, is_redacted, redacted, scrub
from llmtrain.storage.retry import retry

ATTEMPTS = 10  # About two minutes in total.
TIMEOUT_S = 30.0  # The timeout for connecting, and for each read.
PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
VERSION_KEYS = ("blob_id", "ETag", "etag", "Last-Modified", "mtime", "created")

Result = TypeVar("Result")


class UnreachableError(UserError):
    """The server did not answer, or kept failing."""

    ADVICE = " Run again once the server is reachable."


def without_advice(error: Exception) -> str:
    """The error's message for a warning, when the run continues and so need not be started again."""
    return str(error).removesuffix(UnreachableError.ADVICE)


class RefusedError(UserError):
    """The server answered that the file is missing or forbidden."""


class NoRangesError(UserError):
    """The server does not support range requests."""


def is_url(path: str) -> bool:
    return "://" in path and re.match(r"[A-Za-z][\w+]+://", path) is not None


def is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def is_pinned(url: str) -> bool:
    """Whether the URL names a commit on the Hugging Face Hub, so that the file cannot change."""
    return re.match(r"hf://datasets/[^@]+@[0-9a-f]{40}/", url) is not None


def display_url(location: str) -> str:
    """The URL without its password and query, which is safe to log."""
    address: str = redacted(location)
    return address.partition("?")[0] if is_web(address) else address


def filesystem(url: str) -> Any:
    """The fsspec filesystem that serves `url`."""
    import fsspec

    if is_redacted(url):
        raise UserError(
            f"{redacted(url)} is redacted, as URLs are in a run's config and on its remote. "
            "Give the complete URL on the command line."
        )
    protocol = url.partition("://")[0] if is_url(url) else "file"
    try:
        backend = fsspec.get_filesystem_class(protocol)
        if not is_web(url):  # `fsspec.url_to_fs` is avoided because it would split a file name at `::`.
            return backend(**backend._get_kwargs_from_urls(url))
        from aiohttp import ClientTimeout

        timeout = ClientTimeout(sock_connect=TIMEOUT_S, sock_read=TIMEOUT_S)
        # Byte ranges refer to the stored file, so the server must not compress it in transit.
        return backend(
            client_kwargs={"timeout": timeout, "trust_env": True, "headers": {"Accept-Encoding": "identity"}}
        )
    except (ImportError, ValueError) as error:
        fix = f"Run `pip install {PACKAGES[protocol]}`." if protocol in PACKAGES else "Check the URL."
        raise UserError(f"cannot open {display_url(url)}: {error}. {fix}") from error


def retry_request(url: str, action: Callable[[], Result], attempts: int | None = None, verb: str = "read") -> Result:
    """Make a request for `url`, with retries. If it fails, raise an `UnreachableError` or a `RefusedError`."""
    try:
        return retry(action, _is_transient, attempts or ATTEMPTS)
    except UserError:
        raise
    except Exception as error:  # Each storage client has its own exception types.
        cause = _cause(error)
        reason = f"HTTP {_status(cause)}" if _status(cause) else f"{type(cause).__name__}: {cause}"
        # A traceback would print the URL in the original error, and `scrub` cannot redact the part after a space or a
        # quote. If such a URL has secrets, do not chain the original error.
        safe_cause = None if has_secrets(url) and re.search(r'[\s"]', url) else error
        reason = scrub(reason.replace(url, display_url(url)))
        if _is_transient(error):
            raise UnreachableError(
                f"cannot reach {display_url(url)} ({reason}).{UnreachableError.ADVICE}"
            ) from safe_cause
        raise RefusedError(
            f"cannot {verb} {display_url(url)} ({reason}). Check the address and your credentials."
        ) from safe_cause


def _cause(error: BaseException) -> BaseException:
    # fsspec reports every failed HTTP look-up as a missing file.
    return error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error


def _status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore stores the response as a dict.
        return cast(int | None, response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
    return getattr(error, "status", None) or getattr(response, "status_code", None)


def _is_transient(error: BaseException) -> bool:
    cause = _cause(error)
    if status := _status(cause):
        return status >= 500 or status in (408, 429)
    fatal = UserError | FileNotFoundError | PermissionError | NotADirectoryError | FileExistsError | ValueError
    return isinstance(cause, Exception) and not isinstance(cause, fatal)


def version_of(info: dict[str, Any]) -> str:
    """The file's version, such as its ETag or modification time, from fsspec's `info`. Empty if there is none."""
    version = next((info[key] for key in VERSION_KEYS if info.get(key)), "")
    # The same store may give a time as a number in a listing, and as a date for a single file.
    return str(version.timestamp() if isinstance(version, datetime) else version)


def has_changed(url: str, size: int, stamp: str) -> bool:
    """Whether the server now reports a different size or version for the file."""
    if is_pinned(url):
        return False
    store = filesystem(url)
    store.invalidate_cache(url)
    info = retry_request(url, lambda: store.info(url))
    resized = size >= 0 and info["size"] not in (size, None)
    return resized or (bool(stamp) and version_of(info) not in (stamp, ""))


def open_url(url: str, size: int, request_bytes: int, download: Callable[[], Path] | None = None) -> IO[bytes]:
    """Open a file for range requests. If the server does not support them, read the copy that `download` makes."""
    return io.BufferedReader(_RangeReader(url, size, download), request_bytes)


def supports_ranges(url: str, size: int) -> bool:
    try:
        if is_web(url) and size > 1:
            with open_url(url, size, 1) as file:
                file.seek(size - 1)
                file.read(1)
    except NoRangesError:
        return False
    return True


class _RangeReader(io.RawIOBase):
    """A file read through range requests.

    Each read is retried separately, so a failure does not restart a decompressor.
    """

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
                return retry_request(self.url, lambda: self._fetch(count))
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
                    f"the server of {display_url(self.url)} does not support range requests. Download the file."
                ) from error
        if len(content) < count:
            raise ConnectionError(f"got {len(content)} bytes of {count}")
        return content[:count]


def download(url: str, size: int, stamp: str, target: Path) -> bool:
    """Download a file in one request, with no ranges. Return False if its size or version has changed."""
    temporary = target.with_name(f".{uuid.uuid4().hex}.partial")

    def copy() -> bool:
        temporary.touch(0o600)  # The file may be private at its source.
        filesystem(url).get_file(url, str(temporary))
        if has_changed(url, size, stamp):
            return False
        if size >= 0 and temporary.stat().st_size != size:
            raise ConnectionError(f"got {temporary.stat().st_size} bytes of {size}")
        return True

    try:
        if is_unchanged := retry_request(url, copy):
            temporary.replace(target)
        return is_unchanged
    finally:
        with suppress(OSError):
            temporary.unlink()
