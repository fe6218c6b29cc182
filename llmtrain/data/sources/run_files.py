"""Recognise what llmtrain itself has written among a source's files: a run folder, or its remote copy."""

import re
from collections.abc import Collection
from pathlib import Path

from llmtrain.runs.folder import LAYOUT

IDENTITY = LAYOUT.identity_file.name
OWN_NAMES = {path.name for path in vars(LAYOUT).values() if isinstance(path, Path)} | {"slurm", "wandb"}
INPUT_NAME = re.compile(r"data-(listing|tokens|origins|checksums|held-out.*|failure-\w+)\.json|tokenizer\.origin")
# Another program may write a run.json too.
SECOND_MARKS = (LAYOUT.lease_file.name, LAYOUT.lineage_file.name, LAYOUT.log_file.name, "data-listing.json")


def written_by_runs(names: Collection[str]) -> set[str]:
    """The user's other files in such a folder are still data, since a corpus's folder may be its `run.dir` too."""
    folders = [name.removesuffix(IDENTITY) for name in names if f"/{name}".endswith(f"/{IDENTITY}")]
    own = set()
    for folder in (each for each in folders if any(each + mark in names for mark in SECOND_MARKS)):
        inside = ((name, name.removeprefix(folder).partition("/")[0]) for name in names if name.startswith(folder))
        own |= {name for name, first in inside if first in OWN_NAMES or INPUT_NAME.fullmatch(first)}
    return own
