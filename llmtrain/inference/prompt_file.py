"""Read a file of prompts: plain text with one prompt per line, JSON or JSONL."""

from pathlib import Path
from typing import Annotated, Any

import msgspec

from llmtrain.errors import UserError

USAGE_HINT = 'Give one prompt per line, or a .jsonl file of {"prompt": "...", "max_tokens": 50}.'
UNSUPPORTED_FIELDS = ("temperature", "top_k", "top_p", "seed", "max_new_tokens", "stop")
MAX_CHARACTERS = 250_000_000


class Request(msgspec.Struct):
    prompt: str
    max_tokens: Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)] | None = None


def read_prompts(path: Path) -> dict[str, Request]:
    """Return the prompts, keyed by their location in the file (for error messages)."""
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        raise UserError(f"--prompts: {path} is a table. {USAGE_HINT}")
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise UserError(f"--prompts: cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UserError(f"--prompts: {path} is not UTF-8 text. Save it as UTF-8.")
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"--prompts: {path} has more than {MAX_CHARACTERS:,} characters. Split it.")

    lines = {f"{path}, line {number}": line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if suffix not in (".json", ".jsonl", ".ndjson"):
        requests = {where: Request(line) for where, line in lines.items()}
    elif text.lstrip().startswith("["):
        items = enumerate(_parse_json(f"{path}", text), 1)
        requests = {(where := f"{path}, item {number}"): _request(where, item) for number, item in items}
    else:
        requests = {where: _request(where, _parse_json(where, line)) for where, line in lines.items()}
    if not requests:
        raise UserError(f"--prompts: {path} is empty. {USAGE_HINT}")
    return requests


def _parse_json(where: str, text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError as error:
        raise UserError(f"--prompts: {where}: {error}. {USAGE_HINT}") from None
    except RecursionError:
        raise UserError(f"--prompts: {where}: is nested too deeply. {USAGE_HINT}") from None


def _request(where: str, item: Any) -> Request:
    """Parse one JSON item. Extra fields, such as an id, are ignored.

    A sampling option is an error, because ignoring it would mislead the user.
    """
    if isinstance(item, str):
        return Request(item)
    try:
        request = msgspec.convert(item, Request, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"--prompts: {where}: {error}. {USAGE_HINT}") from None
    if unsupported := [name for name in UNSUPPORTED_FIELDS if name in item]:
        raise UserError(f"--prompts: {where}: a prompt cannot have its own {unsupported[0]}, only its own max_tokens.")
    return request
