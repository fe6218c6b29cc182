"""Find a tokenizer's file, work out what kind it is, and load it."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llmtrain.errors import UserError
from llmtrain.tokenizer.config_files import (
    ADDED_TOKENS,
    ADDED_TOKENS_KEY,
    MAX_FILE_BYTES,
    SPECIAL_TOKENS,
    read_tokenizer_config,
)
from llmtrain.tokenizer.inherited import INHERITED
from llmtrain.tokenizer.interface import CONFIG_FILE, JSON_FILE, MODEL_FILE
from llmtrain.tokenizer.sentencepiece_model import SentencePieceTokenizer

if TYPE_CHECKING:
    from llmtrain.tokenizer.json_model import JsonTokenizer

    Loaded = SentencePieceTokenizer | JsonTokenizer

LFS_POINTER = b"version https://git-lfs"
PATH_ADVICE = "Give a sentencepiece model, a tokenizer.json, a folder with one of them, or a Hub name."


def load_tokenizer(path_or_name: str | Path, *, needs_end: bool = True, added_tokens: bool = True) -> "Loaded":
    """Load a sentencepiece model or a `tokenizer.json` from a file, a folder (such as a run folder) or the Hub.

    `needs_end` refuses a tokenizer with no EOS token. `added_tokens` includes the tokens that its config files add.
    """
    path = Path(path_or_name).expanduser()
    is_bare_model = path.is_file() and path.suffix.lower() != ".json"  # Config files next to it are ignored.
    if path.is_dir():
        path = _in_folder(path)
    elif not path.exists():
        path = _from_hub(str(path_or_name))
    try:
        tokenizer = _parse(path, {} if is_bare_model else _config_beside(path, added_tokens))
    except OSError as error:
        raise UserError(f"tokenizer.path: cannot read {path}: {error.strerror}.") from error
    if needs_end and tokenizer.eos_id < 0:
        raise UserError(
            f"tokenizer.path: {path} has no EOS token to put between documents. For a tokenizer.json, name it as "
            f'"eos_token" in a {CONFIG_FILE} next to it. A sentencepiece model must be trained with an eos_id.'
        )
    return tokenizer


def _in_folder(folder: Path) -> Path:
    # Prefer tokenizer.json, as `transformers` does. It also has the added tokens.
    for name in (JSON_FILE, MODEL_FILE):
        if (folder / name).is_file():
            return folder / name
    raise UserError(f"tokenizer.path: {folder} holds no {JSON_FILE} and no {MODEL_FILE}. {PATH_ADVICE}")


def could_be_on_the_hub(name: str) -> bool:
    """Whether `name` could be a Hub repository. A name that looks like a mistyped path is never sent to the Hub."""
    is_valid_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and not name.endswith((".model", ".json"))
    return bool(is_valid_name) and not Path(name.split("/")[0]).exists()


def _from_hub(name: str) -> Path:
    if not could_be_on_the_hub(name):
        raise UserError(f"tokenizer.path: there is no file {name}. {PATH_ADVICE}")
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    failure: Exception | None = None
    downloaded = {}
    for file in (CONFIG_FILE, ADDED_TOKENS, SPECIAL_TOKENS, JSON_FILE, MODEL_FILE):
        try:
            if JSON_FILE not in downloaded and (file != SPECIAL_TOKENS or ADDED_TOKENS in downloaded):
                downloaded[file] = Path(hf_hub_download(name, file))
        except EntryNotFoundError as error:
            failure = error
        except Exception as error:  # The client's errors share no base class.
            failure = error
            break
    if path := downloaded.get(JSON_FILE) or downloaded.get(MODEL_FILE):
        return path
    raise UserError(
        f"tokenizer.path: {name} is not a local file, and no tokenizer could be downloaded from the Hub "
        f"({str(failure).strip().splitlines()[0]}). Check the name; a gated model needs `hf auth login`."
    )


def _config_beside(path: Path, added_tokens: bool) -> dict[str, Any]:
    try:
        config = read_tokenizer_config(path.parent)
    except UserError as error:
        raise UserError(f"tokenizer.path: {path.parent}: {error}") from None
    if added_tokens or INHERITED in config:
        return config
    return config | {ADDED_TOKENS_KEY: {}} if path.suffix.lower() == ".json" else {}


def _parse(path: Path, config: dict[str, Any]) -> "Loaded":
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(
            f"tokenizer.path: {path} is over {MAX_FILE_BYTES >> 20} MiB, too large for a tokenizer. {PATH_ADVICE}"
        )
    content = path.read_bytes()
    if content.startswith(LFS_POINTER):
        raise UserError(f"tokenizer.path: {path} is a Git LFS pointer. Run `git lfs pull`, or give the Hub name.")
    if re.match(rb"[A-Za-z0-9+/]+=* 0\r?\n", content):
        raise UserError(
            f"tokenizer.path: {path} is a tiktoken file (like Llama 3's tokenizer.model), not a sentencepiece model. "
            "Give the model's tokenizer.json or its Hub name instead."
        )
    try:
        if path.suffix.lower() == ".json":
            from llmtrain.tokenizer.json_model import JsonTokenizer

            return JsonTokenizer(content, config)
        if INHERITED in config or not config:
            return SentencePieceTokenizer(content, config)
        from llmtrain.tokenizer.extend import extend_sentencepiece

        return extend_sentencepiece(SentencePieceTokenizer(content), config)
    except UserError as error:
        raise UserError(f"tokenizer.path: {path}: {error}") from None
    except Exception as error:  # `tokenizers` raises plain Exception.
        raise UserError(f"tokenizer.path: {path} is not a tokenizer ({str(error).strip()}). {PATH_ADVICE}") from error
