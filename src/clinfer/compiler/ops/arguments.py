"""Reading what operators are given: axes, types, sizes, choices and indices."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import onnx

from clinfer.compiler.graph import linked
from clinfer.compiler.ir import build, host, sizes, values
from clinfer.compiler.ir.dtypes import INT64, computed_in, is_float
from clinfer.compiler.ir.notes import (
    ShapeError,
    Shown,
    assume_at_least,
    assume_equal,
    current_node,
    current_notes,
    noting,
    spelled,
)
from clinfer.compiler.ir.rewriting import substitute
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.tensor import Tensor
from clinfer.compiler.ir.values import Mask, Value
from clinfer.compiler.ops.registry import Unsupported

Choice = TypeVar("Choice")
_MOST_ARGUMENTS = 1 << 16  # elements of a tensor that lists sizes or axes


def require(condition: object, reason: str, *shown: Shown) -> None:
    """`shown` fill the reason's braces, if there are any."""
    if not condition:
        raise ShapeError(spelled(reason, shown) if shown else reason)


def require_shape(tensor: Tensor, shape: Sequence[Size], name: str) -> None:
    reason = f"its input '{name}' has the shape {{}}, not {{}}", tensor.shape, shape
    require(tensor.rank == len(shape), *reason)
    for actual, expected in zip(tensor.shape, shape, strict=True):
        assume_equal(actual, expected, *reason)


def require_rank(tensor: Tensor, name: str, *ranks: int) -> None:
    allowed = " or ".join(map(str, ranks))
    require(tensor.rank in ranks, f"its input '{name}' has {tensor.rank} axes, not {allowed}")


def choose(name: str, key: Any, choices: Mapping[Any, Choice]) -> Choice:
    require(key in choices, f"its {name} is {key!r}, not one of {', '.join(map(repr, choices))}")
    return choices[key]


def require_choice(name: str, key: Any, *choices: Any) -> None:
    choose(name, key, dict.fromkeys(choices))


def axis_of(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is outside a tensor of {rank} axes")
    return axis % rank


def axes_of(axes: Iterable[int], rank: int) -> list[int]:
    return [axis_of(axis, rank) for axis in axes]


def type_of(code: int) -> np.dtype:
    require(code, "its element type is undefined")
    if (name := linked.element_name(code)).startswith(("string", "complex")):
        raise Unsupported(f"the device has no {name} type")
    return onnx.helper.tensor_dtype_to_np_dtype(code)


def _short(tensor: Tensor) -> Tensor:
    require(int(tensor.size) <= _MOST_ARGUMENTS, f"{tensor.size} numbers are given for a few axes or sizes")
    return tensor


def numbers(tensor: Tensor) -> list[Any]:
    """Values that decide axes, rank or arithmetic. A plan holds for one set of them."""
    return host.as_array(_short(tensor)).ravel().tolist()


def number(tensor: Tensor) -> Any:
    return numbers(scalar(tensor))[0]


def open_sizes(tensor: Tensor, *, low: int = -sizes.LARGEST) -> tuple[Size, ...]:
    """Values that decide sizes. They may change from run to run under one plan."""
    return host.as_sizes(_short(tensor), low=low)


def open_size(tensor: Tensor, *, low: int = -sizes.LARGEST) -> Size:
    assume_equal(tensor.size, 1, "a tensor of shape {} is given for one number", tensor.shape)
    return open_sizes(tensor if sizes.is_static(tensor.shape) else scalar(tensor), low=low)[0]


def known_size(tensor: Tensor) -> Size | None:
    """A scalar in terms of open sizes, if that takes no read from the device."""
    if not tensor.is_known:
        return None
    with noting(replace(current_notes(), origins={}, read_sizes={})) as trial:
        (size,) = host.as_sizes(tensor)
    return None if trial.origins else size


def scalar(tensor: Tensor) -> Tensor:
    return build.reshape(tensor, ())


def depends_on_data(size: Size) -> bool:
    return any(symbol in current_notes().origins for symbol in sizes.symbols_of(size))


def simplified(size: Size) -> Size:
    """Without the cases that the plan's guards rule out, such as an open size of 0."""
    shifts = {}
    for symbol in sizes.symbols_of(size):
        if (symbol.expr - 1, False) in current_notes().guards and symbol.low == 0:
            shifts[symbol] = symbol.expr + 1
    return substitute(substitute(size, shifts), {symbol: symbol.expr - 1 for symbol in shifts})


def is_negative(size: Size) -> Size:
    """1 or 0."""
    return sizes.clamp(-size, 0, 1)


def from_the_end(place: Size, extent: Size) -> Size:
    """A position that counts from the end if it is negative."""
    return place + extent * is_negative(place)


def checked_index(value: Value, extent: Size, *, wraps: bool = True, mask: Mask = ()) -> Size:
    """An index that the model computes. If it is outside `extent`, the run fails naming this node."""
    value = value.cast(INT64)
    if wraps:
        value = (value < 0).where(value + extent, value)
    known = values.as_index(value)
    if known is None or mask or sizes.axes_of(known):
        return values.checked_lookup(value, extent, current_node(), mask)
    reason = "an index is outside its axis of size {}", extent
    assume_at_least(known, 0, *reason)
    assume_at_least(extent - 1, known, *reason)
    return known


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector shaped to broadcast along one axis."""
    return build.reshape(vector, [vector.size] + [1] * (rank - axis - 1))


def as_float(x: Tensor) -> Tensor:
    """In the type that real functions of it are computed in."""
    return x.cast(computed_in(x.dtype) if is_float(x.dtype) else "f4" if x.dtype.itemsize < 4 else "f8")


def opaque(place: Size) -> Value:
    """An index as a 64-bit number. Arithmetic on a plain one stays an index, which has only 32 bits."""
    return values.as_value(place).cast(np.uint64).cast(INT64)
