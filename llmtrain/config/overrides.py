"""`KEY=VALUE` arguments: Hydra's grammar, except that a path needs no quoting."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from llmtrain.config.validate import SETTINGS, alternatives
from llmtrain.errors import UserError


@dataclass(frozen=True)
class Assignment:
    key: str
    values: list[Any]  # Several in a sweep.


def parse_override(argument: str, multirun: bool) -> Assignment:
    key, equals, text = argument.partition("=")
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
    if parsed is None or (_takes_text(key) and text != "null" and not text.startswith(("'", '"'))):
        return Assignment(key, list(text.split(",")) if multirun else [text])
    if not parsed.is_sweep_override():
        return Assignment(key, [parsed.value()])
    if not multirun:
        ways = f"For a sweep, add --multirun; for a list, write [{text}]; for a large number, write 2e9."
        raise UserError(f"{key}: {text} is several values. {ways}")
    try:
        return Assignment(key, [getattr(value, "text", value) for value in parsed.sweep_iterator()])
    except HydraException:
        raise UserError(f"{key}: cannot sweep over {text}. List the values, or use range().") from None


def _parse(text: str) -> Override | None:
    try:
        return OverridesParser.create().parse_overrides([f"key={text}"])[0]
    except HydraException:
        return None


def _mapping(text: str, parsed: Override | None) -> Any:
    if parsed is not None and not parsed.is_sweep_override():
        return parsed.value()
    # YAML's flow style looks the same, and allows the accents and signs that Hydra's grammar refuses.
    with suppress(yaml.YAMLError):
        return yaml.safe_load(text)
    return None


def _takes_text(key: str) -> bool:
    return key.endswith(".path") or (key in SETTINGS and str in alternatives(SETTINGS[key].type))
