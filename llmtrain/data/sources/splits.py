"""Tell from their names which files of a folder belong to another split than the one being read."""

import re

from llmtrain.data.files.extensions import FORMATS, MARKUP, extensions_of

SPLITS = {
    "train": "train", "training": "train", "test": "test", "testing": "test", "dev": "validation",
    "val": "validation", "valid": "validation", "validation": "validation", "eval": "validation",
    "heldout": "validation", "holdout": "validation",
}  # fmt: skip
EVERYDAY_WORDS = {"dev", "eval", "testing", "valid"}  # These name a split only beside a training split.
FILLERS = {"of", "set", "data", "split", "shard", "part", "text", "document"}
ANY_SPLIT = re.compile("|".join(SPLITS), re.IGNORECASE)
JOINED = re.compile(rf"^({ANY_SPLIT.pattern})(?:set|data|split)$")  # As in testset.jsonl.
WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")

Words = tuple[tuple[str, ...], ...]  # Of each folder in a path, then of the file's name without its extensions.


def other_splits(names: list[str], wanted: str) -> set[str]:
    """`wanted` is "train" or "validation". If no file would be left, all of them were meant."""
    words = {name: _words(name) for name in names if ANY_SPLIT.search(name)}
    patterns = {_pattern(each) for each in words.values() if _mentions_training(each)}
    splits = {name: _split_of(name, each, patterns) for name, each in words.items()}
    if wanted in splits.values() and wanted != "train":
        return {name for name in names if splits.get(name) != wanted}
    unwanted = {"test", "validation"} if wanted == "train" else {"train"}
    others = {name for name, split in splits.items() if split in unwanted}
    return others if len(others) < len(names) else set()


def has_training_split(names: list[str]) -> bool:
    return any(_mentions_training(_words(name)) for name in names if ANY_SPLIT.search(name))


def in_other_split_folders(names: list[str], wanted: str) -> set[str]:
    """For source code, where test/ is usually code: only folders that are all named after splits are splits."""
    splits = {name: SPLITS.get(name.partition("/")[0].lower()) for name in names if "/" in name}
    if None in splits.values() or not {"train", wanted} <= set(splits.values()):
        return set()
    return {name for name, split in splits.items() if split != wanted}


def _split_of(name: str, words: Words, train_patterns: set[Words]) -> str | None:
    extension = extensions_of(name)[0]
    prose = FORMATS.get(extension) == "text"  # Whose names are titles, such as the-turing-test.txt.
    named = [part[0] for part in words if len(part) == 1 and part[0] in SPLITS]
    mentioned = [word for part in words for word in part if word in SPLITS]
    if not mentioned:
        return None
    if not named and not prose and words[-1] and words[-1][-1] in SPLITS:
        named = [words[-1][-1]]
    word = (named or mentioned[::-1])[0]
    if SPLITS[word] == "train":
        return "train"
    if train_patterns:
        sure = bool(named) or not prose or _pattern(words) in train_patterns
    else:
        sure = bool(named) and word not in EVERYDAY_WORDS and extension not in MARKUP
    return SPLITS[word] if sure else None


def _mentions_training(words: Words) -> bool:
    return any(SPLITS.get(word) == "train" for part in words for word in part)


def _words(name: str) -> Words:
    *folders, base = name.split("/")
    extension, compression = extensions_of(base)
    stem = base.rsplit(".", bool(compression) + (extension not in SPLITS))[0]  # As in ptb.test, it may be the split.
    if extension in MARKUP:  # A manual's pages are called training.md and testing.md.
        stem = ""
    found = ([JOINED.sub(r"\1", word.lower()) for word in WORD.findall(part)] for part in (*folders, stem))
    return tuple(tuple(word for word in part if word not in FILLERS) for part in found)


def _pattern(words: Words) -> Words:
    """What two splits of one dataset have in common."""
    return tuple(tuple("*" if word in SPLITS else word for word in part) for part in words)
