import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from clinfer.compiler.ir import indexing, sizes
from tests.compiler.ir.expressions import value_of

properties = settings(max_examples=150, deadline=None, derandomize=True, database=None)
FACTORS = st.lists(st.sampled_from([1, 2, 3, 4, "n", "m"]), min_size=1, max_size=5)


def grouped(data, factors):
    """The factors in some order, with some neighbours multiplied together."""
    shape = []
    for factor in data.draw(st.permutations(factors)):
        shape.append(shape.pop() * factor if shape and data.draw(st.booleans()) else factor)
    return shape


def opened(data, factors):
    symbols = {name: sizes.symbol(name) for name in "nm"}
    values = {symbol.atom: data.draw(st.integers(1, 4)) for symbol in symbols.values()}
    return [symbols.get(factor, factor) for factor in factors], values


def every_point(shape, values):
    """An index of loop variables, and their values at every element at once."""
    axes = [sizes.new_axis(extent) for extent in shape]
    grid = np.indices([value_of(extent, values) for extent in shape])
    return [*map(sizes.position, axes)], values | dict(zip(axes, grid, strict=True)), grid.shape[1:]


@properties
@given(FACTORS, st.data())
def test_a_reshaped_index_reads_what_numpy_does(factors, data):
    factors, values = opened(data, factors)
    source, shape = grouped(data, factors), grouped(data, factors)
    index, values, known_shape = every_point(shape, values)
    array = np.arange(math.prod(known_shape)).reshape([value_of(extent, values) for extent in source])
    places = tuple(value_of(place, values) for place in indexing.reshaped_index(index, shape, source))
    assert (array[places] == array.reshape(known_shape)).all()


@properties
@given(FACTORS, st.data())
def test_ravel_undoes_unravel(factors, data):
    factors, values = opened(data, factors)
    shape = grouped(data, factors)
    (flat,), values, (count,) = every_point([sizes.product(shape)], values)
    again = indexing.ravel(indexing.unravel(flat, shape), shape)
    assert (value_of(again, values) == np.arange(count)).all()


def test_splitting_and_merging_axes_needs_no_division():
    batch, length = sizes.symbol("batch"), sizes.symbol("length")
    index = [sizes.new_axis(extent).expr for extent in (batch, length, 12, 64)]
    found = indexing.reshaped_index(index, (batch, length, 12, 64), (batch * length, 768))
    assert found == (index[0] * length + index[1], index[2] * 64 + index[3])


def test_only_even_steps_have_a_stride():
    row, column = sizes.new_axis(8), sizes.new_axis(6)
    place = row.expr * 10 + column.expr // 2
    assert indexing.stride_along(place, row) == 10
    assert indexing.stride_along(place, column) is None
