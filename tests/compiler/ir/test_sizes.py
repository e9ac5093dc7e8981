"""Whatever an expression is simplified to, it must equal the same arithmetic on plain integers."""

import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.indexing import is_multiple, rejoin
from clinfer.compiler.ir.rewriting import substitute
from tests.compiler.ir.expressions import value_of

properties = settings(max_examples=300, deadline=None, derandomize=True, database=None)

OPERATIONS = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "//": (operator.floordiv, operator.floordiv),
    "%": (operator.mod, operator.mod),
    "ceil": (sizes.ceil_div, lambda top, bottom: -(-top // bottom)),
    "min": (sizes.minimum, min),
    "max": (sizes.maximum, max),
}
DIVISORS = st.sampled_from([1, 2, 3, 4, 6, 8, 12, "n", "m", ("*", "n", 2), ("*", "n", "m"), ("+", "m", 1)])
TREES = st.recursive(
    st.sampled_from(["n", "m", "i", "j", "k"]) | st.integers(-6, 12),
    lambda trees: st.one_of(
        st.tuples(st.sampled_from(["+", "-", "*", "min", "max"]), trees, trees),
        st.tuples(st.just("+"), st.tuples(st.just("*"), trees, DIVISORS), trees),
        st.tuples(st.sampled_from(["//", "%", "ceil"]), trees, DIVISORS),
    ),
    max_leaves=6,
)


@st.composite
def points(draw):
    """Two open sizes, and a loop variable up to each of them and up to 4."""
    n, m = draw(st.integers(1, 13)), draw(st.integers(1, 13))
    loops = {name: draw(st.integers(0, extent - 1)) for name, extent in {"i": n, "j": m, "k": 4}.items()}
    return {"n": n, "m": m, **loops}


def both_ways(tree, point):
    """The expression, the values of its atoms, and the plain result."""
    n, m = sizes.symbol("n"), sizes.symbol("m")
    loops = {name: sizes.new_axis(extent).expr for name, extent in {"i": n, "j": m, "k": 4}.items()}
    leaves = {"n": n, "m": m, **loops}

    def build(node, named, way):
        if isinstance(node, tuple):
            return OPERATIONS[node[0]][way](*(build(part, named, way) for part in node[1:]))
        return named.get(node, node)

    values = {leaves[name].atom: value for name, value in point.items()}
    return build(tree, leaves, 0), values, build(tree, point, 1)


@properties
@given(TREES, points())
def test_simplifying_rejoining_and_substituting_keep_the_value(tree, point):
    expression, values, expected = both_ways(tree, point)
    assert value_of(expression, values) == expected
    assert value_of(rejoin(expression), values) == expected
    assert substitute(expression, values) == expected


@properties
@given(TREES, points())
def test_what_is_claimed_of_an_expression_holds(tree, point):
    expression, _, expected = both_ways(tree, point)
    low, high = sizes.bounds(expression)
    assert low <= expected <= high
    assert expected >= 0 or not sizes.never_negative(expression)
    assert expected % 4 == 0 or not is_multiple(expression, 4)


@properties
@given(TREES, DIVISORS, points())
def test_an_exact_quotient_times_its_divisor_is_the_dividend(tree, divisor, point):
    n, m = sizes.symbol("n"), sizes.symbol("m")
    dividend, values, expected = both_ways(tree, point)
    for factor in (2, n, n * m + 1, both_ways(divisor, point)[0]):
        quotient = sizes.divide_exactly(dividend * factor, factor)
        assert value_of(quotient, values) == expected


def test_a_flat_index_splits_without_division():
    width = sizes.symbol("width")
    row, column = sizes.new_axis(5).expr, sizes.new_axis(width).expr
    assert ((row * width + column) // width, (row * width + column) % width) == (row, column)


def test_a_comparison_that_ranges_leave_open_asks_for_the_size():
    length = sizes.symbol("length")
    assert length + 1 > 0
    with pytest.raises(sizes.NeedsSizes) as need:
        assert length > 5
    assert need.value.symbols == {length.atom}


def test_a_size_that_names_the_last_one_twice_in_each_of_many_layers_stays_cheap():
    size = sizes.symbol("n")
    for _ in range(60):  # written out, this would have 2**60 terms
        size = sizes.maximum(size // 2, 3) + sizes.minimum(size % 5, 2)
    assert sizes.estimate(size) == 5
    assert len(repr(size)) < 500


def test_expressions_share_their_sets_of_atoms():
    length = sizes.symbol("length")
    index = sizes.new_axis(length).expr
    assert (index * 3 + length).axes is (index // 2).axes is index.axes
    assert (index * 3 + length).symbols is (length // 2).symbols is length.symbols
