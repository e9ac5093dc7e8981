"""What moving the numeric work to a device would gain, net of transfers and launches."""

import dataclasses
import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from clinfer.assess.profile import amdahl
from clinfer.assess.profile.agent_logs import read_log
from clinfer.assess.profile.models import CapturedModel
from clinfer.assess.profile.result import DeviceCosts, ModelRun, Offload, Profile, Range
from clinfer.assess.profile.spans import Activity, Kind
from clinfer.assess.profile.summary import is_offloadable

WORTH_MEASURING = 0.05  # of the time, below which the ceiling says enough
LARGEST_ERROR = 1e-3
SAME_PROCESSOR = Range(1, 0.5, 2)  # an OpenCL CPU device has the cores that the library already uses
_MOST_MODELS = 4
_PATIENCE_SECONDS = 600
_TIMING_SPREAD = 1.15  # between a timing in a loop and the same call among a program's other work


def add_offload(
    profile: Profile,
    seconds: Mapping[Activity, float],
    models: Sequence[CapturedModel],
    folder: Path,
    device: str,
) -> Profile:
    worthwhile = [model for model in models if model.seconds >= WORTH_MEASURING * profile.seconds][
        :_MOST_MODELS
    ]
    if profile.verdict is None or (profile.offloadable < WORTH_MEASURING and not worthwhile):
        return profile
    findings, notes = _replay(worthwhile, folder, device)
    runs = tuple(_model_run(model, findings) for model in worthwhile)
    costs = next((DeviceCosts(**found["device"]) for found in findings if "device" in found), None)
    offload = (
        estimate(seconds, costs, list(zip(worthwhile, runs, strict=True)), profile.samples) if costs else None
    )
    return dataclasses.replace(profile, offload=offload, models=runs, notes=profile.notes + tuple(notes))


def _replay(
    models: Sequence[CapturedModel], folder: Path, device: str
) -> tuple[list[dict[str, Any]], list[str]]:
    job, results = folder / "job.json", folder / "findings.txt"
    files = {model.path: [shape.file for shape in model.shapes.values() if shape.file] for model in models}
    job.write_text(
        json.dumps({"device": device, "models": {path: saved for path, saved in files.items() if saved}})
    )
    results.touch()
    command = [sys.executable, "-P", "-m", "clinfer.assess.profile.replay", str(job), str(results)]
    notes = []
    try:
        done = subprocess.run(command, capture_output=True, errors="replace", timeout=_PATIENCE_SECONDS)
        if done.returncode:
            last_words = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
            notes.append(f"Measuring the device failed ({last_words}). `clinfer doctor` may say why.")
    except subprocess.TimeoutExpired:
        notes.append(f"Measuring the device took over {_PATIENCE_SECONDS} s and was given up.")
    except KeyboardInterrupt:
        notes.append("Measuring the device was interrupted.")
    findings = list(read_log(results))
    return findings, notes + [found["note"] for found in findings if "note" in found]


def _model_run(model: CapturedModel, findings: Sequence[dict[str, Any]]) -> ModelRun:
    measured = {found["file"]: found for found in findings if "file" in found}
    shapes = [shape for shape in model.shapes.values() if shape.file in measured and shape.batches]
    calls = sum(shape.calls for shape in model.shapes.values())
    covered = sum(shape.seconds for shape in shapes) / model.seconds
    run = ModelRun(model.name, model.sha256(), model.provider, calls, 1e3 * model.seconds / calls, covered)
    if not shapes:
        problems = [found["problem"] for found in findings if found.get("model") == model.path]
        was_saved = any(shape.file for shape in model.shapes.values())
        unknown = (
            "It was not measured." if was_saved else "Its inputs are too large, or are not plain arrays."
        )
        return dataclasses.replace(run, problem=next(iter(problems), unknown))
    error = max(measured[shape.file]["error"] for shape in shapes)
    if error > LARGEST_ERROR:
        problem = (
            f"clinfer's outputs differ from the program's by {error:.2g} of their size, so it gets no time."
        )
        return dataclasses.replace(run, largest_error=error, problem=problem)
    theirs = sum(shape.calls * shape.warm_call_seconds for shape in shapes)
    ours = sum(shape.calls * measured[shape.file]["seconds"] for shape in shapes)
    covered_calls = sum(shape.calls for shape in shapes)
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
    models: Sequence[tuple[CapturedModel, ModelRun]] = (),
    samples: int | None = None,
) -> Offload:
    total = sum(spent for activity, spent in seconds.items() if activity.kind is not Kind.STARTUP)
    kernels = SAME_PROCESSOR if costs.kind == "cpu" else amdahl.Gains().gpu_kernels
    numeric = {activity: spent for activity, spent in seconds.items() if is_offloadable(activity)}
    in_models = {activity for activity in numeric if models and activity.library == "onnxruntime"}
    model_seconds = sum(numeric[activity] for activity in in_models)
    model_seconds += sum(spent for activity, spent in seconds.items() if activity.kind is Kind.GPU) * any(
        model.on_gpu for model, _ in models
    )
    # The samples say how much wall time the models took together; the agent's timers divide it among them.
    timed = sum(model.seconds for model, _ in models)
    parts = [
        (
            model_seconds / total * model.seconds / timed,
            Range(run.speedup, run.speedup / _TIMING_SPREAD, run.speedup * _TIMING_SPREAD),
        )
        for model, run in models
        if run.speedup
    ]
    elsewhere = {activity: spent for activity, spent in numeric.items() if activity not in in_models}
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
        return "The program's own inputs were run on clinfer, from host array to host array."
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
