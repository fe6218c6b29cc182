"""The settings of the tokenizer."""

from dataclasses import dataclass

from llmtrain.config.fields import FIXED, OPERATIONAL, derived, setting


@dataclass(frozen=True)
class TokenizerConfig:
    path: str | None = setting(
        None, FIXED, "A sentencepiece model, a `tokenizer.json` or a Hub name. Without it, one is trained on the data."
    )
    vocab_size: int = derived(
        FIXED,
        "The vocabulary size of the tokenizer to train. Default: 4,096 to 32,768, depending on `model.dim`.",
        ge=1,
        le=2**24,
    )
    allow_lossy: bool = setting(
        False, OPERATIONAL, "Accept a supplied tokenizer even if it cannot represent all of the text."
    )
