"""Recognise the credentials in a code tree, which a model could memorise."""

import re

from llmtrain.data.files.file_kinds import base_name

CREDENTIALS_NAME = re.compile(
    r"(.*[._-])?(secrets?|credentials?)([._-].*)?\.(json|ya?ml|toml|ini|cfg|conf|txt|csv|xml|properties)"
    r"|secrets|credentials|.*\.(env|tfvars|tfstate|ppk)"
)
# With the start of the key's body, since code that handles keys quotes the header. In JSON, line ends are escaped.
PRIVATE_KEY = re.compile(rb"PRIVATE KEY(?: BLOCK)?-----(?:[\s\"'+,]|\\[rn])*(?:[A-Za-z0-9+/]{32}|Proc-Type:|Version:)")


def is_named_like_credentials(name: str) -> bool:
    return CREDENTIALS_NAME.fullmatch(base_name(name)) is not None


def has_private_key(content: bytes) -> bool:
    return PRIVATE_KEY.search(content) is not None
