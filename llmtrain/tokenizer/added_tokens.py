"""The tokens that tokenizer_config.json adds to a tokenizer's vocabulary."""

import json
from collections.abc import Callable
from typing import Any

import msgspec

from llmtrain.errors import UserError
from llmtrain.tokenizer.config_files import ADDED_TOKENS_KEY, special_token_names


class AddedToken(msgspec.Struct):
    """An entry of `added_tokens` in a tokenizer.json."""

    content: str
    id: int = -1
    special: bool = False
    normalized: bool | None = None
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False

    def __post_init__(self) -> None:
        if self.normalized is None:
            self.normalized = not self.special


def added_tokens(
    config: dict[str, Any], id_of: Callable[[str], int | None], size: int, model_vocab_size: int | None = None
) -> list[AddedToken]:
    """The config's added tokens, with the ids that `transformers` gives them in a vocabulary of `size` tokens.

    If `model_vocab_size` is given, special tokens that the model has no embedding for are left out.
    """
    try:
        tokens_by_id = msgspec.convert(config.get(ADDED_TOKENS_KEY) or {}, dict[int, AddedToken], str_keys=True)
    except msgspec.ValidationError as error:
        raise UserError(f"its list of added tokens is damaged ({error}). Fix it, or copy it again.") from None
    special_names = special_token_names(config)
    tokens = {token.content: msgspec.structs.replace(token, id=index) for index, token in sorted(tokens_by_id.items())}
    if model_vocab_size is not None:
        missing = [name for name in special_names if name not in tokens and id_of(name) is None]
        tokens |= {name: AddedToken(name, special=True) for name in missing}
    tokens.pop("", None)
    result = []
    for token in tokens.values():
        token.special |= token.content in special_names
        if (index := id_of(token.content)) is None:
            index, size = size, size + 1
        if index != token.id and not token.special:
            raise UserError(
                f"its added token {token.content!r} is listed with the id {token.id}, but the tokenizer would give it "
                f"{index}. Correct the id, or remove the token from the list."
            )
        if model_vocab_size is None or index < model_vocab_size or not token.special:
            result.append(msgspec.structs.replace(token, id=index))
    return result


def add_to_definition(definition: str, tokens: list[AddedToken], model_vocab_size: int | None = None) -> str:
    """Add these tokens to the text of a tokenizer.json, and drop special tokens beyond `model_vocab_size`."""
    content = json.loads(definition)
    by_id = {token["id"]: token for token in [*content["added_tokens"], *msgspec.to_builtins(tokens)]}
    kept = [
        by_id[index]
        for index in sorted(by_id)
        if model_vocab_size is None or index < model_vocab_size or not by_id[index]["special"]
    ]
    return json.dumps(content | {"added_tokens": kept}, ensure_ascii=False)
