"""A tokenizer loaded from a Hugging Face `tokenizer.json`."""

import json
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from llmtrain.errors import UserError
from llmtrain.tokenizer.added_tokens import AddedToken, add_to_definition, added_tokens
from llmtrain.tokenizer.config_files import name_of
from llmtrain.tokenizer.inherited import INHERITED, read_inherited
from llmtrain.tokenizer.interface import CONFIG_FILE, JSON_FILE, NONCHARACTERS, SPACE
from llmtrain.tokenizer.literal import try_encode, with_literal_text
from llmtrain.tokenizer.long_text import encode_bounded

# Tried in order if there is no tokenizer_config.json to name these tokens.
COMMON_NAMES = {
    "bos_token": ("<|begin_of_text|>", "<|startoftext|>", "<s>", "<bos>", "[BOS]", "[CLS]"),
    "eos_token": ("<|end_of_text|>", "<|endoftext|>", "</s>", "<eos>", "[EOS]", "[SEP]"),
}


class JsonTokenizer:
    def __init__(self, definition: bytes, config: dict[str, Any]) -> None:
        self.original: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(definition.decode("utf-8-sig"))
        self.inherited = read_inherited(config)
        if self.inherited:
            # llmtrain 0.3.1 imported models without their added tokens. Such a run must still resume, even if its
            # config lists wrong ids for those tokens.
            with suppress(UserError):
                model_vocab_size = self.inherited.vocab_size
                self.original = with_added_tokens(self.original, self.inherited.tokenizer_config, model_vocab_size)
        elif (extended := with_added_tokens(self.original, config)) is not self.original:
            self.original, definition = extended, extended.to_str().encode()
        self.original.no_truncation()
        self.original.no_padding()
        if isinstance(self.original.model, tokenizers.models.BPE):
            self.original.model.dropout = None  # With dropout, each rank and each resume would get different tokens.
        self.original.encode_special_tokens = True
        vocabulary: dict[str, int] = self.original.get_vocab()
        eos = _find_special_token("eos_token", config, vocabulary)
        bos = _find_special_token("bos_token", config, vocabulary) or eos
        self.original.add_special_tokens([name for name in (bos, eos) if name])
        self.vocab_size = max(vocabulary.values()) + 1
        self.eos_id = vocabulary[eos] if eos else -1
        self.bos_id = vocabulary[bos] if bos else -1
        self.prefix_ids: tuple[int, ...] = (self.bos_id,)
        self.stop_ids: tuple[int, ...] = (self.eos_id,)
        saved_config: dict[str, Any] = {"bos_token": bos, "eos_token": eos}
        if self.inherited:
            saved_config[INHERITED] = config[INHERITED]
            self.vocab_size, self.prefix_ids, self.stop_ids = self.inherited.apply(self.vocab_size, self.eos_id)
        self.files = {CONFIG_FILE: json.dumps(saved_config).encode(), JSON_FILE: definition}

    def definition(self) -> tokenizers.Tokenizer:
        """A standalone copy that gives the same ids as training, for export."""
        return with_literal_text(tokenizers.Tokenizer.from_str(self.original.to_str()))

    def encode(self, texts: list[str]) -> list[NDArray[np.int32]]:
        return encode_bounded(self._encode, texts)

    def decode(self, ids: Iterable[int]) -> str:
        return str(self.original.decode([int(token) for token in ids]))

    def _encode(self, texts: list[str]) -> list[NDArray[np.int32]]:
        """Encode texts, treating a literal `</s>`, `<0x41>` or U+2581 as ordinary text.

        The original tokenizer is faster, so it runs first. Any text in which it may have misread such a literal is
        encoded again with `_literal`.
        """
        encoded, (special_ids, risky_strings) = _encode_batch(self.original, texts), self._misread_indicators

        def is_misread(text: str, ids: NDArray[np.int32]) -> bool:
            return any(string in text for string in risky_strings) or bool(special_ids.take(ids, mode="clip").any())

        if texts and is_misread("".join(texts), np.concatenate(encoded)):
            for index, text in enumerate(texts):
                if is_misread(text, encoded[index]):
                    (encoded[index],) = _encode_batch(self._literal, [text])
        return encoded

    @cached_property
    def _misread_indicators(self) -> tuple[NDArray[np.bool_], list[str]]:
        """A mask of the ids that no text should produce, and the strings that the original tokenizer may misread."""
        special_tokens = {
            index: token for index, token in self.original.get_added_tokens_decoder().items() if token.special
        }
        strings = [SPACE, "<0x"]
        # An unknown character also gives the id of `<unk>`, so that id does not show that a literal was misread.
        # Leave it out of the mask, and search the text for the string `<unk>` instead.
        for index in special_tokens.keys() & (try_encode(self.original, NONCHARACTERS[0]) or []):
            strings.append(special_tokens.pop(index).content)
        mask = np.zeros(max(special_tokens, default=0) + 2, bool)
        mask[list(special_tokens)] = True
        return mask, strings

    @cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        literal = self.definition()
        literal.encode_special_tokens = True
        return literal


def with_added_tokens(
    tokenizer: tokenizers.Tokenizer, config: dict[str, Any], model_vocab_size: int | None = None
) -> tokenizers.Tokenizer:
    """A copy with the tokens that `config` adds, or `tokenizer` itself if nothing changes. See `added_tokens`."""
    existing = tokenizer.get_added_tokens_decoder()
    tokens = added_tokens(config, tokenizer.token_to_id, tokenizer.get_vocab_size(), model_vocab_size)
    changed = [token for token in tokens if not _has_same_options(token, existing.get(token.id))]
    if not changed and (model_vocab_size is None or max(existing, default=0) < model_vocab_size):
        return tokenizer
    return tokenizers.Tokenizer.from_str(add_to_definition(tokenizer.to_str(), changed, model_vocab_size))


def _has_same_options(token: AddedToken, existing: tokenizers.AddedToken | None) -> bool:
    options = ("special",) if token.special else ("special", "normalized", "lstrip", "rstrip", "single_word")
    return existing is not None and all(getattr(token, option) == getattr(existing, option) for option in options)


def _encode_batch(tokenizer: tokenizers.Tokenizer, texts: list[str]) -> list[NDArray[np.int32]]:
    try:
        encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    # `tokenizers` raises a plain Exception, for example for an unknown word if there is no `<unk>`.
    except Exception as error:
        raise UserError(f"The tokenizer cannot encode the text ({error}). Use another tokenizer.") from None
    return [np.array(encoding.ids, np.int32) for encoding in encodings]


def _find_special_token(role: str, config: dict[str, Any], vocabulary: dict[str, int]) -> str | None:
    names = [name_of(config[role])] if role in config else COMMON_NAMES[role]
    return next((name for name in names if name in vocabulary), None)
