"""Axes that a reshape takes apart."""

import pytest

from tests.small_models import CPU, check, launches_of, parse_model, plan, sizes_of

TOKENS_AS_AN_IMAGE = parse_model(
    "float[1, 1024, 32] x, float[32, 1, 3, 3] Filters",
    """square = Constant<value_ints = [1, 32, 32, 32]>() flat = Constant<value_ints = [1, 32, 1024]>()
    a = Transpose<perm = [0, 2, 1]>(x) b = Reshape(a, square)
    c = Conv<group = 32, pads = [1, 1, 1, 1]>(b, Filters)
    d = Reshape(c, flat) y = Transpose<perm = [0, 2, 1]>(d)""",
)


def test_a_window_over_tokens_gives_the_right_values(device):
    assert check(TOKENS_AS_AN_IMAGE, device).stats.launches == 1


@pytest.mark.parametrize("shape", ["64, 5", "2, 80, 3, 7", "3, 96, 33"])
def test_a_transpose_in_strips_gives_the_right_values(cpu_device, shape):
    order = {2: "1, 0", 3: "0, 2, 1", 4: "0, 2, 3, 1"}[len(shape.split())]
    check(parse_model(f"float[{shape}] x", f"y = Transpose<perm = [{order}]>(x)"), cpu_device, tolerance=0)


def test_a_window_over_tokens_is_shared_among_the_cores():
    compiled = plan(TOKENS_AS_AN_IMAGE, CPU)
    (launch,) = launches_of(compiled)
    assert sizes_of(compiled)[launch.work_items] >= CPU.compute_units
