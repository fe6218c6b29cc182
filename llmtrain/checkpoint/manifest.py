"""`manifest.json`: the format version, each file's checksum, and which file holds each shard of each tensor."""

import hashlib
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from llmtrain.errors import UserError
from llmtrain.storage.atomic import write_atomically

FORMAT = 1
NAME = "manifest.json"


class Damaged(Exception):
    """A checkpoint's files differ from what was written."""


class StoredShard(msgspec.Struct, frozen=True, array_like=True):
    """The shard of a tensor that one file holds."""

    file: str
    offset: tuple[int, ...]
    size: tuple[int, ...]


class Sharding(msgspec.Struct, frozen=True):
    """How a tensor is split across files."""

    shape: tuple[int, ...]
    boxes: tuple[StoredShard, ...]


class Manifest(msgspec.Struct):
    checksums: dict[str, str]  # XXH3-128, by file name.
    layouts: list[Sharding]  # Tensors of the same shape are usually sharded alike, so they share an entry.
    tensors: dict[str, int]  # Each tensor's index into `layouts`.
    state: dict[str, Any]  # Everything that is not a tensor.


class _Envelope(msgspec.Struct):
    """The top level of `manifest.json`: the manifest with its format version and its checksum."""

    format: int
    checksum: str = ""  # Covers the bytes of `manifest`.
    manifest: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_atomically(folder / NAME, encode_manifest(manifest))


def encode_manifest(manifest: Manifest) -> bytes:
    body = msgspec.json.encode(manifest)
    return msgspec.json.encode(_Envelope(FORMAT, _manifest_checksum(FORMAT, body), msgspec.Raw(body)))


def read_manifest(folder: Path) -> Manifest:
    try:
        return decode_manifest((folder / NAME).read_bytes(), folder)
    except FileNotFoundError:
        raise Damaged(f"{NAME} is missing") from None


def decode_manifest(content: bytes, folder: Path | str) -> Manifest:
    try:
        envelope = msgspec.json.decode(content, type=_Envelope)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise Damaged(f"{NAME} is not valid JSON") from None
    if envelope.checksum != _manifest_checksum(envelope.format, bytes(envelope.manifest)):
        raise Damaged(f"{NAME} does not match its checksum")
    if envelope.format > FORMAT:
        raise UserError(
            f"{folder} has format {envelope.format}, but the newest supported is {FORMAT}. Upgrade llmtrain."
        )
    return msgspec.json.decode(envelope.manifest, type=Manifest)


def _manifest_checksum(version: int, body: bytes) -> str:
    """Hash the manifest and its format version, so that a corrupted version is not mistaken for a newer format."""
    return xxhash.xxh3_128_hexdigest(body, seed=version)
