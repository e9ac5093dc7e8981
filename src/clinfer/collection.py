"""Python's garbage collector, paused for work that makes objects by the million."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_FROZEN_BY_PYTHON = 1000  # with more, the program has frozen objects itself, and those must stay so


@contextmanager
def collection_paused() -> Iterator[None]:
    """Those objects all live to the end, so passes over them would find nothing."""
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects and gc.get_freeze_count() < _FROZEN_BY_PYTHON:
            # They join the oldest objects, or the next pass would visit every one of them.
            gc.freeze()
            gc.unfreeze()
        if collects:
            gc.enable()
