"""Views, reductions, products and calls: the vocabulary in which operators are written."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from clinfer.compiler.ir import sizes, values
from clinfer.compiler.ir.dtypes import FLOAT32, INT64, computed_in
from clinfer.compiler.ir.indexing import Index, reshaped_index
from clinfer.compiler.ir.notes import ShapeError, assume_equal, current_notes
from clinfer.compiler.ir.sizes import Expr, Size
from clinfer.compiler.ir.tensor import (
    Call,
    Contract,
    Map,
    Result,
    Tensor,
    broadcast_index,
    broadcast_shape,
    compute,
    constant,
    new_axes,
)
from clinfer.compiler.ir.values import Value

SHORTEST_LINE, _MANY_PIXELS = 16, 3000
WHOLE_AXES_TERMS = 64  # a reduction with so many along whole axes is no window, whatever else it slides over


def full(shape: Sequence[Size], fill: Any, dtype: Any) -> Tensor:
    return compute(shape, lambda *_: fill, dtype)


def from_sizes(items: Sequence[Size]) -> Tensor:
    """A vector of int64 that holds these sizes."""
    if sizes.is_static(items):
        return constant(items, INT64)

    def element(place: Size) -> Value:
        result = values.as_value(items[-1])
        for number in reversed(range(len(items) - 1)):
            result = values.holds(number - place).where(values.as_value(items[number]), result)
        return result

    return compute([len(items)], element)


def reshape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    if tuple(shape) == x.shape:
        return x
    assume_equal(x.size, sizes.product(shape), "shape {} can't be reshaped to {}", x.shape, shape)
    return compute(shape, lambda *index: x.at(*reshaped_index(index, shape, x.shape)), x.dtype)


def reshaped_from(x: Tensor) -> Tensor | None:
    """The tensor that `x` is a reshape of, if it is one."""
    view = x.definition
    if not isinstance(view, Map) or view.body.op != "load" or view.body.source.size != x.size:
        return None
    source: Tensor = view.body.source
    index = reshaped_index([*map(sizes.position, view.axes)], x.shape, source.shape)
    return source if source.dtype == x.dtype and view.body is source.at(*index) else None


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    if sorted(order) != list(range(x.rank)):
        raise ShapeError(f"{list(order)} is no permutation of {x.rank} axes")
    inverse = [list(order).index(axis) for axis in range(x.rank)]
    return compute(
        [x.shape[axis] for axis in order], lambda *index: x.at(*(index[n] for n in inverse)), x.dtype
    )


def broadcast_to(x: Tensor, shape: Sequence[Size]) -> Tensor:
    return compute(broadcast_shape(x.shape, shape), lambda *at: x.at(*broadcast_index(at, x.shape)), x.dtype)


def replaced(items: Sequence[Size], axis: int, item: Size) -> Index:
    return (*items[:axis], item, *items[axis + 1 :])


def narrow(x: Tensor, axis: int, start: Size, length: Size, step: int = 1) -> Tensor:
    """A slice that the caller knows to be in range."""

    def element(*index: Size) -> Value:
        return x.at(*replaced(index, axis, start + index[axis] * step))

    return compute(replaced(x.shape, axis, length), element, x.dtype)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    shape = list(parts[0].shape)
    for part in parts[1:]:
        reason = f"shapes {{}} and {{}} can't be joined along axis {axis}", parts[0].shape, part.shape
        assume_equal(part.rank, len(shape), *reason)
        shape = [
            size + other if number == axis else assume_equal(size, other, *reason)
            for number, (size, other) in enumerate(zip(shape, part.shape, strict=True))
        ]

    def choose(index: Index, among: Sequence[Tensor], start: Size) -> Value:
        if len(among) == 1:
            place = index[axis] - start
            mask = values.inside([place], [among[0].shape[axis]])
            return among[0].at(*replaced(index, axis, place), mask=mask)
        first, second = among[: len(among) // 2], among[len(among) // 2 :]
        middle = start + sizes.total(part.shape[axis] for part in first)
        return values.holds(index[axis] - middle).where(
            choose(index, second, middle), choose(index, first, start)
        )

    if (view := parts[0] if len(parts) == 1 else _rolled(parts, axis)) is not None:
        return view
    return compute(shape, lambda *at: choose(at, parts, 0), parts[0].dtype)


def _rolled(parts: Sequence[Tensor], axis: int) -> Tensor | None:
    """A tensor's tail and then its head are a view of it, unless that would break up the last axis's runs."""
    tail, head = parts[0], parts[-1]
    view, lengths = head.definition, [tail.shape[axis], head.shape[axis]]
    if len(parts) != 2 or axis == tail.rank - 1 or not sizes.is_static(lengths):
        return None
    if not isinstance(view, Map) or view.body.op != "load":
        return None
    whole: Tensor = view.body.source
    if whole.shape != replaced(tail.shape, axis, sum(lengths)) or whole.dtype != tail.dtype:
        return None

    def is_slice(part: Tensor, first: Size) -> bool:
        own = part.definition
        index = [*map(sizes.position, own.axes)] if isinstance(own, Map) else []
        return isinstance(own, Map) and own.body is whole.at(*replaced(index, axis, first + index[axis]))

    def element(*index: Size) -> Value:
        return whole.at(*replaced(index, axis, (index[axis] + lengths[1]) % sum(lengths)))

    return (
        compute(whole.shape, element, whole.dtype)
        if is_slice(head, 0) and is_slice(tail, lengths[1])
        else None
    )


def reduce(
    reduction: str,
    shape: Sequence[Size],
    extents: Sequence[Size],
    term: Callable[[Index, Index], Value],
    dtype: Any = None,
) -> Tensor:
    """The "sum", "product", "greatest" or "least" of `term(index, inner)` for `inner` in `extents`."""
    axes, inner = new_axes(extents)
    return compute(shape, lambda *index: values.reduced(reduction, term(index, inner), axes), dtype)


def reduce_axes(reduction: str, x: Tensor, axes: Iterable[int], *, keep: bool = True) -> Tensor:
    """`axes` are not negative."""
    chosen = sorted(set(axes))

    def term(index: Index, inner: Index) -> Value:
        places = dict(zip(chosen, inner, strict=True))
        return x.at(*(places.get(axis, place) for axis, place in enumerate(index)))

    shape = [1 if axis in chosen else size for axis, size in enumerate(x.shape)]
    result = reduce(reduction, shape, [x.shape[axis] for axis in chosen], term, x.dtype)
    return (
        result if keep else reshape(result, [size for axis, size in enumerate(shape) if axis not in chosen])
    )


def softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    weights = (x - reduce_axes("greatest", x, axes)).exp()
    return weights / reduce_axes("sum", weights, axes)


def contract(
    shape: Sequence[Size],
    extents: Sequence[Size],
    operands: Callable[[Index, Index], tuple[Value, Value]],
    dtype: Any,
) -> Tensor:
    """The sum of products of the two elements that `operands(index, inner)` reads with `at` or `padded`.

    Put the channel axis last in `extents`. It runs as a tiled product where each operand is reused.
    An integer `dtype` makes it exact, for float operands that are bytes less their zero points.
    """
    axes, index = new_axes(shape)
    inner_axes, inner = new_axes(extents)
    left, right = operands(index, inner)
    kept = tuple(axis for axis in inner_axes if axis.extent != 1)
    product = Contract(axes, kept, left, right, values.const(0, computed_in(dtype)))
    tiles = left.dtype == FLOAT32 and left.op == right.op == "load" and left.axes != right.axes
    if tiles and kept and 0 not in (*shape, *extents) and set(kept) <= left.axes & right.axes:
        return Tensor(shape, dtype, product)
    return Tensor(shape, dtype, Map(axes, product.body))


def matmul(left: Tensor, right: Tensor, dtype: Any = None) -> Tensor:
    """Both have two axes or more. The leading ones broadcast."""
    reason = "shapes {} and {} can't be multiplied", left.shape, right.shape
    depth = assume_equal(left.shape[-1], right.shape[-2], *reason)

    def operands(index: Index, inner: Index) -> tuple[Value, Value]:
        *batch, row, column = index
        return (
            left.at(*broadcast_index(batch, left.shape[:-2]), row, inner[0]),
            right.at(*broadcast_index(batch, right.shape[:-2]), inner[0], column),
        )

    batch_shape = broadcast_shape(left.shape[:-2], right.shape[:-2])
    return contract((*batch_shape, left.shape[-2], right.shape[-1]), [depth], operands, dtype or left.dtype)


def are_many_pixels(terms: Size) -> bool:
    """Whether a sum over them is better taken line by line."""
    return len(sizes.symbols_of(terms)) > 1 or sizes.estimate(terms) >= _MANY_PIXELS


def routine(
    kind: str,
    inputs: Sequence[Tensor],
    results: Sequence[tuple[Sequence[Size], Any]],
    apart: Sequence[int | None] = (),
    **options: Any,
) -> list[Tensor]:
    """A primitive with a kernel of its own. `results` are (shape, type) pairs, and `apart` is `Call`'s."""
    call = Call(kind, tuple(inputs), options, on_host=False, apart=tuple(apart))
    call.results.extend(Tensor(shape, dtype, Result(call)) for shape, dtype in results)
    return call.results


def host_step(
    kind: str,
    inputs: Sequence[Tensor],
    results: Sequence[tuple[Sequence[Size | None], Any]],
    options: Mapping[str, Any],
) -> list[Tensor]:
    """Work that the host steers: control flow or fallback. A size given as None is found when it has run."""
    call = Call(kind, tuple(inputs), options, on_host=True)
    notes = current_notes()
    for shape, dtype in results:
        found = [sizes.symbol(f"size from {notes.node.name}") if size is None else size for size in shape]
        call.results.append(Tensor(found, dtype, Result(call)))
        for given, size in zip(shape, found, strict=True):
            if given is None and isinstance(size, Expr):
                notes.origins[size.atoms[0]] = call.results[-1]
    return call.results
