import json
import random
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
import xxhash

from llmtrain.config.data import SourceConfig
from llmtrain.data import load_corpus
from llmtrain.errors import UserError
from tests.data.corpora import EOS, ByteTokenizer, Run, documents, plain, serialised, tokens_of, write

pytestmark = pytest.mark.usefixtures("small_chunks")

KINDS = ["jsonl", "jsonl.gz", "jsonl.zst", "json", "csv", "parquet", "arrow"]


def random_corpus(folder, rng, sizes=(1, 3, 30, 90)):
    texts = []
    for number in range(rng.choice([1, 2, 5, 20])):
        some = documents(rng.choice(sizes), seed=number)
        write(folder / f"{number}.{rng.choice(KINDS)}", some)
        texts += some
    return texts


def take_on_ranks(run, ranks, batches, position, **settings):
    """Take the batches on every rank. Return the rows in their global order, and the position after them."""
    rows = []
    with ExitStack() as stack, ThreadPoolExecutor(ranks) as pool:
        streams = [
            stack.enter_context(run.stream(position, rank=rank, ranks=ranks, **settings)) for rank in range(ranks)
        ]
        for size in batches:
            shares = list(pool.map(lambda stream, size=size: plain(stream.take(size)), streams))
            assert sum(map(len, shares)) == size
            rows += [shares[index % ranks][index // ranks] for index in range(size)]
        assert all(stream.position == streams[0].position for stream in streams)
        return rows, streams[0].position


class UniqueIdTokenizer(ByteTokenizer):
    """Gives every token of the corpus its own id."""

    def __init__(self, texts):
        ends = np.cumsum([EOS + 1, *map(len, texts)])
        super().__init__(int(ends[-1]))
        self.ids = {
            text: np.arange(start, end, dtype=np.int32) for text, start, end in zip(texts, ends, ends[1:], strict=False)
        }

    def encode(self, texts):
        return [self.ids[text] for text in texts]


@pytest.mark.parametrize("seed", range(12))
def test_every_token_appears_once_per_epoch_and_in_order_within_its_document(tmp_path, val, seed):
    rng = random.Random(seed)
    texts = random_corpus(tmp_path / "corpus", rng)
    tokenizer, seq_len = UniqueIdTokenizer(texts), rng.choice([7, 64, 5000])
    run = Run(tmp_path / "run", tmp_path / "corpus", val=val, tokenizer=tokenizer, seq_len=seq_len)
    expected = [EOS] * len(texts) + list(range(EOS + 1, tokenizer.vocab_size))
    rows = run.rows(2 * len(expected) // seq_len + 1, seed=seed)
    tokens = [token for row, _, _ in rows for token in row]
    assert sorted(tokens[: len(expected)]) == sorted(tokens[len(expected) : 2 * len(expected)]) == expected

    firsts, lasts = ({int(ids[end]) for ids in tokenizer.ids.values()} for end in (0, -1))
    for row, lengths, before in rows:
        assert len(row) == sum(lengths) == seq_len
        assert min(lengths) > 0
        assert (np.cumsum(lengths)[:-1] - 1).tolist() == [at for at, token in enumerate(row[:-1]) if token == EOS]
        for previous, token in zip([EOS if before is None else before, *row], row, strict=False):
            assert token in firsts if previous == EOS else token == (EOS if previous in lasts else previous + 1)


@pytest.mark.parametrize("seed", range(8))
def test_rows_are_the_same_for_any_ranks_batches_cache_and_resume_points(tmp_path, seed):
    rng = random.Random(seed)
    for name in "ab":
        random_corpus(tmp_path / name, rng, sizes=(8, 30, 90))
    train = {name: SourceConfig(str(tmp_path / name), rng.uniform(0.2, 1)) for name in "ab"}
    run = Run(tmp_path / "run", train, seq_len=rng.choice([50, 300]))
    rows, position = [], None
    for _ in range(5):
        cache = rng.choice(["kept", "deleted", "damaged", "small", "off"])
        if cache == "deleted":
            shutil.rmtree(tmp_path / "token-cache", ignore_errors=True)
        for path in tmp_path.glob("token-cache/entries/*.entry") if cache == "damaged" else ():
            content = bytearray(path.read_bytes() or b"emptied in an earlier round")
            content[rng.randrange(len(content))] ^= 1
            path.write_bytes(rng.choice([content, content[:-1], b""]))
        run.corpus = load_corpus(run.data, run.folder)
        batches = [rng.choice([0, 1, 2, 40, 150]) for _ in range(3)]
        cache_gb = {"small": 2e-5, "off": 0}.get(cache, 1)
        more, position = take_on_ranks(run, rng.choice([1, 2, 3, 5]), batches, position, cache_gb=cache_gb)
        rows += more
    assert rows == run.rows(len(rows), cache_gb=0)
    assert len(json.dumps(position)) < 2000


def test_a_resume_works_at_every_row_across_shuffle_buffers_and_epochs(tmp_path, val):
    texts = documents(100)
    run = Run(tmp_path / "run", write(tmp_path / "a.jsonl.gz", texts), val=val, seq_len=500)
    expected = run.rows(2 * len(tokens_of(texts)) // 500 + 3)
    position = None
    for row in expected:
        taken, position = take_on_ranks(run, 1, [1], position)
        assert taken == [row]
    assert position["cursors"]["train"]["mark"]["epoch"] == 2


def test_a_format_1_position_gives_the_same_rows_in_every_version(tmp_path, val):
    for number, kind in enumerate(["jsonl", "csv", "json"]):
        write(tmp_path / f"corpus/{number}.{kind}", documents(90, number))
    run = Run(tmp_path / "run", tmp_path / "corpus", val=val)
    position = {
        "format": 1,
        "seq_len": 32,
        "shares": {"train": 1.0},
        "drawn": {"train": 300},
        "cursors": {
            "train": {
                "mark": {
                    "epoch": 0,
                    "place": {
                        "group": 1,
                        "started": 0,
                        "open": [[0, 1, 0], [0, 6, 0], [2, 0, 0], [0, 3, 0], [1, 0, 0], [0, 2, 0], [0, 7, 0]],
                    },
                    "pieces": 8,
                    "lead": 29,
                    "epoch_share": 0.1281835655934647,
                    "empty_rows": 0,
                    "bad_rows": 0,
                },
                "row": 132,
                "tokens": 9600,
            }
        },
    }
    assert xxhash.xxh3_64_hexdigest(json.dumps(run.rows(1000, position=position)).encode()) == "be6474fd9a063c02"
    with pytest.raises(UserError, match="newer llmtrain"):
        run.stream(position | {"format": 3})


def test_the_work_of_a_resume_does_not_grow_with_the_step(tmp_path, val):
    texts = documents(12_000)
    run = Run(tmp_path / "run", write(tmp_path / "a.jsonl", texts), val=val, seq_len=1024, cache_gb=0)
    size = len(tokens_of(texts))
    _, position = take_on_ranks(run, 1, [int(1.6 * size) // 1024], None)
    run.tokenizer = ByteTokenizer()
    run.rows(1, position=position)
    assert 0 < run.tokenizer.characters <= 2 * 64 * 2048 < size / 4  # This shuffle buffer and the next.


def test_epochs_and_seeds_differ(tmp_path, val):
    texts = documents(50)
    size = len(tokens_of(texts))
    run = Run(tmp_path / "run", write(tmp_path / "a.jsonl", texts), val=val)
    tokens = run.tokens(2 * size)
    assert tokens[:size] != tokens[size:]
    assert tokens[:size] != run.tokens(size, seed=1)


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz", "parquet"])
def test_four_single_topic_files_mix_within_a_batch(tmp_path, val, kind):
    for topic in "abcd":
        write(tmp_path / f"corpus/{topic}.{kind}", [topic * 80 + str(random.Random(n).random()) for n in range(600)])
    with Run(tmp_path / "run", tmp_path / "corpus", val=val).stream() as stream:
        for _ in range(40):
            assert set(b"abcd") <= set(np.concatenate([row.tokens for row in stream.take(64)]).tolist())


def letters(tmp_path, **weights):
    """Sources of very different sizes and document lengths, each written in its own letter."""
    shapes = {"a": (3, 10), "b": (60, 700), "c": (400, 20)}
    return {
        name: SourceConfig(str(write(tmp_path / f"{name}.jsonl", [name * shapes[name][1]] * shapes[name][0])), weight)
        for name, weight in weights.items()
    }


def drawn(stream, rows):
    return Counter(chr(row.tokens.min()) for row in stream.take(rows))


def test_weights_hold_in_tokens_over_any_stretch_and_each_source_repeats_on_its_own(tmp_path, val):
    with Run(tmp_path / "run", letters(tmp_path, a=1, b=6, c=3), val=val).stream() as stream:
        for size in [13, 50, 7, 330]:
            counts = drawn(stream, size)
            assert all(abs(counts[name] - share * size) < 1.5 for name, share in {"a": 0.1, "b": 0.6, "c": 0.3}.items())
        progress = stream.progress()
    assert [progress[f"data/{name}/tokens"] for name in "abc"] == [40 * 32, 240 * 32, 120 * 32]
    assert progress["data/a/epochs"] == pytest.approx(40 * 32 / 33, abs=1)
    assert progress["data/b/epochs"] == pytest.approx(240 * 32 / (60 * 701), rel=0.1)


def test_weights_can_change_on_a_resume(tmp_path, val):
    _, position = take_on_ranks(Run(tmp_path / "run", letters(tmp_path, a=1, b=9, c=1), val=val), 1, [110], None)
    run = Run(tmp_path / "run", letters(tmp_path, a=1, b=1, c=0), val=val, resuming=True)
    with run.stream(position) as stream:
        assert drawn(stream, 20) == {"a": 10, "b": 10}  # The new weights do not compensate for earlier steps.
        assert stream.progress()["data/b/tokens"] == 100 * 32
        assert stream.position["cursors"]["c"] == position["cursors"]["c"]


def test_a_position_resumes_with_a_different_seq_len(tmp_path, val):
    run = Run(tmp_path / "run", write(tmp_path / "a.jsonl", documents(200)), val=val)
    _, position = take_on_ranks(run, 1, [400], None)
    assert {len(tokens) for tokens, _, _ in run.rows(50, position=position, seq_len=512)} == {512}


def test_a_source_can_keep_only_long_documents(tmp_path, val):
    texts = documents(60)
    path = str(write(tmp_path / "a.jsonl", texts))
    expected = tokens_of(text for text in texts if len(text.encode()) + 1 >= 100)
    run = Run(tmp_path / "run", {"long": SourceConfig(path, min_tokens=100)}, val=val)
    assert run.counts() == {"long": len(expected)}
    assert sorted(run.tokens(len(expected))) == sorted(expected)
    run = Run(tmp_path / "run", {"long": SourceConfig(path, min_tokens=10_000)}, val=val)
    for use in (run.counts, lambda: run.rows(1)):
        with pytest.raises(UserError, match=r"data.train.long: nothing is left.*min_tokens=10000"):
            use()


def test_a_late_bad_row_stops_every_rank_at_the_same_row_and_the_run_can_resume(tmp_path, val):
    path = write(tmp_path / "a.jsonl.gz", serialised(documents(500), "jsonl") + b"oops\n")
    run = Run(tmp_path / "run", path, val=val)
    positions = []
    for rank in range(2):
        with run.stream(rank=rank, ranks=2) as stream:
            with pytest.raises(UserError, match=r"^data.train: .*a.jsonl.gz, line 501"):
                for _ in range(1000):
                    position = stream.position
                    stream.take(10)
            assert stream.position == position
            positions.append(position)
    assert positions[0] == positions[1]

    lenient = Run(tmp_path / "run", path, val=val, skip_bad_rows=True, resuming=True)
    done = position["drawn"]["train"]
    with lenient.stream(position) as stream:
        assert plain(stream.take(100)) == lenient.rows(done + 100)[done:]
        assert stream.progress()["data/train/bad_rows"] == 1
    with pytest.raises(UserError, match="line 501"):  # The cache does not hide it.
        run.rows(done + 100)


def test_closing_the_stream_in_mid_file_stops_its_threads(tmp_path, val):
    before = set(threading.enumerate())
    Run(tmp_path / "run", write(tmp_path / "a.parquet", documents(3000)), val=val).rows(1)
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
        assert not thread.is_alive()


def test_a_run_that_outpaces_tokenising_is_warned(tmp_path, val, caplog):
    with Run(tmp_path / "run", write(tmp_path / "a.jsonl", documents(300)), val=val).stream() as stream:
        stream.take(1)
        stream.warn_if_slower_than(1e-3)
        assert "llmtrain prepare" not in caplog.text
        stream.warn_if_slower_than(1e15)
    assert "llmtrain prepare" in caplog.text
