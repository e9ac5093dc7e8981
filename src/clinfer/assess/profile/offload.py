"""What moving the numeric work to a device would gain, net of transfers and launches."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from clinfer.assess.profile import amdahl, launch
from clinfer.assess.profile.models import COLD_CALLS, CapturedModel
from clinfer.assess.profile.result import DeviceCosts, ModelRun, Offload, Profile, Range
from clinfer.assess.profile.spans import Activity, Kind
from clinfer.assess.profile.summary import is_offloadable
from clinfer.child import Crashed
from clinfer.device.probe.process import reports_from, start_probe
from clinfer.progress import build_progress

WORTH_MEASURING = 0.05  # of the time, below which the ceiling says enough
LARGEST_ERROR = 1e-3
SAME_PROCESSOR = Range(1, 0.5, 2)  # an OpenCL CPU device has the cores that the library already uses
_WORTH_REPLAYING = 0.01  # of the time; a model with less counts as staying where it is
_PATIENCE_SECONDS = 600
_TIMING_SPREAD = 1.15  # between a timing in a loop and the same call among a program's other work


def add_offload(
    profile: Profile, seconds: Mapping[Activity, float], models: Sequence[CapturedModel], device: str
) -> Profile:
    whole = profile.seconds + profile.gpu_wait_seconds
    in_models = sum(model.seconds for model in models)
    worthwhile = [model for model in models if model.seconds >= _WORTH_REPLAYING * whole]
    if profile.verdict is None or (
        profile.offloadable < WORTH_MEASURING and in_models < WORTH_MEASURING * whole
    ):
        return profile
    findings, notes = _replay(worthwhile, device)
    # The samples say how much wall time the models took together; the agent's timers divide it among them.
    on_gpu = any(model.on_gpu for model in models)
    sampled = sum(
        spent
        for activity, spent in seconds.items()
        if _is_in_model(activity) or (on_gpu and activity.kind is Kind.GPU)
    )
    runs = tuple(
        _model_run(model, findings, sampled / whole * model.seconds / in_models) for model in worthwhile
    )
    costs = next((DeviceCosts(**found["device"]) for found in findings if "device" in found), None)
    offload = estimate(seconds, costs, runs, profile.samples) if costs else None
    return dataclasses.replace(profile, offload=offload, models=runs, notes=profile.notes + tuple(notes))


def _is_in_model(activity: Activity) -> bool:
    return activity.kind is Kind.NUMERIC and activity.library == "onnxruntime"


def _replay(models: Sequence[CapturedModel], device: str) -> tuple[list[dict[str, Any]], list[str]]:
    saved = [model for model in models if model.files]
    steps = 1 + sum(len(model.files) for model in saved)
    doing = "Measuring the device" + " and replaying the program's inputs" * bool(saved)
    findings: list[dict[str, Any]] = []
    notes = []
    replay = start_probe("clinfer.assess.profile.replay:findings", (device, saved), _PATIENCE_SECONDS)
    with replay, build_progress(doing) as report:

        def show() -> None:
            launch.interrupt_if_terminated()
            report(sum("device" in found or "file" in found for found in findings), steps)

        try:
            for found in reports_from(replay, show):
                findings.append(found)
        except Crashed as error:
            notes = [f"The process that measures the device {error}. `clinfer doctor` may say why."]
        except KeyboardInterrupt:
            notes = ["Measuring the device was interrupted."]
    return findings, notes + [found["note"] for found in findings if "note" in found]


def _model_run(model: CapturedModel, findings: Sequence[dict[str, Any]], share: float) -> ModelRun:
    measured = {found["file"]: found for found in findings if "file" in found}
    shapes = [shape for shape in model.shapes.values() if shape.file in measured and shape.batches]
    calls = sum(shape.calls for shape in model.shapes.values())
    warm = {
        shape.file: measured[shape.file]["program_seconds"] or shape.warm_call_seconds or 0.0
        for shape in shapes
    }
    compared = [shape for shape in shapes if warm[shape.file]]
    covered = sum(shape.seconds for shape in compared) / model.seconds
    mean_ms = 1e3 * model.seconds / calls
    run = ModelRun(model.name, model.sha256(), model.provider, calls, mean_ms, covered, share=share)
    if not shapes:
        problems = [found["problem"] for found in findings if found.get("model") == model.path]
        unknown = (
            "It was not measured." if model.files else "Its inputs are too large, or are not plain arrays."
        )
        return dataclasses.replace(run, problem=next(iter(problems), unknown))
    error = max(measured[shape.file]["error"] for shape in shapes)
    if error > LARGEST_ERROR:
        problem = (
            f"clinfer's outputs differ from the program's by {error:.2g} of their size, so it gets no time."
        )
        return dataclasses.replace(run, largest_error=error, problem=problem)
    if not compared:
        problem = (
            "The program made only first calls, which are slower, and its ONNX Runtime can't be timed here. "
            f"Have it run the same sizes more than {COLD_CALLS} times."
        )
        return dataclasses.replace(run, largest_error=error, problem=problem)
    theirs = sum(shape.calls * warm[shape.file] for shape in compared)
    ours = sum(shape.calls * measured[shape.file]["seconds"] for shape in compared)
    covered_calls = sum(shape.calls for shape in compared)
    return dataclasses.replace(
        run,
        program_ms=1e3 * theirs / covered_calls,
        clinfer_ms=1e3 * ours / covered_calls,
        speedup=theirs / ours,
        largest_error=error,
    )


def estimate(
    seconds: Mapping[Activity, float],
    costs: DeviceCosts,
    models: Sequence[ModelRun] = (),
    samples: int | None = None,
) -> Offload:
    total = sum(spent for activity, spent in seconds.items() if activity.kind is not Kind.STARTUP)
    kernels = SAME_PROCESSOR if costs.kind == "cpu" else amdahl.Gains().gpu_kernels
    numeric = {activity: spent for activity, spent in seconds.items() if is_offloadable(activity)}
    parts = [
        (run.share, Range(run.speedup, run.speedup / _TIMING_SPREAD, run.speedup * _TIMING_SPREAD))
        for run in models
        if run.speedup and run.share
    ]
    elsewhere = {
        activity: spent for activity, spent in numeric.items() if not (models and _is_in_model(activity))
    }
    is_measured = sum(share for share, _ in parts) > sum(elsewhere.values()) / total
    if not is_measured:
        parts += [
            (spent / total, _net_gain(activity, costs, kernels)) for activity, spent in elsewhere.items()
        ]

    saved_fraction = 1 - 1 / kernels.expected
    sized = [activity for activity in elsewhere if activity.call_seconds and activity.operand_bytes]
    hottest = max(sized, key=lambda activity: elsewhere[activity], default=None)
    return Offload(
        device=costs,
        basis="measured" if is_measured else "estimated",
        speedup=amdahl.speedup_range(parts, samples),
        break_even_call_seconds=costs.round_trip_seconds / saved_fraction if saved_fraction > 0 else None,
        break_even_bytes=_break_even_bytes(hottest, costs, saved_fraction) if hottest else None,
        explanation=_explain(is_measured, costs, kernels, elsewhere),
    )


def _seconds_per_byte(costs: DeviceCosts) -> float:
    """Operands go up, and a result of half their size comes back, as for a product or a sum of two arrays."""
    return 1 / costs.upload_bytes_per_second + 0.5 / costs.download_bytes_per_second


def _net_gain(activity: Activity, costs: DeviceCosts, kernels: Range) -> Range:
    """A call that would lose on the device is left on the host."""
    overhead = 0.0
    if activity.call_seconds:
        moving = (activity.operand_bytes or 0) * _seconds_per_byte(costs)
        overhead = (costs.round_trip_seconds + moving) / activity.call_seconds
    return Range(*(max(1.0, 1 / (overhead + 1 / gain)) for gain in dataclasses.astuple(kernels)))


def _break_even_bytes(activity: Activity, costs: DeviceCosts, saved_fraction: float) -> int | None:
    """Takes the call's time to grow in step with its operands."""
    assert activity.call_seconds and activity.operand_bytes
    gain_per_byte = activity.call_seconds / activity.operand_bytes * saved_fraction - _seconds_per_byte(costs)
    return round(costs.round_trip_seconds / gain_per_byte) if gain_per_byte > 0 else None


def _explain(
    is_measured: bool, costs: DeviceCosts, kernels: Range, elsewhere: Mapping[Activity, float]
) -> str:
    if is_measured:
        return "Warm calls on the program's own inputs are compared, from host array to host array."
    if costs.kind == "cpu":
        return (
            "This device is the processor that the program already uses, so no size breaks even. "
            "Profile on the machine that has the GPU."
        )
    text = (
        f"Transfers and launches are measured; kernels are assumed to run {kernels.expected:g} times as fast."
    )
    unsized = sum(spent for activity, spent in elsewhere.items() if not activity.operand_bytes)
    if unsized > sum(elsewhere.values()) / 2:
        text += " Most calls' sizes could not be seen, so this leaves their transfers out and is high."
    return text
