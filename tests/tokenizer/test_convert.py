import random

import pytest
import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from llmtrain.tokenizer import SentencePieceTokenizer, train_tokenizer
from llmtrain.tokenizer.compare import compare, vocabulary_texts
from llmtrain.tokenizer.convert import from_sentencepiece
from tests.tokenizer.test_load import stock_sentencepiece
from tests.tokenizer.texts import AWKWARD, scenes

LOSSLESS = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "byte_fallback": True}
KINDS = {
    "llama's": {"model_type": "bpe", **LOSSLESS},
    "default bpe": {"model_type": "bpe"},
    "with symbols": {"model_type": "bpe", "user_defined_symbols": ["<sep>", "\n", "a.b"], **LOSSLESS},
    "default unigram": {},
    "unigram with bytes": LOSSLESS,
    "characters": {"model_type": "char", "hard_vocab_limit": False},
}


def texts():
    rng, words = (
        random.Random(0),
        ["the", "e", "ll", "l", "\n", "\t", "<sep>", "a.b", "</s>", "é", "字", "12", *" " * 6],
    )
    return [
        *AWKWARD,
        *scenes(2)[0].split("\n\n"),
        "",
        *("".join(rng.choices(words, k=rng.randint(2, 30))) for _ in range(300)),
        *("".join(rng.choices(["a", " ", "\u2581", "<0x41>", "</s>", "<sep>"], k=4)) for _ in range(200)),
    ]


@pytest.mark.parametrize("kind", ["ours", *KINDS])
def test_the_converted_tokenizer_gives_the_same_ids_as_sentencepiece(kind):
    if kind == "ours":
        original = train_tokenizer([*scenes(), *(" " * n + "x\n" for n in range(17) for _ in range(40))], 900)
    else:
        original = SentencePieceTokenizer(stock_sentencepiece(**KINDS[kind]))
    converted = from_sentencepiece(original.files["tokenizer.model"])
    converted.encode_special_tokens = True
    assert converted.get_vocab_size() == original.vocab_size
    for text, ids in zip(texts(), original.encode(texts()), strict=True):
        assert converted.encode(text).ids == ids.tolist(), text
        if kind in ("ours", "llama's"):
            assert converted.decode(ids.tolist()) == text
    assert not compare(original, converted, vocabulary_texts(original))


def extended(*pieces, score=0.0):
    """Add pieces that all have the same score, which is the usual way to add a language to a model."""
    proto = ModelProto.FromString(stock_sentencepiece(model_type="bpe", **LOSSLESS))
    for piece in pieces:
        proto.pieces.add(piece=piece, score=score)
    return proto.SerializeToString()


ORDERABLE = ("大", "学", "生", "活", "生活", "学生", "大学", "大学生")
CIRCULAR = ("上", "海", "海上", "上海")


@pytest.mark.parametrize(
    ("pieces", "score", "alphabet"),
    [(ORDERABLE, 0, "大学生活"), (["\u2581" * n for n in (2, 4, 8, 5, 3, 6, 7)], -1e9, ["a", *" " * 9])],
)
def test_tied_scores_merge_leftmost_as_in_sentencepiece(pieces, score, alphabet):
    model, rng = extended(*pieces, score=score), random.Random(0)
    stock, converted = sentencepiece.SentencePieceProcessor(model_proto=model), from_sentencepiece(model)
    for text in ("".join(rng.choices(alphabet, k=rng.randint(2, 40))) for _ in range(500)):
        assert converted.encode(text).ids == stock.encode(text), text
    ours = SentencePieceTokenizer(model)
    assert not compare(ours, converted, vocabulary_texts(ours))


def test_an_inexact_conversion_is_detected_without_a_corpus():
    for model in (extended(*CIRCULAR), stock_sentencepiece(treat_whitespace_as_suffix=True)):
        ours = SentencePieceTokenizer(model)
        assert compare(ours, from_sentencepiece(model), vocabulary_texts(ours))


def test_a_tie_between_two_unigram_splits_is_no_mismatch():
    ours = SentencePieceTokenizer(model := stock_sentencepiece())
    converted, runs = from_sentencepiece(model), [f"{'the ' * before}{'l' * 3}" for before in range(60)]
    assert [each.ids for each in converted.encode_batch(runs)] != [ids.tolist() for ids in ours.encode(runs)]
    assert not compare(ours, converted, runs)
