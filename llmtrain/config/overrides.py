"""Parse `KEY=VALUE` arguments. The grammar is Hydra's, except that a path needs no quoting."""

import os
import re
from contextlib import suppress
from dataclasses import fields
from itertools import accumulate, islice
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from llmtrain.config.data import SourceConfig
from llmtrain.config.user_file import MAX_DEPTH, check_yaml_size
from llmtrain.config.validate import SETTINGS, union_members
from llmtrain.errors import UserError

MAX_SWEEP = 10_000
SOURCE_SETTINGS = {declared.name: declared for declared in fields(SourceConfig)}


def parse_override(argument: str, multirun: bool) -> tuple[str, list[Any]]:
    """Return the key and its values. Only a sweep has more than one value."""
    key, equals, text = argument.partition("=")
    bracket_depth = max(accumulate((char in "[{(") - (char in "]})") for char in text), default=0)
    if key.count(".") + bracket_depth > MAX_DEPTH:
        raise UserError(f"{key[:60]}: is nested more than {MAX_DEPTH} deep.")
    if key.startswith("~"):
        return key[1:], [None]
    if not equals:
        raise UserError(
            f"{argument}: expected KEY=VALUE, such as data.train=FOLDER or run.dir=RUN, or --config FILE. "
            "Quote a path with spaces."
        )
    key = key.lstrip("+")
    return key, _parse_values(key, text, multirun)


def _parse_values(key: str, text: str, multirun: bool) -> list[Any]:
    parsed, types = _parse_with_hydra(text), _declared_types(key)
    if text.startswith("{") and (mapping := _parse_mapping(text, parsed)) is not None:
        return [mapping]
    if re.match(r"\{.*:", text) and not os.path.lexists(text):
        example = """'{web: {path: "https://host/a.jsonl?id=1"}}'"""
        raise UserError(f"{key}: is not a valid mapping. Check its braces, and put a URL in quotes, as in {example}.")
    if list[str] in types and text.startswith("[") and text.endswith("]") and not os.path.lexists(text):
        # Hydra's grammar would reject a URL or an accented letter, and turn the name 007 into a number.
        if parsed is None or not (parsed.is_sweep_override() or "'" in text or '"' in text):
            return [[item.strip() for item in text[1:-1].split(",") if item.strip()]]
    elif parsed is None or (str in types and text != "null" and not text.startswith(("'", '"'))):
        return list(text.split(",")) if multirun else [text]  # Unquoted text, such as a path.
    if not parsed.is_sweep_override():
        return [parsed.value()]
    if not multirun:
        advice = f"For a sweep, add --multirun; for a list, write [{text}]; for a large number, write 2e9."
        raise UserError(f"{key}: {text} is several values. {advice}")
    try:
        values = [getattr(value, "text", value) for value in islice(parsed.sweep_iterator(), MAX_SWEEP + 1)]
    except HydraException:
        raise UserError(f"{key}: cannot sweep over {text}. List the values, or use range().") from None
    if len(values) > MAX_SWEEP:
        raise UserError(f"{key}: {text} is more than {MAX_SWEEP:,} values. Sweep over fewer.")
    return values


def _parse_with_hydra(text: str) -> Override | None:
    try:
        return OverridesParser.create().parse_overrides([f"key={text}"])[0]
    except (HydraException, ValueError):  # `int` raises a ValueError for thousands of digits.
        return None


def _parse_mapping(text: str, parsed: Override | None) -> Any:
    if parsed is not None and not parsed.is_sweep_override():
        return parsed.value()
    # YAML's flow style looks the same, and allows the accented letters and punctuation that Hydra's grammar rejects.
    with suppress(yaml.YAMLError, ValueError, RecursionError):
        check_yaml_size(text)
        return yaml.safe_load(text)
    return None


def _declared_types(key: str) -> tuple[Any, ...]:
    in_named_source = key.startswith(("data.train.", "data.val.")) and key.count(".") > 2
    declared = SOURCE_SETTINGS.get(key.rpartition(".")[2]) if in_named_source else SETTINGS.get(key)
    return union_members(declared.type) if declared else ()
