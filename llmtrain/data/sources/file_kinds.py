"""Classify the files in a folder: data, source code, metadata, a tool's output, or a token file's index."""

import re
from collections.abc import Collection
from contextlib import suppress
from enum import Enum, auto
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from llmtrain.data.files.extensions import FORMATS, extensions_of
from llmtrain.data.files.file import DataFile
from llmtrain.data.formats import litdata, text
from llmtrain.errors import UserError
from llmtrain.runs.folder import LISTING_FILE, RUN_FILES, is_run_file

SNIFFED_BYTES = 8 << 10
COMPARED_BYTES = 64 << 10


class Kind(Enum):
    ROWS = auto()  # JSON, CSV, parquet and the like.
    TOKENS = auto()
    PROSE = auto()
    CODE = auto()
    PROJECT = auto()  # A README or a build file. It is part of a source repository, but not of a dataset.
    MEDIA = auto()  # Images, audio, executables and model weights.
    OTHER = auto()
    IGNORED = auto()  # Hidden, installed, generated or secret.


DATA_KINDS = (Kind.ROWS, Kind.TOKENS, Kind.PROSE)


def _words(words: str) -> set[str]:
    return set(words.split())


CODE_EXTENSIONS = _words("""
    py pyi pyx pxd js jsx mjs cjs ts tsx mts vue svelte astro c h cc cpp cxx hh hpp hxx cu cuh m mm java kt kts scala
    groovy clj cljs cs fs vb go rs swift zig nim dart rb php pl pm lua r jl hs ml mli ex exs erl hrl elm lisp el scm rkt
    sh bash zsh fish ps1 bat sbatch slurm sql f f90 f95 pas adb ads cob asm s v sv vhd vhdl sol lean agda tcl awk proto
    tf glsl hlsl wgsl cmake nix
""")
MEDIA_EXTENSIONS = _words("""
    png jpg jpeg gif bmp ico icns webp avif heic tif tiff psd svg mp3 wav flac ogg m4a opus mp4 mov avi mkv webm ttf otf
    woff woff2 eot so dylib dll exe o obj a lib class jar whl wasm pyd safetensors gguf onnx ckpt pth
""")
KINDS = (
    dict.fromkeys(CODE_EXTENSIONS, Kind.CODE)
    | dict.fromkeys(MEDIA_EXTENSIONS, Kind.MEDIA)
    | {
        extension: {"text": Kind.PROSE, "tokens": Kind.TOKENS}.get(format, Kind.ROWS)
        for extension, format in FORMATS.items()
    }
)
MANIFESTS = _words("""
    package.json pyproject.toml setup.py cargo.toml go.mod cmakelists.txt pom.xml build.gradle gemfile composer.json
""")
METADATA = _words("config.json index.json manifest.json meta.json metadata.json run.json stats.json tsconfig.json")
MAX_METADATA_BYTES = 64 << 10  # A larger metadata.json may be the data itself.
TOOL_MARKERS = ("/pyvenv.cfg", "/executor.json")  # Files that mark a Python environment or a datatrove log folder.
# A run folder has a run.json and one of these files. A run.json alone may belong to another program.
RUN_MARKERS = (RUN_FILES.lease_file.name, RUN_FILES.lineage_file.name, RUN_FILES.log_file.name, LISTING_FILE)

IGNORED_FOLDER = re.compile(r"(^|/)(\.[^/]*|__MACOSX|__pycache__|node_modules|site-packages)/")
IGNORED_NAME = re.compile(
    r"(\.|~\$).*|(licen[cs]e|copying|notice)(-(mit|apache))?(\.md|\.txt|\.rst)?|dataset_(infos?|dict)\.json"
    r"|(tokenizer(_config)?|special_tokens_map|added_tokens|vocab|package-lock)\.json|tokenizer\.model|merges\.txt"
    r"|pnpm-lock\.yaml|go\.sum|id_(rsa|ecdsa|ed25519)|.*\.(lock|pyc|pem|key|(min\.js|min\.css|js\.map|css\.map))"
    r"|.*\.ds\.(index|metadata|loss)"
)
PROJECT_NAME = re.compile(
    r"readme([_-][a-z]{2}([_-][a-z]{2,4})?)?(\..*)?"  # Includes translations, such as README_zh-CN.md.
    r"|requirements([_-](dev|test|docs))?\.txt|(md5|sha\d+)sums(\.txt)?"
)
CREDENTIALS_NAME = re.compile(
    r"(.*[._-])?(secrets?|credentials?)([._-].*)?\.(json|ya?ml|toml|ini|cfg|conf|txt|csv|xml|properties)"
    r"|secrets|credentials|.*\.(env|tfvars|tfstate|ppk)"
)
WEIGHTS_NAME = re.compile(r"(pytorch_model|adapter_model|training_args)[^.]*\.bin")
ARCHIVE = re.compile(r"\.(zip|7z|rar|tgz|tar|tar\.(gz|zst|xz|bz2))$", re.IGNORECASE)


def kind_of(name: str, size: int) -> Kind:
    base = base_name(name)
    if IGNORED_NAME.fullmatch(base) or IGNORED_FOLDER.search(name):
        return Kind.IGNORED
    if base in MANIFESTS or PROJECT_NAME.fullmatch(base) or (base in METADATA and size <= MAX_METADATA_BYTES):
        return Kind.PROJECT
    return Kind.MEDIA if WEIGHTS_NAME.fullmatch(base) else KINDS.get(extensions_of(base)[0], Kind.OTHER)


def base_name(name: str) -> str:
    return name.rpartition("/")[2].lower()


def tool_outputs(names: Collection[str]) -> set[str]:
    """The files written by tools: Python environments, datatrove logs, `save_to_disk` state and llmtrain runs."""
    tool_folders = tuple(name[: name.rfind("/") + 1] for name in names if name.endswith(TOOL_MARKERS))
    outputs = {name for name in names if name.startswith(tool_folders)}
    for folder in _folders_with("state.json", names):
        if folder + "dataset_info.json" in names:
            outputs.add(folder + "state.json")
    for folder in _folders_with(RUN_FILES.identity_file.name, names):
        if any(folder + marker in names for marker in RUN_MARKERS):
            # Other files in a run folder still count as data, because `run.dir` may be the corpus folder.
            inside = (name for name in names if name.startswith(folder))
            outputs |= {name for name in inside if is_run_file(name.removeprefix(folder).partition("/")[0])}
    return outputs


def _folders_with(base: str, names: Collection[str]) -> list[str]:
    return [name.removesuffix(base) for name in names if name.rpartition("/")[2] == base]


def first_bytes(file: DataFile) -> bytes:
    """The start of a file, for detecting its type.

    The result is empty for a remote or compressed file, which is checked only when it is read. For an unreadable file
    it is a NUL byte, so that the file counts as binary.
    """
    if file.remote or file.compression:
        return b""
    with suppress(OSError), Path(file.location).open("rb") as stored:
        return stored.read(SNIFFED_BYTES)
    return b"\0"


def starts_as_text(file: DataFile) -> bool:
    return text.is_text(first_bytes(file), complete=file.size <= SNIFFED_BYTES)


def holds_credentials(file: DataFile) -> bool:
    return bool(CREDENTIALS_NAME.fullmatch(base_name(file.name)) or text.PRIVATE_KEY.search(first_bytes(file)))


def is_compressed_copy(file: DataFile, by_name: dict[str, DataFile]) -> bool:
    """Whether the file is an X.gz next to an X, as after `gunzip --keep`.

    Local files must also start with the same content.
    """
    if not file.compression or not (plain := by_name.get(file.name.rpartition(".")[0])):
        return False
    if file.remote:
        return True
    with suppress(UserError), file.open() as (decompressed, _), plain.open() as (content, _):
        return decompressed.read(COMPARED_BYTES) == content.read(COMPARED_BYTES)
    return False


def offsets_name(name: str) -> str | None:
    """The name of the file in which Megatron or datatrove would store this token file's document offsets."""
    if name.endswith((".bin", ".BIN")):
        return name[:-3] + {"bin": "idx", "BIN": "IDX"}[name[-3:]]
    # The index of a chunk_shuffled.ds also has an offset at every fixed-length cut, so it is not used.
    return f"{name}.index" if name.endswith(".ds") and not name.endswith("chunk_shuffled.ds") else None


def index_name(name: str) -> str | None:
    """The name that a token file's index would have: its document offsets, or litdata's index.json."""
    if name.endswith(".bin") and litdata.FILE_NAME.search(name):
        return name[: name.rfind("/") + 1] + litdata.INDEX_NAME
    return offsets_name(name)


def sidecar_name(name: str) -> str | None:
    """The name of a token file's sidecar, which is not data: its index, or dolma's X.csv.gz metadata for X.npy."""
    return f"{name[:-4]}.csv.gz" if name.endswith(".npy") else index_name(name)


def with_indexes(files: list[DataFile], by_name: dict[str, DataFile]) -> list[DataFile]:
    litdata_dtype = cache(litdata.dtype_from_index)

    def with_index(file: DataFile) -> DataFile:
        if (index := by_name.get(index_name(file.name) or "")) is None:
            return file
        is_litdata = base_name(index.name) == litdata.INDEX_NAME
        return replace(file, dtype=litdata_dtype(index)) if is_litdata else replace(file, index=index)

    return list(map(with_index, files))
