"""Elementwise steps keep the layout that they are given."""

import re

import pytest

from tests.small_models import CPU, launches_of, parse_model, plan


@pytest.mark.parametrize(
    "step",
    [
        'b = Resize<mode = "linear">(a, , , size)',
        "b = Gather<axis = 2>(a, size)",
    ],
)
def test_reading_an_image_of_open_size_at_other_places_keeps_its_channels_in_vectors(step):
    model = parse_model(
        "float[1, n, 32] x, float[1, 32, h, w] like, float[32, 32] Weights, float[8, 32, 1, 1] Filters",
        f"""size = Shape(like) rows = Constant<value_ints = [0, 32, 4, -1]>() p = MatMul(x, Weights)
        t = Transpose<perm = [0, 2, 1]>(p) a = Reshape(t, rows) {step} y = Conv(b, Filters)""",
    )
    compiled = plan(model, CPU)
    maps = [item for item in launches_of(compiled, (1, 16, 32), (1, 32, 8, 8)) if item.name == "map"]
    assert maps and all(
        re.search(r"vload16|const float16\*", compiled.sources[item.source].text) for item in maps
    )
