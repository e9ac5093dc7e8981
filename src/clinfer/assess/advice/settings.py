"""The TOML file: the fleet, the goals, and every assumption that the advice rests on."""

import dataclasses
import os
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clinfer.assess.advice.decode import check_limits, decode
from clinfer.assess.profile.amdahl import Gains
from clinfer.assess.profile.result import Range
from clinfer.errors import ClinferError
from clinfer.files import read_text
from clinfer.formats import check_version
from clinfer.outputs import Kind, write_text

VERSION = 1
VENDORS = ("nvidia", "amd", "intel", "arm", "qualcomm", "imagination", "other", "cpu", "browser")
MOST_TARGETS = 50
_MOST_BYTES = 1 << 20
_GAINS = Gains()


def _number(default: float | None, meaning: str, low: float = 0, high: float = 1e6) -> Any:
    return dataclasses.field(default=default, metadata={"meaning": meaning, "range": (low, high)})


@dataclass(frozen=True)
class Target:
    name: str
    vendor: str = dataclasses.field(metadata={"choices": VENDORS})
    device: str = ""
    price_per_hour: float | None = _number(None, "of one machine with one such device")
    from_month: int = _number(0, "when it joins the fleet", 0, 600)
    requests_per_second: float | None = _number(None, "its own load", 0, 1e9)
    python: bool = True

    @property
    def maker(self) -> str:
        return self.vendor.lower()

    @property
    def runs_python(self) -> bool:
        return self.python and self.maker != "browser"


@dataclass(frozen=True)
class Assumptions:
    fixed_fleet_chance: float = _number(
        0.5, "below this chance of a second vendor, a fleet counts as fixed", 0, 1
    )
    least_speedup: float = _number(1.1, "a route that gains less is not worth taking", 1, 100)
    highest_utilisation: float = _number(0.8, "no device is planned to be busier", 0.01, 0.99)
    workers_per_machine: float = _number(1, "requests that one of today's machines answers at once", 1)
    model_calls_per_request: float = _number(
        1, "runs of the costliest model, unless --load counted them", 0.001
    )

    io_overlap: float = _number(_GAINS.io_overlap.expected, "how many waits overlap once IO is mended", 1)
    cython_arithmetic: float = _number(_GAINS.cython_arithmetic.expected, "Cython's gain on typed loops", 1)
    cython_objects: float = _number(_GAINS.cython_objects.expected, "Cython's gain on strings and objects", 1)
    native_objects: float = _number(_GAINS.native_objects.expected, "C++'s gain on strings and objects", 1)
    batching: float = _number(_GAINS.batching.expected, "the gain from joining tiny array calls", 1)
    replacing_calls: float = _number(_GAINS.replacing_calls.expected, "the gain from caching others' code", 1)

    fix_io_hours: float = _number(16, "to overlap, batch or cache the IO")
    restructure_hours: float = _number(24, "to vectorise, batch or cache")
    cython_hours: float = _number(8, "to set up a Cython build")
    cython_function_hours: float = _number(4, "to type and test one function")
    native_hours: float = _number(240, "to rewrite the path in C++")
    device_port_hours: float = _number(40, "to bring the path to one more device API")
    tie_hours: float = _number(0.5, "to undo one small hard tie, such as a .cuda() call")
    opencl_kernel_hours: float = _number(16, "to rewrite one custom kernel in OpenCL C")
    hip_kernel_hours: float = _number(2, "to convert one custom kernel to HIP")
    opencl_cudnn_hours: float = _number(40, "to replace cuDNN without CUDA or HIP")
    opencl_tensorrt_hours: float = _number(40, "to replace TensorRT without CUDA or HIP")
    opencl_nccl_hours: float = _number(240, "to do without NCCL, which has no OpenCL counterpart")
    hip_cudnn_hours: float = _number(8, "to move from cuDNN to MIOpen")
    hip_tensorrt_hours: float = _number(40, "to move from TensorRT to MIGraphX")
    hip_nccl_hours: float = _number(8, "to move from NCCL to RCCL")

    opencl_retune_hours: float = _number(16, "on each target, to tune OpenCL kernels")
    vendor_retune_hours: float = _number(8, "on each target, to tune CUDA or HIP")
    device_revalidate_hours: float = _number(12, "on each target, to check a device's outputs")
    host_revalidate_hours: float = _number(2, "on each target, to check a change that needs no device")
    opencl_upkeep_hours: float = _number(32, "a year, on each target, for OpenCL and its driver")
    vendor_upkeep_hours: float = _number(24, "a year, on each target, for CUDA or ROCm")
    second_stack_upkeep_hours: float = _number(80, "a year, to keep two device paths in step")
    compiled_upkeep_hours: float = _number(8, "a year, on each target, for a compiled extension")

    def gains(self) -> Gains:
        """An edited gain takes its range with it."""
        edited = {}
        for name, usual in _GAINS._asdict().items():
            scale = getattr(self, name, usual.expected) / usual.expected
            edited[name] = Range(*(max(1.0, value * scale) for value in dataclasses.astuple(usual)))
        return Gains(**edited)


@dataclass(frozen=True)
class Settings:
    version: int = VERSION
    horizon_months: int = _number(24, "how far ahead costs are added up", 1, 600)
    hourly_rate: float = _number(100, "what an hour of engineering costs")
    second_vendor_chance: float = _number(0.1, "that a vendor not listed joins within the horizon", 0, 1)
    latency_goal_ms: float | None = _number(None, "the p95 to hold", 0.001, 1e9)
    requests_per_second: float | None = _number(None, "over the whole fleet, at the peak", 0, 1e9)
    latency_now_ms: float | None = _number(None, "one request today", 0.001, 1e9)
    price_per_hour_now: float | None = _number(None, "of the machine that the profile was taken on")
    targets: tuple[Target, ...] = ()
    assumptions: Assumptions = Assumptions()


def check_settings(settings: Settings) -> None:
    check_limits(settings, "The settings")
    check_limits(settings.assumptions, "The assumptions")
    for target in settings.targets:
        check_limits(target, f"The target '{target.name}'")


_TEMPLATE = """\
# What `clinfer advise` needs to know beside a profile. Take the # off each line that you fill in.
# The first three show their defaults; figures that depend on the others are unknown until you do.
# Money is in dollars.
version = 1

# horizon_months = 24        # how far ahead costs are added up
# hourly_rate = 100          # what an hour of engineering costs
# second_vendor_chance = 0.1 # from 0 to 1: that a vendor not listed below joins within the horizon

# latency_goal_ms = 100      # the p95 to hold
# requests_per_second = 50   # over the whole fleet, at the peak
# latency_now_ms = 80        # one request today; a profile taken with --load already knows
# price_per_hour_now = 0.20  # of the machine that the profile was taken on

# One [[targets]] for each kind of hardware, in use or planned.
# [[targets]]
# name = "cloud"
# vendor = "nvidia"          # {vendors}
# device = "L4"              # part of its name in benchmark records; without this it stays unmeasured
# price_per_hour = 0.80      # of one machine with one such device

# [[targets]]
# name = "kiosks"
# vendor = "intel"
# device = "Iris Xe"
# from_month = 6             # planned: it joins the fleet then
# requests_per_second = 5    # its own load; targets that give none share the rest evenly
# python = true              # false where Python can't run

# These are starting guesses, not measurements. Change those you know better.
[assumptions]
"""
# What the first release's template sets before anyone edits it.
_EXAMPLE = {
    "version": 1,
    "horizon_months": 24,
    "hourly_rate": 100,
    "second_vendor_chance": 0.1,
    "targets": [{"name": "cloud", "vendor": "nvidia"}],
    "assumptions": {},
}


def write_template(path: str | os.PathLike[str]) -> None:
    lines = [
        f"# {f'{field.name} = {field.default:g}':<32}# {field.metadata['meaning']}\n"
        for field in dataclasses.fields(Assumptions)
    ]
    text = _TEMPLATE.format(vendors=", ".join(VENDORS)) + "".join(lines)
    write_text(Path(path), Kind("the unedited template", lambda old: old.read_bytes() == text.encode()), text)


def read_settings(path: str | os.PathLike[str]) -> Settings:
    text = read_text(Path(path), _MOST_BYTES)
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        place = re.search(r"at line (\d+)", str(error))
        quoted = " The line is: " + text.split("\n")[int(place[1]) - 1].strip()[:100] if place else ""
        raise ClinferError(f"{path} is not valid TOML: {error}.{quoted}") from error
    if isinstance(document.get("version"), int):
        check_version(str(path), document["version"], VERSION)
    _check_misplaced(document, str(path))
    settings = decode(Settings, document, str(path), strict=True)
    if all(key == "version" or value == {} for key, value in document.items()):
        raise ClinferError(
            f"{path} sets nothing. In the file that `clinfer advise --init` writes, take the # off a "
            "[[targets]], its name and its vendor, and describe your hardware there."
        )
    if document == _EXAMPLE:
        raise ClinferError(
            f"{path} holds only the template's example, an NVIDIA target named 'cloud'. Describe your "
            "hardware there. If the example fits, give the target a name of your own."
        )
    names = [target.name for target in settings.targets]
    if len(names) > MOST_TARGETS:
        raise ClinferError(f"{path} lists {len(names)} targets; the most is {MOST_TARGETS}.")
    if not all(name.strip() for name in names):
        raise ClinferError(f"{path}: a target's name is empty.")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ClinferError(f"{path}: two targets are named '{repeated[0]}'. Give each its own name.")
    return settings


def _check_misplaced(document: dict[str, Any], file: str) -> None:
    """In TOML a key added at the end of the file lands in the last table."""
    targets = document.get("targets")
    top_keys = {field.name for field in dataclasses.fields(Settings)}
    tables = [(document.get("assumptions"), top_keys)]
    if isinstance(targets, list):
        tables += [(target, top_keys - {"requests_per_second"}) for target in targets]
    for table, foreign in tables:
        if isinstance(table, dict) and (misplaced := sorted(foreign & table.keys())):
            raise ClinferError(
                f"{file}: '{misplaced[0]}' belongs at the top of the file, before any [table]."
            )
