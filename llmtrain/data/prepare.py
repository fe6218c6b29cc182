"""`llmtrain prepare`: download the files and fill the token cache in advance, instead of during the run."""

import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import astuple, dataclass
from pathlib import Path

from rich.progress import Progress

from llmtrain.config.data import DataConfig
from llmtrain.data.corpus.pin import Corpus
from llmtrain.data.files.downloads import Downloads
from llmtrain.data.sources.source import prefix_errors
from llmtrain.data.stream.encoding import tokenizer_thread_pool
from llmtrain.data.stream.shard_loader import LoaderContext, ShardLoader
from llmtrain.data.stream.shuffle_buffer import no_training_tokens
from llmtrain.data.token_cache import TokenCache, cache_root
from llmtrain.tokenizer import Tokenizer

log = logging.getLogger(__name__)

PARALLEL_DOWNLOADS = 4
SHARDS_PER_RANK = 16
MAX_SHARDS_PER_LOAD = 256


@dataclass(frozen=True)
class Totals:
    documents: int = 0
    bytes: int = 0  # The size of the text in UTF-8. Token files count as 0.
    tokens: int = 0
    training_tokens: int = 0  # Excludes held-out documents and those shorter than `min_tokens`.
    empty_rows: int = 0
    bad_rows: int = 0

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


def download(corpus: Corpus, data: DataConfig, folder: Path, bars: Progress, *, rank: int, ranks: int) -> int:
    """Download the remote files, split over the ranks, and return their total size.

    After finishing its share, rank 0 also fetches any files that the other ranks have not finished.
    """
    downloads, total_bytes = Downloads(cache_root(data, folder)), 0
    for source in (*corpus.train.values(), *corpus.val.values()):
        files = [part for file in source.files for part in file.parts if part.remote]
        if not files:
            continue
        size = sum(file.size for file in files)
        bar = bars.add_task(f"Downloading {source.name}", total=size)
        other_ranks_files = [file for index, file in enumerate(files) if index % ranks][::-1] if rank == 0 else []
        with prefix_errors(source.key), ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
            for file in pool.map(downloads.fetch, files[rank::ranks] + other_ranks_files):
                bars.advance(bar, file.size)
        if rank == 0:
            downloads.save_listing(source.config, source.files)
        total_bytes += size
    return total_bytes


def fill_cache(
    corpus: Corpus, tokenizer: Tokenizer, data: DataConfig, folder: Path, bars: Progress, *, rank: int, ranks: int
) -> dict[str, Totals]:
    """Tokenise every training source, split over the ranks. Each rank returns the totals for the whole source."""
    totals, cached_bytes = {}, 0
    with tokenizer_thread_pool() as threads:
        context = LoaderContext(tokenizer, TokenCache(data, folder, ranks), threads, rank, ranks)
        for name, source in corpus.train.items():
            bar = bars.add_task(f"Tokenising {name}", total=source.stored_bytes)
            totals[name], min_tokens = Totals(), source.config.min_tokens
            with closing(ShardLoader(source, context)) as loader:
                for shard in loader.epoch(min(SHARDS_PER_RANK * ranks, MAX_SHARDS_PER_LOAD)):
                    all_documents = shard.documents(tokenizer)
                    training_documents = shard.documents(tokenizer, corpus.held_out[name]).at_least(min_tokens)
                    totals[name] += Totals(
                        len(all_documents.lengths), shard.text_bytes, len(all_documents.tokens),
                        len(training_documents.tokens), shard.empty_rows, shard.bad_rows,
                    )  # fmt: skip
                    cached_bytes += all_documents.tokens.nbytes if shard.text_bytes else 0
                    bars.advance(bar, shard.stored_bytes)
            bars.update(bar, completed=source.stored_bytes)
            if not totals[name].training_tokens:
                raise no_training_tokens(source)
    if rank == 0 and cached_bytes > context.cache.limit:
        log.warning(
            f"The tokens take {cached_bytes / 1e9:.3g} GB, so only some of them fit in the token cache. "
            f"To cache them all, raise data.cache_gb from {data.cache_gb:g}, both for this command and for the run."
        )
    return totals
