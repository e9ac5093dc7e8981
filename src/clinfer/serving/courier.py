"""Sends refusals from another core, so that overload takes little time from the thread that answers."""

import ctypes
import functools
from pathlib import Path

from clinfer.device import host
from clinfer.device.compiled import compiled_library

_FEWEST_CORES = 4  # with fewer, its core would be taken from the model


@functools.cache
def start_courier() -> ctypes.CDLL | None:
    """The functions of courier.c, or None without a core to spare or a C compiler."""
    if host.usable_cores() < _FEWEST_CORES:
        return None
    library = compiled_library(Path(__file__).with_name("courier.c"))
    if library is None or not library.start():
        return None
    library.send_soon.argtypes = ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t
    library.send_soon.restype = ctypes.c_size_t
    library.await_sent.argtypes, library.await_sent.restype = (ctypes.c_size_t,), None
    return library
