"""`KEY=VALUE` arguments: Hydra's grammar, except that a path needs no quoting."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, fields
from itertools import accumulate, islice
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from llmtrain.config.data import SourceConfig
from llmtrain.config.own_file import MAX_DEPTH, check_yaml_size
from llmtrain.config.validate import SETTINGS, union_members
from llmtrain.errors import UserError

MAX_SWEEP = 10_000
SOURCE_SETTINGS = {declared.name: declared for declared in fields(SourceConfig)}


@dataclass(frozen=True)
class Assignment:
    key: str
    values: list[Any]  # Several in a sweep.


def parse_override(argument: str, multirun: bool) -> Assignment:
    key, equals, text = argument.partition("=")
    if key.count(".") + max(accumulate((sign in "[{(") - (sign in "]})") for sign in text), default=0) > MAX_DEPTH:
        raise UserError(f"{key[:60]}: is nested more than {MAX_DEPTH} deep. No setting is.")
    if key.startswith("~"):
        return Assignment(key[1:], [None])
    if not equals:
        examples = "data.train=FOLDER or run.dir=RUN"
        raise UserError(
            f"{argument}: expected KEY=VALUE, such as {examples}, or --config FILE. Quote a path with spaces."
        )
    key = key.lstrip("+")
    parsed = _parse(text)
    if text.startswith("{") and (mapping := _mapping(text, parsed)) is not None:
        return Assignment(key, [mapping])
    if re.match(r"\{.*:", text) and not os.path.lexists(text):
        example = """'{web: {path: "https://host/a.jsonl?id=1"}}'"""
        raise UserError(f"{key}: is not a valid mapping. Check its braces, and put a URL in quotes, as in {example}.")
    types = _types_of(key)
    if list[str] in types and text.startswith("[") and text.endswith("]") and not os.path.lexists(text):
        # Hydra's grammar would refuse a URL or an accent, and turn the name 007 into a number.
        if parsed is None or not (parsed.is_sweep_override() or "'" in text or '"' in text):
            return Assignment(key, [[item.strip() for item in text[1:-1].split(",") if item.strip()]])
    elif parsed is None or (str in types and text != "null" and not text.startswith(("'", '"'))):
        return Assignment(key, list(text.split(",")) if multirun else [text])
    if not parsed.is_sweep_override():
        return Assignment(key, [parsed.value()])
    if not multirun:
        ways = f"For a sweep, add --multirun; for a list, write [{text}]; for a large number, write 2e9."
        raise UserError(f"{key}: {text} is several values. {ways}")
    try:
        values = [getattr(value, "text", value) for value in islice(parsed.sweep_iterator(), MAX_SWEEP + 1)]
    except HydraException:
        raise UserError(f"{key}: cannot sweep over {text}. List the values, or use range().") from None
    if len(values) > MAX_SWEEP:
        raise UserError(f"{key}: {text} is more than {MAX_SWEEP:,} values. Sweep over fewer.")
    return Assignment(key, values)


def _parse(text: str) -> Override | None:
    try:
        return OverridesParser.create().parse_overrides([f"key={text}"])[0]
    except (HydraException, ValueError):  # Python refuses a number of thousands of digits.
        return None


def _mapping(text: str, parsed: Override | None) -> Any:
    if parsed is not None and not parsed.is_sweep_override():
        return parsed.value()
    # YAML's flow style looks the same, and allows the accents and signs that Hydra's grammar refuses.
    with suppress(yaml.YAMLError, ValueError):
        check_yaml_size(text)
        return yaml.safe_load(text)
    return None


def _types_of(key: str) -> tuple[Any, ...]:
    of_source = key.startswith(("data.train.", "data.val.")) and key.count(".") > 2
    declared = SOURCE_SETTINGS.get(key.rpartition(".")[2]) if of_source else SETTINGS.get(key)
    return union_members(declared.type) if declared else ()
