"""Hide the passwords and query values of URLs. A key can go by any name, so no query value is ever shown."""

import re
from typing import Any

HIDDEN = "***"

# What ends a URL in free text. A backslash does not, unless it escapes one of these, as in JSON.
_CHARACTER = r'(?:[^\s"\\\x00-\x1f]|\\[^\s"n])'
_USER_INFO = re.compile(
    # One slash is what pathlib leaves of two. A password may hold a slash, but a port is no password.
    rf"(?P<scheme>(?<=\w)://?)(?!/)[^\s\"/@:?\[]{{0,256}}:(?!\d+[/?])(?:(?!@){_CHARACTER}){{0,2048}}@(?!sha256:)"
    r"(?:[^\s\"/?]{0,256}@)?"
    r"|(?P<web>(?i:https?)://?)[^\s\"/?]{1,2048}@"  # On the web, a user name alone is often a token.
)
# Libraries also quote a path and its query alone. Outside the web, a `?` that starts no `name=` is a wildcard.
_QUERY = re.compile(
    rf"(?P<address>(?i:https?):/[^\s\"?]{{1,2048}}\?|(?<=\S)\?(?=[\w.%\[\]-]{{1,256}}=))(?P<query>{_CHARACTER}+)"
)
_PUNCTUATION = "'`.,:;)]}>"

# These two decide `url_identity`, which is in run names and cache keys, so they cannot change.
_PASSWORD = re.compile(r"(?<=://)[^/@:\n]*:[^@\n]*@(?!sha256:)")
_SIGNING = re.compile(  # The parameters of signed S3, GCS, CloudFront and Azure URLs, and the usual names of a key.
    r"x-(amz|goog)-.*|.*(signature|token|secret|password|accesskeyid|accessid|api_?key).*"
    r"|expires|policy|key-pair-id|key|auth|sig|s[etpvr]|sk[a-z]+|spr|srt|ss",
    re.IGNORECASE,
)


def scrub(text: str) -> str:
    """Any text, with `***` for the credentials and query values of every URL in it. JSON stays valid."""

    def hide_query(match: re.Match[str]) -> str:
        query = match["query"].rstrip(_PUNCTUATION)
        return match["address"] + _hide_values(query) + match["query"][len(query) :]

    if "@" in text:
        text = _USER_INFO.sub(lambda match: f"{match['scheme'] or match['web']}{HIDDEN}@", text)
    return _QUERY.sub(hide_query, text) if "?" in text else text


def redacted(tree: Any) -> Any:
    """Settings or a listing as they may be stored and shown. Renewing a signature leaves the result the same.

    To compare a value with one that any release stored, redact both.
    """
    if isinstance(tree, dict):
        return {key: redacted(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [redacted(value) for value in tree]
    if not isinstance(tree, str) or "://" not in tree:
        return tree
    if not re.match(r"[\w+]+://", tree):  # Such as shell text.
        return scrub(tree)
    if not tree.startswith(("http://", "https://")):
        return scrub(url_identity(tree))
    # All of it is one URL, so spaces and quotes are a part of its secrets.
    address, mark, query = url_identity(_USER_INFO.sub(r"\g<scheme>\g<web>", tree, count=1)).partition("?")
    return address + mark + _hide_values(query)


def has_secrets(location: str) -> bool:
    return bool(location != redacted(location))


def is_redacted(url: str) -> bool:
    """Whether it was copied from a place that hides its values, and so leads nowhere."""
    return re.search(r"[?&=]\*\*\*(&|$)|://\*\*\*@", url) is not None


def url_identity(location: str) -> str:
    """What tells two files apart, and stays the same when a signature is renewed. Never show it: it may hold a key."""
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
        # With no value, or only base64's padding, the name is the secret.
        return f"{name}={HIDDEN}" if value.strip("=") and re.fullmatch(r"[\w.%\[\]-]+", name) else HIDDEN

    return "&".join(hide(pair) for pair in query.split("&") if pair)
