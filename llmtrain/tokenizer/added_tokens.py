"""Tokens that tokenizer_config.json adds to those of the tokenizer's own file."""

import json
from collections.abc import Callable
from typing import Any

import msgspec

from llmtrain.errors import UserError
from llmtrain.tokenizer.config_files import BY_ID, special_token_names


class AddedToken(msgspec.Struct):
    """As in the `added_tokens` of a tokenizer.json."""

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
    config: dict[str, Any], id_of: Callable[[str], int | None], size: int, rows: int | None = None
) -> list[AddedToken]:
    """The config's tokens, with the ids that `transformers` gives them in a vocabulary of `size` tokens.

    `rows` is the vocabulary size of the model, if there is one. Special tokens that it has no row for are left out.
    """
    try:
        listed = msgspec.convert(config.get(BY_ID) or {}, dict[int, AddedToken], str_keys=True)
    except msgspec.ValidationError as error:
        raise UserError(f"its list of added tokens is damaged ({error}). Fix it, or copy it again.") from None
    special = special_token_names(config)
    tokens = {token.content: msgspec.structs.replace(token, id=index) for index, token in sorted(listed.items())}
    if rows is not None:
        missing = [name for name in special if name not in tokens and id_of(name) is None]
        tokens |= {name: AddedToken(name, special=True) for name in missing}
    tokens.pop("", None)
    placed = []
    for token in tokens.values():
        token.special |= token.content in special
        if (index := id_of(token.content)) is None:
            index, size = size, size + 1
        if index != token.id and not token.special:
            raise UserError(
                f"its added token {token.content!r} is listed with the id {token.id}, but the tokenizer would give it "
                f"{index}. Correct the id, or remove the token from the list."
            )
        if rows is None or index < rows or not token.special:
            placed.append(msgspec.structs.replace(token, id=index))
    return placed


def add_to_definition(definition: str, tokens: list[AddedToken], rows: int | None = None) -> str:
    """A tokenizer.json with these tokens too, and without the special ones that a model of `rows` has no row for."""
    content = json.loads(definition)
    by_id = {token["id"]: token for token in [*content["added_tokens"], *msgspec.to_builtins(tokens)]}
    kept = [by_id[index] for index in sorted(by_id) if rows is None or index < rows or not by_id[index]["special"]]
    return json.dumps(content | {"added_tokens": kept}, ensure_ascii=False)
