"""Measures the device and runs captured inputs on it, in a process of its own.

A driver that crashes or hangs then costs only this measurement, and the profiled program never has OpenCL
loaded into it. The job is a JSON file; each finding is appended to another as soon as it is known.
"""

import dataclasses
import json
import statistics
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy

import clinfer
from clinfer.assess.doctor import ceilings_of
from clinfer.assess.profile.result import DeviceCosts
from clinfer.device.discovery import select_device

_SECONDS_A_SHAPE = 0.5
_FEWEST_RUNS = 5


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


def measure_model(path: str, files: list[str], device: str) -> Iterator[dict[str, Any]]:
    session = clinfer.InferenceSession(path, device=device)
    for file in files:
        with numpy.load(file) as saved:
            arrays = {tuple(key.split(":", 1)): saved[key] for key in saved.files}
        feed = {name: array for (role, name), array in arrays.items() if role == "input"}
        expected = {name: array for (role, name), array in arrays.items() if role == "output"}
        names = list(expected) or None
        outputs = session.run(names, feed)
        errors = [_relative_error(*pair) for pair in zip(outputs, expected.values(), strict=False)]
        times: list[float] = []
        while len(times) < _FEWEST_RUNS or sum(times) < _SECONDS_A_SHAPE:
            began = time.perf_counter()
            session.run(names, feed)
            times.append(time.perf_counter() - began)
        yield {"file": file, "seconds": statistics.median(times), "error": max(errors, default=0.0)}
    if nodes := session.stats.fallback_nodes:
        yield {"note": f"{len(nodes)} nodes of {Path(path).name} ran on the host, not on the device."}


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
    for path, files in job["models"].items():
        try:
            yield from measure_model(path, files, job["device"])
        except (clinfer.ClinferError, OSError) as error:
            yield {"model": path, "problem": str(error)}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with open(sys.argv[2], "w", buffering=1, encoding="utf-8") as results:
        for finding in findings(json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))):
            print(json.dumps(finding), file=results)
