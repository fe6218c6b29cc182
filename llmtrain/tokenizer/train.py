"""Train a lossless sentencepiece BPE model: decoding gives back exactly the text that was encoded."""

import io
import re
from collections.abc import Iterator

import numpy as np
import sentencepiece

from llmtrain.errors import UserError
from llmtrain.tokenizer.sentencepiece_model import SentencePieceTokenizer

RESERVED_TOKENS = 3 + 256  # <unk>, <s>, </s> and the bytes.
MIN_VOCAB_SIZE = RESERVED_TOKENS + 2
# Maximum sentence length. sentencepiece's trainer drops long sentences and cannot index long words.
SENTENCE_CHARS = 4096


def train_tokenizer(texts: list[str], vocab_size: int) -> SentencePieceTokenizer:
    """Train a tokenizer. It has fewer than `vocab_size` pieces if the texts are too small to yield that many."""
    if vocab_size < MIN_VOCAB_SIZE:
        raise UserError(
            f"tokenizer.vocab_size={vocab_size} leaves no room for the 256 bytes and the special tokens. "
            f"Use {MIN_VOCAB_SIZE} or more."
        )
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=_sentences(texts, alphabet_size=(vocab_size - RESERVED_TOKENS) * 3 // 4),
        model_writer=model,
        model_type="bpe",
        vocab_size=vocab_size,
        hard_vocab_limit=False,
        character_coverage=0.9999,
        byte_fallback=True,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        split_digits=True,
        max_sentence_length=4 * SENTENCE_CHARS,
        minloglevel=2,
    )
    return SentencePieceTokenizer(model.getvalue())


def _sentences(texts: list[str], alphabet_size: int) -> Iterator[str]:
    """Cut the texts into short sentences that contain only the `alphabet_size` most common characters.

    The trainer fails if there are more distinct characters than vocabulary entries.
    """
    counts = np.bincount(np.frombuffer("".join(texts).encode("utf-32-le"), np.uint32))
    most_common = np.argsort(-counts, kind="stable")[: min(alphabet_size, np.count_nonzero(counts))]
    run = re.compile(f"[{re.escape(''.join(map(chr, most_common)))}]{{1,{SENTENCE_CHARS}}}")
    yield " "  # The trainer also fails on empty input, or if there is no piece for a space.
    for text in texts:
        yield from run.findall(text)
