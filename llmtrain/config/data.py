"""The settings of the corpus and its tokenizer."""

from dataclasses import dataclass

from llmtrain.config.fields import CHANGEABLE, FIXED, OPERATIONAL, derived, setting


@dataclass(frozen=True)
class SourceConfig:
    path: str = setting("", FIXED, "A file, folder or pattern.")
    weight: float = setting(1.0, CHANGEABLE, "This source's share of the tokens, relative to the others.", ge=0)
    text_column: str | None = setting(None, FIXED, "Replaces `data.text_column` for this source.")


Sources = str | dict[str, SourceConfig]


@dataclass(frozen=True)
class DataConfig:
    train: Sources | None = setting(None, FIXED, "The text to train on. Without it, the demo runs.")
    val: Sources | None = setting(None, FIXED, "The validation text. Without it, documents are held out.")
    text_column: str = setting("text", FIXED, "The field that holds a document's text.")
    seq_len: int = derived(FIXED, "The context, in tokens. From 256 to 4,096, by width.", ge=2)
    cache_dir: str | None = setting(None, OPERATIONAL, "Where tokenised text is kept.")
    cache_gb: float = setting(20.0, OPERATIONAL, "The most that the cache may hold.", ge=0)

    def problems(self) -> list[str]:
        """What is wrong with these settings taken together."""
        return []


@dataclass(frozen=True)
class TokenizerConfig:
    path: str | None = setting(None, FIXED, "A tokenizer to use. Without it, one is trained on the data.")
    vocab_size: int = derived(FIXED, "The size of the tokenizer to train. From 4,096 to 32,768, by width.", ge=1)
