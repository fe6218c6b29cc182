"""Benchmark the data pipeline: throughput against `datasets` streaming, start-up, resume, memory and data wait.

    python benchmarks/data.py [speed start memory wait] [--text FILE.jsonl.gz] [--tokenizer FILE.model]

It builds corpora of distinct documents from the text (by default the demo's), and keeps them in --folder if given.
`start` and `memory` run two ranks as processes. Timing starts after the imports, and covers all the data work before a
run's first step: the listing, the held-out documents, the token count, the validation rows and one batch.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import msgspec

from llmtrain.config.data import DataConfig
from llmtrain.config.monitoring import EvalConfig
from llmtrain.config.tokenizer import TokenizerConfig
from llmtrain.data import Stream, count_tokens, load_corpus, pin_corpus, pin_tokenizer, validation_sets
from llmtrain.data.formats.chunks import CHUNK_BYTES
from llmtrain.data.reading.order import ChunkOrder, EpochCursor
from llmtrain.data.reading.sample import draw_sample
from llmtrain.data.stream.position import POSITION_FORMAT, BufferBoundary, DataPosition, SourcePosition
from llmtrain.data.stream.shuffle_buffer import MAX_SHARDS
from llmtrain.tokenizer import load_tokenizer

SEQ_LEN, BATCH_ROWS, RANKS = 256, 16, 2
CORES = len(os.sched_getaffinity(0))
CASES = ["50MB.jsonl", "5000MB.jsonl", "5000MB.jsonl.zst", "5000MB.txt", "5000MB.parquet", "200MB.files"]


def distinct_documents(text, megabytes, size):
    rng, left = random.Random(0), megabytes * 1e6
    for number in itertools.count():
        start, length = rng.randrange(len(text) - 2 * size), rng.randrange(size // 2, 3 * size // 2)
        yield f"{number}. {text[start : start + length]}\n"
        if (left := left - length) <= 0:
            return


def corpus_at(args, name):
    """Build the corpus called `name`, such as 50MB.jsonl.zst. The suffix `.files` means a folder of 2 kB text files."""
    import pyarrow as pa
    import pyarrow.parquet as pq
    import zstandard

    path, (megabytes, kind) = args.folder / name, name.split("MB.")
    if path.exists():
        return path
    documents = distinct_documents(args.base_text, int(megabytes), 2000 if kind == "files" else 6000)
    partial = args.folder / f"partial-{name}"
    if kind == "files":
        for number, document in enumerate(documents):
            (folder := partial / str(number // 1000)).mkdir(parents=True, exist_ok=True)
            (folder / f"{number}.txt").write_text(document)
    elif kind == "parquet":
        with pq.ParquetWriter(partial, pa.schema({"text": pa.string()})) as writer:
            while rows := list(itertools.islice(documents, 50_000)):  # Row groups of 300 MB.
                writer.write_table(pa.table({"text": rows}))
    else:
        with (
            zstandard.open(partial, "wb", zstandard.ZstdCompressor(1)) if "zst" in kind else partial.open("wb") as file
        ):
            for document in documents:
                file.write(document.encode() if kind == "txt" else msgspec.json.encode({"text": document}) + b"\n")
    return partial.rename(path)


def fresh_run(args):
    shutil.rmtree(args.folder / "runs", ignore_errors=True)
    (folder := args.folder / "runs/run").mkdir(parents=True)
    return folder


def speed(args):
    """Throughput over one epoch. The contenders take turns, and each figure is the median over the rounds."""
    os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
    import datasets
    import sentencepiece

    processor = sentencepiece.SentencePieceProcessor(model_file=str(args.tokenizer))
    texts = list(distinct_documents(args.base_text, args.speed_mb, 6000))
    tokens = sum(len(ids) + 1 for ids in processor.encode(texts, out_type="numpy"))

    def encode(batch):
        return processor.encode(batch, out_type="numpy", num_threads=CORES)

    def bare(path):
        for start in range(0, len(texts), 1000):
            encode(texts[start : start + 1000])

    def streaming_datasets(path):
        builder = "parquet" if path.suffix == ".parquet" else "json"
        rows = datasets.load_dataset(builder, data_files=str(path), split="train", streaming=True, cache_dir=folder)
        assert sum(len(encode(batch["text"])) for batch in rows.iter(1000)) == len(texts)

    def llmtrain(path):
        with Stream(corpus, tokenizer, data, folder, seed=0, rank=0, ranks=1, position=None) as stream:
            for _ in range(tokens // (SEQ_LEN * BATCH_ROWS)):
                stream.take(BATCH_ROWS)

    contenders = {"bare": bare, "datasets": streaming_datasets, "llmtrain cold": llmtrain, "llmtrain cached": llmtrain}
    for kind in args.formats:
        path, speeds = corpus_at(args, f"{args.speed_mb}MB.{kind}"), {name: [] for name in contenders}
        # With a data.val nothing is held out, so all contenders read the same documents.
        data = DataConfig(train=str(path), val=str(corpus_at(args, "1MB.jsonl")), seq_len=SEQ_LEN)
        for _ in range(args.rounds):
            folder = fresh_run(args)
            corpus, tokenizer = pin_corpus(data, folder, resuming=False), load_tokenizer(args.tokenizer)
            for name, contender in contenders.items():
                began = time.perf_counter()
                contender(path)
                speeds[name].append(tokens / (time.perf_counter() - began) / 1e6)
        for name, measured in speeds.items():
            fraction = statistics.median(speed / best for speed, best in zip(measured, speeds["bare"], strict=True))
            spread = f"({min(measured):.2f} to {max(measured):.2f})"
            print(f"{kind:10} {name:16} {statistics.median(measured):6.2f}M tokens/s {spread}, {fraction:.0%} of bare")


def rank_main(rank, barrier, path, tokenizer_path, folder, position, batches):
    data, resuming = DataConfig(train=str(path), seq_len=SEQ_LEN), position is not None
    barrier.wait()
    began = time.perf_counter()
    if rank == 0:
        corpus = pin_corpus(data, folder, resuming=resuming)
        tokenizer = pin_tokenizer(TokenizerConfig(path=str(tokenizer_path)), 0, corpus, folder, resuming=resuming)
        count_tokens(corpus, tokenizer, data, folder)
    barrier.wait()
    corpus, tokenizer = load_corpus(data, folder), load_tokenizer(folder)
    validation_sets(corpus, tokenizer, data, folder, EvalConfig().tokens)
    with Stream(corpus, tokenizer, data, folder, seed=0, rank=rank, ranks=RANKS, position=position) as stream:
        stream.take(BATCH_ROWS)
        seconds = time.perf_counter() - began
        for _ in range(batches):
            stream.take(BATCH_ROWS)
        barrier.wait()
    # getrusage would not work, because a process inherits that peak from its parent.
    peak_kib = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return seconds, peak_kib / 1024, stream.position


def on_ranks(args, path, folder, position=None, batches=0):
    """Return the slower rank's time to the first batch, the larger peak memory in MiB, and the data position."""
    os.environ["LOCAL_WORLD_SIZE"] = str(RANKS)
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(RANKS, context) as pool:
        common = (manager.Barrier(RANKS, timeout=600), path, args.tokenizer, folder, position, batches)
        jobs = [pool.submit(rank_main, rank, *common) for rank in range(RANKS)]
        seconds, peaks, positions = zip(*(job.result() for job in jobs), strict=True)
    del os.environ["LOCAL_WORLD_SIZE"]
    return max(seconds), max(peaks), positions[0]


def position_after(path, folder, fraction):
    """The data position after this fraction of an epoch, with full-size shuffle buffers, found without tokenising."""
    source = load_corpus(DataConfig(train=str(path)), folder).train["train"]
    shards = int(fraction * int(path.name.split("MB")[0]) * 1e6 / CHUNK_BYTES)
    _, cursor = ChunkOrder(source, 0, "train", 0).next_chunks(EpochCursor(), shards)
    sources = {"train": SourcePosition(BufferBoundary(cursor=cursor, shards=MAX_SHARDS))}
    return msgspec.to_builtins(DataPosition(POSITION_FORMAT, SEQ_LEN, {"train": 1.0}, {}, sources))


def start(args):
    for name in args.cases:
        path, folder = corpus_at(args, name), fresh_run(args)
        first, _, position = on_ranks(args, path, folder)
        early, _, _ = on_ranks(args, path, folder, position)
        uncached, _, position = on_ranks(args, path, folder, position_after(path, folder, 0.9))
        late, _, _ = on_ranks(args, path, folder, position)
        print(
            f"{name:18} first batch {first:.2f} s; resume at the start {early:.2f} s, at 90% {late:.2f} s "
            f"(with no cache {uncached:.1f} s)"
        )


def memory(args):
    """Peak memory in the steady state, over three full-size shuffle buffers."""
    for name in args.cases:
        path, folder = corpus_at(args, name), fresh_run(args)
        on_ranks(args, path, folder)
        batches = int(2.2 * MAX_SHARDS * CHUNK_BYTES * args.tokens_per_byte) // (SEQ_LEN * BATCH_ROWS)
        _, peak, _ = on_ranks(args, path, folder, position_after(path, folder, 0), batches)
        print(f"{name:18} peak {peak:.0f} MiB per rank")


def wait(args):
    """The time that a real run waits for data, with an empty cache. The first step is left out, since it includes
    start-up.
    """
    folder = fresh_run(args)
    settings = [
        f"data.train={corpus_at(args, '50MB.jsonl.zst')}",
        f"tokenizer.path={args.tokenizer}",
        f"run.dir={folder}",
    ]
    settings += ["model.dim=256", "train.batch_tokens=4096", "train.steps=60", "log.every=1", "wandb.mode=disabled"]
    settings += ["train.compile=false", "eval.tokens=4096"]
    subprocess.run([sys.executable, "-m", "llmtrain", "train", *settings], check=True, capture_output=True)
    steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()][1:]
    waited = sum(step["perf/data_wait_s"] for step in steps)
    seconds = sum(4096 / step["perf/tokens_per_s"] for step in steps)
    print(f"waiting for data: {waited / seconds:.3%} of {len(steps)} steps of {seconds / len(steps):.2f} s")


def main():
    parts = {"speed": speed, "start": start, "memory": memory, "wait": wait}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--text", default="demo:shakespeare")
    parser.add_argument("--tokenizer", help="a sentencepiece model; by default one is trained")
    parser.add_argument("--folder", type=Path, help="where the corpora are kept; the default cases need 15 GB")
    parser.add_argument("--cases", nargs="+", default=CASES, help="the corpora of `start` and `memory`")
    parser.add_argument("--formats", nargs="+", default=["jsonl", "jsonl.zst", "parquet"], help="of `speed`")
    parser.add_argument("--speed-mb", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        args.folder, kept = (args.folder or Path(scratch)).absolute(), Path(scratch) / "tokenizer"
        kept.mkdir()
        args.folder.mkdir(parents=True, exist_ok=True)
        corpus = pin_corpus(DataConfig(train=args.text), kept, resuming=False)
        tokenizer = pin_tokenizer(TokenizerConfig(path=args.tokenizer), 4096, corpus, kept, resuming=False)
        args.tokenizer, args.base_text = kept / "tokenizer.model", "".join(draw_sample(corpus.train["train"]).documents)
        args.tokens_per_byte = count_tokens(corpus, tokenizer, DataConfig(), kept)["train"] / corpus.text_bytes
        for name in args.parts:
            parts[name](args)


if __name__ == "__main__":
    main()
