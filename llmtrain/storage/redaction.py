"""Hide the passwords and query values in URLs. A secret parameter can have any name, so all values are hidden."""

import re
from typing import Any

HIDDEN = "***"

# One character of a URL in free text. Whitespace and quotes end the URL, even when they are escaped as in JSON.
_CHARACTER = r'(?:[^\s"\\\x00-\x1f]|\\[^\s"n])'
_USER_INFO = re.compile(
    # pathlib collapses `//` to `/`. A password may contain a slash, but `:80/` is a port and not a password.
    rf"(?P<scheme>(?<=\w)://?)(?!/)[^\s\"/@:?\[]{{0,256}}:(?!\d+[/?])(?:(?!@){_CHARACTER}){{0,2048}}@(?!sha256:)"
    r"(?:[^\s\"/?]{0,256}@)?"
    r"|(?P<web>(?i:https?)://?)[^\s\"/?]{1,2048}@"  # In an HTTP URL, a user name alone is often a token.
)
# Matches a query string, even with no host before it, as some libraries print it. In a non-HTTP URL, a `?` with no
# `name=` after it is a glob wildcard.
_QUERY = re.compile(
    rf"(?P<address>(?i:https?):/[^\s\"?]{{1,2048}}\?|(?<=\S)\?(?=[\w.%\[\]-]{{1,256}}=))(?P<query>{_CHARACTER}+)"
)
_PUNCTUATION = "'`.,:;)]}>"

# These two patterns define `url_identity`. It is part of run names and cache keys, so they must not change.
_PASSWORD = re.compile(r"(?<=://)[^/@:\n]*:[^@\n]*@(?!sha256:)")
_SIGNING = re.compile(  # The parameters of signed S3, GCS, CloudFront and Azure URLs, and common names for API keys.
    r"x-(amz|goog)-.*|.*(signature|token|secret|password|accesskeyid|accessid|api_?key).*"
    r"|expires|policy|key-pair-id|key|auth|sig|s[etpvr]|sk[a-z]+|spr|srt|ss",
    re.IGNORECASE,
)


def scrub(text: str) -> str:
    """Replace the credentials and query values of every URL in `text` with `***`. JSON stays valid."""

    def hide_query(match: re.Match[str]) -> str:
        query = match["query"].rstrip(_PUNCTUATION)
        return match["address"] + _hide_values(query) + match["query"][len(query) :]

    if "@" in text:
        text = _USER_INFO.sub(lambda match: f"{match['scheme'] or match['web']}{HIDDEN}@", text)
    return _QUERY.sub(hide_query, text) if "?" in text else text


def redacted(tree: Any) -> Any:
    """A copy of some settings or a file listing that is safe to store and show.

    Renewing a URL's signature does not change the result. To compare a value with a stored one, redact both.
    """
    if isinstance(tree, dict):
        return {key: redacted(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [redacted(value) for value in tree]
    if not isinstance(tree, str) or "://" not in tree:
        return tree
    if not re.match(r"[\w+]+://", tree):  # Free text, such as shell commands.
        return scrub(tree)
    if not tree.startswith(("http://", "https://")):
        return scrub(url_identity(tree))
    # The entire string is one URL, so any spaces and quotes in it belong to its secrets.
    address, question_mark, query = url_identity(_USER_INFO.sub(r"\g<scheme>\g<web>", tree, count=1)).partition("?")
    return address + question_mark + _hide_values(query)


def has_secrets(location: str) -> bool:
    return bool(location != redacted(location))


def is_redacted(url: str) -> bool:
    """Whether the URL has `***` in place of its secrets, and so cannot be opened."""
    return re.search(r"[?&=]\*\*\*(&|$)|://\*\*\*@", url) is not None


def url_identity(location: str) -> str:
    """The URL without its password and signature, for comparing files. Never log it: it may still hold a secret."""
    if "://" not in location:
        return location
    address, _, query = location.partition("?")
    if not location.startswith(("http://", "https://")):
        return _PASSWORD.sub("", location)
    kept = [pair for pair in query.split("&") if pair and not _SIGNING.fullmatch(pair.partition("=")[0])]
    return re.sub(r"(?<=://)[^/]*@", "", address, count=1) + "?" * bool(kept) + "&".join(kept)


def _hide_values(query: str) -> str:
    def hide(pair: str) -> str:
        name, _, value = pair.partition("=")
        # If there is no value, or only base64 padding, the name itself is the secret.
        return f"{name}={HIDDEN}" if value.strip("=") and re.fullmatch(r"[\w.%\[\]-]+", name) else HIDDEN

    return "&".join(hide(pair) for pair in query.split("&") if pair)
