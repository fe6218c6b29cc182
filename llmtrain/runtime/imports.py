"""Import a library that warns about its own affairs."""

import importlib
import logging


def import_quietly(name: str) -> None:
    """torchao, for one, reports each GPU extension that it cannot load, though llmtrain uses none of them."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        importlib.import_module(name)
    finally:
        logging.disable(level)
