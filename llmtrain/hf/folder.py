"""The files of a Hugging Face folder, on disk or on the Hub."""

from pathlib import Path
from typing import Any

from llmtrain.errors import UserError
from llmtrain.hf.config import read_config
from llmtrain.tokenizer.config_files import ADDED_TOKENS, SPECIAL_TOKENS
from llmtrain.tokenizer.config_files import read_json as read_json
from llmtrain.tokenizer.interface import CONFIG_FILE, JSON_FILE, MODEL_FILE

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
CHAT_TEMPLATE = "chat_template.jinja"
CARD = "README.md"
# Exports copy this file from the package. An imported folder's copy is never read.
MODELING_CODE = "modeling_speedrun.py"
TOKENIZER_FILES = (JSON_FILE, MODEL_FILE, CONFIG_FILE, SPECIAL_TOKENS, ADDED_TOKENS, CHAT_TEMPLATE)
SMALL_FILES = (CONFIG, GENERATION_CONFIG, INDEX, *TOKENIZER_FILES)


def weight_files(folder: Path) -> list[str]:
    if (folder / WEIGHTS).exists():
        return [WEIGHTS]
    weight_map = read_json(folder / INDEX).get("weight_map")
    files = sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) and weight_map else [WEIGHTS]
    if outside := [file for file in files if Path(file).is_absolute() or ".." in Path(file).parts or "\0" in file]:
        raise UserError(f"{INDEX} names {outside[0]!r}, which is outside the model's folder. Copy the model again.")
    return files


def has_weights(folder: Path) -> bool:
    return all((folder / file).exists() for file in weight_files(folder))


def download(name: str, revision: str | None) -> Path:
    """Download a model, and return its snapshot folder in the Hub cache. An unsupported model's weights are skipped."""
    folder = _snapshot(name, revision, list(SMALL_FILES))
    read_config(read_json(folder / CONFIG))
    return folder if has_weights(folder) else _snapshot(name, folder.name, weight_files(folder))


def _snapshot(name: str, revision: str | None, files: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class DelayedProgressBar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": 2})  # type: ignore[no-untyped-call]

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=files, tqdm_class=DelayedProgressBar))
    except Exception as error:  # The client's errors share no base class.
        raise UserError(
            f"it is not a local folder, and downloading it from the Hub failed ({str(error).strip().splitlines()[0]}). "
            "Check the name; a gated model needs `hf auth login`."
        ) from None
