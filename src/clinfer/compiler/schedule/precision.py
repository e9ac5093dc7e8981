"""Which tensors and products may be half. Arithmetic inside a kernel is fp32 whatever is chosen here."""

from collections.abc import Collection, Mapping, Sequence
from enum import IntEnum

import numpy as np

from clinfer.compiler.ir import build, sizes
from clinfer.compiler.ir.arithmetic import REDUCTIONS
from clinfer.compiler.ir.dtypes import FLOAT16, FLOAT32, FLOAT64
from clinfer.compiler.ir.ragged import ragged_length
from clinfer.compiler.ir.rewriting import walk
from clinfer.compiler.ir.sizes import axes_of
from clinfer.compiler.ir.tensor import Attention, Constant, Contract, Input, Map, Tensor
from clinfer.compiler.ir.values import Value, loads_in
from clinfer.compiler.schedule.formats import BYTES, HALVES, SINGLES, Format
from clinfer.compiler.schedule.groups import count
from clinfer.compiler.schedule.intervals import ANY, Interval, intervals_of
from clinfer.compiler.schedule.peaks import peak_of, peaks_of
from clinfer.runtime.description import Precision

LONGEST_WINDOW = 255  # taps along one axis. More are a share of a long sum, which half can't hold.
_SAFE_MAGNITUDE = 2048.0  # half holds every integer up to here
_MOST_SCALES = 1 << 16
_FEW_TERMS = 8  # such a sum is no larger than a few residual connections
LARGEST_HALF = 65504.0
FAINTEST_WEIGHTS = 2.0**-12  # with a lower peak, most are subnormal as halves
_FAINT = 2.0**-16  # a factor that leaves an ordinary value few of its digits as a half
_SMALL = 4.0  # a value that provably stays below this is a weight or a gate, and no position
_FAINT_WITH_THEIR_OPERANDS = (
    "where", "min", "max", "abs", "neg",
    "erf", "expm1", "log1p", "sin", "sinh", "tan", "tanh", "asin", "asinh", "atan", "atanh",
)  # fmt: skip
_GROWING = ("exp", "expm1", "pow", "sinh", "cosh", "tan", "product")


class _Range(IntEnum):
    FAINT = -1  # until something ordinary is added
    TAME = 0
    SUMMED = 1  # a sum of tame values, which is tame again once it is a mean
    WIDE = 2


def find_wide(
    tensors: Sequence[Tensor], overflowed: Collection[str], faint: Collection[Tensor]
) -> set[Tensor]:
    """Tensors that may need fp32: masks, positions, squares, tiny values, and what is made of them."""
    ranges: dict[Tensor, _Range] = {}
    known: dict[Tensor, Interval] = {}
    statistics: set[Tensor] = set()  # scaling by one is a norm, which brings values back near 1
    for tensor in tensors:
        definition = tensor.definition
        if tensor.dtype not in (FLOAT32, FLOAT64):
            continue
        if any(name in overflowed for name in _names(tensor)):
            ranges[tensor] = _Range.WIDE
        elif isinstance(definition, Contract) and definition.in_bytes:
            ranges[tensor] = _Range.WIDE if isinstance(definition.scale, int) else _Range.TAME
        elif isinstance(definition, Contract):
            found = max(ranges.get(source, _Range.TAME) for source in tensor.sources)
            factors = [definition.left, definition.right, definition.expressions[3]]
            is_faint = tensor in faint or any(
                _range_of([factor], ranges, {}) < 0 for factor in factors if factor.op in ("load", "const")
            )
            ranges[tensor] = _Range.FAINT if is_faint and found <= _Range.TAME else found
        elif (
            isinstance(definition, Constant)
            and definition.array.ndim
            and definition.array.size <= _MOST_SCALES
        ):
            is_faint = 0 < np.abs(definition.array).max(initial=0) < _FAINT
            ranges[tensor] = _Range.FAINT if is_faint else _Range.TAME
        elif isinstance(definition, Map):
            parts = list(walk(definition.body))
            limits = intervals_of(parts, known)
            known[tensor] = limits[definition.body]
            varying = [source for source in tensor.sources if not source.is_known]
            if any(map(is_statistic, parts)) or (varying and statistics.issuperset(varying)):
                statistics.add(tensor)
            elif definition.body.op in ("div", "mul") and not statistics.isdisjoint(varying):
                continue
            ranges[tensor] = _range_of(parts, ranges, limits)
    return {tensor for tensor, found in ranges.items() if found} | _carrying_integers(tensors)


def _carrying_integers(tensors: Sequence[Tensor]) -> set[Tensor]:
    """Those whose elements are only copied on their way to being read as integers, such as ids."""

    def copied(value: Value) -> list[Tensor]:
        if value.op == "where":
            return [*copied(value.args[1]), *copied(value.args[2])]
        return [value.source] if value.op == "load" and value.source.dtype == FLOAT32 else []

    found: set[Tensor] = set()
    for tensor in reversed(tensors):
        if isinstance(definition := tensor.definition, Map):
            body = definition.body
            if body.op == "cast" and body.dtype.kind in "iu" and body.dtype.itemsize > 1:
                found.update(copied(body.args[0]))
            elif tensor in found:
                found.update(copied(body))
    return found


def _names(tensor: Tensor) -> tuple[str, ...]:
    return (tensor.definition.name,) if isinstance(tensor.definition, Input) else tensor.nodes


def named_origins(tensor: Tensor) -> tuple[str, ...]:
    """The node or input that a tensor is, or is a copy of. None where the model itself asks for halves."""
    if names := _names(tensor):
        return () if tensor.dtype == FLOAT16 else names[-1:]
    copied = [
        item for item in tensor.sources if not item.is_constant and item.dtype.kind == tensor.dtype.kind
    ]
    return tuple(name for source in copied for name in named_origins(source))


def may_overflow(stored: Value) -> bool:
    """Whether a group's value can be finite and yet too large for half."""
    halves = {
        load.source: (-LARGEST_HALF, LARGEST_HALF)
        for load in loads_in(stored)
        if load.source.dtype == FLOAT16
    }
    return max(map(abs, intervals_of(list(walk(stored)), halves)[stored])) > LARGEST_HALF


def is_statistic(value: Value) -> bool:
    """A reduction over whole axes."""
    return value.op in REDUCTIONS and not is_window(value) and ragged_length(value) is None


def is_window(reduction: Value) -> bool:
    """Pooling or a depthwise convolution, as against a sum over whole axes."""
    inner = frozenset(reduction.args[1])
    is_long = any(isinstance(axis.extent, int) and axis.extent > LONGEST_WINDOW for axis in inner)
    if is_long or ragged_length(reduction) is not None:
        return False
    places = [place for part in walk(reduction.args[0]) if part.op == "load" for place in part.index]
    sliding = {axis for place in places if axes_of(place) - inner for axis in axes_of(place) & inner}
    whole = sizes.product(axis.extent for axis in inner - sliding)
    return bool(sliding) and sizes.bounds(whole)[0] < build.WHOLE_AXES_TERMS


def _range_of(
    parts: list[Value], tensors: Mapping[Tensor, _Range], limits: Mapping[Value, Interval]
) -> _Range:
    ranges: dict[Value, _Range] = {}
    for part in parts:
        operands = [arg for arg in part.args if isinstance(arg, Value)]
        found = max((ranges[operand] for operand in operands), default=_Range.TAME)
        if _is_faint(part, [ranges[operand] for operand in operands], tensors):
            found = _Range.FAINT
        elif (
            part.op in ("round_to", "steps", "after", "log_total")
            or part.dtype.kind != "f"
            or max(map(abs, limits.get(part, ANY))) <= _SMALL
        ):
            found = _Range.TAME
        elif part.op == "const":
            found = _Range.WIDE if abs(part.number) > _SAFE_MAGNITUDE else _Range.TAME
        elif part.op == "load":
            found = tensors.get(part.source, _Range.TAME)
        elif part.op == "cast" and operands[0].dtype.kind != "f":
            found = _Range.WIDE if operands[0].dtype.itemsize > 1 else _Range.TAME
        elif part.op in _GROWING or (part.op == "mul" and operands[0] is operands[1]):
            found = _Range.WIDE
        elif part.op == "sum" and not (is_window(part) or _is_short(part)):
            found = max(found, _Range.SUMMED)
        elif part.op == "div":  # a large divisor, such as a sigmoid's, makes nothing large
            found = _Range.WIDE if ranges[operands[0]] == _Range.WIDE else _Range.TAME
        elif part.op == "mul" and found == _Range.SUMMED and any(map(_shrinks, operands)):
            found = _Range.TAME
        elif part.op in ("min", "max", "greatest", "least"):  # a bound or a padding of infinity is not stored
            loads = [item for item in walk(*operands) if item.op in ("load", "cast")]
            found = min(found, max((ranges[item] for item in loads), default=found))
        ranges[part] = found
    return ranges[parts[-1]]


def _is_faint(value: Value, operands: Sequence[_Range], tensors: Mapping[Tensor, _Range]) -> bool:
    if value.op in ("const", "load"):
        return (
            tensors.get(value.source) == _Range.FAINT
            if value.op == "load"
            else 0 < abs(value.number) < _FAINT
        )
    if value.op == "div" and value.args[1].op == "const" and abs(value.args[1].number) > 1 / _FAINT:
        return operands[0] <= _Range.TAME
    if value.op in _FAINT_WITH_THEIR_OPERANDS:  # a constant beside them is a bound or a padding
        chosen = [*zip(value.args, operands, strict=True)][value.op == "where" :]
        return {own for arg, own in chosen if arg.op != "const" or own == _Range.WIDE} == {_Range.FAINT}
    factors = operands if value.op == "mul" else operands[:1] if value.op == "div" else ()
    return _Range.FAINT in factors and max(factors) <= _Range.TAME


def _is_short(reduction: Value) -> bool:
    return sizes.bounds(count(reduction.args[1]))[1] <= _FEW_TERMS


def _shrinks(factor: Value) -> bool:
    return factor.op == "const" and abs(factor.number) < 1


def fits_half(peak: float) -> bool:
    return not peak or FAINTEST_WEIGHTS <= peak <= LARGEST_HALF


def format_of(tensor: Tensor, wide: set[Tensor], precision: Precision) -> Format:
    """Of a product, or of both of an attention's."""
    product = tensor.definition
    if isinstance(product, Contract) and product.in_bytes:
        return BYTES
    format = HALVES if _runs_in_half(tensor, wide, precision == "fp16") else SINGLES
    return (
        format.in_blocks(product.blocks.bits) if isinstance(product, Contract) and product.blocks else format
    )


def _runs_in_half(tensor: Tensor, wide: set[Tensor], allowed: bool) -> bool:
    definition = tensor.definition
    assert isinstance(definition, Contract | Attention)
    operands = [
        load.source for load in definition.expressions[: 2 if isinstance(definition, Contract) else 3]
    ]
    if tensor.dtype == FLOAT16:
        return True
    if not allowed or tensor.dtype != FLOAT32:
        return False
    if isinstance(definition, Contract) and definition.blocks:
        return operands[0] not in wide and fits_half(
            peak_of(definition.blocks.scales) * 2**definition.blocks.bits
        )
    if isinstance(definition, Contract) and operands[1].is_constant and not definition.right.symbols:
        kept = [axis for axis in definition.axes if axis in definition.right.axes]
        if not fits_half(float(peaks_of(definition.right, kept, definition.inner).max(initial=0))):
            return False
        del operands[1]
    return all(fits_half(peak_of(item)) if item.is_constant else item not in wide for item in operands)
