"""Measures the device, and times captured inputs on it and on ONNX Runtime, in a process of its own.

A driver that crashes or hangs then costs only this measurement, and the profiled program never has OpenCL
loaded into it. The job is a JSON file; each finding is appended to another as soon as it is known.
"""

import contextlib
import dataclasses
import json
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy

import clinfer
from clinfer.assess.doctor import ceilings_of
from clinfer.assess.profile.models import COLD_CALLS
from clinfer.assess.profile.result import DeviceCosts
from clinfer.device.discovery import select_device

_TURNS = 3
_SECONDS_A_TURN = 0.2
_SETTLE_SECONDS = 0.05  # thread pools spin for a while after their last run


def measure_device(choice: str) -> DeviceCosts:
    device = select_device(choice)
    ceilings = ceilings_of(device)
    # Three commands, of which the last is waited for.
    round_trip_us = 2 * ceilings.launch_us + ceilings.round_trip_us
    return DeviceCosts(
        device.name,
        device.kind,
        round_trip_us / 1e6,
        ceilings.upload_gbps * 1e9,
        ceilings.download_gbps * 1e9,
    )


def measure_model(model: dict[str, Any], device: str) -> Iterator[dict[str, Any]]:
    session, peer = clinfer.InferenceSession(model["path"], device=device), _open_as_the_program_did(model)
    for file in model["files"]:
        with numpy.load(file) as saved:
            arrays = {tuple(key.split(":", 1)): saved[key] for key in saved.files}
        feed = {name: array for (role, name), array in arrays.items() if role == "input"}
        expected = {name: array for (role, name), array in arrays.items() if role == "output"}
        names = list(expected) or None
        outputs = session.run(names, feed)
        errors = [_relative_error(*pair) for pair in zip(outputs, expected.values(), strict=False)]
        ours, *theirs = warm_seconds([partial(one.run, names, feed) for one in (session, peer) if one])
        yield {
            "file": file,
            "seconds": ours,
            "program_seconds": next(iter(theirs), None),
            "error": max(errors, default=0.0),
        }
    if nodes := session.stats.fallback_nodes:
        yield {"note": f"{len(nodes)} nodes of {model['name']} ran on the host, not on the device."}


def _open_as_the_program_did(model: dict[str, Any]) -> Any:
    """None where this Python can't: the program had another ONNX Runtime, a GPU, or operators of its own."""
    engine = model["engine"]
    with contextlib.suppress(Exception):  # ONNX Runtime's errors have no base class of their own
        import onnxruntime

        if (onnxruntime.__version__, model["provider"]) == (engine["version"], "CPUExecutionProvider"):
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = engine["threads"]
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel(engine["optimisation"])
            return onnxruntime.InferenceSession(model["path"], options, providers=[model["provider"]])
    return None


def warm_seconds(calls: Sequence[Callable[[], object]], clock: Any = time) -> list[float]:
    """Each one's mean, in its median turn. With turns, a drift in the machine falls on all alike."""
    for call in calls:
        for _ in range(COLD_CALLS):
            call()
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(_TURNS):
        for call, taken in zip(calls, times, strict=True):
            clock.sleep(_SETTLE_SECONDS)
            runs, began = 0, clock.perf_counter()
            while (elapsed := clock.perf_counter() - began) < _SECONDS_A_TURN or not runs:
                call()
                runs += 1
            taken.append(elapsed / runs)
    return [*map(statistics.median, times)]


def _relative_error(got: numpy.ndarray, expected: numpy.ndarray) -> float:
    """1 where the shapes, or the places of values that aren't finite, differ."""
    if got.shape != expected.shape:
        return 1.0
    got, expected = got.astype(numpy.float64), expected.astype(numpy.float64)
    finite = numpy.isfinite(expected)
    if not numpy.array_equal(finite, numpy.isfinite(got)):
        return 1.0
    scale = numpy.abs(expected[finite]).max(initial=0.0) or 1.0
    return float(numpy.abs(got[finite] - expected[finite]).max(initial=0.0) / scale)


def findings(job: dict[str, Any]) -> Iterator[dict[str, Any]]:
    try:
        yield {"device": dataclasses.asdict(measure_device(job["device"]))}
    except clinfer.ClinferError as error:
        yield {"note": f"Offloading was not estimated: {error}"}
        return
    for model in job["models"]:
        try:
            yield from measure_model(model, job["device"])
        except (clinfer.ClinferError, OSError) as error:
            yield {"model": model["path"], "problem": str(error)}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with open(sys.argv[2], "w", buffering=1, encoding="utf-8") as results:
        for finding in findings(json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))):
            print(json.dumps(finding), file=results)
