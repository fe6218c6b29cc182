"""Check that an exported `tokenizer.json` gives the same ids as the tokenizer used in training."""

import itertools
import math
import random
import re
from collections import defaultdict
from dataclasses import dataclass

import tokenizers

from llmtrain.tokenizer.convert import merges_by_score, read_proto
from llmtrain.tokenizer.interface import MODEL_FILE, SPACE, Tokenizer
from llmtrain.tokenizer.literal import keeps_literal_space_symbol, try_encode

FIXED_TEXTS = (
    "The quick brown fox, in 2024.",
    "def f(x):\n\tif x:\n        return  {}\n",
    " two  spaces ",
    "é 漢字 🙂",
)
TOKENS_PER_TEXT = 16
MAX_OVERLAPS = 20_000
TIE_TOLERANCE = 1e-5  # sentencepiece sums a unigram model's scores in float32, and `tokenizers` in float64.


@dataclass(frozen=True)
class Mismatch:
    """The number of texts that get different ids. It is logged, so it must not contain the texts themselves."""

    texts: int
    total: int

    def __bool__(self) -> bool:
        return self.texts > 0

    def __str__(self) -> str:
        return f"{self.texts:,} of {self.total:,}"


def compare(tokenizer: Tokenizer, exported: tokenizers.Tokenizer, texts: list[str]) -> Mismatch:
    """Count the texts that the two tokenizers encode differently.

    Literal special tokens such as `</s>` are removed first, because the exported tokenizer encodes them as special
    tokens, whereas training encodes them as ordinary text.
    """
    excluded = [token.content for token in exported.get_added_tokens_decoder().values() if token.special]
    if not keeps_literal_space_symbol(exported):
        excluded.append(SPACE)
    if excluded:
        pattern = re.compile("|".join(map(re.escape, excluded)))
        texts = [pattern.sub(" ", text) for text in texts]
    # Skip texts that cannot be encoded, which happens if a tokenizer.json has no `<unk>`.
    exported_ids = {index: ids for index, text in enumerate(texts) if (ids := try_encode(exported, text)) is not None}
    training_ids = (ids.tolist() for ids in tokenizer.encode([texts[index] for index in exported_ids]))
    pairs = [pair for pair in zip(training_ids, exported_ids.values(), strict=True) if pair[0] != pair[1]]
    if pairs and MODEL_FILE in tokenizer.files and isinstance(exported.model, tokenizers.models.Unigram):
        scores = [piece.score for piece in read_proto(tokenizer.files[MODEL_FILE]).pieces]
        pairs = [pair for pair in pairs if not _is_tie(tokenizer, scores, *pair)]
    return Mismatch(len(pairs), len(texts))


def vocabulary_texts(tokenizer: Tokenizer) -> list[str]:
    """Test texts that need no corpus. They cover every token, and overlapping merges with tied scores."""
    rng, ids = random.Random(0), list(range(tokenizer.vocab_size))
    rng.shuffle(ids)
    texts = [tokenizer.decode(ids[start : start + TOKENS_PER_TEXT]) for start in range(0, len(ids), TOKENS_PER_TEXT)]
    spaces = [f"a{' ' * count}b" for count in range(2, 70)]
    return [*FIXED_TEXTS, *spaces, *texts, *_tied_overlaps(tokenizer, rng)]


def _tied_overlaps(tokenizer: Tokenizer, rng: random.Random) -> list[str]:
    """Test strings xyz, where the merges (x, y) and (y, z) have equal scores.

    The strings are taken from the merges round-robin, up to `MAX_OVERLAPS` in total.
    """
    if MODEL_FILE not in tokenizer.files:
        return []
    proto = read_proto(tokenizer.files[MODEL_FILE])
    if proto.trainer_spec.model_type != proto.trainer_spec.BPE:
        return []
    by_merge = []
    for tied_merges in merges_by_score(proto):
        right_pieces = defaultdict(list)
        for left, right in rng.sample(tied_merges, len(tied_merges)) if len(tied_merges) > 1 else tied_merges:
            right_pieces[left].append(right)
        by_merge += [
            map((left + right).__add__, right_pieces[right]) for left, right in tied_merges if right in right_pieces
        ]
    overlaps = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*by_merge)))
    return [text.replace(SPACE, " ") for text in itertools.islice(overlaps, MAX_OVERLAPS)]


def _is_tie(tokenizer: Tokenizer, scores: list[float], training_ids: list[int], exported_ids: list[int]) -> bool:
    """Whether two segmentations of a text have the same unigram score.

    sentencepiece itself may produce either one, depending on the preceding text.
    """
    if max(exported_ids, default=0) >= len(scores) or tokenizer.decode(training_ids) != tokenizer.decode(exported_ids):
        return False
    return math.isclose(
        *(sum(scores[token] for token in ids) for ids in (training_ids, exported_ids)), rel_tol=TIE_TOLERANCE
    )
