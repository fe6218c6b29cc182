import random

import pytest

from llmtrain.errors import UserError
from llmtrain.tokenizer import fingerprint, train_tokenizer
from tests.tokenizer.texts import AWKWARD, scenes


@pytest.mark.parametrize("vocab_size", [261, 300, 1001])
def test_every_text_survives_a_round_trip_at_any_vocab_size(vocab_size):
    tokenizer = train_tokenizer(scenes() + AWKWARD, vocab_size)
    assert tokenizer.vocab_size == vocab_size
    for text, ids in zip(AWKWARD, tokenizer.encode(AWKWARD), strict=True):
        assert tokenizer.decode(ids) == text
        assert not {tokenizer.bos_id, tokenizer.eos_id} & set(ids.tolist())


def test_the_same_text_gives_the_same_model():
    assert fingerprint(train_tokenizer(scenes(), 500)) == fingerprint(train_tokenizer(scenes(), 500))


@pytest.mark.parametrize("space", [" ", ""])
def test_a_corpus_of_100_kb_lines_trains(space):
    line = space.join(random.Random(0).choices(["alpha", "beta", "gamma", "delta"], k=22_000))
    (ids,) = train_tokenizer([line], 300).encode([line])
    assert len(ids) < len(line) / 4


def test_an_alphabet_larger_than_the_vocabulary():
    text = "".join(chr(0x4E00 + random.Random(n).randrange(3000)) for n in range(20_000))
    tokenizer = train_tokenizer([text], 400)
    assert tokenizer.decode(tokenizer.encode([text])[0]) == text


@pytest.mark.parametrize("text", ["a", "\n", "\t"])
def test_a_tiny_corpus_gives_a_smaller_vocabulary(text):
    assert 259 <= train_tokenizer([text], 4096).vocab_size < 270


def test_a_size_with_no_room_for_the_bytes_is_refused():
    with pytest.raises(UserError, match=r"vocab_size=100 .* Use 261 or more"):
        train_tokenizer(scenes(), 100)
