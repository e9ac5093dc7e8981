"""The inputs of requests: real ones from files, or made-up ones, at the sizes that are asked for."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from clinfer.assess.bench.trace import LENGTH, ROWS
from clinfer.errors import ClinferError
from clinfer.readable import size_text
from clinfer.tools.feeds import read_inputs, usual_size
from clinfer.tools.tensors import Shape, Tensors, TensorSpec

MAX_BYTES = 2 << 30  # of all samples together: every side holds a copy


def read_arrays(path: Path) -> Tensors:
    """The arrays of an .npz file by name, or that of an .npy file under ""."""
    arrays = {given.name: given.array for given in read_inputs([path])}
    check_total(array.nbytes for array in arrays.values())
    return {name: array.astype(array.dtype.newbyteorder("="), copy=False) for name, array in arrays.items()}


def check_total(sizes: Iterable[int]) -> None:
    if sum(sizes) > MAX_BYTES:
        raise ClinferError(f"The samples would take over {size_text(MAX_BYTES)}. Use fewer, or smaller ones.")


def read_samples(paths: Sequence[str | Path], specs: Sequence[TensorSpec]) -> list[Tensors]:
    """A file holds one request, or a stack of them along one extra first axis. A folder holds such files."""
    samples: list[Tensors] = []
    total = 0
    for given in map(Path, paths):
        files = sorted(given.glob("[!.]*.np[yz]")) if given.is_dir() else [given]
        if not files:
            raise ClinferError(f"The folder '{given}' holds no .npz or .npy files.")
        for file in files:
            arrays = read_arrays(file)
            total += sum(array.nbytes for array in arrays.values())
            check_total([total])
            try:
                samples += [check_sample(sample, specs) for sample in _unstack(arrays, specs)]
            except ClinferError as error:
                raise ClinferError(f"'{file}': {error}") from None
    return samples


def check_sample(sample: Tensors, specs: Sequence[TensorSpec]) -> Tensors:
    for spec in specs:
        if spec.name not in sample:
            raise ClinferError(f"Input '{spec.name}' is missing. The arrays are named {list(sample)!r:.200}.")
        if sample[spec.name].dtype != spec.dtype:
            raise ClinferError(f"Input '{spec.name}' is {sample[spec.name].dtype}. Save it as {spec.dtype}.")
        spec.check_shape(sample[spec.name].shape)
    if specs and not any(sample[spec.name].size for spec in specs):
        raise ClinferError("The inputs are empty, so there is no work to time.")
    return {spec.name: np.asarray(sample[spec.name], order="C") for spec in specs}


def _unstack(arrays: Tensors, specs: Sequence[TensorSpec]) -> list[Tensors]:
    if len(specs) == len(arrays) == 1:
        arrays = {specs[0].name: next(iter(arrays.values()))}
    stacked = [
        spec for spec in specs if spec.name in arrays and arrays[spec.name].ndim == len(spec.shape) + 1
    ]
    if len(stacked) != len(specs) or not any(spec.shape for spec in specs):
        return [arrays]
    counts = {len(arrays[spec.name]) for spec in specs}
    if len(counts) > 1 or 0 in counts:
        raise ClinferError("The stacked inputs must hold the same number of requests, and at least one.")
    return [{spec.name: arrays[spec.name][index, ...] for spec in specs} for index in range(counts.pop())]


def resolve_shapes(
    specs: Sequence[TensorSpec],
    shapes: Mapping[str, Shape],
    sizes: Mapping[str, int],
    otherwise: Mapping[str, Shape],
) -> dict[str, Shape]:
    """Every input's shape: as given, from sizes given by name or implied by given shapes, or `otherwise`."""
    by_name = {spec.name: spec for spec in specs}
    named = dict(sizes)
    for name, shape in shapes.items():
        if name not in by_name:
            raise ClinferError(f"The model has no input '{name}'. It has {list(by_name)}.")
        by_name[name].check_shape(shape)
        named |= {
            key: size for key, size in zip(by_name[name].shape, shape, strict=False) if isinstance(key, str)
        }
    resolved, used = {}, set()
    for spec in specs:
        filled = []
        for axis, size in enumerate(spec.shape):
            if not isinstance(size, int):
                key = size if isinstance(size, str) and size in named else LENGTH if axis else ROWS
                size = named.get(key, otherwise[spec.name][axis])
                used.add(key)
            filled.append(size)
        resolved[spec.name] = tuple(shapes.get(spec.name, filled))
    for key in sizes.keys() - used:
        if sizes[key] != 1:
            raise ClinferError(
                f"It asks for a {key} of {sizes[key]}, and the model leaves no such size open."
            )
    return resolved


def guess_shapes(specs: Sequence[TensorSpec]) -> dict[str, Shape]:
    return {
        spec.name: tuple(
            size if isinstance(size, int) else usual_size(axis, len(spec.shape))
            for axis, size in enumerate(spec.shape)
        )
        for spec in specs
    }


def bytes_of(specs: Sequence[TensorSpec], shapes: Mapping[str, Shape]) -> int:
    return sum(math.prod(shapes[spec.name]) * spec.dtype.itemsize for spec in specs)


def resize(sample: Tensors, shapes: Mapping[str, Shape]) -> Tensors:
    """Real values, cut or repeated along each axis."""
    resized = {}
    for name, array in sample.items():
        if array.shape != shapes[name]:
            if array.ndim != len(shapes[name]) or not array.size:
                raise ClinferError(f"Input '{name}' of shape {array.shape} can't be made {shapes[name]}.")
            for axis, size in enumerate(shapes[name]):
                array = array.take(np.arange(size), axis, mode="wrap")
        resized[name] = array
    return resized
