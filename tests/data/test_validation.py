import numpy as np
import pytest

from llmtrain.config.data import SourceConfig
from tests.data.corpora import EOS, ByteTokenizer, Run, documents, plain, tokens_of, write


def flat(validation):
    return [token for row in validation.rows for token in row.tokens.tolist()]


def texts_in(validation):
    tokens = np.array(flat(validation))
    return [ByteTokenizer().decode(part) for part in np.split(tokens, np.flatnonzero(tokens == EOS)[:-1] + 1)]


@pytest.mark.parametrize("count", [1, 3, 25, 300])
def test_held_out_and_training_tokens_make_up_the_corpus(tmp_path, count):
    texts = documents(count)
    run = Run(tmp_path / "run", write(tmp_path / "a.jsonl", texts))
    held, everything = flat(run.validation()["train"]), tokens_of(texts)
    assert sorted(held + run.tokens(run.counts()["train"])) == sorted(everything)
    assert 1 <= len(held) <= 0.06 * len(everything) + 1  # The share is of characters, and these tokens are bytes.


@pytest.mark.usefixtures("small_chunks")
def test_copies_of_held_out_documents_beyond_the_sample_are_kept_out_too(tmp_path):
    texts = [f"{n:07}" for n in range(1500)]
    for name in "abc":
        write(tmp_path / f"corpus/{name}.jsonl", texts)
    run = Run(tmp_path / "run", tmp_path / "corpus", seq_len=8)
    held = set(texts_in(run.validation()["train"]))
    assert 0 < len(held) <= 0.05 * 3 * 1500
    trained = {run.tokenizer.decode(tokens) for tokens, _, _ in run.rows(3 * (1500 - len(held)))}
    assert trained == set(texts) - held


def test_one_document_repeated_still_trains(tmp_path):
    run = Run(tmp_path / "run", write(tmp_path / "a.jsonl", ["the same again " * 20] * 100))
    assert run.counts()["train"] > 0.9 * 100 * 300


@pytest.mark.parametrize("name", ["a.txt", "a.bin"])
def test_the_tail_of_a_single_document_or_a_token_file_is_held_out(tmp_path, name):
    content = b"a" * 1890 + b"bcdefghijk" * 11
    path = write(tmp_path / name, content if name == "a.txt" else np.array(list(content), "<u2").tobytes())
    run = Run(tmp_path / "run", path)
    everything = [*content, EOS] if name == "a.txt" else list(content)
    validation = run.validation()["train"]
    held = flat(validation)
    assert held == everything[1900:]
    assert (validation.rows[0].before, validation.text_bytes) == (everything[1899], 100)
    assert run.counts() == {"train": 1900}


def test_each_validation_source_is_whole_with_its_bytes_in_any_format(tmp_path):
    texts = documents(30)
    val = {kind: SourceConfig(str(write(tmp_path / f"val.{kind}", texts))) for kind in ("jsonl", "parquet")}
    sets = Run(tmp_path / "run", write(tmp_path / "a.jsonl", ["train"]), val=val).validation()
    assert sorted(texts_in(sets["jsonl"])) == sorted(texts)
    assert sets["jsonl"].text_bytes == len("".join(texts).encode())
    assert plain(sets["jsonl"].rows) == plain(sets["parquet"].rows)


def test_a_large_validation_set_is_bounded(tmp_path):
    path = write(tmp_path / "a.jsonl", [f"{n:099}" for n in range(300)])
    validation = Run(tmp_path / "run", path, val=path).validation(max_tokens=250)["val"]
    assert (len(flat(validation)), validation.text_bytes) == (250, 248)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("kind", ["jsonl", "parquet", "arrow"])
def test_a_large_corpus_is_estimated_from_a_sample(tmp_path, val, kind):
    texts = documents(4000, longest=10)
    run = Run(tmp_path / "run", write(tmp_path / f"a.{kind}", texts), val=val)
    assert run.counts()["train"] == pytest.approx(len(tokens_of(texts)), rel=0.1)
    assert run.corpus.text_bytes == pytest.approx(len("".join(texts).encode()), rel=0.1)
    assert run.tokenizer.characters < sum(map(len, texts)) / 4
