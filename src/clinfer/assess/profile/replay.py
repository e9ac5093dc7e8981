"""Measures the device, and times captured inputs on it and on ONNX Runtime, in a process of its own.

A driver that crashes or hangs then costs only this measurement, and the profiled program never has OpenCL
loaded into it. Each finding is reported as soon as it is known.
"""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy

import clinfer
from clinfer.assess.doctor import ceilings_of
from clinfer.assess.profile.models import COLD_CALLS, CapturedModel
from clinfer.assess.profile.offload import LARGEST_ERROR
from clinfer.assess.profile.result import DeviceCosts
from clinfer.device.discovery import select_device
from clinfer.engine.session import WarmSession
from clinfer.tools.verification import compare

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


def measure_model(model: CapturedModel, device: str) -> Iterator[dict[str, Any]]:
    session, peer = WarmSession(model.path, device=device), _open_as_the_program_did(model)
    for file in model.files:
        with numpy.load(file) as saved:
            arrays = {tuple(key.split(":", 1)): saved[key] for key in saved.files}
        feed = {name: array for (role, name), array in arrays.items() if role == "input"}
        expected = {name: array for (role, name), array in arrays.items() if role == "output"}
        names = list(expected) or None
        outputs = session.run(names, feed)
        pairs = zip(outputs, expected.values(), strict=False)
        errors = [compare("", *pair, LARGEST_ERROR).error for pair in pairs]
        ours, *theirs = warm_seconds([partial(one.run, names, feed) for one in (session, peer) if one])
        yield {
            "file": file,
            "seconds": ours,
            "program_seconds": next(iter(theirs), None),
            "error": max((1.0 if error is None else error for error in errors), default=0.0),
        }
    if nodes := session.stats.fallback_nodes:
        yield {"note": f"{len(nodes)} nodes of {model.name} ran on the host, not on the device."}


def _open_as_the_program_did(model: CapturedModel) -> Any:
    """None where this Python can't: the program had another ONNX Runtime, a GPU, or operators of its own."""
    engine = model.engine
    with contextlib.suppress(Exception):  # ONNX Runtime's errors have no base class of their own
        import onnxruntime

        if (onnxruntime.__version__, model.provider) == (engine["version"], "CPUExecutionProvider"):
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = engine["threads"]
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel(engine["optimisation"])
            return onnxruntime.InferenceSession(model.path, options, providers=[model.provider])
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


def findings(device: str, models: Sequence[CapturedModel]) -> Iterator[dict[str, Any]]:
    try:
        yield {"device": dataclasses.asdict(measure_device(device))}
    except clinfer.ClinferError as error:
        yield {"note": f"Offloading was not estimated: {error}"}
        return
    for model in models:
        try:
            yield from measure_model(model, device)
        except (clinfer.ClinferError, OSError) as error:
            yield {"model": model.path, "problem": str(error)}
