"""Proves that a decoder only appends to its cache, and that only attention reads it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from clinfer.compiler.ir import build, sizes
from clinfer.compiler.ir.indexing import Index
from clinfer.compiler.ir.sizes import Atom, Size
from clinfer.compiler.ir.tensor import Attention, Map, Tensor, compute, new_axes
from clinfer.compiler.ir.values import Value
from clinfer.compiler.schedule.views import dimension_along, through_views


class Unsuited(Exception):
    """The model can't have this kind of step plan."""


@dataclass(frozen=True, eq=False)
class Cache:
    """One layer's keys, or its values."""

    axis: int  # of the positions
    fresh: Tensor  # what a step appends
    pool: Tensor  # of pages, each with the cache's axes

    def place(self, index: Sequence[Size], page: Size, within: Size) -> Index:
        return page, *build.replaced(index, self.axis, within)


def appended(past: Tensor, present: Tensor, seen: Size, fresh: Size, pool: Tensor) -> tuple[Tensor, Cache]:
    """The tensor that joins the past and the new positions, and its cache."""
    axis, (_, index) = past.shape.index(seen), new_axes(past.shape)
    if present.shape != build.replaced(past.shape, axis, seen + fresh):
        raise Unsuited
    *_, load = through_views(present.load(index))
    joined = load.source
    is_same = joined.shape == present.shape and load is joined.load(index)
    if not (is_same and isinstance(joined.definition, Map) and joined.inlined(index) is past.load(index)):
        raise Unsuited
    new = compute(
        build.replaced(past.shape, axis, fresh),
        lambda *at: joined.inlined(build.replaced(at, axis, seen + at[axis])),
        joined.dtype,
    )
    return joined, Cache(axis, new, pool)


def reads_of(attention: Attention, caches: Mapping[Tensor, Cache]) -> list[tuple[Cache, Index]]:
    """Where its keys and its values lie, if in caches."""

    def read(operand: Value, feature: Atom) -> list[tuple[Cache, Index]]:
        for load in through_views(operand):
            if cache := caches.get(load.source):
                is_plain = load.index[cache.axis] == sizes.position(attention.keys) and not load.mask
                along = [dimension_along(load, axis) for axis in (attention.keys, feature)]
                if not is_plain or along != [cache.axis, load.source.rank - 1]:
                    raise Unsuited
                return [(cache, load.index)]
        return []

    reads = read(attention.key, attention.depth) + read(attention.value, attention.axes[-1])
    if len(reads) == 1:
        raise Unsuited
    return reads


def after(value: Value, written: Sequence[Tensor]) -> Value:
    for tensor in written:
        value = Value("after", (value, tensor.load([0] * tensor.rank)), value.dtype)
    return value
