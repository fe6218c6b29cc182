"""Convert a sentencepiece model to a `tokenizer.json` with the same ids.

The converter in `transformers` does not guarantee that.
"""

import itertools
import re
from graphlib import CycleError, TopologicalSorter
from typing import Any, Literal

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from llmtrain.tokenizer.interface import SPACE
from llmtrain.tokenizer.literal import append_pre_tokenizer, with_literal_text

Merge = tuple[str, str]
# Whether the text after an added token gets the model's dummy prefix, a leading space. "never" is `legacy=False` in
# `transformers`. "always" is `legacy=True`, which adds the space unless there is one already.
AfterAdded = Literal["never", "always"]


def read_proto(content: bytes) -> Any:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    return ModelProto.FromString(content)


def from_sentencepiece(content: bytes, after_added: AfterAdded | None = None) -> tokenizers.Tokenizer:
    """Convert a serialised sentencepiece model.

    Without `after_added`, the text after a special token is encoded like a separate text, as in Llama 2.
    """
    proto = read_proto(content)
    trainer, spec = proto.trainer_spec, proto.normalizer_spec
    converted = tokenizers.Tokenizer(_unigram(proto) if trainer.model_type == trainer.UNIGRAM else _bpe(proto))

    steps: list[Any] = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if spec.add_dummy_prefix and after_added:
        # sentencepiece adds the prefix even to a text that starts with a space, but `Metaspace` adds none to a text
        # that starts with its replacement symbol. The normalizer below runs first and turns every space into U+2581,
        # so no text starts with a plain space. The first `Metaspace` uses a plain space as its symbol, and therefore
        # always prefixes the start of the text. The second turns that prefix into U+2581, and applies `after_added`.
        append_pre_tokenizer(converted, pre_tokenizers.Metaspace(" ", "first", split=False))
        append_pre_tokenizer(converted, pre_tokenizers.Metaspace(SPACE, after_added, split=False))
    elif spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(" "))
    converted.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
    # User-defined symbols cannot be added tokens, because the text after each would get another dummy prefix.
    if symbols := sorted((entry.piece for entry in proto.pieces if entry.type == entry.USER_DEFINED), key=len)[::-1]:
        append_pre_tokenizer(converted, pre_tokenizers.Split(Regex("|".join(map(re.escape, symbols))), "isolated"))
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    converted.decoder = decoders.Sequence(
        [*decoding, decoders.Strip(" ", left=1)] if spec.add_dummy_prefix else decoding
    )
    converted.add_special_tokens(
        [entry.piece for entry in proto.pieces if entry.type in (entry.CONTROL, entry.UNKNOWN)]
    )
    return with_literal_text(converted, set(symbols))


def merges_by_score(proto: Any) -> list[list[Merge]]:
    """The model's merges, grouped by score, best first. sentencepiece merges any two neighbours that form a piece."""
    scores = {entry.piece: entry.score for entry in proto.pieces if entry.type == entry.NORMAL}
    return [
        [
            (piece[:cut], piece[cut:])
            for piece in tied_pieces
            for cut in range(len(piece) - 1, 0, -1)
            if piece[:cut] in scores and piece[cut:] in scores
        ]
        for _, tied_pieces in itertools.groupby(sorted(scores, key=lambda piece: -scores[piece]), scores.get)
    ]


def _leftmost_first(tied: list[Merge]) -> list[Merge]:
    """Order merges with equal scores. sentencepiece applies the leftmost one, and `tokenizers` the first in its list.

    So (x, y) must be listed before (y, z). If both (x, y) and (y, x) exist, no order is always right, and `compare`
    detects whether any ids differ as a result.
    """
    if len({left + right for left, right in tied}) < 2:
        return tied
    graph: TopologicalSorter[Merge | tuple[str]] = TopologicalSorter()
    for left, right in tied:
        # The node `(y,)` comes after every merge whose right side or result is y.
        graph.add((left, right), *[(left,)] * (left != right))
        graph.add((right,), (left, right))
        graph.add((left + right,), (left, right))
    try:
        return [node for node in graph.static_order() if len(node) == 2]
    # No order is always right, so list the merges with the longest left side first. The leftmost piece then keeps
    # growing, which is right for runs of spaces, as in Llama 2.
    except CycleError:
        return sorted(tied, key=lambda merge: (-len(merge[0]), -len(merge[1])))


def _bpe(proto: Any) -> models.BPE:
    return models.BPE(
        {entry.piece: index for index, entry in enumerate(proto.pieces)},
        [merge for tied in merges_by_score(proto) for merge in _leftmost_first(tied)],
        unk_token=next(entry.piece for entry in proto.pieces if entry.type == entry.UNKNOWN),
        fuse_unk=True,
        byte_fallback=proto.trainer_spec.byte_fallback,
    )


def _unigram(proto: Any) -> models.Unigram:
    pieces = [(entry.piece, entry.score) for entry in proto.pieces]
    return models.Unigram(pieces, proto.trainer_spec.unk_id, proto.trainer_spec.byte_fallback)
