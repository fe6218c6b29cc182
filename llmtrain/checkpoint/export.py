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
from llmtrain.hf.config import HFConfig, family_of, write_config
from llmtrain.hf.export_tokenizer import check_tokenizer_files, tokenizer_files
from llmtrain.hf.folder import CARD, CONFIG, MODELING_CODE, SMALL_FILES, WEIGHTS
from llmtrain.hf.tensor_map import parameters
from llmtrain.hf.writing import write_modeling_code, write_weights
from llmtrain.model.meta import meta_model
from llmtrain.runs.folder import RunFolder
from llmtrain.runs.superseded import logs_of
from llmtrain.storage.atomic import sync
from llmtrain.tokenizer.interface import MODEL_FILE

SHARD_BYTES = 4 * 10**9
STAGING_PREFIX = ".partial-export-"
# Written to config.json. Without a version there, `transformers` mistakes a Mistral model with a large vocabulary for
# an old Mistral release whose tokenizer is broken.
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
    """Write the model to `out`. With `replace`, an existing model there is overwritten, and other files are kept."""
    if out.resolve() == stored.path.resolve() or (out / NAME).exists() or RunFolder(out).identity_file.exists():
        raise UserError(f"{out} holds a run, a checkpoint or this model itself. Export to a folder of its own.")
    if out.is_file():
        raise UserError(f"{out} is a file. Give a folder to export to.")
    family, tokenizer = family_of(stored.config), stored.tokenizer
    hf_config = HFConfig(family, stored.config, stored.vocab_size, stored.seq_len)
    dtype_name = str(dtype).removeprefix("torch.")
    files = tokenizer_files(tokenizer, hf_config)
    if not allow_tokenizer_mismatch:
        check_tokenizer_files(tokenizer, files, _corpus_samples(stored))
    files[CONFIG] = write_config(hf_config) | {
        "bos_token_id": tokenizer.bos_id,
        "eos_token_id": tokenizer.eos_id,
        "pad_token_id": None,  # A padding token's embedding would get no gradient.
        "dtype": dtype_name,
        "torch_dtype": dtype_name,
        "transformers_version": TRANSFORMERS_VERSION,
    }
    with _staging_folder(out, replace) as staging:
        tensors = parameters(meta_model(stored.config, stored.vocab_size, stored.seq_len), family)
        index = write_weights(staging, tensors, stored.fill, dtype, shard_bytes)
        for name, content in (files | index).items():
            (staging / name).write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", "utf-8")
        if MODEL_FILE in tokenizer.files:  # For tools that read the SentencePiece model file.
            (staging / MODEL_FILE).write_bytes(tokenizer.files[MODEL_FILE])
        if family.auto_map:
            write_modeling_code(staging)
        (staging / CARD).write_text(model_card(hf_config, dtype_name, _training_facts(stored)), "utf-8")


def _corpus_samples(stored: StoredModel) -> list[str]:
    """Text from the run's corpus, for checking the exported tokenizer. Empty if the corpus cannot be read."""
    if not stored.state:
        return []
    run = RunFolder.containing(stored.path).path
    try:
        return corpus_excerpts(load_corpus(DataConfig(), run))
    except (UserError, OSError):
        return []


@contextmanager
def _staging_folder(out: Path, replace: bool) -> Iterator[Path]:
    """Yield a temporary folder, and move its files to `out` once all are written.

    config.json is moved last, so that an incomplete export cannot be loaded.
    """
    is_new = not out.exists()
    try:
        out.mkdir(parents=True, exist_ok=True)
        if not replace and (existing := [path for path in out.iterdir() if not path.name.startswith(".")]):
            raise UserError(
                f"{out} already holds {min(existing).name}. Choose another folder, "
                f"or add --force to replace any model, tokenizer and {CARD} there."
            )
        for leftover in out.glob(f"{STAGING_PREFIX}*"):
            shutil.rmtree(leftover)
        with TemporaryDirectory(prefix=STAGING_PREFIX, dir=out) as folder:
            yield (staging := Path(folder))
            written = sorted(staging.iterdir(), key=lambda path: path.name == CONFIG)
            for path in written:
                shutil.copymode(staging / CONFIG, path)  # safetensors ignores the umask.
                sync(path)
            model_files = [out / name for name in (*SMALL_FILES, WEIGHTS, MODELING_CODE)]
            for old in [*model_files, *out.glob("model-*-of-*.safetensors")]:
                old.unlink(missing_ok=True)
            for path in written:
                path.replace(out / path.name)
        sync(out)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot write to {out}: {error}.") from None
    finally:
        if is_new and out.is_dir() and not any(out.iterdir()):
            out.rmdir()


def _training_facts(stored: StoredModel) -> dict[str, str]:
    """The training length and the validation results, for the model card."""
    if not stored.state:
        return {}
    settings, tokens = stored.state["settings"], stored.state["train"]["tokens"]
    origin = ", continuing another model" if settings.get("train.init_from") else ""
    steps = counted(stored.step or 0, "step")
    facts = {"Training": f"{tokens:,} tokens in {steps} of {settings['optim.name']}{origin}"}
    rows = logs_of(stored.path).metric_rows(newest_first=True)
    metrics: dict[str, Any] = next((row for row in rows if row["step"] == stored.step), {})
    for key, label in (("val/loss", "Validation loss"), ("val/bits_per_byte", "Bits per byte")):
        if metrics.get(key) is not None:
            facts[label] = f"{metrics[key]:.3f}"
    return facts
