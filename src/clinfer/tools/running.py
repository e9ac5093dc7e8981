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

from clinfer.engine.session import InferenceSession
from clinfer.errors import ClinferError
from clinfer.outputs import Inputs, Kind, check_output, replacing

_VALUES_SHOWN = 6
# What tells our files from the user's own arrays. An .npy file has no place for a comment, but its header
# may have any amount of padding, and numpy gives a plain array's far less.
_NPZ_COMMENT = b"clinfer-outputs"
_NPY_HEADER_BYTES = 15 * 64 - 10  # the data starts at a multiple of 64
_NPY_START = np.lib.format.magic(1, 0) + _NPY_HEADER_BYTES.to_bytes(2, "little")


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


def _is_saved_output(path: Path) -> bool:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return archive.comment == _NPZ_COMMENT
    with path.open("rb") as file:
        return file.read(len(_NPY_START)) == _NPY_START


OUTPUTS = Kind("an earlier output of `clinfer run`", _is_saved_output)


def check_destination(path: Path, inputs: Inputs) -> None:
    check_output(path, OUTPUTS, inputs)
    if path.suffix.lower() not in (".npy", ".npz"):
        raise ClinferError(f"Outputs are saved as .npz, or .npy if there is one, not as '{path}'.")


def save_outputs(outputs: Mapping[str, Any], path: Path) -> None:
    arrays = {}
    for name, output in outputs.items():
        if not isinstance(output, np.ndarray):
            raise ClinferError(f"Output {name!r} is not a tensor, so '{path}' can't hold it.")
        arrays[name] = output.astype(str) if output.dtype.hasobject else output
    is_archive = path.suffix.lower() == ".npz"
    if not is_archive and len(arrays) != 1:
        raise ClinferError(f"The model has {len(arrays)} outputs, and '{path}' holds one. Use .npz.")
    with replacing(path, OUTPUTS) as partial:
        if is_archive:
            _write_npz(arrays, partial)
        else:
            _write_npy(next(iter(arrays.values())), partial)


def _write_npz(arrays: Mapping[str, np.ndarray], path: Path) -> None:
    with zipfile.ZipFile(path, "w") as archive:  # numpy.savez would take an output named "file" for its own
        archive.comment = _NPZ_COMMENT
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, array)


def _write_npy(array: np.ndarray, path: Path) -> None:
    header = np.lib.format.header_data_from_array_1_0(array) | {"fortran_order": False}  # as `tobytes` is
    with path.open("wb") as file:
        file.write(_NPY_START + repr(header).encode().ljust(_NPY_HEADER_BYTES - 1) + b"\n")
        file.write(array.tobytes())
