"""What a file in a folder is, going by its name."""

import re
from enum import Enum, auto

from llmtrain.data.files.extensions import FORMATS, extensions_of


class Kind(Enum):
    ROWS = auto()  # JSON, CSV, parquet and the like.
    TOKENS = auto()
    PROSE = auto()
    SOURCE = auto()  # In a programming language.
    PROJECT = auto()  # A README or a build file: part of a code tree, but not of a dataset.
    MEDIA = auto()  # Known to hold no text.
    OTHER = auto()
    IGNORED = auto()  # Hidden, installed, generated or secret.


def _words(text: str) -> set[str]:
    return set(text.split())


SOURCE_EXTENSIONS = _words("""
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
    dict.fromkeys(SOURCE_EXTENSIONS, Kind.SOURCE)
    | dict.fromkeys(MEDIA_EXTENSIONS, Kind.MEDIA)
    | {end: {"text": Kind.PROSE, "tokens": Kind.TOKENS}.get(format, Kind.ROWS) for end, format in FORMATS.items()}
)
MANIFESTS = _words("""
    package.json pyproject.toml setup.py cargo.toml go.mod cmakelists.txt pom.xml build.gradle gemfile composer.json
""")
DESCRIPTIONS = _words("config.json index.json manifest.json meta.json metadata.json run.json stats.json tsconfig.json")
MAX_DESCRIPTION_BYTES = 64 << 10  # A larger metadata.json may well be the data.
# A folder that holds one of these is a Python environment, or datatrove's logs.
MARKS_OF_TOOLS = ("/pyvenv.cfg", "/executor.json")

IGNORED_FOLDER = re.compile(r"(^|/)(\.[^/]*|__MACOSX|__pycache__|node_modules|site-packages)/")
IGNORED_NAME = re.compile(
    r"(\.|~\$).*|(licen[cs]e|copying|notice)(-(mit|apache))?(\.md|\.txt|\.rst)?|dataset_(infos?|dict)\.json"
    r"|(tokenizer(_config)?|special_tokens_map|added_tokens|vocab|package-lock)\.json|tokenizer\.model|merges\.txt"
    r"|pnpm-lock\.yaml|go\.sum|id_(rsa|ecdsa|ed25519)|.*\.(lock|pyc|pem|key|(min\.js|min\.css|js\.map|css\.map))"
    r"|.*\.ds\.(index|metadata|loss)"
)
PROJECT_NAME = re.compile(
    r"readme([_-][a-z]{2}([_-][a-z]{2,4})?)?(\..*)?"  # With its translations, such as README_zh-CN.md.
    r"|requirements([_-](dev|test|docs))?\.txt|(md5|sha\d+)sums(\.txt)?"
)
WEIGHTS_NAME = re.compile(r"(pytorch_model|adapter_model|training_args)[^.]*\.bin")
ARCHIVE = re.compile(r"\.(zip|7z|rar|tgz|tar|tar\.(gz|zst|xz|bz2))$", re.IGNORECASE)


def kind_of(name: str, size: int) -> Kind:
    base = base_name(name)
    if IGNORED_NAME.fullmatch(base) or IGNORED_FOLDER.search(name):
        return Kind.IGNORED
    if base in MANIFESTS or PROJECT_NAME.fullmatch(base) or (base in DESCRIPTIONS and size <= MAX_DESCRIPTION_BYTES):
        return Kind.PROJECT
    return Kind.MEDIA if WEIGHTS_NAME.fullmatch(base) else KINDS.get(extensions_of(base)[0], Kind.OTHER)


def base_name(name: str) -> str:
    return name.rpartition("/")[2].lower()
