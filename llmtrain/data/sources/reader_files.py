"""Which files of a folder go to a user's reader."""

from llmtrain.config.data import SourceConfig
from llmtrain.data.files.file import DataFile
from llmtrain.data.files.file_kinds import ARCHIVE, Kind
from llmtrain.data.formats import reader_named
from llmtrain.data.formats.plugin import PluginReader
from llmtrain.data.sources.code_trees import DATA
from llmtrain.data.sources.patterns import asked_for_by_name


def files_for_reader(kinds: dict[DataFile, Kind], source: SourceConfig) -> set[DataFile]:
    """Those with the reader's extensions, and those that `data.include` names."""
    assert source.format
    reader = reader_named(source.format)
    assert isinstance(reader, PluginReader)
    files = [file for file, kind in kinds.items() if kind is not Kind.PROJECT]
    endings = tuple(f".{extension}" for extension in reader.extensions or [reader.name.lower()])
    chosen = [file for file in files if _has_ending(file, endings)]
    if not chosen and not reader.extensions:
        # It reads either a new format, or a built-in one in its own way.
        unknown = [file for file in files if kinds[file] is Kind.OTHER and not ARCHIVE.search(file.name)]
        known = [file for file in files if kinds[file] in DATA]
        chosen = max(unknown, known, key=lambda group: sum(file.size for file in group))
    return {*chosen, *filter(asked_for_by_name(source), files)}


def _has_ending(file: DataFile, endings: tuple[str, ...]) -> bool:
    name = file.name.lower()
    return name.endswith(endings) or (bool(file.compression) and name.rpartition(".")[0].endswith(endings))
