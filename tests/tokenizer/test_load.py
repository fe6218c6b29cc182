import io
import json
import random

import numpy as np
import pytest
import sentencepiece
import tokenizers

from llmtrain.errors import UserError
from llmtrain.tokenizer import SentencePieceTokenizer, fingerprint, load_tokenizer, save_tokenizer, train_tokenizer
from llmtrain.tokenizer.long_text import PART_CHARACTERS, split_for_encoding
from tests.tokenizer.texts import AWKWARD, scenes


def write_json_tokenizer(folder, special_tokens, **config):
    model = tokenizers.ByteLevelBPETokenizer()
    model.train_from_iterator(scenes(), vocab_size=600, special_tokens=special_tokens, show_progress=False)
    model.enable_truncation(8)
    model.enable_padding(length=500)
    model.save(str(folder / "tokenizer.json"))
    if config:
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder / "tokenizer.json"


def stock_sentencepiece(**options):
    model = io.BytesIO()
    lines = iter("".join(scenes()).splitlines())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, minloglevel=2, **{"vocab_size": 400} | options
    )
    return model.getvalue()


def encode_whole(tokenizer, text):
    """Encode the text in one call to the library, as a reference."""
    if "tokenizer.model" in tokenizer.files:
        return np.array(
            sentencepiece.SentencePieceProcessor(model_proto=tokenizer.files["tokenizer.model"]).encode(text)
        )
    return np.array(tokenizer.definition().encode(text, add_special_tokens=False).ids)


def test_a_tokenizer_json_neither_truncates_nor_pads_and_literal_special_tokens_stay_text(tmp_path):
    tokenizer = load_tokenizer(write_json_tokenizer(tmp_path, ["<pad>", "<|endoftext|>"]))
    assert (tokenizer.vocab_size, tokenizer.bos_id, tokenizer.eos_id) == (600, 1, 1)
    for text, ids in zip(AWKWARD, tokenizer.encode(AWKWARD), strict=True):
        assert tokenizer.decode(ids) == text
        assert ids.min() > 1


def test_bpe_dropout_is_turned_off(tmp_path):
    path = write_json_tokenizer(tmp_path, ["</s>"])
    text = "".join(scenes())
    (expected,) = load_tokenizer(path).encode([text])
    definition = json.loads(path.read_bytes())
    definition["model"]["dropout"] = 0.5
    path.write_text(json.dumps(definition))
    assert np.array_equal(load_tokenizer(path).encode([text])[0], expected)


def test_special_tokens_come_from_the_config_and_survive_saving(tmp_path):
    write_json_tokenizer(tmp_path, ["</s>", "[go]", "[stop]"], bos_token={"content": "[go]"}, eos_token="[stop]")
    tokenizer = load_tokenizer(tmp_path)
    assert (tokenizer.bos_id, tokenizer.eos_id) == (1, 2)
    (tmp_path / "run").mkdir()
    for each in (tokenizer, train_tokenizer(scenes(), 300), tokenizer):
        save_tokenizer(each, tmp_path / "run")
        assert fingerprint(load_tokenizer(tmp_path / "run")) == fingerprint(each)


def test_a_model_with_no_bos_uses_eos_instead():
    tokenizer = SentencePieceTokenizer(stock_sentencepiece(bos_id=-1))
    assert tokenizer.bos_id == tokenizer.eos_id == 2


def test_a_tokenizer_with_no_eos_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"no EOS token.*eos_token"):
        load_tokenizer(write_json_tokenizer(tmp_path, ["[stop]"]))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "[stop]"}')
    assert load_tokenizer(tmp_path).eos_id == 0


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.model", b"IQ== 0\nIg== 1\n", r"tiktoken file \(like Llama 3's.*tokenizer.json"),
        ("tokenizer.model", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer. Run `git lfs pull`"),
        ("tokenizer.model", b"", "is not a tokenizer"),
        ("tokenizer.model", b"some text", "is not a tokenizer"),
        ("vocab.json", b'{"a": 0}', "is not a tokenizer"),
        ("missing.model", None, "there is no file"),
    ],
)
def test_a_wrong_file_says_what_it_is_and_what_to_pass(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"^tokenizer.path: .*{message}"):
        load_tokenizer(tmp_path / name)


def test_a_tokenizer_loads_by_hub_name():
    try:
        tokenizer = load_tokenizer("openai-community/gpt2")
    except UserError as error:
        pytest.skip(f"needs the Hub: {error}")
    assert (tokenizer.vocab_size, tokenizer.eos_id) == (50257, 50256)
    assert tokenizer.encode(["Hello world"])[0].tolist() == [15496, 995]


@pytest.mark.parametrize("kind", ["trained", "bpe", "unigram", "json"])
def test_encoding_a_long_text_in_parts_gives_the_same_ids(tmp_path, kind):
    if kind == "json":
        tokenizer = load_tokenizer(write_json_tokenizer(tmp_path, ["[stop]"], eos_token="[stop]"))
    elif kind == "trained":
        tokenizer = train_tokenizer(scenes(), 600)
    else:
        tokenizer = SentencePieceTokenizer(stock_sentencepiece(model_type=kind))
    text = "".join(scenes(30)) + "漢字、かな。\n" * 9000 + " " * 70_000 + "".join(AWKWARD[:7]) * 300
    parts = split_for_encoding(text, tokenizer)
    assert len(parts) > len("".join(scenes(30))) // PART_CHARACTERS
    in_parts, whole = np.concatenate(tokenizer.encode(parts)), encode_whole(tokenizer, text)
    if kind == "unigram":  # Its float32 score loses precision over a long text, so parts resolve near ties better.
        score = sentencepiece.SentencePieceProcessor(model_proto=tokenizer.files["tokenizer.model"]).get_score
        assert tokenizer.decode(in_parts) == tokenizer.decode(whole)
        assert sum(score(in_parts.tolist())) >= sum(score(whole.tolist()))
    else:
        assert np.array_equal(in_parts, whole)


@pytest.mark.parametrize("kind", ["dummy prefix", "json"])
def test_a_text_with_no_spaces_is_encoded_in_bounded_parts_with_the_same_ids(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("llmtrain.tokenizer.long_text.MAX_UNSPLIT_CHARACTERS", 2 * PART_CHARACTERS)
    if kind == "json":
        tokenizer = load_tokenizer(write_json_tokenizer(tmp_path, ["</s>"]))
    else:
        tokenizer = SentencePieceTokenizer(stock_sentencepiece(model_type="bpe"))
    lengths, encode = [], tokenizer._encode
    monkeypatch.setattr(tokenizer, "_encode", lambda texts: lengths.extend(map(len, texts)) or encode(texts))
    for text in ("".join(random.Random(0).choices("athe", k=110_000)), "t" + "l" * 110_000, "the" * 37_000):
        short, long = tokenizer.encode(["the", text])
        assert np.array_equal(short, encode_whole(tokenizer, "the"))
        assert np.array_equal(long, encode_whole(tokenizer, text))
    assert max(lengths) < 1.1 * PART_CHARACTERS


@pytest.mark.parametrize("depth", [40, 200_000])
@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "added_tokens.json"])
def test_a_deeply_nested_file_is_refused_by_name(tmp_path, name, depth):
    write_json_tokenizer(tmp_path, ["</s>"])
    (tmp_path / name).write_text('{"model": ' + "[" * depth + "]" * depth + "}")
    with pytest.raises(UserError, match=f"{name} is (nested more than 32|not a tokenizer)"):
        load_tokenizer(tmp_path)
