"""Error messages about the values in a `config.json`."""

from collections.abc import Mapping
from typing import Any

from llmtrain.config.changes import as_json
from llmtrain.errors import UserError


def unsupported(settings: Mapping[str, Any]) -> UserError:
    listed = " with ".join(f"{key}={as_text(value)}" for key, value in settings.items())
    return UserError(f"llmtrain does not support {listed} in config.json. Ignoring it would change the outputs.")


def as_text(value: Any) -> str:
    return as_json(value)[:200]
