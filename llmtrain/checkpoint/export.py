"""Write any stored model as a Hugging Face folder."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError

from llmtrain.checkpoint.manifest import NAME
from llmtrain.checkpoint.models import StoredModel
from llmtrain.config.data import DataConfig
from llmtrain.config.describe import counted
from llmtrain.data import load_corpus
from llmtrain.data.tokenizer_setup import corpus_excerpts
from llmtrain.errors import UserError
from llmtrain.hf.card import model_card
from llmtrain.hf.config import Described, family_of, write_config
from llmtrain.hf.export_tokenizer import check_tokenizer_files, tokenizer_files
from llmtrain.hf.folder import CARD, CONFIG, SMALL_FILES, WEIGHTS
from llmtrain.hf.tensor_map import parameters
from llmtrain.hf.writing import write_weights
from llmtrain.model.meta import meta_model
from llmtrain.runs.folder import RunFolder
from llmtrain.runs.superseded import logs_of
from llmtrain.storage.atomic import sync
from llmtrain.tokenizer.interface import MODEL_FILE

SHARD_BYTES = 4 * 10**9
STAGE = ".partial-export-"
# Without it, `transformers` takes a Mistral with a large vocabulary for an old one whose tokenizer is broken.
TRANSFORMERS_VERSION = "5.0.0"


def export(
    stored: StoredModel,
    out: Path,
    dtype: torch.dtype,
    *,
    shard_bytes: int = SHARD_BYTES,
    replace: bool = False,
    allow_tokenizer_mismatch: bool = False,
) -> None:
    """`replace` lets it take the place of a model in `out`. Other files there are left alone."""
    if out.resolve() == stored.path.resolve() or (out / NAME).exists() or RunFolder(out).identity_file.exists():
        raise UserError(f"{out} holds a run, a checkpoint or this model itself. Export to a folder of its own.")
    if out.is_file():
        raise UserError(f"{out} is a file. Give a folder to export to.")
    family, tokenizer = family_of(stored.config), stored.tokenizer
    described = Described(family, stored.config, stored.vocab_size, stored.seq_len)
    dtype_name = str(dtype).removeprefix("torch.")
    files = tokenizer_files(tokenizer, described)
    if not allow_tokenizer_mismatch:
        check_tokenizer_files(tokenizer, files, _run_texts(stored))
    files[CONFIG] = write_config(described) | {
        "bos_token_id": tokenizer.bos_id,
        "eos_token_id": tokenizer.eos_id,
        "pad_token_id": None,  # A padding token's embedding would get no gradient.
        "dtype": dtype_name,
        "torch_dtype": dtype_name,
        "transformers_version": TRANSFORMERS_VERSION,
    }
    with _staged(out, replace) as stage:
        tensors = parameters(meta_model(stored.config, stored.vocab_size, stored.seq_len), family)
        index = write_weights(stage, tensors, stored.fill, dtype, shard_bytes)
        for name, content in (files | index).items():
            (stage / name).write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", "utf-8")
        if MODEL_FILE in tokenizer.files:  # For tools that read sentencepiece's own file.
            (stage / MODEL_FILE).write_bytes(tokenizer.files[MODEL_FILE])
        (stage / CARD).write_text(model_card(described, dtype_name, _training(stored)), "utf-8")


def _run_texts(stored: StoredModel) -> list[str]:
    """Samples of the run's corpus. An export does not need them: they may be gone, or another user's."""
    if not stored.state:
        return []
    run = RunFolder.containing(stored.path).path
    try:
        return corpus_excerpts(load_corpus(DataConfig(), run))
    except (UserError, OSError):
        return []


@contextmanager
def _staged(out: Path, replace: bool) -> Iterator[Path]:
    """Nothing in `out` changes until all is on disk, and it has no config.json while it is not one whole model."""
    new = not out.exists()
    try:
        out.mkdir(parents=True, exist_ok=True)
        if not replace and (found := [path for path in out.iterdir() if not path.name.startswith(".")]):
            raise UserError(
                f"{out} already holds {min(found).name}. Choose another folder, "
                f"or add --force to replace any model, tokenizer and {CARD} there."
            )
        for leftover in out.glob(f"{STAGE}*"):
            shutil.rmtree(leftover)
        with TemporaryDirectory(prefix=STAGE, dir=out) as folder:
            yield (stage := Path(folder))
            written = sorted(stage.iterdir(), key=lambda path: path.name == CONFIG)
            for path in written:
                shutil.copymode(stage / CONFIG, path)  # safetensors ignores the umask.
                sync(path)
            for old in [*(out / name for name in (*SMALL_FILES, WEIGHTS)), *out.glob("model-*-of-*.safetensors")]:
                old.unlink(missing_ok=True)
            for path in written:
                path.replace(out / path.name)
        sync(out)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot write to {out}: {error}.") from None
    finally:
        if new and out.is_dir() and not any(out.iterdir()):
            out.rmdir()


def _training(stored: StoredModel) -> dict[str, str]:
    if not stored.state:
        return {}
    settings, tokens = stored.state["settings"], stored.state["train"]["tokens"]
    start = ", continuing another model" if settings.get("train.init_from") else ""
    facts = {"Training": f"{tokens:,} tokens in {counted(stored.step or 0, 'step')} of {settings['optim.name']}{start}"}
    rows = logs_of(stored.path).metric_rows(newest_first=True)
    last: dict[str, Any] = next((row for row in rows if row["step"] == stored.step), {})
    for key, label in (("val/loss", "Validation loss"), ("val/bits_per_byte", "Bits per byte")):
        if last.get(key) is not None:
            facts[label] = f"{last[key]:.3f}"
    return facts
