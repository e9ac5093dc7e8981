"""The working devices of this machine, and the choice among them."""

from __future__ import annotations

import functools
import numbers
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from clinfer import host
from clinfer.device import CALLER_USES_PYOPENCL, cache, fast_paths, loading, verdicts
from clinfer.device.capabilities import Capabilities
from clinfer.device.describe import KINDS, capabilities_of, kind_of, rank_of
from clinfer.device.drivers import Driver
from clinfer.device.probe.listing import Listing
from clinfer.device.probe.survey import COMPILER_VARIABLES, Listed, Survey, Tried, is_gpu, variables
from clinfer.device.quirks import builds_roughly
from clinfer.device.records import within
from clinfer.device.spare import Spare
from clinfer.errors import ClinferError, ClinferWarning, install_extra

if TYPE_CHECKING:
    import pyopencl as cl

Candidate = tuple[Driver, Listing]
_Test = Callable[[Listing], bool]

_HEAD_START = 0.015  # seconds, in which a search recalls its answer or starts its probes


@dataclass(frozen=True)
class Device:
    """A device on which a test kernel built and gave the right answer."""

    name: str
    kind: str  # "gpu", "cpu" or "accelerator"
    platform: str
    driver: str
    capabilities: Capabilities = field(repr=False)
    library: str = field(repr=False)
    listing: Listing = field(repr=False)
    identity: str = field(repr=False)  # equal where a program's binary can be reused
    callers_queue: cl.CommandQueue | None = field(default=None, repr=False)
    callers_context: cl.Context | None = field(default=None, repr=False)  # Intel's queues don't keep it alive
    # With every fast path that the driver offers. None where the record is taken as given.
    offered: Capabilities | None = field(default=None, repr=False, compare=False)
    verdict: fast_paths.Verdict = field(default=(), repr=False, compare=False)  # the trial's findings so far

    @property
    def handle(self) -> cl.Device:
        """The pyopencl device. Asking for it loads the driver."""
        if self.callers_queue is not None:
            return self.callers_queue.device
        listed = Survey().list_drivers() if CALLER_USES_PYOPENCL else []
        others = [entry.driver.library for entry in listed if entry.listings]
        return loading.load_device(self.library, self.listing, others)

    @property
    def place(self) -> tuple[str, int, int]:
        return os.path.realpath(self.library), self.listing.platform_index, self.listing.device_index

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the device, its driver and its capability record."""
        return cache.cache_key(self.identity, repr(self.capabilities))

    @property
    def needs_trial(self) -> bool:
        """Whether a verdict decides its record. The costs were fitted on the devices that need none."""
        return self.offered is not None and self.kind != "cpu" and not self.offered.tensor_cores

    @property
    def steps_due(self) -> list[str]:
        return fast_paths.steps_due(self.offered, self.verdict) if self.offered and self.needs_trial else []

    def judged(self, verdict: fast_paths.Verdict) -> Device:
        """Only a whole verdict counts, since each change of the record has every model compiled again."""
        assert self.offered is not None
        counted = verdict if fast_paths.is_complete(self.offered, verdict) else ()
        record = replace(self.capabilities, **fast_paths.granted(self.offered, counted))
        return replace(self, capabilities=record, verdict=verdict)

    def up_to_date(self) -> Device:
        """Under a verdict that has been stored since the device was found."""
        stored = self.offered and self.steps_due and fast_paths.load(self.identity, self.offered)
        return self.judged(stored) if stored else self

    def restricted(self, capabilities: Capabilities) -> Device:
        """The same hardware and context under a smaller record. It gains nothing that the hardware lacks.

        The record's fast paths are used with no trial.
        """
        real = self.capabilities
        if self.offered and self.needs_trial:
            real = replace(real, **{path: getattr(self.offered, path) for path in fast_paths.FAST_PATHS})
        return replace(self, capabilities=within(real, capabilities), offered=None, verdict=())

    def to_json(self) -> dict[str, object]:
        names = {"name": self.name, "kind": self.kind, "platform": self.platform, "driver": self.driver}
        return {**names, "library": self.library, "capabilities": asdict(self.capabilities)}

    @staticmethod
    def from_queue(queue: cl.CommandQueue) -> Device:
        """The queue's device, for models that are to use the caller's own context and queue."""
        import pyopencl as cl

        if not isinstance(queue, cl.CommandQueue):
            raise ClinferError(f"Expected a pyopencl.CommandQueue, not {type(queue).__name__}.")
        loading.note_driver_in_use()
        if queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
            raise ClinferError("The queue runs commands out of order. Hand in an in-order queue.")
        try:
            handle, context = queue.device, queue.context
        except cl.Error as error:
            raise ClinferError("The queue's context has been released. Keep a reference to it.") from error
        wanted = (handle.platform.name.strip(), handle.name.strip(), handle.driver_version.strip())
        found = _best(lambda listing: (listing.platform, listing.name, listing.driver) == wanted)
        if found is None:
            raise ClinferError(
                f"The queue's device, {wanted[1]}, is not among the working devices. Run `clinfer doctor`, "
                "or name its driver's library in CLINFER_DRIVERS."
            )
        return replace(found, callers_queue=queue, callers_context=context)


def devices() -> list[Device]:
    """The working devices, best first. No driver is loaded into this process."""
    survey = Survey()
    return _working(survey, candidates(survey.list_drivers()))


def select_device(
    spec: Device | cl.CommandQueue | str | int | None = "auto",
    meanwhile: Iterable[object] | None = None,
    spare: Spare | None = None,
    when_found: Callable[[Device], object] = lambda _: None,
) -> Device:
    """A device by "auto", a kind, an index into `devices()`, part of a name, or a pyopencl queue.

    Steps of `meanwhile` are taken for as long as there is a search to wait for. With a `spare`, a runtime
    that builds roughly starts to load, and leaves there the process that it was tried in. The search itself
    calls `when_found`, in the middle of a step.
    """
    if isinstance(spec, Device):
        return spec
    if "pyopencl" in sys.modules and isinstance(spec, sys.modules["pyopencl"].CommandQueue):
        return Device.from_queue(spec)
    if isinstance(spec, bool) or not (spec is None or isinstance(spec, str | numbers.Integral)):
        raise ClinferError(
            f"device must be 'auto', 'gpu', 'cpu', an index, a name, a Device or a queue, not {spec!r}."
        )
    text = "auto" if spec is None else str(spec).strip()
    asked = f"device {text!r}"
    if text.lower() == "auto" and (chosen := os.environ.get("CLINFER_DEVICE", "").strip()):
        text, asked = chosen, f"CLINFER_DEVICE={chosen}"
    wanted = text.lower()

    def search() -> Device | None:
        if device := _find(wanted, spare):
            when_found(device)
        return device

    found = _beside(search, meanwhile) if meanwhile else search()
    if found is None:
        raise _no_such_device(asked)
    if wanted == "auto" and found.kind == "cpu":
        warnings.warn(
            f"No working GPU was found, so this runs on the CPU ({found.name}, {found.platform}). "
            "`clinfer doctor` says why; choosing the device 'cpu' silences this.",
            ClinferWarning,
            stacklevel=3,
        )
    return found


def _find(wanted: str, spare: Spare | None) -> Device | None:
    if wanted.removeprefix("-").isdecimal():
        return dict(enumerate(devices())).get(int(wanted[:20]))
    matches = functools.partial(_matches, wanted=wanted)
    return _best(matches, spare, is_gpu if wanted in ("auto", *KINDS) else matches) if wanted else None


def _beside(find: Callable[[], Device | None], meanwhile: Iterable[object]) -> Device | None:
    """In a daemon, since a pool's thread would hold up an exit for as long as a driver hangs."""
    found: Future[Device | None] = Future()

    def search() -> None:
        try:
            found.set_result(find())
        except Exception as error:
            found.set_exception(error)

    threading.Thread(target=search, name="clinfer-probe", daemon=True).start()
    wait([found], _HEAD_START)  # it would otherwise wait for Python's lock after each file that it reads
    for _ in meanwhile:
        if found.done():
            break
    return found.result()


def candidates(listed: Sequence[Listed]) -> list[Candidate]:
    """Every listed device once, best first. Two copies of one driver list the same devices."""
    unique: dict[tuple, Candidate] = {}
    for entry in listed:
        for found in entry.listings:
            same = (found.platform, found.name, found.driver, found.uuid, found.device_index)
            unique.setdefault(same, (entry.driver, found))
    return sorted(unique.values(), key=lambda candidate: rank_of(candidate[1]))


def make_device(driver: Driver, listing: Listing, tried: Tried) -> Device:
    kind = kind_of(listing)
    # No path or date: a like device on another machine must have the same identity.
    identity = cache.cache_key(
        repr((listing.platform, listing.platform_version, listing.name, listing.driver)),
        str(os.path.getsize(driver.library)) if os.path.isfile(driver.library) else "",
        repr(host.instruction_sets()) if kind == "cpu" else "",
        variables(COMPILER_VARIABLES),
    )
    offered = replace(capabilities_of(listing, tried.features), avoided_variants=verdicts.load(identity))
    record = fast_paths.without(offered, offered.avoided_variants)
    names = listing.name, kind, listing.platform, listing.driver
    device = Device(*names, record, driver.library, listing, identity, offered=offered)
    return device.judged(fast_paths.load(identity, offered)) if device.needs_trial else device


def _working(survey: Survey, chosen: Sequence[Candidate], spare: Spare | None = None) -> list[Device]:
    outcomes = zip(chosen, survey.try_devices(chosen, spare), strict=True)
    return [make_device(*candidate, tried) for candidate, tried in outcomes if tried.failure is None]


def _best(
    wanted: _Test, spare: Spare | None = None, suffices: _Test = is_gpu, *, fresh: bool = False
) -> Device | None:
    """Try the wanted devices in turn, so that no time goes on those that rank lower."""
    survey = Survey(fresh=fresh)
    for candidate in candidates(survey.list_drivers(suffices)):
        driver, listing = candidate
        if not wanted(listing):
            continue
        heir = spare if builds_roughly(listing) else None
        if heir and not survey.recalled:
            loading.start_mapping(driver.library)  # its listing has shown that this much is safe
        if working := _working(survey, [candidate], heir):
            return working[0]
    return _best(wanted, spare, suffices, fresh=True) if survey.recalled else None


def _matches(listing: Listing, wanted: str) -> bool:
    if wanted in ("auto", *KINDS):
        return wanted in ("auto", kind_of(listing))
    short_name = "pocl" if listing.platform == "Portable Computing Language" else ""
    return any(wanted in name.lower() for name in (listing.name, listing.platform, short_name))


def no_device_error() -> ClinferError:
    pocl = "install PoCL (Debian and Ubuntu: pocl-opencl-icd; Fedora, Arch and Alpine: pocl)"
    is_x86 = os.uname().machine == "x86_64"
    advice = f"{pocl}, or run: {install_extra('cpu')}" if is_x86 else f"{pocl}."
    return ClinferError(
        "No working OpenCL device was found. `clinfer doctor` says what a GPU needs. "
        f"To use the CPU, {advice}"
    )


def _no_such_device(asked: str) -> ClinferError:
    working = devices()
    if not working:
        return no_device_error()
    choices = "; ".join(
        f"{index}: {device.name} ({device.kind}, {device.platform})" for index, device in enumerate(working)
    )
    return ClinferError(
        f"No working device matches {asked}. Choose from {choices}. `clinfer doctor` says why one is missing."
    )
