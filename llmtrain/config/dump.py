"""Write settings as YAML. URLs are redacted by default."""

import re
from dataclasses import asdict
from typing import Any

import yaml

from llmtrain.config.schema import Config
from llmtrain.storage.redaction import redacted


def to_yaml(config: Config, *, with_secrets: bool = False) -> str:
    tree = asdict(config) if with_secrets else redacted(asdict(config))
    return yaml.safe_dump(_escape_interpolations(tree), sort_keys=False, allow_unicode=True)


def _escape_interpolations(tree: Any) -> Any:
    """Escape a literal `${NAME}`, so that it is not resolved when the file is read again."""
    if isinstance(tree, dict):
        return {key: _escape_interpolations(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [_escape_interpolations(item) for item in tree]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", tree) if isinstance(tree, str) else tree
