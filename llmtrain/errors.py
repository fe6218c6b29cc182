"""The exception for problems that the user can fix. The command line shows it without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """The message names the setting or the file at fault, and says how to fix it."""


def suggest(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """Return " Did you mean X?" for the closest choice, or an empty string if none is close."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {prefix}{nearest[0]}?" if nearest else ""
