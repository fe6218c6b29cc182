"""Read an imported model's tokenizer, and its special tokens from the folder's config files."""

from pathlib import Path
from typing import Any

import msgspec
import tokenizers

from llmtrain.errors import UserError
from llmtrain.hf.config import HFConfig
from llmtrain.hf.folder import CHAT_TEMPLATE, CONFIG, GENERATION_CONFIG
from llmtrain.tokenizer import SentencePieceTokenizer, load_tokenizer
from llmtrain.tokenizer.config_files import ADDED_TOKENS_KEY, SPECIAL_TOKENS, name_of, read_json, read_tokenizer_config
from llmtrain.tokenizer.extend import extend_sentencepiece
from llmtrain.tokenizer.inherited import INHERITED, Inherited
from llmtrain.tokenizer.interface import CONFIG_FILE, MODEL_FILE
from llmtrain.tokenizer.json_model import JsonTokenizer, with_added_tokens

# Keys of a tokenizer_config.json that only the original tokenizer class reads, or that hold paths on another machine.
NOT_INHERITED = ("tokenizer_class", "auto_map", "add_bos_token", "add_eos_token", "name_or_path", "_file", "_files")


def read_tokenizer(folder: Path, hf_config: HFConfig) -> SentencePieceTokenizer | JsonTokenizer:
    model_config, generation = read_json(folder / CONFIG), read_json(folder / GENERATION_CONFIG)
    config = read_json(folder / SPECIAL_TOKENS) | read_tokenizer_config(folder)
    config.pop(INHERITED, None)
    if (folder / CHAT_TEMPLATE).exists():
        config["chat_template"] = _read_template(folder / CHAT_TEMPLATE)
    # A masked model's last embedding row is the mask token, which is not one of the tokenizer's ids.
    rows, base = hf_config.vocab_size, _load(folder)
    if hf_config.model.objective == "masked":
        _check_mask(base, config, rows)
    extended = extend_sentencepiece(base, config, rows) if isinstance(base, SentencePieceTokenizer) else base
    vocabulary = with_added_tokens(extended.original, config, rows) if isinstance(extended, JsonTokenizer) else extended

    special = {}
    for role in ("bos_token", "eos_token"):
        named_by_id = [vocabulary.id_to_token(index) for index in _ids(model_config, f"{role}_id") if index < rows]
        names = [name for name in (name_of(config.get(role)), *named_by_id) if name]
        if known := [name for name in names if vocabulary.token_to_id(name) is not None]:
            special[role] = known[0]
    if isinstance(base, SentencePieceTokenizer):
        start = vocabulary.token_to_id(special["bos_token"]) if "bos_token" in special else extended.bos_id
        prefix = [start] if config.get("add_bos_token", True) and start is not None and start >= 0 else []
    else:
        prefix = _prefix_ids(base.original)

    stop_ids = _ids(generation, "eos_token_id") or _ids(model_config, "eos_token_id")
    inherited_config = {key: value for key, value in config.items() if not key.endswith(NOT_INHERITED)}
    inherited_config.pop(ADDED_TOKENS_KEY, None)  # They are already in the vocabulary.
    stored_config = special | {
        INHERITED: msgspec.to_builtins(Inherited(rows, prefix, stop_ids, inherited_config, generation))
    }
    tokenizer = (
        SentencePieceTokenizer(vocabulary.files[MODEL_FILE], stored_config)
        if isinstance(vocabulary, SentencePieceTokenizer)
        else JsonTokenizer(vocabulary.to_str().encode(), stored_config)
    )
    if tokenizer.eos_id < 0:
        raise UserError(
            f'it names no end token to put between documents. Set "eos_token" in its {CONFIG_FILE} to a token '
            "that the model has."
        )
    return tokenizer


def _load(folder: Path) -> SentencePieceTokenizer | JsonTokenizer:
    try:
        return load_tokenizer(folder, needs_end=False, added_tokens=False)
    except UserError as error:
        raise UserError(str(error).removeprefix("tokenizer.path: ").partition(" Give ")[0]) from None


def _read_template(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path.name} as UTF-8 text ({error}). Fix it, or copy it again.") from None


def _check_mask(base: SentencePieceTokenizer | JsonTokenizer, config: dict[str, Any], mask_id: int) -> None:
    vocabulary, name = base.original if isinstance(base, JsonTokenizer) else base, name_of(config.get("mask_token"))
    if name and (index := vocabulary.token_to_id(name)) not in (None, mask_id):
        raise UserError(
            f"mask_token_id in {CONFIG} is {mask_id}, but its tokenizer's {name} is {index}. "
            "llmtrain needs the mask to be the last id."
        )


def _ids(config: dict[str, Any], key: str) -> list[int]:
    value = config.get(key)
    return [token for token in (value if isinstance(value, list) else [value]) if type(token) is int and token >= 0]


def _prefix_ids(hf_tokenizer: tokenizers.Tokenizer) -> list[int]:
    """The special tokens that the tokenizer puts before a text."""
    one_token = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")).encode("a")
    encoding = hf_tokenizer.post_process(one_token)
    return list(encoding.ids[: encoding.special_tokens_mask.index(0)])
