"""The sizes of the largest weights. They are read where they are stored, and not from a rearranged copy."""

import weakref
from collections.abc import Sequence
from functools import partial

import numpy as np

from clinfer.compiler.ir.evaluate import evaluate
from clinfer.compiler.ir.rewriting import Rewriter, replace_loads, substitute, walk
from clinfer.compiler.ir.sizes import Atom, position
from clinfer.compiler.ir.tensor import Constant, Map, Tensor, compute, constant, new_axes
from clinfer.compiler.ir.values import Value
from clinfer.host import usable_cores
from clinfer.threads import Threads

_BYTES_A_PIECE = 4 << 20
_known: dict[int, dict[tuple[int, ...], np.ndarray]] = {}  # by identity, for a stored array serves all plans


def peaks_of(weights: Value, kept: Sequence[Atom], summed: Sequence[Atom]) -> np.ndarray:
    """By the `kept` axes."""

    def peak(load: Value) -> Value:
        whole = zip(load.index, load.source.shape, strict=True)
        over = tuple(
            number
            for number, (place, size) in enumerate(whole)
            if any(place == position(axis) and size == axis.extent for axis in summed)
        )
        index = [0 if number in over else place for number, place in enumerate(load.index)]
        return _reduced(load.source, over).load(index, load.mask) if over else load

    def table(value: Value, axes: Sequence[Atom]) -> np.ndarray:
        return evaluate(
            compute(
                [axis.extent for axis in axes],
                lambda *at: substitute(value, dict(zip(axes, at, strict=True))),
            )
        )

    found = replace_loads(_as_stored(weights), peak) if _only_picks(weights) else weights
    left = [axis for axis in summed if axis in found.axes]
    largest = _largest(table(found, [*kept, *left]), tuple(range(len(kept), len(kept) + len(left))))
    return largest.reshape(largest.shape[: len(kept)])


def peak_of(weights: Tensor) -> float:
    axes, index = new_axes(weights.shape)
    return float(peaks_of(weights.load(index), (), axes))


def _only_picks(value: Value) -> bool:
    return all(part.op in ("load", "where", "holds") for part in walk(value))


def _as_stored(value: Value) -> Value:
    def spelled(load: Value) -> Value:
        definition = load.op == "load" and load.source.definition
        if isinstance(definition, Map) and _only_picks(definition.body):
            return spell(load.source.inlined(load.index, load.mask))
        return load

    spell = Rewriter(replace=spelled)
    return spell(value)


def _reduced(source: Tensor, over: tuple[int, ...]) -> Tensor:
    owner = source.definition.array if isinstance(source.definition, Constant) else source
    if id(owner) not in _known:
        weakref.finalize(owner, _known.pop, id(owner), None)
    known = _known.setdefault(id(owner), {})
    if over not in known:
        known[over] = _largest_on_all_cores(evaluate(source), over)
    return constant(known[over])


def _largest_on_all_cores(array: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    pieces = min(array.nbytes // _BYTES_A_PIECE, len(array))
    if pieces < 2:
        return _largest(array, axes)
    with Threads(usable_cores(), "clinfer-peaks") as pool:
        parts = np.concatenate([*pool.map(partial(_largest, axes=axes), np.array_split(array, pieces))])
    return _largest(parts, axes)


def _largest(array: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """A float's bits order its size, with NaN on top, and numpy compares integers faster than halves."""
    if array.dtype.kind != "f":
        array = array.astype(np.float32)
    sign, unsigned = 1 << 8 * array.itemsize - 1, np.dtype(f"u{array.itemsize}")
    above = array.view(f"i{array.itemsize}").max(axes, keepdims=True, initial=0).view(unsigned)
    below = array.view(unsigned).max(axes, keepdims=True, initial=sign) - unsigned.type(sign)
    largest = np.asarray(np.maximum(above, below)).view(array.dtype)
    return largest.astype(np.promote_types(array.dtype, np.float32))
