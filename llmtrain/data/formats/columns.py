"""What JSON, CSV, TSV, parquet and Arrow share: finding the documents' column, and reading a cell of token ids."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from llmtrain.config.data import DataConfig
from llmtrain.data.files.file import DataFile
from llmtrain.data.formats import chunks
from llmtrain.data.formats.chunks import BadRow, Record, Where

IDS_COLUMN = "input_ids"
MASK_COLUMN = "attention_mask"
PLAUSIBLE_NAME = re.compile(r"[\w.-]{1,40}( [\w.-]{1,20}){0,2}")
MAX_SHOWN_NAMES = 30


class ColumnError(Exception):
    def __init__(self, problem: str, fix: str) -> None:
        self.problem, self.fix = problem, fix


@lru_cache(maxsize=64)  # The JSON reader may call it for every row.
def find_column(wanted: str, names: tuple[str, ...]) -> str:
    """The one column that matches. Raises `ColumnError` if none or several do."""
    found = matching_columns(wanted, names)
    if not found:
        problem = f"there is no column '{wanted}' (the columns: {_safe_to_log(names)})"
        raise ColumnError(problem, "Set data.text_column to the one with the text")
    if len(set(found)) < len(found):
        raise ColumnError(f"{len(found)} columns are named '{found[0]}'", "Rename all but the one with the text")
    if len(found) > 1:
        choices = " or ".join(f"'{name}'" for name in found)
        raise ColumnError(f"the column '{wanted}' could be {choices}", "Set data.text_column to one of them")
    return found[0]


def matching_columns(wanted: str, names: Sequence[str]) -> list[str]:
    """Tries the exact name, then ignores case and surrounding spaces. `text` falls back to `input_ids`."""
    found = [name for name in names if name == wanted] or [name for name in names if _folded(name) == _folded(wanted)]
    return found or (matching_columns(IDS_COLUMN, names) if wanted == DataConfig.text_column else [])


def may_hold_ids(column: str) -> bool:
    """A list of numbers under `text` is a mistake, not a tokenised document."""
    return _folded(column) != DataConfig.text_column


def without_padding(file: DataFile, where: Where, ids: NDArray[Any], mask: NDArray[Any] | None) -> Record:
    """A row's token ids, without those that its attention mask marks as padding."""
    if 4 * len(ids) > chunks.MAX_DOCUMENT_BYTES:
        raise chunks.too_large(file, where())
    if mask is None:
        return ids
    if mask.shape != ids.shape:
        return BadRow(file, where, f"{len(ids)} token ids with an attention mask of {mask.size}")
    return np.asarray(ids[mask != 0])


def ids_from_json(file: DataFile, where: Where, ids: object, mask: object) -> Record:
    try:
        numbers, flags = msgspec.convert((ids, mask), tuple[list[int], list[int | bool] | None])
        mask_array = None if flags is None else np.array(flags, bool)
        return without_padding(file, where, np.array(numbers, np.int64), mask_array)
    except (msgspec.ValidationError, OverflowError):
        return BadRow(file, where, "the token ids and their attention mask should be flat lists of integers")


def _safe_to_log(names: Sequence[str]) -> str:
    """In a CSV file with no header the "names" are corpus text, which must stay out of the logs."""
    shown = [name for name in names if PLAUSIBLE_NAME.fullmatch(name)][:MAX_SHOWN_NAMES]
    if hidden := len(names) - len(shown):
        shown.append(f"{hidden} not shown")
    return ", ".join(shown) or "none"


def _folded(name: str) -> str:
    return name.strip().casefold()
