"""Import large libraries quickly and quietly."""

import gc
import importlib
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def large_imports() -> Iterator[None]:
    """torch's objects live as long as the process, and searching them for garbage takes a second of a command."""
    before = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > before:
            gc.freeze()
        gc.enable()


def import_quietly(name: str) -> None:
    """torchao, for one, reports each GPU extension that it cannot load, though llmtrain uses none of them."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        importlib.import_module(name)
    finally:
        logging.disable(level)
