import numpy as np
import pytest

from llmtrain.config.data import SourceConfig
from llmtrain.config.tokenizer import TokenizerConfig
from llmtrain.data import pin_tokenizer
from llmtrain.errors import UserError
from llmtrain.tokenizer import fingerprint, load_tokenizer
from tests.data.corpora import Run, write
from tests.tokenizer.texts import scenes


def pin(run, resuming=False, default=400, **settings):
    return pin_tokenizer(TokenizerConfig(**settings), default, run.corpus, run.folder, resuming=resuming)


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "run", write(tmp_path / "a.jsonl", scenes()))


def test_the_trained_tokenizer_learns_from_every_source_and_not_from_the_cache(tmp_path):
    train = {
        "plays": SourceConfig(str(write(tmp_path / "a.jsonl", scenes())), 9),
        "other": SourceConfig(str(write(tmp_path / "b.jsonl", [f"жираф {n}" for n in range(900)]))),
    }
    cached = [pin(Run(tmp_path / "run", train, cache_gb=size)) for size in (1, 1, 0)]
    assert len({fingerprint(tokenizer) for tokenizer in [*cached, load_tokenizer(tmp_path / "run")]}) == 1
    assert [len(ids) for ids in cached[0].encode(["жираф", " the"])] == [1, 1]


def test_the_default_size_shrinks_and_an_explicit_one_is_refused(run):
    size = pin(run, default=100_000).vocab_size
    assert size < 100_000
    with pytest.raises(UserError, match=f"vocab_size=100000, but this text has only {size}"):
        pin(run, vocab_size=100_000)


def test_a_size_that_disagrees_with_the_file_is_refused_with_both_numbers(run):
    pin(run)
    with pytest.raises(UserError, match=r"vocab_size=512, but .* has 400 tokens"):
        pin(run, path=str(run.folder), vocab_size=512)


def test_a_resume_knows_the_tokenizer_by_content(tmp_path, run):
    other = write(tmp_path / "other.model", pin(run, default=300).files["tokenizer.model"])
    first = write(tmp_path / "first.model", pin(run).files["tokenizer.model"])
    expected = fingerprint(pin(run, path=str(first)))
    moved = first.rename(tmp_path / "moved.model")
    for path in (moved, first):
        assert fingerprint(pin(run, resuming=True, path=str(path), vocab_size=400)) == expected
    for path in (other, write(first, other.read_bytes())):
        with pytest.raises(UserError, match="not the tokenizer that this run began with"):
            pin(run, resuming=True, path=str(path))


def test_token_files_need_their_tokenizer(tmp_path):
    with pytest.raises(UserError, match=r"a.bin holds tokens. Set tokenizer.path"):
        pin(Run(tmp_path / "run", write(tmp_path / "a.bin", np.arange(200, dtype="<u2").tobytes())))


def test_a_20_mb_document_is_whole_with_one_end_token(tmp_path, val, run):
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
