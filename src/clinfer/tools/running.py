"""Runs a model a few times for `clinfer run`, and summarises or saves its outputs."""

import math
import statistics
import time
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from clinfer.errors import ClinferError
from clinfer.session import InferenceSession

_VALUES_SHOWN = 6


@dataclass(frozen=True)
class Run:
    outputs: dict[str, Any]
    first_seconds: float
    seconds: float | None  # the median of the repeats, host to host
    launches: int


def timed_run(session: InferenceSession, inputs: Mapping[str, Any], repeats: int) -> Run:
    times, before = [], session.stats.launches
    for _ in range(1 + repeats):
        started = time.perf_counter()
        outputs = session.run(None, inputs)
        times.append(time.perf_counter() - started)
    named = {port.name: output for port, output in zip(session.get_outputs(), outputs, strict=True)}
    launches = (session.stats.launches - before) // len(times)
    return Run(named, times[0], statistics.median(times[1:]) if repeats else None, launches)


def summarise(output: Any) -> dict[str, Any]:
    """As JSON data. The least, mean and greatest are of the finite values."""
    summary: dict[str, Any] = dict.fromkeys(("shape", "min", "mean", "max")) | {"not_finite": 0}
    if not isinstance(output, np.ndarray):
        return summary | {"dtype": type(output).__name__, "first": [f"{output!r:.200}"]}
    first = output.reshape(-1)[:_VALUES_SHOWN].tolist()
    summary |= {"dtype": output.dtype.name, "shape": list(output.shape), "first": [*map(_plain, first)]}
    if output.dtype.kind in "OSUc":
        return summary
    numbers = output.astype(np.float64)
    finite = numbers[np.isfinite(numbers)]
    summary["not_finite"] = output.size - finite.size
    if finite.size:
        mean = (finite / finite.size).sum()  # a plain sum could overflow
        summary |= {"min": float(finite.min()), "mean": float(mean), "max": float(finite.max())}
    return summary


def _plain(item: Any) -> Any:
    return item if isinstance(item, int) or (isinstance(item, float) and math.isfinite(item)) else str(item)


def check_destination(path: Path) -> None:
    if path.suffix.lower() not in (".npy", ".npz"):
        raise ClinferError(f"Outputs are saved as .npz, or .npy if there is one, not as '{path}'.")


def save_outputs(outputs: Mapping[str, Any], path: Path) -> None:
    arrays = {}
    for name, output in outputs.items():
        if not isinstance(output, np.ndarray):
            raise ClinferError(f"Output {name!r} is not a tensor, so '{path}' can't hold it.")
        arrays[name] = output.astype(str) if output.dtype.hasobject else output
    if path.suffix.lower() == ".npy":
        if len(arrays) != 1:
            raise ClinferError(f"The model has {len(arrays)} outputs, and '{path}' holds one. Use .npz.")
        with path.open("wb") as file:
            np.save(file, next(iter(arrays.values())))
        return
    with zipfile.ZipFile(path, "w") as archive:  # numpy.savez would take an output named "file" for its own
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, array)
