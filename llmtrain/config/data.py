"""The settings of the corpus."""

from dataclasses import dataclass, fields
from typing import Literal, get_args

from llmtrain.config.fields import CHANGEABLE, FIXED, OPERATIONAL, as_list, derived, setting
from llmtrain.registry import look_up, register

BuiltInFormat = Literal["json", "parquet", "arrow", "csv", "tsv", "text", "code", "tokens"]
TextSplit = Literal["file", "line", "paragraph"]
TokenDtype = Literal["uint16", "uint32"]
Quoted = Literal["auto", "yes", "no"]


class BuiltInReader:
    """Reserves a built-in format's name in the registry. The readers themselves are in `llmtrain.data.formats`."""


for _format in get_args(BuiltInFormat):
    register("reader", _format)(BuiltInReader)


@dataclass(frozen=True)
class SourceConfig:
    path: str | list[str] = setting("", FIXED, "A file, folder, pattern, URL or Hub dataset, or a list of paths.")
    weight: float = setting(1.0, CHANGEABLE, "This source's share of the tokens, relative to the others.", ge=0)
    min_tokens: int = setting(0, FIXED, "Keep only documents of at least this many tokens.", ge=0)
    config: str | None = setting(None, FIXED, "The dataset's config, such as `sample-10BT`.")
    split: str | None = setting(None, FIXED, "The dataset's split. Unset: `train`, or `validation` in `data.val`.")
    revision: str | None = setting(
        None, FIXED, "A Hub dataset's branch, tag or commit. The run keeps the commit that it starts with."
    )
    text_column: str | None = setting(None, FIXED, "Overrides `data.text_column` for this source.")
    text_split: TextSplit | None = setting(None, FIXED, "Overrides `data.text_split` for this source.")
    format: str | None = setting(None, FIXED, "Overrides `data.format` for this source.")
    token_dtype: TokenDtype | None = setting(None, FIXED, "Overrides `data.token_dtype` for this source.")
    quoted: Quoted | None = setting(None, FIXED, "Overrides `data.quoted` for this source.")
    include: list[str] | None = setting(None, FIXED, "Overrides `data.include` for this source.")
    exclude: list[str] | None = setting(None, FIXED, "Overrides `data.exclude` for this source.")

    @property
    def paths(self) -> list[str]:
        return paths_of(self.path)


Sources = str | list[str] | dict[str, SourceConfig]


def paths_of(sources: Sources | None) -> list[str]:
    """Every path in a value of `data.train` or `data.val`."""
    if isinstance(sources, dict):
        return [path for source in sources.values() for path in source.paths]
    return as_list(sources)


@dataclass(frozen=True)
class DataConfig:
    train: Sources | None = setting(None, FIXED, "The text to train on. Without it, the demo runs.")
    val: Sources | None = setting(None, FIXED, "The validation text. Without it, documents are held out.")
    text_column: str = setting("text", FIXED, "The field that holds a document's text.")
    text_split: TextSplit = setting(
        "file", FIXED, "What counts as one document in a text file. Blank lines end a paragraph."
    )
    format: str | None = setting(
        None,
        FIXED,
        "The file format, if the extension does not identify it. "
        f"One of {', '.join(f'`{name}`' for name in get_args(BuiltInFormat))}, or a plug-in's reader.",
    )
    token_dtype: TokenDtype | None = setting(None, FIXED, "The dtype of token files with no header. Unset: uint16.")
    quoted: Quoted = setting("auto", FIXED, "Whether quotes in a CSV or TSV file enclose fields, or are plain text.")
    include: list[str] | None = setting(None, FIXED, "Read only the files that match these .gitignore-style patterns.")
    exclude: list[str] | None = setting(None, FIXED, "Skip the files that match these .gitignore-style patterns.")
    skip_bad_rows: bool = setting(False, OPERATIONAL, "Skip and count rows that cannot be read, instead of stopping.")
    skip_files: str | list[str] | None = setting(
        None, OPERATIONAL, "Skip these files for the rest of the run. Data errors print the value to use."
    )
    accept_changes: str | None = setting(
        None, OPERATIONAL, "Resume even though files were edited or removed. The error prints the value to use."
    )
    seq_len: int = derived(FIXED, "The context length in tokens. Default: 256 to 4,096, by width.", ge=2, le=2**24)
    cache_dir: str | None = setting(None, OPERATIONAL, "The token cache's folder. Unset: next to the run folder.")
    cache_gb: float = setting(20.0, OPERATIONAL, "The token cache's size limit in GB. 0 turns it off.", ge=0, le=1e9)

    def problems(self) -> list[str]:
        """Return the errors that checking each value by itself does not find."""
        problems = []
        for key, sources in (("data.train", self.train), ("data.val", self.val)):
            if sources is not None and (not sources or (isinstance(sources, list) and not all(sources))):
                problems.append(f"{key} is empty. Give it a file, a folder, a URL or a Hub dataset.")
            if isinstance(sources, dict):
                problems += _mixture_problems(key, sources)
        if isinstance(self.train, dict) and self.train and not any(source.weight for source in self.train.values()):
            problems.append("data.train: every weight is 0. Give at least one source a weight above 0.")
        return problems


def require_readers(data: DataConfig) -> None:
    """Check that each format has a reader.

    This is not part of `to_config`, which also reads a stored run's settings when the run's plug-ins are not imported.
    """
    for key, format in formats_by_key(data).items():
        look_up("reader", format, key)


def formats_by_key(data: DataConfig) -> dict[str, str]:
    """The file formats that the settings name, by setting."""
    formats = {"data.format": data.format}
    for role, sources in (("train", data.train), ("val", data.val)):
        if isinstance(sources, dict):
            formats |= {f"data.{role}.{name}.format": source.format for name, source in sources.items()}
    return {key: format for key, format in formats.items() if format}


def _mixture_problems(key: str, sources: dict[str, SourceConfig]) -> list[str]:
    settings = [field.name for field in fields(SourceConfig)]
    if misplaced := [name for name in sources if name in settings]:
        form = ", ".join(f"{name}: ..." for name in settings if name == "path" or name in misplaced)
        return [
            f"{key}: `{misplaced[0]}` is a setting, so it cannot name a source. Write {key}='{{NAME: {{{form}}}}}'."
        ]
    return [
        f"{key}.{name} needs a path." for name, source in sources.items() if not (source.path and all(source.paths))
    ]
