"""Whether a `tokenizer.json` made for export gives the ids that training does."""

import itertools
import math
import random
import re
from collections import defaultdict
from dataclasses import dataclass

import tokenizers

from llmtrain.tokenizer.convert import merges_by_score, read_proto
from llmtrain.tokenizer.interface import MODEL_FILE, SPACE, Tokenizer
from llmtrain.tokenizer.literal import keeps_space_mark, try_encode

FIXED_TEXTS = (
    "The quick brown fox, in 2024.",
    "def f(x):\n\tif x:\n        return  {}\n",
    " two  spaces ",
    "é 漢字 🙂",
)
TOKENS_PER_TEXT = 16
MAX_OVERLAPS = 20_000
TIE = 1e-5  # sentencepiece sums a unigram model's scores in float32, and `tokenizers` in float64.


@dataclass(frozen=True)
class Mismatch:
    """How many texts get other ids. It holds no text, since it is logged."""

    texts: int
    of: int

    def __bool__(self) -> bool:
        return self.texts > 0

    def __str__(self) -> str:
        return f"{self.texts:,} of {self.of:,}"


def compare(tokenizer: Tokenizer, exported: tokenizers.Tokenizer, texts: list[str]) -> Mismatch:
    """Typed special tokens are taken out first: an export reads them as tokens, and training as text."""
    differing = [token.content for token in exported.get_added_tokens_decoder().values() if token.special]
    if not keeps_space_mark(exported):
        differing.append(SPACE)
    if differing:
        pattern = re.compile("|".join(map(re.escape, differing)))
        texts = [pattern.sub(" ", text) for text in texts]
    # A tokenizer.json with no `<unk>` can encode some texts neither in training nor in the export.
    theirs = {index: ids for index, text in enumerate(texts) if (ids := try_encode(exported, text)) is not None}
    ours = (ids.tolist() for ids in tokenizer.encode([texts[index] for index in theirs]))
    pairs = [pair for pair in zip(ours, theirs.values(), strict=True) if pair[0] != pair[1]]
    if pairs and MODEL_FILE in tokenizer.files and isinstance(exported.model, tokenizers.models.Unigram):
        scores = [piece.score for piece in read_proto(tokenizer.files[MODEL_FILE]).pieces]
        pairs = [pair for pair in pairs if not _is_tie(tokenizer, scores, *pair)]
    return Mismatch(len(pairs), len(texts))


def vocabulary_texts(tokenizer: Tokenizer) -> list[str]:
    """Texts that hold every token, and the overlaps of merges with tied scores. They need no corpus."""
    rng, ids = random.Random(0), list(range(tokenizer.vocab_size))
    rng.shuffle(ids)
    texts = [tokenizer.decode(ids[start : start + TOKENS_PER_TEXT]) for start in range(0, len(ids), TOKENS_PER_TEXT)]
    spaces = [f"a{' ' * count}b" for count in range(2, 70)]
    return [*FIXED_TEXTS, *spaces, *texts, *_tied_overlaps(tokenizer, rng)]


def _tied_overlaps(tokenizer: Tokenizer, rng: random.Random) -> list[str]:
    """xyz, for merges (x, y) and (y, z) with one score. Each merge comes in turn, until there are enough."""
    if MODEL_FILE not in tokenizer.files:
        return []
    proto = read_proto(tokenizer.files[MODEL_FILE])
    if proto.trainer_spec.model_type != proto.trainer_spec.BPE:
        return []
    by_merge = []
    for tied in merges_by_score(proto):
        following = defaultdict(list)
        for left, right in rng.sample(tied, len(tied)) if len(tied) > 1 else tied:
            following[left].append(right)
        by_merge += [map((left + right).__add__, following[right]) for left, right in tied if right in following]
    overlaps = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*by_merge)))
    return [text.replace(SPACE, " ") for text in itertools.islice(overlaps, MAX_OVERLAPS)]


def _is_tie(tokenizer: Tokenizer, scores: list[float], ours: list[int], theirs: list[int]) -> bool:
    """Two equally good ways to split one text. Training itself gives either, depending on the text before."""
    if max(theirs, default=0) >= len(scores) or tokenizer.decode(ours) != tokenizer.decode(theirs):
        return False
    return math.isclose(*(sum(scores[token] for token in ids) for ids in (ours, theirs)), rel_tol=TIE)
