"""Helpers for the JSON, CSV, TSV, parquet and Arrow readers: find the text column, and parse token ids."""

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
    """Return the column that matches `wanted`. Raise `ColumnError` unless exactly one column matches."""
    matches = matching_columns(wanted, names)
    if not matches:
        problem = f"there is no column '{wanted}' (the columns: {_safe_to_log(names)})"
        raise ColumnError(problem, "Set data.text_column to the one with the text")
    if len(set(matches)) < len(matches):
        raise ColumnError(f"{len(matches)} columns are named '{matches[0]}'", "Rename all but the one with the text")
    if len(matches) > 1:
        choices = " or ".join(f"'{name}'" for name in matches)
        raise ColumnError(f"the column '{wanted}' could be {choices}", "Set data.text_column to one of them")
    return matches[0]


def matching_columns(wanted: str, names: Sequence[str]) -> list[str]:
    """The columns named `wanted`. Without an exact match, case and surrounding spaces are ignored.

    If `wanted` is the default, `text`, and nothing matches, this looks for `input_ids` instead.
    """
    exact = [name for name in names if name == wanted]
    matches = exact or [name for name in names if _normalised(name) == _normalised(wanted)]
    return matches or (matching_columns(IDS_COLUMN, names) if wanted == DataConfig.text_column else [])


def may_hold_ids(column: str) -> bool:
    """Whether the column may hold token ids. A list of numbers in a column named `text` is treated as a mistake."""
    return _normalised(column) != DataConfig.text_column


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
        id_list, mask_list = msgspec.convert((ids, mask), tuple[list[int], list[int | bool] | None])
        mask_array = None if mask_list is None else np.array(mask_list, bool)
        return without_padding(file, where, np.array(id_list, np.int64), mask_array)
    except (msgspec.ValidationError, OverflowError):
        return BadRow(file, where, "the token ids and their attention mask should be flat lists of integers")


def _safe_to_log(names: Sequence[str]) -> str:
    """Format column names for an error message, hiding any that do not look like names.

    In a CSV file with no header, the "names" are corpus text, which must stay out of the logs.
    """
    shown_names = [name for name in names if PLAUSIBLE_NAME.fullmatch(name)][:MAX_SHOWN_NAMES]
    if num_hidden := len(names) - len(shown_names):
        shown_names.append(f"{num_hidden} not shown")
    return ", ".join(shown_names) or "none"


def _normalised(name: str) -> str:
    return name.strip().casefold()
