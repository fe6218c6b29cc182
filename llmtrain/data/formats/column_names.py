"""Which column holds the documents: one rule for JSON, CSV, TSV, parquet and Arrow."""

import re
from collections.abc import Sequence
from functools import lru_cache

from llmtrain.config.data import DataConfig

IDS_COLUMN = "input_ids"
MASK_COLUMN = "attention_mask"
LIKE_A_NAME = re.compile(r"[\w.-]{1,40}( [\w.-]{1,20}){0,2}")
MAX_SHOWN = 30


class ColumnError(Exception):
    def __init__(self, problem: str, fix: str) -> None:
        self.problem, self.fix = problem, fix


@lru_cache(maxsize=64)  # JSON Lines asks for every row.
def find_column(wanted: str, names: tuple[str, ...]) -> str:
    """The column of that name; else the one that differs only in case or outer spaces; else, for `text`, the ids."""
    found = matching(wanted, names)
    if not found:
        shown = _shown(names)
        raise ColumnError(
            f"there is no column '{wanted}' (the columns: {shown})", "Set data.text_column to the one with the text"
        )
    if len(set(found)) < len(found):
        raise ColumnError(f"{len(found)} columns are named '{found[0]}'", "Rename all but the one with the text")
    if len(found) > 1:
        choices = " or ".join(f"'{name}'" for name in found)
        raise ColumnError(f"the column '{wanted}' could be {choices}", "Set data.text_column to one of them")
    return found[0]


def matching(wanted: str, names: Sequence[str]) -> list[str]:
    found = [name for name in names if name == wanted] or [name for name in names if _folded(name) == _folded(wanted)]
    return found or (matching(IDS_COLUMN, names) if wanted == DataConfig.text_column else [])


def may_hold_ids(column: str) -> bool:
    """A list of numbers under `text` is a mistake, not a tokenised document."""
    return _folded(column) != DataConfig.text_column


def _shown(names: Sequence[str]) -> str:
    """Errors are logged, and the "names" in a file with no header are corpus text."""
    shown = [name for name in names if LIKE_A_NAME.fullmatch(name)][:MAX_SHOWN]
    hidden = [f"{len(names) - len(shown)} not shown"] * (len(shown) < len(names))
    return ", ".join(shown + hidden) or "none"


def _folded(name: str) -> str:
    return name.strip().casefold()
