"""A Hugging Face `tokenizer.json`."""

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

# For a file that comes without its tokenizer_config.json.
USUAL_NAMES = {
    "bos_token": ("<|begin_of_text|>", "<|startoftext|>", "<s>", "<bos>", "[BOS]", "[CLS]"),
    "eos_token": ("<|end_of_text|>", "<|endoftext|>", "</s>", "<eos>", "[EOS]", "[SEP]"),
}


class JsonTokenizer:
    def __init__(self, definition: bytes, config: dict[str, Any]) -> None:
        self.as_given: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(definition.decode("utf-8-sig"))
        self.inherited = read_inherited(config)
        if self.inherited:
            # An import by 0.3.1 left these out of the definition. If their ids are wrong, such a run still resumes.
            with suppress(UserError):
                rows = self.inherited.vocab_size
                self.as_given = with_added_tokens(self.as_given, self.inherited.tokenizer_config, rows)
        elif (extended := with_added_tokens(self.as_given, config)) is not self.as_given:
            self.as_given, definition = extended, extended.to_str().encode()
        self.as_given.no_truncation()
        self.as_given.no_padding()
        if isinstance(self.as_given.model, tokenizers.models.BPE):
            self.as_given.model.dropout = None  # With it, ranks and resumes would each get other tokens.
        self.as_given.encode_special_tokens = True
        vocabulary: dict[str, int] = self.as_given.get_vocab()
        eos = _special("eos_token", config, vocabulary)
        bos = _special("bos_token", config, vocabulary) or eos
        self.as_given.add_special_tokens([name for name in (bos, eos) if name])
        self.vocab_size = max(vocabulary.values()) + 1
        self.eos_id = vocabulary[eos] if eos else -1
        self.bos_id = vocabulary[bos] if bos else -1
        self.prefix_ids: tuple[int, ...] = (self.bos_id,)
        self.stop_ids: tuple[int, ...] = (self.eos_id,)
        kept: dict[str, Any] = {"bos_token": bos, "eos_token": eos}
        if self.inherited:
            kept[INHERITED] = config[INHERITED]
            self.vocab_size, self.prefix_ids, self.stop_ids = self.inherited.apply(self.vocab_size, self.eos_id)
        self.files = {CONFIG_FILE: json.dumps(kept).encode(), JSON_FILE: definition}

    def definition(self) -> tokenizers.Tokenizer:
        """A copy, which gives the ids that training does."""
        return with_literal_text(tokenizers.Tokenizer.from_str(self.as_given.to_str()))

    def encode(self, texts: list[str]) -> list[NDArray[np.int32]]:
        return encode_bounded(self._encode, texts)

    def decode(self, ids: Iterable[int]) -> str:
        return str(self.as_given.decode([int(token) for token in ids]))

    def _encode(self, texts: list[str]) -> list[NDArray[np.int32]]:
        """The tokenizer as it was given is faster, so it encodes every text that has none of its notation."""
        encoded, (special_ids, notation) = _ids(self.as_given, texts), self._notation

        def is_misread(text: str, ids: NDArray[np.int32]) -> bool:
            return any(each in text for each in notation) or bool(special_ids.take(ids, mode="clip").any())

        if texts and is_misread("".join(texts), np.concatenate(encoded)):
            for index, text in enumerate(texts):
                if is_misread(text, encoded[index]):
                    (encoded[index],) = _ids(self._literal, [text])
        return encoded

    @cached_property
    def _notation(self) -> tuple[NDArray[np.bool_], list[str]]:
        """A mask of the ids that no text should get, and the strings that may be misread as other ids."""
        special = {index: each for index, each in self.as_given.get_added_tokens_decoder().items() if each.special}
        strings = [SPACE, "<0x"]
        # The id of `<unk>` is right for an unknown character.
        for index in special.keys() & (try_encode(self.as_given, NONCHARACTERS[0]) or []):
            strings.append(special.pop(index).content)
        mask = np.zeros(max(special, default=0) + 2, bool)
        mask[list(special)] = True
        return mask, strings

    @cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        literal = self.definition()
        literal.encode_special_tokens = True
        return literal


def with_added_tokens(
    parsed: tokenizers.Tokenizer, config: dict[str, Any], rows: int | None = None
) -> tokenizers.Tokenizer:
    """With the tokens that `config` adds, as `added_tokens` describes. `parsed` itself if that changes nothing."""
    present = parsed.get_added_tokens_decoder()
    tokens = added_tokens(config, parsed.token_to_id, parsed.get_vocab_size(), rows)
    changed = [token for token in tokens if not _is_alike(token, present.get(token.id))]
    if not changed and (rows is None or max(present, default=0) < rows):
        return parsed
    return tokenizers.Tokenizer.from_str(add_to_definition(parsed.to_str(), changed, rows))


def _is_alike(token: AddedToken, present: tokenizers.AddedToken | None) -> bool:
    options = ("special",) if token.special else ("special", "normalized", "lstrip", "rstrip", "single_word")
    return present is not None and all(getattr(token, each) == getattr(present, each) for each in options)


def _ids(parsed: tokenizers.Tokenizer, texts: list[str]) -> list[NDArray[np.int32]]:
    try:
        encodings = parsed.encode_batch_fast(texts, add_special_tokens=False)
    except Exception as error:  # `tokenizers` raises plain Exception, as for an unknown word and no `<unk>`.
        raise UserError(f"The tokenizer cannot encode the text ({error}). Use another tokenizer.") from None
    return [np.array(encoding.ids, np.int32) for encoding in encodings]


def _special(role: str, config: dict[str, Any], vocabulary: dict[str, int]) -> str | None:
    names = [name_of(config[role])] if role in config else USUAL_NAMES[role]
    return next((name for name in names if name in vocabulary), None)
