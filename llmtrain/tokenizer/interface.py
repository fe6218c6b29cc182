"""The tokenizer interface that the rest of llmtrain uses, and the files in which a tokenizer is stored."""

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
SPACE = "\u2581"  # The symbol that sentencepiece writes for a space.
NONCHARACTERS = [chr(code) for code in range(0xFDD0, 0xFDF0)]  # Unicode reserves these for internal use by programs.


class Tokenizer(Protocol):
    vocab_size: int
    bos_id: int  # The token that a document's first token is predicted from. It is EOS if there is no BOS.
    eos_id: int
    prefix_ids: tuple[int, ...]  # The ids before a prompt: `bos_id`, unless an imported model uses none.
    stop_ids: tuple[int, ...]  # The ids that end generation: `eos_id`, and any others that an imported model lists.
    files: dict[str, bytes]  # Everything needed to load it again, by file name.

    def encode(self, texts: list[str]) -> list[NDArray[np.int32]]:
        """The ids of each text. No special tokens are added, and a literal `</s>` in a text is encoded as text."""

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, without special tokens."""


def byte_tokens(text: str) -> list[str]:
    """The names of the tokens that encode `text` under byte fallback."""
    return [f"<0x{byte:02X}>" for byte in text.encode()]


def fingerprint(tokenizer: Tokenizer) -> str:
    """A hash of the tokenizer's content. It does not depend on where the tokenizer was loaded from."""
    return xxhash.xxh3_128_hexdigest(b"".join(tokenizer.files.values()))


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    """Save the tokenizer's files in `folder`, and delete any left by another tokenizer."""
    for name in {MODEL_FILE, JSON_FILE, CONFIG_FILE} - tokenizer.files.keys():
        (folder / name).unlink(missing_ok=True)
    for name, content in tokenizer.files.items():
        write_atomically(folder / name, content)
