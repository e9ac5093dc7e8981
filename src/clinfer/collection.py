"""Python's garbage collector, paused for work that makes objects by the million."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collection_paused() -> Iterator[None]:
    """Those objects all live to the end, so passes over them would find nothing."""
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects and not gc.get_freeze_count():  # or the next pass would visit every one of them
            gc.freeze()
            gc.unfreeze()
        if collects:
            gc.enable()
