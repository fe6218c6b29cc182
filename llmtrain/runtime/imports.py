"""Import large libraries quickly and quietly."""

import gc
import importlib
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def large_imports() -> Iterator[None]:
    """Exempt the objects imported in this block from garbage collection.

    They are never freed, and scanning torch's objects takes a second.
    """
    num_modules = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > num_modules:
            gc.freeze()
        gc.enable()


def import_quietly(name: str) -> None:
    """Import with warnings off. torchao, for example, warns about GPU extensions that llmtrain does not use."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        importlib.import_module(name)
    finally:
        logging.disable(level)
