"""A corpus's tokenizer, and its token ids for the peers and the evaluator. All are cached in the corpus's folder."""

import json
import os
from itertools import accumulate, cycle

import numpy as np
import sentencepiece
from sweeps import llmtrain

VALIDATION_ROWS = 1024
DOCUMENTS_PER_CALL = 256


def tokenizer_file(corpus, vocab_size):
    if not (path := corpus / f"tokenizer-{vocab_size}.model").exists():
        train = json.dumps(str(corpus / "train.jsonl"))
        llmtrain("tokenizer", path, f"data.train={train}", f"tokenizer.vocab_size={vocab_size}")
    return path


def validation_file(corpus, shape):
    """The first validation documents, for `VALIDATION_ROWS` rows or as many as there are."""
    return _token_file(corpus, "val", shape, VALIDATION_ROWS * shape.seq_len + 1, seed=None)


def training_file(corpus, shape, steps, seed):
    """Whole documents in random order, as llmtrain reads them, for this many steps."""
    return _token_file(corpus, "train", shape, steps * shape.batch_tokens + 1, seed)


def _token_file(corpus, split, shape, count, seed):
    """Write documents end to end, each after a BOS. Stop after `count` tokens."""
    path = corpus / "tokens" / f"{split}-{shape.vocab_size}-{count}-{seed}.int32"
    if path.exists():
        return path
    tokenizer = sentencepiece.SentencePieceProcessor(model_file=str(tokenizer_file(corpus, shape.vocab_size)))
    path.parent.mkdir(exist_ok=True)
    with (partial := path.with_suffix(f".{os.getpid()}")).open("wb") as file:
        for texts in _documents(corpus / f"{split}.jsonl", seed):
            ids = np.concatenate(tokenizer.encode(texts, add_bos=True), dtype=np.int32)[:count]
            ids.tofile(file)
            if not (count := count - len(ids)):
                break
    return partial.replace(path)


def _documents(path, seed):
    """Yield lists of texts. With a seed they are shuffled, and repeat without end."""
    with path.open("rb") as file:
        offsets = [0, *accumulate(map(len, file))][:-1]
        starts = range(0, len(offsets), DOCUMENTS_PER_CALL)
        if seed is not None:
            np.random.default_rng(seed).shuffle(offsets)
            starts = cycle(starts)

        def text_at(offset):
            file.seek(offset)
            return json.loads(file.readline())["text"]

        for start in starts:
            yield [text_at(offset) for offset in offsets[start : start + DOCUMENTS_PER_CALL]]
