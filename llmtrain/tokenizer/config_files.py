"""Read the JSON config files that come with a tokenizer or a model."""

import json
from pathlib import Path
from typing import Any

from llmtrain.errors import UserError
from llmtrain.tokenizer.interface import CONFIG_FILE

SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
ADDED_TOKENS_KEY = "added_tokens_decoder"  # The key of the added tokens in tokenizer_config.json.
TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
MAX_FILE_BYTES = 256 << 20
MAX_JSON_DEPTH = 32


def read_json(path: Path) -> dict[str, Any]:
    """The file's JSON object, or an empty dict if the file does not exist."""
    advice = "Fix it, or copy it again."
    too_deep = UserError(f"{path.name} is nested more than {MAX_JSON_DEPTH} levels deep. {advice}")
    try:
        if not path.exists():
            return {}
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"{path.name} is over {MAX_FILE_BYTES >> 20} MiB. {advice}")
        content = json.loads(path.read_bytes())
    except RecursionError:
        raise too_deep from None
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path.name} as JSON ({error}). {advice}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path.name} does not hold a JSON object. {advice}")
    level: list[Any] = [content]
    for _ in range(MAX_JSON_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise too_deep
    return content


def read_tokenizer_config(folder: Path) -> dict[str, Any]:
    """Read tokenizer_config.json. If it lists no added tokens, take them from the older added_tokens.json."""
    config = read_json(folder / CONFIG_FILE)
    if not config.get(ADDED_TOKENS_KEY) and (added := read_json(folder / ADDED_TOKENS)):
        special = special_token_names(read_json(folder / SPECIAL_TOKENS) | config)
        config[ADDED_TOKENS_KEY] = {
            str(index): {"content": name, "special": name in special} for name, index in added.items()
        }
    return config


def name_of(token: Any) -> str | None:
    """A token's text. A config gives a token either as a string or as an object with options."""
    name = token.get("content") if isinstance(token, dict) else token
    return name if isinstance(name, str) and name else None


def special_token_names(config: dict[str, Any]) -> list[str]:
    """The config's special tokens, in the order in which `transformers` adds any that the vocabulary lacks."""
    roles = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    tokens = [config.get(key) for key in (*roles, *(key for key in config if key.endswith("_token")))]
    for token_list in map(config.get, TOKEN_LISTS):
        tokens += (
            token_list.values() if isinstance(token_list, dict) else token_list if isinstance(token_list, list) else []
        )
    return list(dict.fromkeys(filter(None, map(name_of, tokens))))
