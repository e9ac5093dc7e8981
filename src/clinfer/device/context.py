"""The one context, queue and lock that all models on a device share."""

import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

import pyopencl

from clinfer.device import loading, preloading
from clinfer.device.discovery import Device
from clinfer.device.probe.listing import Listing
from clinfer.device.quirks import quirks_of
from clinfer.device.status import Ledger
from clinfer.errors import ClinferError

_QUEUE_THROTTLE, _THROTTLE_LOW = 0x1097, 1 << 2  # of cl_khr_throttle_hints


@dataclass(frozen=True, eq=False)
class Context:
    cl: pyopencl.Context
    queue: pyopencl.CommandQueue  # in order
    handle: pyopencl.Device
    identity: str  # equal where a program's binary can be reused
    library: str
    listing: Listing
    language: str
    ledger: Ledger
    lock: threading.RLock = field(default_factory=threading.RLock)  # covers binding and enqueueing

    # Raises in a forked child, where the driver would hang. Call it before taking the lock.
    check_process = staticmethod(loading.check_process)


_lock = threading.Lock()
_ours: dict[tuple[str, int, int], Context] = {}
_callers: weakref.WeakValueDictionary[int, Context] = weakref.WeakValueDictionary()


def open_context(device: Device) -> Context:
    loading.note_driver_in_use()
    with _lock:
        if (queue := device.callers_queue) is not None:
            found = _callers.get(queue.int_ptr)
            if found is None or found.ledger.is_lost:
                found = _callers[queue.int_ptr] = _around(queue, device)
            return found
        if (place := device.place) not in _ours or _ours[place].ledger.is_lost:
            _ours[place] = _create(device)
        return _ours[place]


def _around(queue: pyopencl.CommandQueue, device: Device) -> Context:
    ledger = Ledger(queue, in_place=device.capabilities.maps_in_place)
    about = device.identity, device.library, device.listing, device.capabilities.language
    context = Context(queue.context, queue, queue.device, *about, ledger)
    loading.keep_in_forks(context)
    return context


def queue_hints(listing: Listing) -> list[int]:
    throttles = listing.has("cl_khr_throttle_hints") and any(item.throttles for item in quirks_of(listing))
    return [_QUEUE_THROTTLE, _THROTTLE_LOW] if throttles else []


def _create(device: Device) -> Context:
    try:
        made, handle = preloading.take_context(device), device.handle
        context = pyopencl.Context.from_int_ptr(made) if made else pyopencl.Context([handle])
        hints: Any = queue_hints(device.listing) or 0  # pyopencl's stubs leave out the list form
        return _around(pyopencl.CommandQueue(context, handle, hints), device)
    except pyopencl.Error as error:
        raise ClinferError(
            f"Can't open {device.name}: {error}. Another program may hold all its memory; "
            "`clinfer doctor` checks the driver."
        ) from error
