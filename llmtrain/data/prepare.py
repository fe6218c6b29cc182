"""Do ahead of a run what it would do as it goes: fetch the files, and tokenise them into the cache."""

import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import astuple, dataclass
from pathlib import Path

from rich.progress import Progress

from llmtrain.config.data import DataConfig
from llmtrain.data.cache import Cache, cache_root
from llmtrain.data.corpus.corpus import Corpus
from llmtrain.data.files.downloads import Downloads
from llmtrain.data.sources.source import blaming
from llmtrain.data.stream.documents import tokenising_threads
from llmtrain.data.stream.loader import Loader, LoaderContext
from llmtrain.data.stream.shuffle_buffer import nothing_left
from llmtrain.tokenizer import Tokenizer

log = logging.getLogger(__name__)

PARALLEL_DOWNLOADS = 4
PIECES_PER_RANK = 16
MAX_PIECES = 256


@dataclass(frozen=True)
class Totals:
    documents: int = 0
    bytes: int = 0  # Of text, in UTF-8. Token files add none.
    tokens: int = 0
    training_tokens: int = 0  # Without what is held out or below `min_tokens`.
    empty_rows: int = 0
    bad_rows: int = 0

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


def download(corpus: Corpus, data: DataConfig, folder: Path, bars: Progress, *, rank: int, ranks: int) -> int:
    """Copy the remote files, and return their size. Rank 0 ends by fetching whatever is still missing."""
    downloads, total = Downloads(cache_root(data, folder)), 0
    for source in (*corpus.train.values(), *corpus.val.values()):
        files = [each for file in source.files for each in file.parts if each.remote]
        if not files:
            continue
        size = sum(file.size for file in files)
        bar = bars.add_task(f"Downloading {source.name}", total=size)
        others = [file for index, file in enumerate(files) if index % ranks][::-1] if rank == 0 else []
        with blaming(source.key), ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
            for file in pool.map(downloads.fetch, files[rank::ranks] + others):
                bars.advance(bar, file.size)
        if rank == 0:
            downloads.keep_listing(source.config, source.files)
        total += size
    return total


def fill_cache(
    corpus: Corpus, tokenizer: Tokenizer, data: DataConfig, folder: Path, bars: Progress, *, rank: int, ranks: int
) -> dict[str, Totals]:
    """The ranks share the tokenising, and each returns the totals of all of it."""
    totals, cached_bytes = {}, 0
    with tokenising_threads() as threads:
        context = LoaderContext(tokenizer, Cache(data, folder, ranks), threads, rank, ranks)
        for name, source in corpus.train.items():
            bar = bars.add_task(f"Tokenising {name}", total=source.stored_bytes)
            totals[name] = Totals()
            with closing(Loader(source, context)) as loader:
                for piece in loader.epoch(min(PIECES_PER_RANK * ranks, MAX_PIECES)):
                    every = piece.documents(tokenizer)
                    kept = piece.documents(tokenizer, corpus.held_out[name]).at_least(source.config.min_tokens)
                    totals[name] += Totals(
                        len(every.lengths), piece.text_bytes, len(every.tokens), len(kept.tokens),
                        piece.empty_rows, piece.bad_rows,
                    )  # fmt: skip
                    cached_bytes += every.tokens.nbytes if piece.text_bytes else 0
                    bars.advance(bar, piece.stored_bytes)
            bars.update(bar, completed=source.stored_bytes)
            if not totals[name].training_tokens:
                raise nothing_left(source.key, source.config.min_tokens)
    if rank == 0 and cached_bytes > context.cache.limit:
        log.warning(
            f"The tokens take {cached_bytes / 1e9:.3g} GB, so only a part is cached. "
            f"To keep them all, raise data.cache_gb from {data.cache_gb:g}, here and in the run."
        )
    return totals
