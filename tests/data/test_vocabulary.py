import json
import re

import numpy as np
import pytest

from llmtrain.config.data import SourceConfig
from llmtrain.config.tokenizer import TokenizerConfig
from llmtrain.data import pin_tokenizer
from llmtrain.errors import UserError
from llmtrain.tokenizer import SentencePieceTokenizer, fingerprint, load_tokenizer
from tests.data.corpora import Run, write
from tests.tokenizer.test_convert import CIRCULAR, LOSSLESS, extended
from tests.tokenizer.test_load import stock_sentencepiece, write_json_tokenizer
from tests.tokenizer.texts import scenes


def pin(run, resuming=False, default=400, **settings):
    return pin_tokenizer(TokenizerConfig(**settings), default, run.corpus, run.folder, resuming=resuming)


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "run", write(tmp_path / "a.jsonl", scenes()))


def test_the_trained_tokenizer_covers_every_source_and_is_the_same_with_or_without_the_cache(tmp_path):
    train = {
        "plays": SourceConfig(str(write(tmp_path / "a.jsonl", scenes())), 9),
        "other": SourceConfig(str(write(tmp_path / "b.jsonl", [f"жираф {n}" for n in range(900)]))),
    }
    cached = [pin(Run(tmp_path / "run", train, cache_gb=size)) for size in (1, 1, 0)]
    assert len({fingerprint(tokenizer) for tokenizer in [*cached, load_tokenizer(tmp_path / "run")]}) == 1
    assert [len(ids) for ids in cached[0].encode(["жираф", " the"])] == [1, 1]


def test_a_mixture_gets_one_tokenizer_whatever_its_weights_and_their_order(tmp_path):
    paths = {
        "plays": write(tmp_path / "a.jsonl", [f"{n} {scene}" for n in range(30) for scene in scenes()]),
        "other": write(tmp_path / "b.jsonl", [f"{'жираф,' * 9} {n}" for n in range(3000)]),
    }
    sweep = ({"plays": 1, "other": 0}, {"other": 999, "plays": 1})
    trains = ({name: SourceConfig(str(paths[name]), weight) for name, weight in job.items()} for job in sweep)
    first, second = (pin(Run(tmp_path / "run", train, cache_gb=0)) for train in trains)
    assert fingerprint(first) == fingerprint(second)
    assert len(first.encode(["жираф"])[0]) == 1


@pytest.mark.parametrize(
    ("options", "text", "lost"),
    [
        (LOSSLESS | {"byte_fallback": False}, "my жираф is so", 10 / 19),
        ({"byte_fallback": True}, "if x:\n\tgo on", 2 / 12),
        (LOSSLESS | {"normalization_rule_name": "nfkc_cf"}, "To Be Or Not", 4 / 12),
    ],
)
def test_a_lossy_tokenizer_is_refused_with_its_loss_until_the_printed_key_accepts_it(
    tmp_path, caplog, options, text, lost
):
    path = str(write(tmp_path / "lossy.model", stock_sentencepiece(**options)))
    train = {
        "fine": SourceConfig(str(write(tmp_path / "a.jsonl", [f"to be {'so ' * n}." for n in range(99)])), 99),
        "hard": SourceConfig(str(write(tmp_path / "b.jsonl", [text] * 200))),
    }
    run = Run(tmp_path / "run", train)
    with pytest.raises(UserError, match=rf"^data.train.hard: the tokenizer loses {lost:.1%} of the text") as refusal:
        pin(run, path=path)
    assert text not in str(refusal.value)
    assert not (run.folder / "tokenizer.model").exists()
    (key,) = re.findall(r"tokenizer\.(\w+)=true", str(refusal.value))
    accepted = pin(run, path=path, **{key: True})
    assert f"loses {lost:.1%}" in caplog.text
    assert fingerprint(pin(run, path=path, resuming=True)) == fingerprint(accepted)


def test_bits_per_byte_counts_only_the_bytes_that_a_lossy_tokenizer_keeps(tmp_path, caplog):
    path, counted = write(tmp_path / "a.jsonl", ["my жираф is so"] * 20), {}
    for fallback in (True, False):
        tokenizer = SentencePieceTokenizer(stock_sentencepiece(**LOSSLESS | {"byte_fallback": fallback}))
        (held,) = (
            Run(tmp_path / "run", write(tmp_path / "b.jsonl", scenes(2)), val=path, tokenizer=tokenizer)
            .validation()
            .values()
        )
        counted[fallback] = held.text_bytes, "Bits per byte counts only" in caplog.text
    assert counted == {True: (20 * 19, False), False: (20 * len("my  is so"), True)}


def test_a_dummy_prefix_or_a_rare_unknown_character_is_no_reason_to_refuse(tmp_path, caplog):
    path = write(tmp_path / "a.model", stock_sentencepiece(**LOSSLESS | {"byte_fallback": False}))
    texts = [f" to be {'so ' * n}" for n in range(99)]
    pin(Run(tmp_path / "run", write(tmp_path / "a.jsonl", [*texts, "so ж"])), path=str(path))
    assert "loses" not in caplog.text


def test_a_model_that_will_not_export_exactly_is_reported_at_the_first_start(tmp_path, caplog):
    path = write(tmp_path / "a.model", extended(*CIRCULAR))
    pin(Run(tmp_path / "run", write(tmp_path / "a.jsonl", [f"上海上 海上海 {n}" for n in range(50)])), path=str(path))
    assert "different ids for 50 of 50 samples" in caplog.text


def test_a_run_that_began_without_the_folders_added_tokens_still_resumes(tmp_path, run):
    write_json_tokenizer(tmp_path, ["</s>"])
    began = pin(run, path=str(tmp_path))
    (tmp_path / "added_tokens.json").write_text(json.dumps({"mitoflux": 600}))
    assert load_tokenizer(tmp_path).vocab_size == 601
    assert fingerprint(pin(run, path=str(tmp_path), resuming=True)) == fingerprint(began)


def test_the_default_size_shrinks_and_an_explicit_one_is_refused(run):
    size = pin(run, default=100_000).vocab_size
    assert size < 100_000
    with pytest.raises(UserError, match=f"vocab_size=100000, but this text yields only {size}"):
        pin(run, vocab_size=100_000)


def test_a_size_that_disagrees_with_the_file_is_refused_with_both_numbers(run):
    pin(run)
    with pytest.raises(UserError, match=r"vocab_size=512, but .* has 400 tokens"):
        pin(run, path=str(run.folder), vocab_size=512)


def test_a_resume_identifies_the_tokenizer_by_content(tmp_path, run):
    other = write(tmp_path / "other.model", pin(run, default=300).files["tokenizer.model"])
    first = write(tmp_path / "first.model", pin(run).files["tokenizer.model"])
    expected = fingerprint(pin(run, path=str(first)))
    moved = first.rename(tmp_path / "moved.model")
    for path in (moved, first):
        assert fingerprint(pin(run, resuming=True, path=str(path), vocab_size=400)) == expected
    for path in (other, write(first, other.read_bytes())):
        with pytest.raises(UserError, match="not the tokenizer that this run began with") as refusal:
            pin(run, resuming=True, path=str(path))
    (advised,) = re.findall("Set tokenizer.path=(.*) to resume", str(refusal.value))
    assert fingerprint(pin(run, resuming=True, path=advised)) == expected


def test_token_files_need_their_tokenizer(tmp_path):
    with pytest.raises(UserError, match=r"a.bin holds tokens. Set tokenizer.path"):
        pin(Run(tmp_path / "run", write(tmp_path / "a.bin", np.arange(200, dtype="<u2").tobytes())))


def test_a_20_mb_document_stays_one_document_with_one_eos(tmp_path, val, run):
    text = ("".join(scenes()) + "</s>") * (20_000_000 // len("".join(scenes())) + 1)
    large = Run(
        tmp_path / "large", write(tmp_path / "large.jsonl.zst", [text]), val=val, tokenizer=pin(run), seq_len=4096
    )
    count = large.counts()["train"]
    with large.stream() as stream:
        tokens = np.concatenate([row.tokens for row in stream.take(count // 4096 + 2)])
    (end,) = np.flatnonzero(tokens == large.tokenizer.eos_id)
    sizes = np.array([len(large.tokenizer.decode([token])) for token in range(large.tokenizer.vocab_size)])
    assert sizes[tokens[:end]].sum() == len(text)
