"""Import large libraries quickly and quietly."""

import gc
import importlib
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def large_imports() -> Iterator[None]:
    """Skip garbage collection of the imported objects. They are never freed, and scanning torch's takes a second."""
    before = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > before:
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
