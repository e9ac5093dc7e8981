"""Pooling."""

from collections.abc import Callable, Sequence
from typing import Any

from clinfer.compiler.ir import build, sizes, values
from clinfer.compiler.ir.dtypes import INT64, is_float, lowest
from clinfer.compiler.ir.indexing import Index, ravel
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.tensor import Tensor, compute
from clinfer.compiler.ir.values import Value
from clinfer.compiler.ops.arguments import require
from clinfer.compiler.ops.reductions import average, total
from clinfer.compiler.ops.registry import Node, operator
from clinfer.compiler.ops.windows import Window, sliding_window

_PASS_TAPS = 12  # cost about as much as one more pass over memory


def _pool(reduction: str, x: Tensor, window: Window, term: Callable[[Value], Value], fill: float) -> Tensor:
    """Large windows that overlap are taken an axis at a time."""
    axis = max((axis for axis, taps in enumerate(window.kernel) if taps != 1), default=0)
    line, rest = window.apart(axis, x.shape[2:])
    lines_a_result = sizes.product(rest.strides)
    apart = lines_a_result * (line.kernel[axis] + _PASS_TAPS) + sizes.product(rest.kernel)
    if sizes.bounds(sizes.product(window.kernel) - 2 * apart)[0] >= 0:
        return _pool(reduction, _pool(reduction, x, line, term, fill), rest, lambda value: value, fill)

    def element(index: Index, tap: Index) -> Value:
        return term(x.padded(*index[:2], *window.source(index[2:], tap), fill=fill))

    return build.reduce(reduction, (*x.shape[:2], *window.output), window.kernel, element, x.dtype)


@operator("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    ceil_mode: int = 0,
    storage_order: int = 0,
    node: Node,
    **geometry: Any,
) -> tuple[Tensor, Tensor | None]:
    image = x.shape[2:]
    window = sliding_window(image, kernel_shape, ceil_mode=ceil_mode, batch=x.shape[0], **geometry)
    result = _pool("greatest", x, window, lambda value: value, lowest(x.dtype))
    if not node.wants(1):
        return result, None
    area = sizes.product(image)

    def candidate(index: Index, tap: Index) -> Value:
        source = window.source(index[2:], tap)
        element = x.padded(*index[:2], *source)
        found = element.equals(result.at(*index)) | (element.is_nan() if is_float(x.dtype) else False)
        found &= values.holds(*values.inside(source, image))
        return found.where(values.as_value(ravel(source, image)), area)

    first = build.reduce("least", result.shape, window.kernel, candidate, INT64)

    def flat_index(*index: Size) -> Value:
        place = first.at(*index)
        if storage_order:
            rest, place = place, values.as_value(0)
            for size in reversed(image):
                place, rest = place * size + rest.rem(size), rest / size
        return place + ravel(index[:2], x.shape[:2]) * area

    return result, compute(result.shape, flat_index, INT64)


@operator("AveragePool", widen=True)
def average_pool(
    x: Tensor, *, kernel_shape: Sequence[int], ceil_mode: int = 0, count_include_pad: int = 0, **geometry: Any
) -> Tensor:
    image = x.shape[2:]
    window = sliding_window(image, kernel_shape, ceil_mode=ceil_mode, batch=x.shape[0], **geometry)

    def taps_counted(axis: int, place: Size) -> Size:
        """In ceil mode a window may hang over the padding's end. As in PyTorch, that part isn't counted.

        PyTorch has no dilated windows. For those ONNX's own tests decide, and they count it.
        """
        before, after, gap = window.before[axis], window.after[axis], window.dilations[axis]
        if count_include_pad and max(window.dilations) > 1:
            return kernel_shape[axis]
        fits = not ceil_mode and window.output[axis] != 1
        if fits and (count_include_pad or before == after == 0):
            return kernel_shape[axis]
        start = place * window.strides[axis] - before
        low, high = (-before, image[axis] + after) if count_include_pad else (0, image[axis])
        skipped = sizes.maximum(sizes.ceil_div(low - start, gap), 0)
        return sizes.minimum(sizes.ceil_div(high - start, gap), kernel_shape[axis]) - skipped

    def count(*place: Size) -> Size:
        return sizes.maximum(sizes.product(map(taps_counted, range(len(place)), place)), 1)

    return _pool("sum", x, window, lambda value: value, 0) / compute(window.output, count, x.dtype)


@operator("LpPool", widen=True)
def lp_pool(
    x: Tensor, *, kernel_shape: Sequence[int], ceil_mode: int = 0, p: int = 2, **geometry: Any
) -> Tensor:
    require(p > 0, "its order is not positive")
    image = x.shape[2:]
    window = sliding_window(image, kernel_shape, ceil_mode=ceil_mode, batch=x.shape[0], **geometry)
    return _pool("sum", x, window, lambda value: abs(value) ** p, 0) ** (1 / p)


@operator("GlobalAveragePool", widen=True)
def global_average_pool(x: Tensor) -> Tensor:
    return average(x, range(2, x.rank))


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return build.reduce_axes("greatest", x, range(2, x.rank))


@operator("GlobalLpPool", widen=True)
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    require(p > 0, "its order is not positive")
    return total(abs(x) ** p, range(2, x.rank)) ** (1 / p)
