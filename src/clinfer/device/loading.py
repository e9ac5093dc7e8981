"""Load one driver into this process and hand its device to pyopencl.

The first OpenCL call makes the loader load every registered driver, broken ones too. So that call is made
here, with the loader told only of drivers that passed their probes. A driver wanted later is loaded beside
the loader, which passes calls on through each object's own dispatch table.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from clinfer.device.probe.listing import Listing
from clinfer.device.probe.vendor import Platform, load_platforms
from clinfer.errors import ClinferError

if TYPE_CHECKING:
    import pyopencl as cl

# Opened now: a child that was forked while a driver's thread loaded a library would end at its next `dlopen`.
_libc = ctypes.CDLL(None)
_lock = threading.Lock()
_owners: weakref.WeakSet[object] = weakref.WeakSet()
_driver_in_use = False
_forked_from_a_user = False
_mapped_at_fork = b""  # shows the drivers that the parent loaded through its own use of pyopencl


def _after_fork() -> None:
    global _lock, _forked_from_a_user, _mapped_at_fork
    _lock = threading.Lock()
    _forked_from_a_user = _driver_in_use
    if _driver_in_use:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object([*_owners]))
        atexit.register(_skip_library_destructors)  # not now: a lost thread may hold the C library's lock
    if "pyopencl" in sys.modules and not _driver_in_use:
        with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
            _mapped_at_fork = maps.read()


def _skip_library_destructors() -> None:
    """A driver's destructor waits for queued work, which in a child has no threads left to do it.

    C's exit handlers run after Python has shut down, the last registered first.
    """
    if hasattr(_libc, "on_exit"):  # musl lacks it
        _libc.on_exit(_libc._exit, None)  # a handler's first argument is the exit status
        _libc.__cxa_atexit(_libc.fflush, None, None)


os.register_at_fork(after_in_child=_after_fork)


def keep_in_forks(owner: object) -> None:
    """A forked child will never free this: releasing its OpenCL objects could wait on a lock for ever."""
    _owners.add(owner)


def check_process() -> None:
    if _forked_from_a_user:
        raise _forked()


def _forked() -> ClinferError:
    return ClinferError(
        "This process was forked from one that had already opened an OpenCL device, and drivers don't "
        "survive a fork. Open models only after forking, or start workers with "
        "multiprocessing.get_context('spawn')."
    )


def note_driver_in_use() -> None:
    global _driver_in_use
    check_process()
    _driver_in_use = True


def claim_first_use() -> bool:
    """Whether no driver has been in use, here or before a fork. From now on one is."""
    global _driver_in_use
    with _lock:
        if _driver_in_use or _mapped_at_fork:
            return False
        _driver_in_use = True
        return True


def map_library(library: str) -> None:
    """`ctypes.CDLL` would keep Python's lock meanwhile."""
    if load := getattr(_libc, "dlopen", None):
        load(os.fsencode(library), os.RTLD_NOW)


def start_mapping(library: str) -> None:
    if not _driver_in_use:
        threading.Thread(None, map_library, "clinfer-driver", [library], daemon=False).start()


def load_device(library: str, listing: Listing, also_register: Sequence[str] = ()) -> cl.Device:
    import pyopencl as cl

    if os.fsencode(os.path.realpath(library)) in _mapped_at_fork:
        raise _forked()
    note_driver_in_use()
    settings = {
        "OCL_ICD_VENDORS": library,
        "OCL_ICD_FILENAMES": ":".join(other for other in also_register if other != library) or None,
        "PYOPENCL_HOME": os.devnull,
    }
    with _lock:
        try:
            # Before the settings change, since the library may itself be a loader.
            platform = Platform(load_platforms(library)[listing.platform_index])
            with _environment(settings), contextlib.suppress(cl.Error):
                cl.get_platforms()
            platform.join_loader(library)
            address = platform.devices()[listing.device_index].value
        except (OSError, IndexError) as error:
            raise _vanished(library, listing, error) from error
    device = cl.Device.from_int_ptr(address or 0)
    if device.name.strip() != listing.name:
        raise _vanished(library, listing, IndexError())
    return device


def _vanished(library: str, listing: Listing, error: Exception) -> ClinferError:
    cause = str(error) if isinstance(error, OSError) else "its driver no longer lists it"
    return ClinferError(
        f"Can't open {listing.name} through {library}: {cause}. A package imported earlier may have loaded "
        "an older copy of a library that the driver needs (openvino's libtbb does this): open the model "
        "before importing it. If the hardware has changed, run `clinfer doctor`."
    )


@contextlib.contextmanager
def _environment(settings: Mapping[str, str | None]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in settings}
    _set_variables(settings)
    try:
        yield
    finally:
        _set_variables(before)


def _set_variables(settings: Mapping[str, str | None]) -> None:
    for name, value in settings.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
