"""What an imported model says of its tokens. As part of the tokenizer, it reaches each checkpoint and export."""

from typing import Any

import msgspec

from llmtrain.errors import UserError
from llmtrain.tokenizer.interface import CONFIG_FILE

INHERITED = "llmtrain_inherited"  # The key of an `Inherited` in our copy of tokenizer_config.json.


class Inherited(msgspec.Struct):
    vocab_size: int  # The model's, which may have rows to spare.
    prefix_ids: list[int]
    stop_ids: list[int]
    tokenizer_config: dict[str, Any]
    generation_config: dict[str, Any]

    def apply(self, tokens: int, eos_id: int) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
        """The `vocab_size`, `prefix_ids` and `stop_ids` of a tokenizer with this many tokens."""
        if tokens > self.vocab_size:
            raise UserError(
                f"its tokenizer has {tokens} tokens, but the model's vocab_size is {self.vocab_size}. "
                "Use the tokenizer files that the model was trained with."
            )
        if outside := [token for token in self.prefix_ids if not 0 <= token < self.vocab_size]:
            raise UserError(
                f"its tokenizer starts each text with the id {outside[0]}, but the model's vocab_size is "
                f"{self.vocab_size}. Use the tokenizer files that the model was trained with."
            )
        # The model cannot generate an id that it has no row for.
        stops = [token for token in (*self.stop_ids, eos_id) if 0 <= token < self.vocab_size]
        return self.vocab_size, tuple(self.prefix_ids), tuple(dict.fromkeys(stops))


def read_inherited(config: dict[str, Any]) -> Inherited | None:
    try:
        inherited: Inherited | None = msgspec.convert(config.get(INHERITED), Inherited | None)
    except msgspec.ValidationError as error:
        raise UserError(f"{INHERITED} in {CONFIG_FILE} is damaged ({error}). Copy the file again.") from None
    return inherited
