from collections import Counter

import numpy as np
import pytest

from llmtrain.config.data import SourceConfig
from llmtrain.data.reading import sample
from llmtrain.data.reading.sample import draw_sample, hash_of
from llmtrain.data.sources.source import Source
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
    assert 1 <= len(held) <= 0.06 * len(everything) + 1  # The 5% limit is in characters, and these tokens are bytes.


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


def test_each_validation_source_is_complete_and_counts_its_bytes_in_any_format(tmp_path):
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


def topic_of(text):
    return text.split()[0]


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz", "json", "parquet", "arrow", "csv"])
def test_the_sample_covers_every_topic_of_a_sorted_file(tmp_path, kind):
    texts = [f"topic{n // 55} {n:0230}" for n in range(220)]  # Three times what the sample holds.
    run = Run(tmp_path / "run", write(tmp_path / f"a.{kind}", texts))
    sampled = Counter(map(topic_of, draw_sample(run.corpus.train["train"]).documents))
    assert len(sampled) == 4 and max(sampled.values()) < 1.6 * min(sampled.values())
    assert {"topic0", "topic3"} <= set(map(topic_of, texts_in(run.validation()["train"])))


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(("count", "topics"), [(30, 30), (1000, 10)])
def test_the_sample_covers_many_files_and_reads_a_bounded_part(tmp_path, monkeypatch, val, count, topics):
    for file in range(count):
        write(
            tmp_path / f"corpus/{file:04}.jsonl",
            [f"topic{file * topics // count} {file:04} {n:0170}" for n in range(10)],
        )
    read, read_file = [], Source.read_file
    monkeypatch.setattr(Source, "read_file", lambda *where: read.append(where) or read_file(*where))
    mixture = {"on": SourceConfig(str(val)), "off": SourceConfig(str(tmp_path / "corpus"), weight=0)}
    run = Run(tmp_path / "run", mixture)
    assert len(set(map(topic_of, draw_sample(run.corpus.train["off"]).documents))) == topics
    assert run.counts()["off"] == pytest.approx(count * 10 * 183, rel=0.1)
    assert len(read) <= sample.READ_CHUNKS


@pytest.mark.usefixtures("small_chunks")
def test_a_large_validation_folder_is_sampled_over_its_files(tmp_path):
    for file in range(20):
        write(tmp_path / f"val/{file}.jsonl", [f"topic{file} {n:060}" for n in range(20)])
    run = Run(tmp_path / "run", write(tmp_path / "a.jsonl", ["train"]), val=tmp_path / "val")
    assert len(set(map(topic_of, texts_in(run.validation(max_tokens=2000)["val"])))) > 12


@pytest.mark.usefixtures("small_chunks")
def test_a_large_sequential_file_gives_a_warning_whose_advice_works(tmp_path, caplog):
    texts = [f"topic{n // 2500} {n:070}" for n in range(10_000)]
    Run(tmp_path / "a", write(tmp_path / "a.jsonl.gz", texts))
    assert "a.jsonl.gz can only be read from the start" in caplog.text and "from its beginning" in caplog.text
    caplog.clear()
    run = Run(tmp_path / "b", write(tmp_path / "a.jsonl", texts))
    assert len(set(map(topic_of, run.corpus.held_out["train"].documents))) == 4
    assert "from the start" not in caplog.text


def share_lost(run, name, texts):
    total = sum(map(len, texts))
    return (total - sum(map(len, run.corpus.held_out[name].removed_from(texts)))) / total


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(("distinct", "copies"), [(100, 10), (100, 300), (2000, 15), (7, 1000)])
def test_a_repetitive_corpus_loses_at_most_its_share(tmp_path, distinct, copies):
    texts = [f"{n:070}" for n in range(distinct)] * copies
    assert 0 < share_lost(Run(tmp_path / "run", write(tmp_path / "a.jsonl", texts)), "train", texts) <= 0.05


@pytest.mark.parametrize("seed", range(4))
def test_sources_that_share_text_each_lose_at_most_their_share(tmp_path, seed):
    texts = [f"{seed} {n:070}" for n in range(1000)]
    by_hash = sorted(texts, key=hash_of)
    parts = {"all": texts, "same": texts, "low": by_hash[:100], "high": by_hash[-300:], "few": by_hash[:3] * 500}
    mixture = {name: SourceConfig(str(write(tmp_path / f"{name}.jsonl", part))) for name, part in parts.items()}
    run = Run(tmp_path / "run", mixture)
    assert all(0 < share_lost(run, name, part) <= 0.055 for name, part in parts.items())  # A tail is rounded up.
    assert all(each.rows for each in run.validation().values())


@pytest.mark.usefixtures("small_chunks")
def test_every_token_file_is_in_the_validation_set_and_none_of_that_is_trained_on(tmp_path):
    ids = np.arange(300, 20_300, dtype="<u2")
    for file, part in enumerate(np.split(ids, 20)):
        write(tmp_path / f"corpus/{file}.bin", part.tobytes())
    run = Run(tmp_path / "run", tmp_path / "corpus", tokenizer=ByteTokenizer(30_000))
    held, trained = set(flat(run.validation()["train"])) - {EOS}, set(run.tokens(45_000)) - {EOS}
    assert {(token - 300) // 1000 for token in held} == set(range(20))
    assert not held & trained and len(trained) >= 0.95 * len(ids)
    assert run.counts()["train"] == pytest.approx(len(trained), rel=0.01)


@pytest.mark.usefixtures("small_chunks")
def test_the_sample_covers_the_length_of_files_that_are_sorted_alike(tmp_path):
    for file in range(200):
        write(tmp_path / f"corpus/{file}.jsonl", [f"topic{n // 20} {file} {n:0170}" for n in range(80)])
    run = Run(tmp_path / "run", tmp_path / "corpus")
    assert len(set(map(topic_of, draw_sample(run.corpus.train["train"]).documents))) == 4
