"""The one exception that is shown without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Something the user can mend. The message names the key or the file, and the fix."""


def suggest(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """Return " Did you mean X?" for the nearest choice, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {prefix}{nearest[0]}?" if nearest else ""
