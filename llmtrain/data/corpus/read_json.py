"""Read a JSON file from the run folder. If that fails, raise an error that suggests a fix."""

import json
from pathlib import Path
from typing import Any

from llmtrain.errors import UserError


def read_run_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except PermissionError as error:
        raise UserError(f"Cannot read {path}: only its owner has permission. Run this as that user.") from error
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot read {path} ({error}). Restore it, or set another run.dir to start a new run."
        ) from error
