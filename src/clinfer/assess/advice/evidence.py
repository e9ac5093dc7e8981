"""What has been measured, and on which device. A measurement only ever speaks for its own device."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from clinfer.assess.advice.result import Basis, Figure, unknown
from clinfer.assess.advice.settings import Settings, Target
from clinfer.assess.profile.result import Profile
from clinfer.assess.scan.result import Scan
from clinfer.errors import ClinferError

LIBRARIES = {"cudnn": "cuDNN", "tensorrt": "TensorRT", "nccl": "NCCL"}
_KERNEL_MARKS = ("__global__", "@", "Kernel(", "RawModule(")
_KERNEL_KINDS = ("cuda-kernel", "numba-cuda", "triton")


@dataclass(frozen=True)
class Measurement:
    """The model, from host array to host array, on one device through one API."""

    device: str
    api: str
    precision: str
    service_ms: float
    source: str
    capacity: float | None = None
    curve: tuple[tuple[float, float], ...] = ()  # requests a second, and the p95 in ms at that rate


@dataclass(frozen=True)
class Ties:
    """The hard ties of a scan, as work to be done."""

    libraries: tuple[str, ...] = ()
    kernels: int = 0
    small: int = 0
    without_opencl: tuple[str, ...] = ()

    @property
    def bind_to_cuda(self) -> bool:
        return bool(self.libraries or self.kernels or self.small)


@dataclass(frozen=True)
class Evidence:
    profile: Profile
    ties: Ties
    measurements: tuple[Measurement, ...]
    model: str
    notes: tuple[str, ...]

    @property
    def already_on_gpu(self) -> bool:
        return self.profile.host_fraction < 0.5

    @property
    def offloadable(self) -> float:
        """The fraction of all the time that the device's work takes today, wherever it runs."""
        host = self.profile.host_fraction
        return self.profile.offloadable * host + (1 - host)

    def measured(self, target: Target, api: str) -> Measurement | None:
        # Whole words only: an L4 is not an L40S.
        words = r"\s+".join(map(re.escape, target.device.split()))
        wanted = re.compile(rf"(?<![a-z0-9]){words}(?![a-z0-9])", re.IGNORECASE)
        through_api = [each for each in self.measurements if each.api == api and words]
        found = [each for each in through_api if wanted.fullmatch(each.device)]
        found = found or [each for each in through_api if wanted.search(each.device)]
        if len(names := sorted({each.device for each in found})) > 1:
            raise ClinferError(
                f"The device '{target.device}' of the target '{target.name}' fits both '{names[0]}' and "
                f"'{names[1]}'. Give more of its name."
            )
        return min(found, key=lambda each: (each.capacity is None, each.service_ms), default=None)

    def latency_now(self, settings: Settings) -> Figure:
        profile, calls = self.profile, settings.assumptions.model_calls_per_request
        if settings.latency_now_ms:
            return Figure(settings.latency_now_ms, Basis.ASSUMED, "latency_now_ms")
        if profile.requests and profile.requests.median_ms > 0:
            return Figure(profile.requests.median_ms, Basis.MEASURED, "the median under --load")
        if profile.models and profile.models[0].program_ms > 0 and self.offloadable > 0:
            in_models = (
                sum(model.calls * model.program_ms for model in profile.models) / profile.models[0].calls
            )
            return Figure(in_models * calls / self.offloadable, Basis.ESTIMATED, "from the model's calls")
        return unknown("Set latency_now_ms, or profile with --load.")


def gather(profile: Profile, scan: Scan | None, records: Sequence[Mapping[str, Any]]) -> Evidence:
    notes = []
    hashes = {record["model"]["sha256"] for record in records}
    if profile.models:
        hashes = {profile.models[0].sha256}
    if len(hashes) > 1:
        raise ClinferError("The benchmark records are of different models. Give those of one model.")
    measurements = []
    for record in records:
        if record["model"]["sha256"] not in hashes:
            notes.append(
                f"The record of '{record['model']['name']}' is left out: the program runs another model."
            )
            continue
        for side in record["sides"]:
            if side["status"] == "ok" and side.get("service_ms") and (side.get("device") or {}).get("name"):
                measurements.append(_from_side(side))
            else:
                notes.append(
                    f"'{side['name']}' is left out of a record: {side.get('reason') or side['status']}"
                )
    if profile.offload and profile.models and profile.models[0].clinfer_ms:
        replayed = profile.models[0].clinfer_ms
        measurements.append(
            Measurement(profile.offload.device.name, "opencl", "fp32", replayed, "the profile")
        )
    if scan is None:
        notes.append(
            "No scan was given, so the hours leave out any CUDA code that would have to be replaced."
        )
    names = [record["model"]["name"] for record in records if record["model"]["sha256"] in hashes]
    names += [model.name for model in profile.models]
    ties = _ties(scan) if scan else Ties()
    return Evidence(profile, ties, tuple(measurements), next(iter(names), "model"), tuple(notes))


def _from_side(side: Mapping[str, Any]) -> Measurement:
    points = [point for point in [side.get("load"), *(side.get("curve") or ())] if point]
    curve = sorted(
        (point["throughput"], float("inf") if point.get("errors") else point["p95"]["ms"])
        for point in points
        if point.get("throughput") and point.get("p95") and point["p95"].get("ms") is not None
    )
    return Measurement(
        side["device"]["name"],
        side["api"],
        side.get("precision") or "fp32",
        side["service_ms"],
        f"the record of {side['name']}",
        side.get("capacity"),
        tuple(curve),
    )


def _ties(scan: Scan) -> Ties:
    hard = [
        finding
        for finding in scan.findings
        if not finding.guarded and finding.kind not in ("cpu-flag", "rocm")
    ]
    counts = Counter(finding.kind for finding in hard)
    in_kernels = [finding for finding in hard if finding.kind in _KERNEL_KINDS]
    kernels = sum(any(mark in finding.text for mark in _KERNEL_MARKS) for finding in in_kernels)
    return Ties(
        libraries=tuple(kind for kind in LIBRARIES if counts[kind]),
        kernels=kernels or int(counts["cuda-kernel"] > 0),
        small=len(hard) - len(in_kernels) - sum(counts[kind] for kind in LIBRARIES),
        without_opencl=tuple(sorted({finding.kind for finding in hard if finding.opencl == "none"})),
    )
