"""List the files of a Hub dataset, or of a local folder with the same layout.

The `datasets` library is used only to list the files, never to read them.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from llmtrain.config.data import SourceConfig
from llmtrain.data.files.extensions import FORMATS, extensions_of
from llmtrain.data.files.file import DataFile
from llmtrain.errors import UserError
from llmtrain.storage import remote_files as remote

PREFIX = "hf://datasets/"


def dataset_name(path: str) -> str | None:
    """The "owner/name" of a Hub dataset, or None. A likely typo in a local path is not sent to the Hub."""
    match = re.fullmatch(rf"({PREFIX})?(\w[\w.-]*)/([\w.-]+)", path)
    if not match or (not match[1] and (Path(match[2]).exists() or extensions_of(path)[0] in FORMATS)):
        return None
    return f"{match[2]}/{match[3]}"


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").exists() or all(
        (folder / name).exists() for name in ("state.json", "dataset_info.json")
    )


def saved_files(folder: Path, split: str) -> list[str]:
    """The Arrow files of a folder made by `save_to_disk`."""
    with _datasets(str(folder)) as datasets:
        saved = datasets.load_from_disk(str(folder), keep_in_memory=False)
    dataset = _get_split(saved, split, str(folder)) if isinstance(saved, dict) else saved
    return [file["filename"] for file in dataset.cache_files]


def split_files(path: str, source: SourceConfig, split: str, commit: str | None = None) -> list[str]:
    with _datasets(path) as datasets:
        builder = datasets.load_dataset_builder(path, source.config, revision=commit)
    return [str(file) for file in _get_split(builder.config.data_files, split, path)]


def hub_files(name: str, source: SourceConfig, split: str, attempts: int) -> list[DataFile]:
    """List the files of a Hub dataset. Each URL includes the commit, so a run keeps reading the same revision."""
    from huggingface_hub import HfApi

    try:
        info = remote.retry_request(
            PREFIX + name,
            lambda: HfApi().dataset_info(name, revision=source.revision, expand=["sha"], timeout=remote.TIMEOUT_S),
            attempts,
        )
    except UserError as error:
        raise type(error)(f"there is no file or folder {name}, and as a Hub dataset: {error}") from error
    root = f"{PREFIX}{name}@{info.sha}/"
    urls = split_files(name, source, split, info.sha)
    files = []
    for url in urls:
        # `datasets` has just listed these folders, so fsspec answers from its cache.
        details = remote.retry_request(url, lambda url=url: remote.filesystem(url).info(url), attempts)  # type: ignore[misc]
        files.append(DataFile(url.removeprefix(root), url, details["size"], remote.version_of(details)))
    return files


@contextmanager
def _datasets(path: str) -> Iterator[Any]:
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    import datasets

    datasets.disable_progress_bars()
    try:
        yield datasets
    except Exception as error:  # `datasets` raises ValueError, OSError and its own exception types.
        reason = " ".join(str(error).split("Example of usage")[0].split())
        raise UserError(
            f"cannot resolve the dataset {path}: {reason} Set its config and split as in "
            "data.train='{web: {path: NAME, config: CONFIG, split: SPLIT}}'."
        ) from error


def _get_split(splits: dict[str, Any], split: str, path: str) -> Any:
    if split not in splits:
        raise UserError(
            f"{path} has no split '{split}', only {', '.join(map(str, splits))}. "
            "Choose a split, as in '{web: {path: NAME, split: SPLIT}}'."
        )
    return splits[split]
