"""Reading at indices that the model computes. One that is out of range is clamped, and fails the run."""

from clinfer.compiler.ir import build, sizes, values
from clinfer.compiler.ir.dtypes import INT32, INT64
from clinfer.compiler.ir.host import as_array
from clinfer.compiler.ir.notes import assume_at_least, assume_equal
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.tensor import SMALL, Constant, Map, Tensor, compute, constant
from clinfer.compiler.ir.values import Value, trusted_lookup
from clinfer.compiler.ops.arguments import axis_of, checked_index, open_size, require, require_shape
from clinfer.compiler.ops.registry import Node, operator
from clinfer.compiler.ops.routines import LARGEST_FOLDED


@operator("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, x.rank)
    end = axis + indices.rank
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])

    # Of a quantised table, only the rows that are picked are widened.
    widened_at_run_time = isinstance(x.definition, Map) and x.definition.at_run_time

    listed = _listed_places(indices, x.shape[axis])

    def element(*index: Size) -> Value:
        own, extent = index[axis:end], x.shape[axis]
        place = (
            trusted_lookup(listed.at(*own), extent)
            if listed is not None
            else checked_index(indices.at(*own), extent)
        )
        source = (*index[:axis], place, *index[end:])
        return x.inlined(source) if widened_at_run_time else x.at(*source)

    return build.full(shape, 0, x.dtype) if 0 in shape else compute(shape, element, x.dtype)


def _listed_places(indices: Tensor, extent: Size) -> Tensor | None:
    """A long list of constant indices is checked here, once. A kernel's check keeps its loads apart."""
    is_table = bool(indices.sources) or isinstance(indices.definition, Constant)  # or else index arithmetic
    if not (indices.is_constant and is_table and isinstance(extent, int)):
        return None
    if not SMALL < int(indices.size) <= LARGEST_FOLDED:
        return None
    places = as_array(indices)
    is_inside = -extent <= places.min() and places.max() < extent <= sizes.LARGEST
    return constant(places % extent, INT32) if is_inside else None


def require_aligned(x: Tensor, indices: Tensor, axis: int) -> None:
    """Along every axis but one, an index's own position is a position in `x`."""
    reason = "indices of shape {} don't fit data of shape {}", indices.shape, x.shape
    require(indices.rank == x.rank, *reason)
    for other in range(x.rank):
        if other != axis:
            assume_at_least(x.shape[other], indices.shape[other], *reason)


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, x.rank)
    require_aligned(x, indices, axis)

    def element(*index: Size) -> Value:
        return x.at(*build.replaced(index, axis, checked_index(indices.at(*index), x.shape[axis])))

    return compute(indices.shape, (lambda *_: 0) if 0 in indices.shape else element, x.dtype)


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    reason = "indices of shape {} don't fit data of shape {}", indices.shape, x.shape
    require(0 <= batch_dims < indices.rank and batch_dims + int(indices.shape[-1]) <= x.rank, *reason)
    depth, lead = int(indices.shape[-1]), indices.rank - 1
    for axis in range(batch_dims):
        assume_equal(x.shape[axis], indices.shape[axis], *reason)
    shape = (*indices.shape[:-1], *x.shape[batch_dims + depth :])

    def element(*index: Size) -> Value:
        found = (
            checked_index(indices.at(*index[:lead], part), x.shape[batch_dims + part])
            for part in range(depth)
        )
        return x.at(*index[:batch_dims], *found, *index[lead:])

    return build.full(shape, 0, x.dtype) if 0 in shape else compute(shape, element, x.dtype)


@operator("OneHot")
def one_hot(indices: Tensor, depth: Tensor, pair: Tensor, *, axis: int = -1, node: Node) -> Tensor:
    axis, classes = axis_of(axis, indices.rank + 1), open_size(depth, low=0)
    require_shape(pair, [2], "values")

    def element(*index: Size) -> Value:
        label = indices.at(*index[:axis], *index[axis + 1 :]).cast(INT64)
        if node.opset >= 11:
            label = (label < 0).where(label + classes, label)
        return label.equals(index[axis]).where(pair.at(1), pair.at(0))

    return compute((*indices.shape[:axis], classes, *indices.shape[axis:]), element, pair.dtype)


@operator("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    require({batch_axis, time_axis} == {0, 1} and x.rank >= 2, "its batch and time axes should be 0 and 1")
    require_shape(lengths, [x.shape[batch_axis]], "sequence_lens")
    steps = x.shape[time_axis]

    def element(*index: Size) -> Value:
        length = values.as_value(checked_index(lengths.at(index[batch_axis]), steps + 1, wraps=False))
        time = index[time_axis]
        source = (length > time).where(length - 1 - time, time)
        return x.at(*build.replaced(index, time_axis, values.lookup(source, steps)))

    return compute(x.shape, element, x.dtype)
