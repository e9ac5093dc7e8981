"""The programs that a model used last time, loaded straight through the driver while pyopencl is imported.

The list is only a guess. A program is handed out by its binary's key, so a wrong guess just wastes the work.
"""

import threading
from collections.abc import Iterable
from concurrent.futures import Future

from clinfer.device import cache, loading
from clinfer.device.discovery import Device
from clinfer.device.probe.vendor import Platform, Workbench, build_options, load_platforms
from clinfer.device.quirks import quirks_of
from clinfer.host import usable_cores
from clinfer.threads import Threads

_starting = threading.Lock()  # starting a thread while a library is being mapped would stop all of Python
_benches: dict[tuple[str, int, int], Future[Workbench]] = {}  # by a device's place
_started: dict[str, Future[int | None]] = {}  # by a binary's key, until their context is taken
_programs: dict[tuple[int, str], Future[int | None]] = {}  # by their context's address too


class Preloading:
    def __init__(self, name: str) -> None:
        """`name` stands for a model and its settings, and must be quick to find."""
        self._name = name
        self._entry = ""  # empty where the device doesn't preload
        self._keys: list[str] = []

    def start(self, device: Device) -> None:
        if not any(quirk.preloads for quirk in quirks_of(device.listing)):
            return
        self._entry = cache.cache_key(device.fingerprint, "last programs", self._name)
        self._keys = bytes(cache.read("programs", self._entry) or b"").decode().split()
        if self._keys and loading.claim_first_use():
            pool = Threads(min(usable_cores(), len(self._keys)), "clinfer-build")
            with _starting:
                bench = _benches[device.place] = pool.submit(_open, device)
                _started.update({key: pool.submit(_load, bench, key) for key in self._keys})

    def remember(self, keys: Iterable[str]) -> None:
        if self._entry and (new := sorted(set(keys))) != self._keys:
            self._keys = new
            cache.write("programs", self._entry, [" ".join(new).encode()])


def take_context(device: Device) -> int | None:
    """The address of the context that the programs are loaded into."""
    if not (bench := _benches.pop(device.place, None)) or bench.exception():
        return None
    address = bench.result().context.value or 0
    _programs.update({(address, key): job for key, job in _started.items()})
    return address


def take_program(context: int, key: str) -> int | None:
    """Its address. One that has not been started is left to the caller, who has a core of its own."""
    job = _programs.pop((context, key), None)
    return job.result() if job and not job.cancel() and not job.exception() else None


def _open(device: Device) -> Workbench:
    with _starting:
        loading.map_library(device.library)
    platform = Platform(load_platforms(device.library)[device.listing.platform_index])
    bench = Workbench(platform, platform.devices()[device.listing.device_index])
    bench.options = build_options(device.capabilities.language)
    return bench


def _load(bench: Future[Workbench], key: str) -> int | None:
    if not (binary := cache.read("programs", key)):
        return None
    program = bench.result().from_binary(bytes(binary))
    bench.result().finish_building(program)
    return program.value
