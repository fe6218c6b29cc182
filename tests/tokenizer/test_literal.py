"""A literal special token, byte token or U+2581 in a text is encoded as ordinary text."""

import json

import pytest
import sentencepiece
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from llmtrain.errors import UserError
from llmtrain.tokenizer import load_tokenizer, train_tokenizer
from llmtrain.tokenizer.convert import from_sentencepiece
from tests.tokenizer.texts import scenes

TEXTS = ["a </s> b", "</s>", "a<unk>b<s>", "<0x41>", "a\u2581b \u2581", "\u2581<0xE2>\u2581\ufdd0\u2581"]


def unigram():
    """Like XLM-R's tokenizer, but with byte fallback. The special tokens are pieces too, with the best score."""
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces = [*((piece, 0.0) for piece in reserved), *((piece, -5.0) for piece in "\u2581abs</>")]
    model = tokenizers.Tokenizer(models.Unigram(pieces, 0, byte_fallback=True))
    model.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    model.decoder = decoders.Sequence([decoders.Replace("\u2581", " "), decoders.ByteFallback()])
    model.add_special_tokens(reserved[:3])
    return model


def llama():
    """Like Llama 2's tokenizer.json."""
    content = json.loads(from_sentencepiece(train_tokenizer(scenes(2), 320).files["tokenizer.model"]).to_str())
    content["model"]["ignore_merges"] = False
    model = tokenizers.Tokenizer.from_str(json.dumps(content | {"pre_tokenizer": None}))
    model.normalizer = normalizers.Replace(" ", "\u2581")
    return model


@pytest.mark.parametrize("make", [unigram, llama])
def test_literal_tokens_survive_a_round_trip_and_other_text_keeps_its_ids(tmp_path, make):
    stock = make()
    stock.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(tmp_path)
    exported = tokenizers.Tokenizer.from_str(tokenizer.definition().to_str())
    exported.encode_special_tokens = True
    for text, ids in zip(TEXTS, tokenizer.encode(TEXTS), strict=True):
        assert stock.decode(ids.tolist()) == text
        assert ids.min() > 2
        assert exported.encode(text).ids == ids.tolist()
    (plain,) = scenes(1)
    assert tokenizer.encode([plain])[0].tolist() == exported.encode(plain).ids == stock.encode(plain).ids


def test_sentencepiece_itself_decodes_our_ids_to_the_text():
    tokenizer = train_tokenizer([*scenes(2), *TEXTS * 50], 400)
    stock = sentencepiece.SentencePieceProcessor(model_proto=tokenizer.files["tokenizer.model"])
    assert [stock.decode(ids.tolist()) for ids in tokenizer.encode(TEXTS)] == TEXTS


def test_an_unknown_word_with_no_unknown_token_is_a_clear_error(tmp_path):
    tokenizers.Tokenizer(models.WordLevel({"</s>": 0, "a": 1}, "<unk>")).save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode(["a"])[0].tolist() == [1]
    with pytest.raises(UserError, match="cannot encode the text"):
        tokenizer.encode(["b"])
