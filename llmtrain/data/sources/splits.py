"""Infer each file's split (training, validation or test) from its path."""

import re

from llmtrain.data.files.extensions import FORMATS, MARKUP, extensions_of

SPLITS = {
    "train": "train", "training": "train", "test": "test", "testing": "test", "dev": "validation",
    "val": "validation", "valid": "validation", "validation": "validation", "eval": "validation",
    "heldout": "validation", "holdout": "validation",
}  # fmt: skip
AMBIGUOUS_WORDS = {"dev", "eval", "testing", "valid"}  # These name a split only if there is also a training split.
FILLER_WORDS = {"of", "set", "data", "split", "shard", "part", "text", "document"}
ANY_SPLIT = re.compile("|".join(SPLITS), re.IGNORECASE)
JOINED = re.compile(rf"^({ANY_SPLIT.pattern})(?:set|data|split)$")  # As in testset.jsonl.
WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")

Words = tuple[tuple[str, ...], ...]  # The words of each folder in a path, and then of the file's stem.


def other_splits(names: list[str], wanted: str) -> set[str]:
    """The names outside the `wanted` split, which is "train" or "validation". Empty if that would be every name."""
    words = {name: _words(name) for name in names if ANY_SPLIT.search(name)}
    train_templates = {_template(name_words) for name_words in words.values() if _mentions_training(name_words)}
    splits = {name: _split_of(name, name_words, train_templates) for name, name_words in words.items()}
    if wanted in splits.values() and wanted != "train":
        return {name for name in names if splits.get(name) != wanted}
    unwanted = {"test", "validation"} if wanted == "train" else {"train"}
    unwanted_names = {name for name, split in splits.items() if split in unwanted}
    return unwanted_names if len(unwanted_names) < len(names) else set()


def has_training_split(names: list[str]) -> bool:
    return any(_mentions_training(_words(name)) for name in names if ANY_SPLIT.search(name))


def other_split_folders(names: list[str], wanted: str) -> set[str]:
    """Like `other_splits`, but for a source repository, where test/ usually holds code.

    The top-level folders count as splits only if all of them have split names.
    """
    splits = {name: SPLITS.get(name.partition("/")[0].lower()) for name in names if "/" in name}
    if None in splits.values() or not {"train", wanted} <= set(splits.values()):
        return set()
    return {name for name, split in splits.items() if split != wanted}


def _split_of(name: str, words: Words, train_templates: set[Words]) -> str | None:
    extension = extensions_of(name)[0]
    is_prose = FORMATS.get(extension) == "text"  # Its name may be a title, such as the-turing-test.txt.
    explicit = [part[0] for part in words if len(part) == 1 and part[0] in SPLITS]
    mentioned = [word for part in words for word in part if word in SPLITS]
    if not mentioned:
        return None
    if not explicit and not is_prose and words[-1] and words[-1][-1] in SPLITS:
        explicit = [words[-1][-1]]
    word = (explicit or mentioned[::-1])[0]
    if SPLITS[word] == "train":
        return "train"
    if train_templates:
        certain = bool(explicit) or not is_prose or _template(words) in train_templates
    else:
        certain = bool(explicit) and word not in AMBIGUOUS_WORDS and extension not in MARKUP
    return SPLITS[word] if certain else None


def _mentions_training(words: Words) -> bool:
    return any(SPLITS.get(word) == "train" for part in words for word in part)


def _words(name: str) -> Words:
    *folders, base = name.split("/")
    extension, compression = extensions_of(base)
    stem = base.rsplit(".", bool(compression) + (extension not in SPLITS))[0]  # In ptb.test, .test is the split.
    if extension in MARKUP:  # training.md and testing.md are pages of a manual, not splits.
        stem = ""
    words = ([JOINED.sub(r"\1", word.lower()) for word in WORD.findall(part)] for part in (*folders, stem))
    return tuple(tuple(word for word in part if word not in FILLER_WORDS) for part in words)


def _template(words: Words) -> Words:
    """Replace the split word with "*". The result is the same for all splits of one dataset."""
    return tuple(tuple("*" if word in SPLITS else word for word in part) for part in words)
