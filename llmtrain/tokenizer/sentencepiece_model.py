"""A tokenizer loaded from a sentencepiece `.model` file."""

import json
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import sentencepiece
from numpy.typing import NDArray

from llmtrain.tokenizer.config_files import name_of
from llmtrain.tokenizer.inherited import INHERITED, read_inherited
from llmtrain.tokenizer.interface import CONFIG_FILE, MODEL_FILE, NONCHARACTERS, SPACE, byte_tokens
from llmtrain.tokenizer.long_text import encode_bounded


class SentencePieceTokenizer:
    def __init__(self, model: bytes, config: dict[str, Any] | None = None) -> None:
        """`config` is a tokenizer_config.json, which can override the model's BOS and EOS tokens."""
        self._processor = sentencepiece.SentencePieceProcessor()
        self._processor.LoadFromSerializedProto(model)
        config = config or {}
        self.files = {MODEL_FILE: model}
        self.vocab_size: int = self._processor.vocab_size()
        self.eos_id = self._special_id(config.get("eos_token"), model_eos := self._processor.eos_id())
        model_bos = self._processor.bos_id() if self._processor.bos_id() >= 0 else self.eos_id
        self.bos_id = self._special_id(config.get("bos_token"), model_bos)
        self.prefix_ids: tuple[int, ...] = (self.bos_id,)
        self.stop_ids: tuple[int, ...] = (self.eos_id,)
        self.inherited = read_inherited(config)
        if self.inherited:
            self.vocab_size, self.prefix_ids, self.stop_ids = self.inherited.apply(self.vocab_size, self.eos_id)
        saved_config: dict[str, Any] = {INHERITED: config[INHERITED]} if self.inherited else {}
        if (self.bos_id, self.eos_id) != (model_bos, model_eos):
            saved_config |= {"bos_token": self.id_to_token(self.bos_id), "eos_token": self.id_to_token(self.eos_id)}
        if saved_config:
            self.files[CONFIG_FILE] = json.dumps(saved_config).encode()

    def token_to_id(self, piece: str) -> int | None:
        index: int = self._processor.piece_to_id(piece)
        return index if self._processor.id_to_piece(index) == piece else None

    def id_to_token(self, index: int) -> str | None:
        return str(self._processor.id_to_piece(index)) if 0 <= index < self._processor.vocab_size() else None

    def encode(self, texts: list[str]) -> list[NDArray[np.int32]]:
        return encode_bounded(self._encode, texts)

    def decode(self, ids: Iterable[int]) -> str:
        num_pieces = self._processor.vocab_size()  # An imported model's vocabulary may be larger than the tokenizer's.
        return str(self._processor.decode([token for token in map(int, ids) if token < num_pieces]))

    def _special_id(self, token: Any, default: int) -> int:
        index = self.token_to_id(name) if (name := name_of(token)) else None
        return default if index is None else index

    def _encode_raw(self, texts: list[str]) -> list[NDArray[np.int32]]:
        # Ask for NumPy output, because building lists of ints holds the GIL. Use one thread, because callers run this
        # in their own thread pool.
        encoded: list[NDArray[np.int32]] = self._processor.encode(texts, out_type="numpy", num_threads=1)
        return encoded

    def _encode(self, texts: list[str]) -> list[NDArray[np.int32]]:
        encoded = self._encode_raw(texts)
        for index, text in enumerate(texts):
            if SPACE in text and self._placeholder:
                encoded[index] = self._encode_with_space_symbols(text, self._placeholder)
        return encoded

    def _encode_with_space_symbols(self, text: str, placeholder: str) -> NDArray[np.int32]:
        """sentencepiece reads a literal U+2581 as a space, so encode a placeholder and then swap the byte tokens."""
        ids = self._encode_raw([text.replace(SPACE, placeholder)])[0].copy()
        triples = np.lib.stride_tricks.sliding_window_view(ids, 3)
        starts = np.flatnonzero((triples == self._byte_ids(placeholder)).all(axis=1))
        was_space_symbol = [character == SPACE for character in re.findall(f"[{SPACE}{placeholder}]", text)]
        ids[starts[was_space_symbol][:, None] + np.arange(3)] = self._byte_ids(SPACE)
        return ids

    @cached_property
    def _placeholder(self) -> str | None:
        """A character that this model encodes as three byte tokens. None if the model has no byte fallback."""
        encoded = zip(NONCHARACTERS, self._encode_raw(NONCHARACTERS), strict=True)
        return next(
            (character for character, ids in encoded if set(self._byte_ids(character)) <= set(ids.tolist())), None
        )

    def _byte_ids(self, character: str) -> list[int]:
        return [-1 if index is None else index for index in map(self.token_to_id, byte_tokens(character))]
