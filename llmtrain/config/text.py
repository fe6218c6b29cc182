"""Settings as YAML, by default without credentials."""

import re
from dataclasses import asdict
from typing import Any

import yaml

from llmtrain.config.schema import Config
from llmtrain.storage.redaction import redacted


def to_yaml(config: Config, *, with_secrets: bool = False) -> str:
    tree = asdict(config) if with_secrets else redacted(asdict(config))
    return yaml.safe_dump(_literal(tree), sort_keys=False, allow_unicode=True)


def _literal(tree: Any) -> Any:
    """When the file is read again, `${NAME}` in a text must not be taken for an interpolation."""
    if isinstance(tree, dict):
        return {key: _literal(value) for key, value in tree.items()}
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", tree) if isinstance(tree, str) else tree
