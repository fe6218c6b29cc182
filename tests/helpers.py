import json
import lzma
import multiprocessing.connection
import os
import random
import subprocess
import sys
import tempfile
import traceback
import weakref
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from llmtrain.checkpoint.manifest import read_manifest
from llmtrain.checkpoint.restore import restore
from llmtrain.config.compose import compose
from llmtrain.config.parallel import layout_of
from llmtrain.data.rows import Row
from llmtrain.model.size import model_size
from llmtrain.parallel.mesh import make_mesh
from llmtrain.recipe import derive_recipe, derive_shape
from llmtrain.runs.folder import RunFolder
from llmtrain.runtime.shards import Shard
from llmtrain.runtime.world import World, connect
from llmtrain.step.stepper import Stepper
from llmtrain.training.auto_settings import choose_runtime_settings
from llmtrain.training.loop import train

ROOT = Path(__file__).resolve().parents[1]
CPU = World(torch.device("cpu"))
VOCAB = 301
# 3 divides none of these sizes, and there are fewer layers than ranks.
SMALL = (
    "model.dim=32",
    "model.layers=2",
    "model.heads=4",
    "model.kv_heads=2",
    "model.ffn_dim=40",
    "data.seq_len=32",
    "train.batch_tokens=224",
    "train.steps=10",
    "train.precision=fp32",
    "train.compile=false",
)


@cache
def settings(*overrides, vocab_size=VOCAB):
    """A complete config for a small model, with no corpus behind it."""
    return derived(compose("data.train=none", *SMALL, *overrides), vocab_size)


def derived(config, vocab_size, epoch_tokens=10**6):
    config = derive_shape(config, 0)
    size = model_size(config.model, vocab_size, config.data.seq_len)
    return derive_recipe(config, vocab_size, epoch_tokens, size.active_parameters)


def make_stepper(config, world=CPU):
    return Stepper(
        config, make_mesh(config.parallel, world), choose_runtime_settings(config, config.train.steps, world), 1, world
    )


def random_rows(count, seq_len, seed=0, vocab_size=VOCAB):
    """Rows of uneven documents; the last is short."""
    rng = np.random.default_rng(seed)
    rows = []
    for length in [seq_len] * (count - 1) + [seq_len // 2]:
        ends = np.flatnonzero(rng.random(length - 1) < 3 / seq_len) + 1
        rows.append(Row(rng.zipf(1.5, length).astype(np.int32) % vocab_size, np.diff([0, *ends, length]), 5))
    return rows


def take_steps(stepper, steps=None):
    """Each step's report, on the same global batches whatever the number of ranks."""
    config, world = stepper.config, stepper.world
    layout, reports = layout_of(config.parallel, world.size), []
    for step in steps or range(1, config.train.steps + 1):
        rows = random_rows(config.train.batch_tokens // config.data.seq_len, config.data.seq_len, seed=step)
        reports.append(stepper.step(rows[layout.data_rank(world.rank) :: layout.data_ranks], step, config.train.steps))
    return [{name: value.item() for name, value in report.items()} for report in reports]


def whole(shards, world):
    """Put the ranks' shards together."""
    tensors = {name: torch.full(shard.shape, torch.nan) for name, shard in shards.items()}
    for held in world.gather({name: (shard.offset, shard.local.cpu().numpy()) for name, shard in shards.items()}):
        for name, (offset, part) in held.items():
            tensors[name][tuple(slice(a, a + n) for a, n in zip(offset, part.shape, strict=True))] = torch.tensor(part)
    return tensors


def make_small_run(folder):
    with lzma.open(ROOT / "llmtrain/demo/shakespeare.jsonl.xz") as scenes:
        text = "".join(json.loads(next(scenes))["text"] for _ in range(8))
    rng, documents = random.Random(0), []
    while text:
        length = rng.choice([5, 20, 60, 400])
        documents, text = [*documents, json.dumps({"text": text[:length]})], text[length:]
    (folder / "train.jsonl").write_text("\n".join(documents[12:]))
    (folder / "val.jsonl").write_text("\n".join(documents[:12]))
    common = (*SMALL, f"data.train={folder}/train.jsonl", f"data.val={folder}/val.jsonl", "log.every=1")
    common += ("wandb.mode=disabled", "eval.sample_tokens=4")
    train(compose(*common, f"tokenizer.vocab_size={VOCAB}", f"run.dir={folder}/first", "train.steps=1"), CPU)
    return (*common, f"tokenizer.path={folder}/first/tokenizer.model")


def run(world, *overrides):
    return train(compose(*overrides), world)


def column(folder, key):
    return [row[key] for row in RunFolder(Path(folder)).metrics() if key in row]


def events(folder):
    return [json.loads(line) for line in (Path(folder) / "events.jsonl").read_text().splitlines()]


def files_in(folder):
    """Every file's content, apart from the leases and the text log, which a refused start may write too."""
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.parent.name != "leases")
    return {path: path.read_bytes() for path in files if path.name not in ("lease", "train.log")}


def saved_tensors(folder):
    path = RunFolder(Path(folder)).checkpoints()[-1]
    manifest = read_manifest(path)
    shapes = {name: manifest.layouts[index].shape for name, index in manifest.tensors.items()}
    shards = {name: Shard(torch.full(shape, torch.nan), (0,) * len(shape), shape) for name, shape in shapes.items()}
    restore(path, shards)
    return {name: shard.local for name, shard in shards.items()}


def assert_same_bits(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def command(*arguments, ranks=None, cwd=None, env=None, background=False):
    """Run `llmtrain ...` as a user would, alone or under torchrun."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    line = [sys.executable, *(torchrun if ranks else []), "-m", "llmtrain", *map(str, arguments)]
    env = (
        os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", str(ROOT))])} | (env or {})
    )
    options = {"cwd": cwd, "env": env, "text": True, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(line, **options) if background else subprocess.run(line, timeout=600, **options)


def on_ranks(size, function, *arguments, device="cpu"):
    """Call `function(world, *arguments)` on `size` ranks, and return what it returns on the first."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.helpers"])
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            context.Process(target=_rank, args=(rank, size, folder, device, function, arguments), daemon=True)
            for rank in range(size)
        ]
        for process in ranks:
            process.start()
        running = ranks
        while running and not any(process.exitcode for process in ranks):
            if not multiprocessing.connection.wait([process.sentinel for process in running], timeout=300):
                break
            running = [process for process in ranks if process.is_alive()]
        for process in running:
            process.kill()
        failures = "\n".join(path.read_text() for path in Path(folder).glob("*.error"))
        assert [process.exitcode for process in ranks] == [0] * size, failures
        return torch.load(f"{folder}/result", weights_only=False)


def _rank(rank, size, folder, device, function, arguments):
    # NCCL refuses two ranks on one card unless it takes them for two hosts.
    os.environ["NCCL_HOSTID"] = f"rank-{rank}"
    try:
        with connect(dist.FileStore(f"{folder}/store", size), rank, size, torch.device(device)) as world:
            result = function(world, *arguments)
            world.any(False)
    except BaseException:
        Path(folder, f"{rank}.error").write_text(traceback.format_exc())
        os._exit(1)
    if rank == 0:
        torch.save(result, f"{folder}/result")


class PeakMemory(TorchDispatchMode):
    """The most bytes alive at once in tensors that operators made, and the largest of them."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak, self.largest = weakref.WeakKeyDictionary(), 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self.alive[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self.alive.values()))
        self.largest = max(self.largest, *self.alive.values(), 0)
        return result
