"""Read what a run folder keeps about its corpus."""

import json
from pathlib import Path
from typing import Any

from llmtrain.errors import UserError


def read_stored(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except PermissionError as error:
        raise UserError(f"Cannot read {path}: only its owner may. Run this as that user.") from error
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} ({error}). Restore it, or set another run.dir to start anew.") from error
