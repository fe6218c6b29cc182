"""Token settings inherited from an imported model.

They are stored in the tokenizer's files, so that every checkpoint and export has them.
"""

from typing import Any

import msgspec

from llmtrain.errors import UserError
from llmtrain.tokenizer.interface import CONFIG_FILE

INHERITED = "llmtrain_inherited"  # The key under which llmtrain's copy of tokenizer_config.json stores them.


class Inherited(msgspec.Struct):
    vocab_size: int  # The model's vocabulary size, which may be larger than the tokenizer's.
    prefix_ids: list[int]
    stop_ids: list[int]
    tokenizer_config: dict[str, Any]
    generation_config: dict[str, Any]

    def apply(self, num_tokens: int, eos_id: int) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
        """Return `vocab_size`, `prefix_ids` and `stop_ids` for a tokenizer that has `num_tokens` tokens."""
        if num_tokens > self.vocab_size:
            raise UserError(
                f"its tokenizer has {num_tokens} tokens, but the model's vocab_size is {self.vocab_size}. "
                "Use the tokenizer files that the model was trained with."
            )
        if invalid_ids := [token for token in self.prefix_ids if not 0 <= token < self.vocab_size]:
            raise UserError(
                f"its tokenizer starts each text with the id {invalid_ids[0]}, but the model's vocab_size is "
                f"{self.vocab_size}. Use the tokenizer files that the model was trained with."
            )
        # The model cannot generate an id outside its vocabulary.
        stop_ids = [token for token in (*self.stop_ids, eos_id) if 0 <= token < self.vocab_size]
        return self.vocab_size, tuple(self.prefix_ids), tuple(dict.fromkeys(stop_ids))


def read_inherited(config: dict[str, Any]) -> Inherited | None:
    try:
        inherited: Inherited | None = msgspec.convert(config.get(INHERITED), Inherited | None)
    except msgspec.ValidationError as error:
        raise UserError(f"{INHERITED} in {CONFIG_FILE} is damaged ({error}). Copy the file again.") from None
    return inherited
