import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from clinfer.compiler.ir import indexing, sizes
from clinfer.compiler.schedule.inverse import invert
from tests.compiler.ir.expressions import value_of
from tests.compiler.ir.test_indexing import FACTORS, every_point, grouped, opened, properties


@properties
@given(FACTORS, st.data())
def test_an_inverse_leads_back_to_every_element(factors, data):
    factors, values = opened(data, factors)
    source, shape = grouped(data, factors), grouped(data, factors)
    axes = [sizes.new_axis(extent) for extent in shape]
    index = indexing.reshaped_index([*map(sizes.position, axes)], shape, source)
    order = data.draw(st.permutations(range(len(source))))
    index, source = tuple(index[axis] for axis in order), [source[axis] for axis in order]
    at, values, _ = every_point(source, values)
    axes = [axis for axis in axes if axis.extent != 1]

    inverse = invert(index, axes, source, tuple(at))

    if inverse is not None:
        found = values | {axis: value_of(place, values) for axis, place in inverse.items()}
        for place, wanted in zip(index, at, strict=True):
            assert np.all(value_of(place, found) == value_of(wanted, values))
        for axis in axes:
            assert np.all((found[axis] >= 0) & (found[axis] < value_of(axis.extent, values)))


def test_splitting_into_heads_is_inverted():
    length = sizes.symbol("length")
    head, token, feature = axes = [sizes.new_axis(extent) for extent in (12, length, 64)]
    row, column = sizes.new_axis(length).expr, sizes.new_axis(768).expr
    inverse = invert((token.expr, head.expr * 64 + feature.expr), axes, (length, 768), (row, column))
    assert inverse == {head: column // 64, token: row, feature: column % 64}


def test_an_index_that_skips_or_repeats_elements_has_no_inverse():
    axis, at = sizes.new_axis(4), (sizes.new_axis(8).expr,)
    assert invert((axis.expr * 2,), [axis], (8,), at) is None
    assert invert((axis.expr + 4,), [axis], (8,), at) is None
    assert invert((axis.expr // 2,), [axis], (2,), (sizes.new_axis(2).expr,)) is None
