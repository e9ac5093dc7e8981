"""Tensors computed with numpy: folds constants and packs weights."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.arithmetic import MEANINGS, REDUCTIONS
from clinfer.compiler.ir.dtypes import FLOAT16, FLOAT32, computed_in, is_raw
from clinfer.compiler.ir.indexing import stride_along
from clinfer.compiler.ir.notes import ShapeError
from clinfer.compiler.ir.rewriting import substitute, walk
from clinfer.compiler.ir.sizes import Atom, Expr, Size
from clinfer.compiler.ir.tensor import Constant, Contract, Map, Tensor, in_order
from clinfer.compiler.ir.values import Value, neutral_element

_LARGEST_GRID = 1 << 24  # elements computed at once inside a reduction
_SMALL_PIECE, _LARGE_PIECE = 1 << 14, 1 << 19


def evaluate(
    tensor: Tensor, given: Mapping[Tensor, np.ndarray] | None = None, room: np.ndarray | None = None
) -> np.ndarray:
    """The values of a tensor of known shape that depends only on constants and on the `given` tensors.

    They may be worked out in `room`, which has the tensor's shape.
    """
    arrays = dict(given or {})
    pending = [item for item in in_order([tensor], stop=arrays.__contains__) if item not in arrays]
    readers = Counter(source for item in pending for source in item.sources)
    for item in pending:
        arrays[item] = _compute(item, arrays, room if item is tensor else None, may_narrow=item is not tensor)
        readers.subtract(item.sources)
        for source in item.sources:
            if not readers[source]:
                del arrays[source]
    return arrays[tensor]


def _compute(
    tensor: Tensor, arrays: Mapping[Tensor, np.ndarray], room: np.ndarray | None, *, may_narrow: bool
) -> np.ndarray:
    definition = tensor.definition
    if isinstance(definition, Constant):
        return definition.array
    assert isinstance(definition, Map | Contract)
    shape = [int(size) for size in tensor.shape]
    if 0 in shape:
        return np.empty(shape, tensor.dtype)
    body, axes, dtype = definition.body, definition.axes, tensor.dtype
    if (may_narrow or dtype == FLOAT16) and dtype in (FLOAT16, FLOAT32) and _picks_halves(body, arrays):
        body, dtype = body.args[0] if body.op == "cast" else body, FLOAT16
    varying = [size if axis in body.axes else 1 for axis, size in zip(axes, shape, strict=True)]
    with np.errstate(all="ignore"):
        view = _Grid(axes, arrays).strided(body) if body.op == "load" else None
        if view is None or view.dtype != dtype:
            if room is None or room.dtype != dtype or varying != shape:
                room = np.empty(varying, dtype)
            view = room
            _fill(view.view(computed_in(tensor.dtype)) if is_raw(tensor.dtype) else view, axes, body, arrays)
    return np.broadcast_to(view, shape)


def _picks_halves(body: Value, arrays: Mapping[Tensor, np.ndarray]) -> bool:
    """Then they are moved as they are stored, which spares widening them and narrowing them again."""
    parts = [part for part in walk(body) if part.op != "holds"]
    return any(part.op == "load" for part in parts) and all(
        part.dtype in (FLOAT16, FLOAT32)
        and (arrays[part.source].dtype == FLOAT16 if part.op == "load" else part.op in ("where", "cast"))
        for part in parts
    )


def _fill(out: np.ndarray, axes: tuple[Atom, ...], body: Value, arrays: Mapping[Tensor, np.ndarray]) -> None:
    """A large tensor is cut into pieces that numpy can read by strides, which is many times faster."""
    parts = list(walk(body)) if out.size > _SMALL_PIECE else []
    if any(part.op in REDUCTIONS for part in parts):
        parts = []
    places = [size for part in parts if part.op in ("load", "holds", "index") for size in part.parts]
    margins = [
        size
        for part in parts
        if part.op in ("load", "holds")
        for size in (part.mask if part.op == "load" else part.args)
    ]
    divided = next((found for size in places if (found := _divided_axis(size))), None)
    if cut := next(filter(None, map(_cut_of, margins)), None):
        pieces = [range(cut[1]), range(cut[1], int(cut[0].extent))]
        return _fill_pieces(out, axes, body, arrays, cut[0], pieces)
    if divided:
        (axis, divisor), at = divided, axes.index(divided[0])
        high, low = sizes.new_axis(axis.extent // divisor), sizes.new_axis(divisor)
        out = out.reshape(*out.shape[:at], -1, divisor, *out.shape[at + 1 :])
        body = substitute(body, {axis: sizes.position(high) * divisor + low.expr})
        return _fill(out, (*axes[:at], high, low, *axes[at + 1 :]), body, arrays)
    grid = _Grid(axes, arrays)
    if body.op == "load" and (view := grid.strided(body)) is not None:
        out[...] = view
        return None
    uneven = [
        axis
        for axis in axes
        if any(isinstance(size, Expr) and stride_along(size, axis) is None for size in places)
    ]
    if (
        body.op == "load"
        and uneven
        and out.size > _SMALL_PIECE * math.prod(int(axis.extent) for axis in uneven)
    ):
        return _fill_pieces(
            out, axes, body, arrays, uneven[0], [range(at, at + 1) for at in range(int(uneven[0].extent))]
        )
    if parts and out.size > _LARGE_PIECE and body.axes.intersection(axes):
        axis = next(axis for axis in axes if axis in body.axes)
        whole, step = range(int(axis.extent)), max(int(axis.extent) * _LARGE_PIECE // out.size, 1)
        return _fill_pieces(out, axes, body, arrays, axis, [whole[at : at + step] for at in whole[::step]])
    out[...] = grid.value(body)
    return None


def _fill_pieces(
    out: np.ndarray,
    axes: tuple[Atom, ...],
    body: Value,
    arrays: Mapping[Tensor, np.ndarray],
    axis: Atom,
    pieces: Sequence[range],
) -> None:
    at = axes.index(axis)
    for piece in pieces:
        own = sizes.new_axis(len(piece))
        part = out[(slice(None),) * at + (slice(piece.start, piece.stop),)]
        _fill(
            part,
            (*axes[:at], own, *axes[at + 1 :]),
            substitute(body, {axis: piece.start + sizes.position(own)}),
            arrays,
        )


def _cut_of(margin: Size) -> tuple[Atom, int] | None:
    """A place along one axis, on one side of which the margin is never negative."""
    steps = {
        axis: step for axis in sizes.axes_of(margin) if isinstance(step := stride_along(margin, axis), int)
    }
    if not steps or sizes.reads_data(margin):
        return None
    axis = max(steps, key=lambda axis: (abs(steps[axis]), axis.serial))
    least, step = int(sizes.bounds(margin - steps[axis] * axis.expr)[0]), steps[axis]
    cut = least // -step + 1 if step < 0 else -(least // step)
    return (axis, cut) if 0 < cut < axis.extent else None


def _divided_axis(size: Size | Value) -> tuple[Atom, int] | None:
    for atom in size.atoms if isinstance(size, Expr) else ():
        if atom.kind in ("div", "mod") and isinstance(atom.extent, int):
            axis = atom.args[0].atom
            if axis and axis.kind == "axis" and axis.extent % atom.extent == 0:
                return axis, atom.extent
            if found := _divided_axis(atom.args[0]):
                return found
    return None


class _Grid:
    """Evaluates expressions at every point of some axes, as arrays that broadcast against each other."""

    def __init__(self, axes: tuple[Atom, ...], arrays: Mapping[Tensor, np.ndarray]) -> None:
        self._axes, self._arrays = axes, arrays
        self._done: dict[Value, Any] = {}

    def size(self, size: Any) -> Any:
        if not isinstance(size, Expr):
            return size
        total = 0
        for monomial, factor in size.terms.items():
            for atom in monomial:
                factor = factor * self._atom(atom)
            total = total + factor
        return total

    def _atom(self, atom: Atom) -> Any:
        if atom.kind == "axis":
            return np.arange(int(atom.extent)).reshape([-1 if axis is atom else 1 for axis in self._axes])
        if atom.kind == "lookup":
            return np.asarray(self.value(atom.args[0]), np.int64)
        function = {"div": np.floor_divide, "mod": np.mod, "min": np.minimum, "max": np.maximum}[atom.kind]
        return function(*map(self.size, atom.args))

    def _holds(self, mask: tuple[Any, ...]) -> Any:
        result: Any = np.True_
        for condition in mask:
            result = result & (self.size(condition) >= 0)
        return result

    def value(self, value: Value) -> Any:
        if value not in self._done:
            self._done[value] = np.asarray(self._value(value)).astype(value.dtype, copy=False)
        return self._done[value]

    def _value(self, value: Value) -> Any:
        match value.op:
            case "const":
                return np.asarray(value.number, value.dtype)
            case "index":
                return self.size(value.args[0])
            case "holds":
                return self._holds(value.args)
            case "load":
                return self._load(value)
            case "checked":
                index, extent = self.value(value.args[0]), value.args[1]
                if (((index < 0) | (index >= extent)) & self._holds(value.mask)).any():
                    raise ShapeError(f"node '{value.args[2]}' has an index outside its size of {extent}")
                return np.clip(index, 0, max(extent - 1, 0))
            case "cast":
                return self.value(value.args[0])
            case "round_to":
                return self.value(value.args[0]).astype(value.args[1])
            case "bitcast":
                return self.value(value.args[0]).view(value.dtype)
        if value.op in REDUCTIONS:
            return self._reduction(value)
        return MEANINGS[value.op](*map(self.value, value.args))

    def _load(self, load: Value) -> Any:
        array = self._stored(load)
        if (strided := self.strided(load)) is not None:
            return strided
        places = [self.size(place) for place in load.index]
        if not array.size:
            return 0
        picked = array[
            tuple(np.clip(place, 0, size - 1) for place, size in zip(places, array.shape, strict=True))
        ]
        return np.where(self._holds(load.mask), picked, np.zeros((), array.dtype)) if load.mask else picked

    def _stored(self, load: Value) -> np.ndarray:
        array = self._arrays[load.source]
        return array.view(computed_in(array.dtype)) if is_raw(array.dtype) else array

    def strided(self, load: Value) -> np.ndarray | None:
        """A view in place of a gather."""
        array = self._stored(load)
        places = zip(load.index, array.shape, strict=True)
        if load.mask or not array.ndim or not all(sizes.within(place, size) for place, size in places):
            return None
        steps = [[stride_along(place, axis) for place in load.index] for axis in self._axes]
        if None in itertools.chain(*steps) or any(map(sizes.reads_data, load.index)):
            return None
        first = substitute(load.index, dict.fromkeys(self._axes, 0))
        return np.lib.stride_tricks.as_strided(
            array.view(f"u{array.itemsize}")[tuple(slice(place, None) for place in first)],
            [int(axis.extent) if axis in load.axes else 1 for axis in self._axes],
            [int(np.dot(step, array.strides)) for step in steps],  # type: ignore[arg-type]
            writeable=False,
        ).view(array.dtype)

    def _reduction(self, value: Value) -> Any:
        body, inner = value.args
        axes = (*inner, *self._axes)
        shape = [int(axis.extent) if axis in body.axes or axis in inner else 1 for axis in axes]
        combine: Any = MEANINGS[REDUCTIONS[value.op]]
        result = np.asarray(neutral_element(value.op, value.dtype).number, value.dtype)
        parts = body.args if _is_product(value) else (body,)
        # A large reduction goes a slice of its first axis at a time, to bound memory.
        largest = max(
            math.prod(size for size, axis in zip(shape, axes, strict=True) if axis in {*part.axes, *inner})
            for part in parts
        )
        step = max(1, _LARGEST_GRID * shape[0] // max(1, largest))
        for start in range(0, shape[0], step):
            piece = sizes.new_axis(min(step, shape[0] - start))
            grid = _Grid((piece, *axes[1:]), self._arrays)
            arrays = [grid.value(substitute(part, {inner[0]: start + piece.expr})) for part in parts]
            if len(parts) == 2:
                reduced = _sum_of_products(arrays, [int(piece.extent), *shape[1:]], len(inner))
            else:
                terms = np.broadcast_to(arrays[0], [int(piece.extent), *shape[1:]])
                reduced = combine.reduce(terms, axis=tuple(range(len(inner))), dtype=value.dtype)
            result = combine(result, reduced)
        return result


def _is_product(reduction: Value) -> bool:
    """Whether it is a sum of products of floats, which BLAS does a hundred times as fast as numpy's loops."""
    return reduction.op == "sum" and reduction.args[0].op == "mul" and reduction.dtype.kind == "f"


def _sum_of_products(factors: list[np.ndarray], shape: list[int], summed: int) -> np.ndarray:
    """Over the first `summed` axes of `shape`, to which both operands broadcast."""
    operands: list[Any] = []
    for array in factors:
        own = (1,) * (len(shape) - array.ndim) + array.shape
        full = np.broadcast_to(array, (*shape[:summed], *own[summed:]))
        operands += [full.squeeze(), [axis for axis, size in enumerate(full.shape) if size != 1]]
    kept = sorted({axis for axes in operands[1::2] for axis in axes if axis >= summed})
    result = np.einsum(*operands, kept, optimize=True)
    return result.reshape([size if axis in kept else 1 for axis, size in enumerate(shape)][summed:])
