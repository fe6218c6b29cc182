"""The data pipeline, from raw files to rows of tokens.

A source is one dataset in `data.train` or `data.val`. Its files are divided into segments, which can be read
independently of each other. A segment is read in chunks of about 2 MiB of text. Each chunk is tokenised into a cache
shard. A few shards fill a shuffle buffer, whose documents are shuffled and packed into rows. A row is one training
sequence.

Each subpackage imports only from the subpackages listed before it:

- `files`, `formats` and `sources` open files, parse them, and decide which of them belong to a source.
- `reading` reads a source's chunks: in shuffled order, as a sample, or to find documents by hash.
- `corpus` records a run's files and held-out documents, and checks them for changes on resume.
- `stream` tokenises, shuffles, packs and mixes.
"""

from llmtrain.data.corpus.pin import Corpus, load_corpus, pin_corpus
from llmtrain.data.rows import Row, ValidationSet
from llmtrain.data.stream.row_stream import Stream
from llmtrain.data.token_counts import count_tokens
from llmtrain.data.tokenizer_setup import pin_tokenizer
from llmtrain.data.validation import validation_sets

__all__ = [
    "Corpus",
    "Row",
    "Stream",
    "ValidationSet",
    "count_tokens",
    "load_corpus",
    "pin_corpus",
    "pin_tokenizer",
    "validation_sets",
]
