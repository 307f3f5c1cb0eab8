"""Speeds up the import of the package and of the libraries under it."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collecting() -> Iterator[None]:
    """Imports make many objects and little garbage, so the collector would search them in vain."""
    if not gc.isenabled() or gc.get_freeze_count():  # the program has its own arrangements
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.unfreeze()  # which leaves them in the oldest generation, with no search
        gc.enable()
