"""From files to rows of tokens.

A source's files are divided into segments, which can be read independently. A segment is read as chunks of about
2 MiB of text; a tokenised chunk is a piece; pieces fill a shuffle buffer, which is cut into rows.
"""

from llmtrain.data.corpus.corpus import Corpus, load_corpus, pin_corpus
from llmtrain.data.rows import Row, ValidationSet
from llmtrain.data.stream.counts import count_tokens
from llmtrain.data.stream.stream import Stream
from llmtrain.data.validation.sets import validation_sets
from llmtrain.data.vocabulary import pin_tokenizer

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
