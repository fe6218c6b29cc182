"""The stream of training rows. Their order depends on the corpus and seed, not on the world size or token cache."""

import logging
import time
from collections.abc import Callable, Generator
from concurrent.futures import wait
from functools import partial
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace

from llmtrain.config.data import DataConfig
from llmtrain.data.corpus.pin import Corpus
from llmtrain.data.files.failures import record_failures
from llmtrain.data.rows import Row
from llmtrain.data.sources.checksums import Checksummer
from llmtrain.data.stream.encoding import tokenizer_thread_pool
from llmtrain.data.stream.mixture import Mixture
from llmtrain.data.stream.position import SourcePosition, start_position
from llmtrain.data.stream.shard_loader import LoaderContext
from llmtrain.data.stream.shuffle_buffer import ShuffleBuffer, shuffle_buffers
from llmtrain.data.token_cache import TokenCache
from llmtrain.errors import UserError
from llmtrain.runtime.background import in_background
from llmtrain.storage.remote_files import UnreachableError
from llmtrain.tokenizer import Tokenizer

log = logging.getLogger(__name__)

CLOSE_TIMEOUT_S = 1.0
STOP_CHECK_S = 2.0  # How often a wait for data checks whether the run was asked to stop.


class Stream:
    """Mixes the rows of all training sources. Use it in a `with` block, which stops its background threads on exit."""

    def __init__(
        self,
        corpus: Corpus,
        tokenizer: Tokenizer,
        data: DataConfig,
        folder: Path,
        *,
        seed: int,
        rank: int,
        ranks: int,
        position: dict[str, Any] | None,
    ) -> None:
        self._position = start = start_position(position, corpus.shares, data.seq_len)
        self._folder = folder
        self._mixture = Mixture(start.shares, start.drawn)
        self._context = LoaderContext(tokenizer, TokenCache(data, folder, ranks), tokenizer_thread_pool(), rank, ranks)
        self._failure: BaseException | None = None
        self._reported_bad_rows: dict[str, float] = {}
        self._feeds = {}
        for name in self._mixture.drawn:
            open_buffers = partial(
                shuffle_buffers, corpus.train[name], self._context, corpus.held_out[name],
                seed=seed, seq_len=data.seq_len, source_count=len(corpus.held_out),
            )  # fmt: skip
            self._feeds[name] = _SourceFeed(open_buffers, start.sources[name], data.seq_len)
        self._buffers: dict[str, ShuffleBuffer] = {}  # The buffer that each source's position is in.
        self._checksummer = Checksummer([*corpus.train.values(), *corpus.val.values()], folder) if rank == 0 else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._context.stop.set()
        self._context.threads.shutdown(wait=False, cancel_futures=True)
        deadline = time.monotonic() + CLOSE_TIMEOUT_S
        for feed in self._feeds.values():
            feed.close(deadline)
        if self._checksummer:
            self._checksummer.close(deadline)

    def take(self, rows: int, give_up: Callable[[], bool] = lambda: False) -> list[Row]:
        """Advance by `rows` rows, and return this rank's share of them: with N ranks, every Nth row.

        `give_up` is polled while waiting for data. If it returns True, this raises a `UserError`. An error leaves the
        data position unchanged.
        """
        if self._failure:
            raise self._failure
        rank, ranks = self._context.rank, self._context.ranks
        local_rows = []
        try:
            with record_failures(self._folder):
                for index in range(rows):
                    buffer, row = self._feeds[self._mixture.draw()].advance(give_up)
                    if index % ranks == rank:
                        local_rows.append(buffer.row(row))
        except BaseException as error:
            self._failure = error
            raise
        sources = self._position.sources | {name: feed.position() for name, feed in self._feeds.items()}
        self._position = replace(self._position, drawn=dict(self._mixture.drawn), sources=sources)
        self._buffers = {name: feed.buffer for name, feed in self._feeds.items() if feed.buffer}
        if rank == 0:
            self._report_bad_rows()
        return local_rows

    def _report_bad_rows(self) -> None:
        """Warn at the first bad row, and again whenever the count has doubled."""
        for name, feed in self._feeds.items():
            if (count := feed.progress().get("bad_rows", 0)) > 2 * self._reported_bad_rows.get(name, 0):
                self._reported_bad_rows[name] = count
                log.warning(f"Source '{name}': data.skip_bad_rows has left out {count:,} so far.")

    @property
    def position(self) -> dict[str, Any]:
        """The data position as JSON. It is the same on every rank."""
        return self._position.to_json()

    def for_checkpoint(self, position: dict[str, Any] | None) -> dict[str, Any] | None:
        """If `position` is the current position, add the list of documents in each shuffle buffer.

        A resume needs these lists to find the unread text if files have changed.
        """
        if position != self.position:
            return position
        sources = dict(self._position.sources)
        for name, feed in self._feeds.items():
            if not sources[name].contents and (buffer := self._buffers.get(name) or feed.resumed_buffer()):
                sources[name] = replace(sources[name], contents=buffer.contents)
        return replace(self._position, sources=sources).to_json()

    def tokens_after(self, num_tokens: int) -> dict[str, float]:
        """The total tokens that each source will have supplied after `num_tokens` more, at the current weights."""
        position = self._position
        return {name: position.sources[name].tokens + num_tokens * share for name, share in position.shares.items()}

    def progress(self) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for name, feed in self._feeds.items():
            metrics |= {f"data/{name}/{metric}": value for metric, value in feed.progress().items()}
        return metrics

    def warn_if_slower_than(self, tokens_per_s: float) -> None:
        for name, feed in self._feeds.items():
            needed_rate, actual_rate = tokens_per_s * self._position.shares[name], feed.tokens_per_s()
            if actual_rate < needed_rate:
                log.warning(
                    f"Source '{name}' is read and tokenised at {actual_rate:,.0f} tokens/s, "
                    f"but training needs {needed_rate:,.0f}. "
                    "Run `llmtrain prepare` with the same settings first, or give each rank more cores."
                )


class _SourceFeed:
    """Hands out one source's rows, and builds its next shuffle buffer in the background."""

    def __init__(
        self,
        open_buffers: Callable[[SourcePosition], Generator[ShuffleBuffer, None, None]],
        start: SourcePosition,
        seq_len: int,
    ) -> None:
        self._open_buffers, self._seq_len = open_buffers, seq_len
        self._open(start)

    def _open(self, start: SourcePosition) -> None:
        self._start, self._buffers = start, self._open_buffers(start)
        self.buffer: ShuffleBuffer | None = None
        self._rows_taken, self._tokens = start.rows_taken, start.tokens
        self._build_next()

    def advance(self, give_up: Callable[[], bool]) -> tuple[ShuffleBuffer, int]:
        """Advance by one row, and return its buffer and index. Only the rank that needs the row goes on to build it."""
        if self.buffer and self._rows_taken == self.buffer.row_count and isinstance(self._error(), UnreachableError):
            self._open(self.position())  # The prefetch may have failed hours ago, so try the server again.
        while self.buffer is None or self._rows_taken == self.buffer.row_count:
            while not wait([self._next], STOP_CHECK_S).done:
                if give_up():
                    raise UserError("Asked to stop while waiting for data.")
            self.buffer = self._next.result()  # An error from the background is raised at the same row on every rank.
            # After an upgrade of llmtrain, the same chunks may give fewer rows.
            self._rows_taken = min(self.buffer.spec.rows_taken, self.buffer.row_count)
            self._build_next()
        self._rows_taken += 1
        self._tokens += self._seq_len
        return self.buffer, self._rows_taken - 1

    def position(self) -> SourcePosition:
        if not self.buffer:
            return self._start
        spec = self.buffer.spec
        return SourcePosition(spec.start, self._rows_taken, self._tokens, spec.amendments, spec.contents)

    def resumed_buffer(self) -> ShuffleBuffer | None:
        """The buffer that the run resumed in. None if a row has been taken since, or if it is not ready in time."""
        if self.buffer or not self._start.rows_taken or not wait([self._next], STOP_CHECK_S).done or self._error():
            return None
        buffer, start = self._next.result(), self._start
        return buffer if (buffer.spec.start, buffer.spec.amendments) == (start.buffer_start, start.amendments) else None

    def progress(self) -> dict[str, float]:
        start = self.position().buffer_start
        end, fraction = (
            (self.buffer.spec.end, self._rows_taken / self.buffer.row_count) if self.buffer else (start, 0.0)
        )
        epochs = start.epoch + start.epoch_fraction_at(end, fraction)
        skipped = {"empty_rows": end.empty_rows, "bad_rows": end.bad_rows}
        return {"tokens": self._tokens, "epochs": epochs} | {name: count for name, count in skipped.items() if count}

    def tokens_per_s(self) -> float:
        """The loading speed. It is measured on the prefetched buffer if ready, as that is closer to steady state."""
        latest = self._next.result() if self._next.done() and not self._error() else self.buffer
        return latest.tokens_per_s if latest else float("inf")

    def close(self, deadline: float) -> None:
        if wait([self._next], max(0.0, deadline - time.monotonic())).done:
            self._buffers.close()

    def _error(self) -> BaseException | None:
        return self._next.exception() if self._next.done() else None

    def _build_next(self) -> None:
        self._next = in_background(partial(next, self._buffers), "data")
