"""The rows of a run, in an order that depends on the corpus and the seed, and never on the ranks or the cache."""

import logging
import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from llmtrain.config.data import DataConfig
from llmtrain.data.cache import Cache
from llmtrain.data.corpus.corpus import Corpus
from llmtrain.data.files.failures import recorded
from llmtrain.data.rows import Row
from llmtrain.data.sources.checksums import Checksummer
from llmtrain.data.stream.documents import tokenising_threads
from llmtrain.data.stream.loader import LoaderContext
from llmtrain.data.stream.mixture import Mixture
from llmtrain.data.stream.position import Cursor, starting_at
from llmtrain.data.stream.shuffle_buffer import ShuffleBuffer, shuffle_buffers
from llmtrain.errors import UserError
from llmtrain.storage.remote_files import UnreachableError
from llmtrain.tokenizer import Tokenizer

log = logging.getLogger(__name__)

STOP_WAIT_S = 1.0
PATIENCE_S = 2.0


class Stream:
    """Use it in a `with` block: leaving the block stops the work in the background."""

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
        self._position = start = starting_at(position, corpus.shares, data.seq_len)
        self._folder = folder
        self._mixture = Mixture(start.shares, start.drawn)
        self._context = LoaderContext(tokenizer, Cache(data, folder, ranks), tokenising_threads(), rank, ranks)
        self._failure: BaseException | None = None
        self._reported: dict[str, float] = {}
        self._feeds = {}
        for name in self._mixture.drawn:
            series = partial(
                shuffle_buffers, corpus.train[name], self._context, corpus.held_out[name],
                seed=seed, seq_len=data.seq_len, sources=len(corpus.held_out),
            )  # fmt: skip
            self._feeds[name] = _Feed(series, start.cursors[name], data.seq_len)
        self._buffers: dict[str, ShuffleBuffer] = {}  # Those that the position is in.
        self._checksummer = Checksummer([*corpus.train.values(), *corpus.val.values()], folder) if rank == 0 else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._context.stop.set()
        self._context.threads.shutdown(wait=False, cancel_futures=True)
        deadline = time.monotonic() + STOP_WAIT_S
        for feed in self._feeds.values():
            feed.close(deadline)
        if self._checksummer:
            self._checksummer.close(deadline)

    def take(self, rows: int, give_up: Callable[[], bool] = lambda: False) -> list[Row]:
        """Advance by `rows` rows, and return this rank's: every `ranks`-th. If it raises, the position stays.

        During a long wait it asks `give_up`, and raises a `UserError` if so.
        """
        if self._failure:
            raise self._failure
        rank, ranks = self._context.rank, self._context.ranks
        mine = []
        try:
            with recorded(self._folder):
                for index in range(rows):
                    buffer, row = self._feeds[self._mixture.draw()].advance(give_up)
                    if index % ranks == rank:
                        mine.append(buffer.row(row))
        except BaseException as error:
            self._failure = error
            raise
        cursors = self._position.cursors | {name: feed.cursor() for name, feed in self._feeds.items()}
        self._position = replace(self._position, drawn=dict(self._mixture.drawn), cursors=cursors)
        self._buffers = {name: feed.buffer for name, feed in self._feeds.items() if feed.buffer}
        if rank == 0:
            self._report_bad_rows()
        return mine

    def _report_bad_rows(self) -> None:
        """At the first, and then each time their count has doubled."""
        for name, feed in self._feeds.items():
            if (count := feed.progress().get("bad_rows", 0)) > 2 * self._reported.get(name, 0):
                self._reported[name] = count
                log.warning(f"Source '{name}': data.skip_bad_rows has left out {count:,} so far.")

    @property
    def position(self) -> dict[str, Any]:
        """The same on every rank."""
        return self._position.to_json()

    def for_checkpoint(self, position: dict[str, Any] | None) -> dict[str, Any] | None:
        """If that is this stream's position, it gains what a resume needs to find the unread text in changed files."""
        if position != self.position:
            return position
        cursors = dict(self._position.cursors)
        for name, feed in self._feeds.items():
            if not cursors[name].contents and (buffer := self._buffers.get(name) or feed.resumed_buffer()):
                cursors[name] = replace(cursors[name], contents=buffer.contents)
        return replace(self._position, cursors=cursors).to_json()

    def tokens_after(self, more: int) -> dict[str, float]:
        """What each source will have given in the whole run, once `more` tokens are taken at today's weights."""
        position = self._position
        return {name: position.cursors[name].tokens + more * share for name, share in position.shares.items()}

    def progress(self) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for name, feed in self._feeds.items():
            metrics |= {f"data/{name}/{metric}": value for metric, value in feed.progress().items()}
        return metrics

    def warn_if_slower_than(self, tokens_per_s: float) -> None:
        for name, feed in self._feeds.items():
            needed, made = tokens_per_s * self._position.shares[name], feed.tokens_per_s()
            if made < needed:
                log.warning(
                    f"Source '{name}' is read and tokenised at {made:,.0f} tokens/s, and training wants {needed:,.0f}. "
                    "Run `llmtrain prepare` with the same settings first, or give each rank more cores."
                )


class _Feed:
    """One source's rows, with the next shuffle buffer built in the background."""

    def __init__(
        self, series_from: Callable[[Cursor], Generator[ShuffleBuffer, None, None]], start: Cursor, seq_len: int
    ) -> None:
        self._series_from, self._seq_len = series_from, seq_len
        self._begin(start)

    def _begin(self, start: Cursor) -> None:
        self._start, self._series = start, self._series_from(start)
        self.buffer: ShuffleBuffer | None = None
        self._row, self._tokens = start.row, start.tokens
        self._build_next()

    def advance(self, give_up: Callable[[], bool]) -> tuple[ShuffleBuffer, int]:
        if self.buffer and self._row == len(self.buffer.order) and isinstance(self._failed(), UnreachableError):
            self._begin(self.cursor())  # That may have been hours ago.
        while self.buffer is None or self._row == len(self.buffer.order):
            while not wait([self._next], PATIENCE_S).done:
                if give_up():
                    raise UserError("Asked to stop while waiting for data.")
            self.buffer = self._next.result()
            # After an upgrade the same chunks may give fewer rows.
            self._row = min(self.buffer.origin.taken, len(self.buffer.order))
            self._build_next()
        self._row += 1
        self._tokens += self._seq_len
        return self.buffer, self._row - 1

    def cursor(self) -> Cursor:
        if not self.buffer:
            return self._start
        origin = self.buffer.origin
        return Cursor(origin.mark, self._row, self._tokens, origin.amendments, origin.contents)

    def resumed_buffer(self) -> ShuffleBuffer | None:
        """Before the first row is taken, the buffer that the start is in, unless it takes long to build."""
        if self.buffer or not self._start.row or not wait([self._next], PATIENCE_S).done or self._failed():
            return None
        origin, start = self._next.result().origin, self._start
        return self._next.result() if (origin.mark, origin.amendments) == (start.mark, start.amendments) else None

    def progress(self) -> dict[str, float]:
        mark = self.cursor().mark
        end, done = (self.buffer.origin.end, self._row / len(self.buffer.order)) if self.buffer else (mark, 0.0)
        epochs = mark.epoch + mark.share_at(end, done)
        skipped = {"empty_rows": end.empty_rows, "bad_rows": end.bad_rows}
        return {"tokens": self._tokens, "epochs": epochs} | {name: count for name, count in skipped.items() if count}

    def tokens_per_s(self) -> float:
        """The later buffer is larger, and so nearer to the lasting speed."""
        latest = self._next.result() if self._next.done() and not self._failed() else self.buffer
        return latest.tokens_per_s if latest else float("inf")

    def close(self, deadline: float) -> None:
        self._thread.join(max(0.0, deadline - time.monotonic()))
        if not self._thread.is_alive():
            self._series.close()

    def _failed(self) -> BaseException | None:
        return self._next.exception() if self._next.done() else None

    def _build_next(self) -> None:
        def build(result: Future[ShuffleBuffer]) -> None:
            try:
                result.set_result(next(self._series))
            except BaseException as error:  # Raised where the buffer is needed, which is the same row on every rank.
                result.set_exception(error)

        self._next: Future[ShuffleBuffer] = Future()
        # A daemon, so that a server that does not answer cannot hold up the exit.
        self._thread = threading.Thread(target=build, args=(self._next,), name="data", daemon=True)
        self._thread.start()
