"""What the rest of llmtrain knows of a tokenizer."""

from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

import numpy as np
import xxhash
from numpy.typing import NDArray

from llmtrain.storage.atomic import write_atomically

MODEL_FILE = "tokenizer.model"
JSON_FILE = "tokenizer.json"
CONFIG_FILE = "tokenizer_config.json"
SPACE = "\u2581"  # sentencepiece's mark for a space.
NONCHARACTERS = [chr(code) for code in range(0xFDD0, 0xFDF0)]  # Unicode keeps these for a program's internal use.


class Tokenizer(Protocol):
    vocab_size: int
    bos_id: int  # What a document's first token is predicted from: the end token, if there is no start token.
    eos_id: int
    prefix_ids: tuple[int, ...]  # What goes before a prompt: `bos_id`, unless an imported model has nothing there.
    stop_ids: tuple[int, ...]  # What ends generation: `eos_id`, and any others that an imported model names.
    files: dict[str, bytes]  # Everything needed to load it again, by file name.

    def encode(self, texts: list[str]) -> list[NDArray[np.int32]]:
        """Each text's ids. No special token is added, and one typed in a text stays text."""

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, without special tokens."""


def byte_tokens(text: str) -> list[str]:
    """The names of the tokens that spell it under byte fallback."""
    return [f"<0x{byte:02X}>" for byte in text.encode()]


def fingerprint(tokenizer: Tokenizer) -> str:
    """Equal for tokenizers with the same content, wherever they were loaded from."""
    return xxhash.xxh3_128_hexdigest(b"".join(tokenizer.files.values()))


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    """Make `load_tokenizer(folder)` return this tokenizer."""
    for name in {MODEL_FILE, JSON_FILE, CONFIG_FILE} - tokenizer.files.keys():
        (folder / name).unlink(missing_ok=True)
    for name, content in tokenizer.files.items():
        write_atomically(folder / name, content)
