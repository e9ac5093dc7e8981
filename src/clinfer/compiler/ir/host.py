"""Tensors whose values the host must know: shapes, axes, scales."""

import itertools
from fractions import Fraction

import numpy as np

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.dtypes import BOOL, INT64
from clinfer.compiler.ir.evaluate import evaluate
from clinfer.compiler.ir.indexing import magnitude
from clinfer.compiler.ir.notes import current_notes, presume
from clinfer.compiler.ir.sizes import LARGEST, NeedsSizes, Size
from clinfer.compiler.ir.tensor import Input, Result, Tensor, in_order
from clinfer.compiler.ir.values import Value
from clinfer.runtime.precautions import EXACT_SIZES

_Ratio = tuple[Size, int]
_HEADROOM = 64  # how far above their usual values sizes may be before a float that was exact rounds
_FIXED_POINT = 2**64  # times this, a float that matters to a size is whole


class NeedsInputs(Exception):
    """Lowering can't go on without the values of these inputs."""

    def __init__(self, names: frozenset[str]) -> None:
        super().__init__(", ".join(sorted(names)))
        self.names = names


def as_array(tensor: Tensor) -> np.ndarray:
    """The values, now. If they aren't constant, the plan is built anew for the inputs that decide them."""
    if tensor.is_constant:
        return evaluate(tensor)
    if tensor.is_known and tensor.is_small:
        elements = _elements(tensor)
        if all(element.op == "const" for element in elements):
            return np.array([element.number for element in elements], tensor.dtype).reshape(tensor.shape)  # type: ignore[arg-type]
    ancestors = in_order([tensor])
    names = frozenset(item.definition.name for item in ancestors if isinstance(item.definition, Input))
    if names or any(isinstance(item.definition, Result) for item in ancestors):
        raise NeedsInputs(names)
    raise NeedsSizes(frozenset().union(*(item.symbols for item in ancestors)))


def as_sizes(tensor: Tensor, *, low: int = -LARGEST) -> tuple[Size, ...]:
    """The integers of a tensor, flattened. Those that depend on data are read from the device at each run.

    Values that are read are clamped to 32 bits, and one under `low` fails the run.
    """
    if tensor.is_constant:
        return tuple(int(number) for number in evaluate(tensor).flat)
    count = int(tensor.size)
    ratios = [_as_ratio(element) for element in _elements(tensor)]
    notes = current_notes()
    if None in ratios and tensor not in notes.read_sizes:
        wide = tensor.cast(INT64)
        read = [sizes.symbol(f"size read by {notes.node.name}", low) for _ in range(count)]
        notes.read_sizes[tensor] = notes.read_sizes[wide] = tuple(read)
        notes.origins.update({size.atoms[0]: wide for size in read})
    return tuple(
        notes.read_sizes[tensor][number] if ratio is None else ratio[0] // ratio[1]
        for number, ratio in enumerate(ratios)
    )


def _elements(tensor: Tensor) -> list[Value]:
    indices = itertools.product(*(range(int(size)) for size in tensor.shape))
    return [_through_views(tensor.at(*index)) for index in indices]


def _through_views(element: Value) -> Value:
    """A shape is often joined from known and unknown parts: keep the known ones."""
    while element.op == "load" and not element.mask and sizes.is_static(element.index):
        source = element.source
        if not source.is_small or not hasattr(source.definition, "body"):
            break
        inner = source.inlined(element.index)
        if inner.op == "load":
            inner = inner.source.at(*inner.index, mask=inner.mask)
        if inner is element or (inner.op != "load" and inner.reads_data):
            break
        element = inner
    return element


def _as_ratio(value: Value) -> _Ratio | None:
    """A value made of sizes as numerator and denominator: exporters often compute shapes in floats."""
    if value.op == "const":
        return Fraction(value.number).as_integer_ratio() if np.isfinite(value.number) else None
    if value.op in ("index", "holds"):
        return (value.args[0] if value.op == "index" else sizes.clamp(value.args[0] + 1, 0, 1)), 1
    if (
        value.reads_data
        or value.op in ("round_to", "bitcast")
        or not all(isinstance(arg, Value) for arg in value.args)
    ):
        return None
    is_float = value.dtype.kind == "f"
    makes_whole = value.op in ("floor", "ceil") or (value.op == "cast" and not is_float)
    operands = [(makes_whole and _as_quotient(arg)) or _as_ratio(arg) for arg in value.args]
    result = None if None in operands else _combine(value.op, operands, value.dtype)  # type: ignore[arg-type]
    if result is not None and is_float and value.op in ("cast", "add", "sub", "mul", "div"):
        return _rounded(result, value.dtype)
    if result is None or is_float or result[1] == 1:
        return result
    top, bottom = result
    return sizes.maximum(top, 0) // bottom - sizes.maximum(-top, 0) // bottom, 1


def _as_quotient(value: Value) -> _Ratio | None:
    """Without its rounding, which never takes a quotient of two exact floats across a whole number."""
    if value.op != "div" or value.args[1].op != "const" or value.dtype.kind != "f":
        return None
    top, bottom = map(_as_ratio, value.args)
    result = top and bottom and _combine("div", [top, bottom], value.dtype)
    return result if result and _holds_exactly(result[0], value.dtype) else None


def _holds_exactly(whole: Size, dtype: np.dtype) -> bool:
    room = 2 ** (np.finfo(dtype).nmant + 1)
    reach = magnitude(whole)
    return sizes.estimate(reach) * _HEADROOM <= room and presume(EXACT_SIZES, room - reach)


def _rounded(ratio: _Ratio, dtype: np.dtype) -> _Ratio:
    """As a float of this type holds it."""
    top, bottom = ratio
    if isinstance(bottom, int) and bottom.bit_count() == 1 and _holds_exactly(top, dtype):
        return ratio
    return sizes.apply(dtype.name, top * _FIXED_POINT, bottom), _FIXED_POINT


def _combine(op: str, operands: list[_Ratio], dtype: np.dtype) -> _Ratio | None:
    (first, first_scale), (last, last_scale) = operands[0], operands[-1]
    left, right, scale = first * last_scale, last * first_scale, first_scale * last_scale
    match op:
        case "cast" if dtype.itemsize >= 4:
            return operands[0]
        case "neg":
            return -first, first_scale
        case "abs":
            return sizes.maximum(first, -first), first_scale
        case "floor":
            return first // first_scale, 1
        case "ceil":
            return sizes.ceil_div(first, first_scale), 1
        case "add" | "sub":
            return (left + right if op == "add" else left - right), scale
        case "min" | "max":
            return sizes.apply(op, left, right), scale
        case "mul":
            return first * last, scale
        case "div" if isinstance(right, int) and right > 0:
            return left, right
        case "div" | "rem" if dtype.kind != "f" and sizes.never_negative(last):
            kind = "mod" if op == "rem" else op
            above, below = (sizes.apply(kind, sizes.maximum(part, 0), last) for part in (first, -first))
            return above - below, 1
        case "lt" | "le":
            return sizes.clamp(right - left + (op == "le"), 0, 1), 1
        case "eq":
            return 1 - sizes.minimum(sizes.maximum(left - right, right - left), 1), 1
        case "xor" if dtype == BOOL:
            return sizes.maximum(first - last, last - first), 1
        case "and" | "or" if dtype == BOOL:
            return sizes.apply("min" if op == "and" else "max", first, last), 1
        case "not" if dtype == BOOL:
            return 1 - first, 1
        case "where" if operands[1][1] == last_scale:
            return first * operands[1][0] + (1 - first) * last, last_scale
    return None
