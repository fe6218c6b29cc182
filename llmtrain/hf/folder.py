"""The files of a Hugging Face folder, here or on the Hub."""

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
TOKENIZER_FILES = (JSON_FILE, MODEL_FILE, CONFIG_FILE, SPECIAL_TOKENS, ADDED_TOKENS, CHAT_TEMPLATE)
SMALL_FILES = (CONFIG, GENERATION_CONFIG, INDEX, *TOKENIZER_FILES)


def weight_files(folder: Path) -> list[str]:
    if (folder / WEIGHTS).exists():
        return [WEIGHTS]
    places = read_json(folder / INDEX).get("weight_map")
    files = sorted(set(map(str, places.values()))) if isinstance(places, dict) and places else [WEIGHTS]
    if outside := [file for file in files if Path(file).is_absolute() or ".." in Path(file).parts or "\0" in file]:
        raise UserError(f"{INDEX} names {outside[0]!r}, which is outside the model's folder. Copy the model again.")
    return files


def has_weights(folder: Path) -> bool:
    return all((folder / file).exists() for file in weight_files(folder))


def download(name: str, revision: str | None) -> Path:
    """The client's copy of a model, in a folder named after its commit. The weights come only if we can use them."""
    folder = _snapshot(name, revision, list(SMALL_FILES))
    read_config(read_json(folder / CONFIG))
    return folder if has_weights(folder) else _snapshot(name, folder.name, weight_files(folder))


def _snapshot(name: str, revision: str | None, files: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class OnlyIfSlow(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": 2})  # type: ignore[no-untyped-call]

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=files, tqdm_class=OnlyIfSlow))
    except Exception as error:  # The client's errors share no base class.
        raise UserError(
            f"it is not a folder here, and the Hub did not give it ({str(error).strip().splitlines()[0]}). "
            "Check the name; a gated model needs `hf auth login`."
        ) from None
