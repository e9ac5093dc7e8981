"""Depthwise filters and poolings with too many taps in a row to write out, or with odd channels."""

import pytest

from clinfer import InferenceSession
from clinfer.tools.workbench import launched_choices
from tests.compiler.ops.models import (
    Fixed,
    Graph,
    assert_like_onnx_runtime_with_one_plan,
    normal,
    on_onnx_runtime,
)
from tests.networks import assert_close


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize(
    ("op", "taps", "options"),
    [
        ("Conv", [31], {"pads": [15, 15]}),
        ("Conv", [17], {"pads": [32, 0], "dilations": [2], "strides": [2]}),
        ("Conv", [3, 19], {"pads": [1, 9, 1, 9]}),
        ("MaxPool", [21], {"pads": [10, 10]}),
        ("AveragePool", [25], {"pads": [12, 12]}),
    ],
)
def test_they_are_right_at_both_edges(shaped_device, is_open, op, taps, options):
    graph, leading = Graph(), [2, 8, *[4] * (len(taps) - 1)]
    x = graph.input(normal(*leading, 75), [*leading, "length" if is_open else 75])
    x = graph.add("Conv", x, Fixed(normal(32, 8, *[1] * len(taps))))
    if op == "Conv":
        graph.add(op, x, Fixed(normal(32, 1, *taps) / 8), group=32, **options)
    else:
        graph.add(op, x, kernel_shape=taps, **options)
    feeds = [{"in0": normal(*leading, length)} for length in ((75, 3, 40) if is_open else (75,))]
    assert_like_onnx_runtime_with_one_plan(graph.model(), feeds, shaped_device, 1e-4)


@pytest.mark.parametrize("shaped_device", ["avx512", "avx2"], indirect=True)
@pytest.mark.parametrize(("channels", "members"), [(17, 1), (58, 1), (36, 4), (40, 4)])
def test_channels_that_fill_no_whole_number_of_vectors_are_right(shaped_device, channels, members):
    graph = Graph()
    x = graph.add("Transpose", normal(2, 9, 11, channels), perm=[0, 3, 1, 2])
    y = graph.add("Conv", x, Fixed(normal(channels, members, 3, 3)), pads=[1] * 4, group=channels // members)
    graph.add("Transpose", graph.add("Add", y, x), perm=[0, 2, 3, 1])
    session = InferenceSession(graph.model(), device=shaped_device, fallback="error")
    session.warm_up()
    assert_close(session.run(None, graph.feeds), on_onnx_runtime(graph.model(), graph.feeds), 2e-5)
    assert f"cpu-windows width={shaped_device.capabilities.vector_width}" in str(
        launched_choices(session._engine)
    )
