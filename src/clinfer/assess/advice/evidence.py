"""What has been measured, and on which device. A measurement only ever speaks for its own device."""

import dataclasses
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from clinfer.assess.advice.result import Basis, Figure, assumed, unknown
from clinfer.assess.advice.settings import Settings, Target
from clinfer.assess.bench.criteria import describe_noise
from clinfer.assess.profile.result import Profile
from clinfer.assess.scan.result import Scan
from clinfer.errors import ClinferError

LIBRARIES = {"cudnn": "cuDNN", "tensorrt": "TensorRT", "nccl": "NCCL"}
_KERNEL_MARKS = ("__global__", "@", "Kernel(", "RawModule(")
_KERNEL_KINDS = ("cuda-kernel", "numba-cuda", "triton")


@dataclass(frozen=True)
class Model:
    name: str
    identity: str
    calls: float = 1  # for each call of the costliest


@dataclass(frozen=True)
class Measurement:
    """A model, or all of the program's, from host array to host array on one device through one API."""

    model: str  # its identity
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
    models: tuple[Model, ...]
    notes: tuple[str, ...]

    @property
    def already_on_gpu(self) -> bool:
        return self.profile.host_fraction < 0.5

    @property
    def offloadable(self) -> float:
        """The fraction of all the time that the device's work takes today, wherever it runs."""
        host = self.profile.host_fraction
        return self.profile.offloadable * host + (1 - host)

    @property
    def in_models(self) -> float:
        """The fraction of all the time that measurements speak for. The rest stays as it is."""
        profile = self.profile
        if not profile.models:
            return self.offloadable
        if sampled := sum(model.share or 0 for model in profile.models):
            return sampled
        timed = sum(model.calls * model.program_ms for model in profile.models) / 1000
        return min(self.offloadable, timed / (profile.seconds + profile.gpu_wait_seconds))

    def calls_a_request(self, settings: Settings) -> float:
        """Of the costliest model."""
        profile = self.profile
        if profile.models and profile.requests and profile.requests.count:
            return profile.models[0].calls / profile.requests.count
        return settings.assumptions.model_calls_per_request

    def measured(self, target: Target, api: str) -> Measurement | None:
        """All the models, as often as they run for one call of the costliest. None if any is unmeasured."""
        best = self._best(target, api)
        if self.unmeasured(target, api):
            return None
        parts = [(model.calls, best[model.identity]) for model in self.models]
        if len(parts) == 1:
            return parts[0][1]
        return Measurement(
            "",
            parts[0][1].device,
            api,
            " and ".join(sorted({each.precision for _, each in parts})),
            sum(calls * each.service_ms for calls, each in parts),
            " and ".join(sorted({each.source for _, each in parts})),
            1 / sum(calls / (each.capacity or 1000 / each.service_ms) for calls, each in parts),
        )

    def unmeasured(self, target: Target, api: str) -> list[Model]:
        best = self._best(target, api)
        return [model for model in self.models if model.identity not in best]

    def devices_of(self, target: Target, api: str) -> set[str]:
        return {each.device for each in self._best(target, api).values()}

    def _best(self, target: Target, api: str) -> dict[str, Measurement]:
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
        found.sort(key=lambda each: (each.capacity is None, each.service_ms), reverse=True)
        return {each.model: each for each in found}

    def latency_now(self, settings: Settings) -> Figure:
        profile, calls = self.profile, self.calls_a_request(settings)
        if settings.latency_now_ms:
            return assumed(settings.latency_now_ms, "latency_now_ms")
        if profile.requests and profile.requests.median_ms > 0:
            return Figure(profile.requests.median_ms, Basis.MEASURED, "the median under --load")
        if profile.models and profile.models[0].program_ms > 0 and self.in_models > 0:
            in_models = (
                sum(model.calls * model.program_ms for model in profile.models) / profile.models[0].calls
            )
            return Figure(in_models * calls / self.in_models, Basis.ESTIMATED, "from the models' calls")
        return unknown("Set latency_now_ms, or profile with --load.")


def gather(profile: Profile, scan: Scan | None, records: Sequence[Mapping[str, Any]]) -> Evidence:
    notes = []
    models = _models(profile, records)
    measurements = [
        Measurement(
            model.identity, profile.offload.device.name, "opencl", "fp32", run.clinfer_ms, "the profile"
        )
        for model, run in zip(models, profile.models, strict=False)
        if profile.offload and run.clinfer_ms
    ]
    for record in records:
        name, identity = record["model"]["name"], record["model"]["sha256"]
        if all(model.identity != identity for model in models):
            notes.append(f"The record of '{name}' is left out: the program doesn't run that model.")
            continue
        if noise := describe_noise(record):
            notes.append(f"From the record of '{name}': {noise}")
        for side in record["sides"]:
            if side["status"] == "ok" and side.get("service_ms") and (side.get("device") or {}).get("name"):
                measurements.append(_from_side(identity, side))
            else:
                notes.append(
                    f"'{side['name']}' is left out of a record: {side.get('reason') or side['status']}"
                )
    if scan is None:
        notes.append(
            "No scan was given, so the hours leave out any CUDA code that would have to be replaced."
        )
    found = _ties(scan) if scan else Ties()
    ties = _in_use(found, profile)
    if ties != found:
        unused = [LIBRARIES[library] for library in found.libraries if library not in ties.libraries]
        notes.append(
            f"The code is tied to {', '.join(unused) or 'CUDA'}, which the "
            "profiled run never loaded, so that costs no hours. If production does, profile it there."
        )
    return Evidence(profile, ties, tuple(measurements), models, tuple(notes))


def _models(profile: Profile, records: Sequence[Mapping[str, Any]]) -> tuple[Model, ...]:
    if runs := profile.models:
        return tuple(Model(run.name, run.sha256 or run.name, run.calls / runs[0].calls) for run in runs)
    names = {record["model"]["sha256"]: record["model"]["name"] for record in records}
    if len(names) > 1:
        raise ClinferError(
            "The benchmark records are of different models, and the profile doesn't tell how often each "
            "runs. Give those of one model."
        )
    return tuple(Model(name, identity) for identity, name in names.items()) or (Model("model", ""),)


def _from_side(model: str, side: Mapping[str, Any]) -> Measurement:
    points = [point for point in [side.get("load"), *(side.get("curve") or ())] if point]
    curve = sorted(
        (point["throughput"], float("inf") if point.get("errors") else point["p95"]["ms"])
        for point in points
        if point.get("throughput") and point.get("p95") and point["p95"].get("ms") is not None
    )
    return Measurement(
        model,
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


def _in_use(ties: Ties, profile: Profile) -> Ties:
    """A code base may hold back ends that the profiled path never enters."""
    if (loaded := profile.cuda_libraries) is None:
        return ties
    if not loaded and not profile.gpu_wait_seconds:  # ROCm answers to CUDA's calls
        return Ties()
    unused = set(ties.libraries) - set(loaded)
    return dataclasses.replace(
        ties,
        libraries=tuple(library for library in ties.libraries if library not in unused),
        without_opencl=tuple(kind for kind in ties.without_opencl if kind not in unused),
    )
