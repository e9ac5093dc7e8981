"""Attention on a CPU skips hidden keys, and still gives what all of them would."""

import numpy as np
import pytest

from clinfer import InferenceSession
from tests.compiler.ops.models import Graph, normal
from tests.small_models import CPU, plan

QUERIES, KEYS = 75, 139
LOW, LOWEST = np.float32(-1e30), np.finfo(np.float32).min
ROW, KEY = np.ogrid[KEYS - QUERIES : KEYS, :KEYS]
SEEN = {
    "causal": KEY <= ROW,
    "windowed": (KEY <= ROW) & (KEY > ROW - 20),
    "padded": np.broadcast_to(KEY < 30, (QUERIES, KEYS)),
    "one late key": (KEY < 9) | (KEY == 131) & (ROW == 100),
    "blind queries": (KEY <= ROW) & (ROW > 80),
}
EXTREMES = [  # which of the query, key, value and bias, where, and what
    [],
    [(1, (0, 135, 23), np.nan), (2, (1, 120, 36), np.inf)],
    [(3, (0, 2, 130), np.nan), (3, (1, 5, 137), -np.inf)],
    [(0, (0, 3, 1), 1e25), (1, (0, 133, 1), 1e9)],
]
MASKINGS = {
    "low": (lambda graph, scores, seen: graph.add("Add", scores, graph.add("Where", seen, 0.0, LOW))),
    "lowest": (lambda graph, scores, seen: graph.add("Add", scores, graph.add("Where", seen, 0.0, LOWEST))),
    "replaced": (lambda graph, scores, seen: graph.add("Where", seen, scores, -np.inf)),
}


def attention(masking, seen):
    graph, shape = Graph(), [2, "queries", "keys"]
    query = graph.input(normal(2, QUERIES, 24), [2, "queries", 24])
    key, value = (graph.input(normal(2, KEYS, size), [2, "keys", size]) for size in (24, 37))
    dots = graph.add("MatMul", query, graph.add("Transpose", key, perm=[0, 2, 1]))
    scores = graph.add("Div", graph.add("Sub", dots, graph.input(normal(2, QUERIES, KEYS), shape)), 2.0)
    masked = MASKINGS[masking](graph, scores, graph.input(seen, shape[1:]))
    graph.add("MatMul", graph.add("Softmax", masked), value)
    return graph


def by_numpy(masking, query, key, value, bias, seen):
    with np.errstate(all="ignore"):
        scores = (query @ key.transpose(0, 2, 1) - bias) / 2
        added = np.where(seen, 0, LOW if masking == "low" else LOWEST)
        scores = np.where(seen, scores, -np.inf) if masking == "replaced" else scores + added
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True) @ value


@pytest.mark.parametrize("masking", MASKINGS)
def test_hidden_keys_count_only_where_they_would_unskipped(shaped_device, masking):
    graph = attention(masking, SEEN["causal"])
    session = InferenceSession(graph.model(), device=shaped_device, fallback="error")
    session.warm_up()  # a rough build skips nothing
    *usual, _ = graph.feeds.values()
    for name, seen in SEEN.items():
        for extremes in EXTREMES:
            arrays = [*map(np.copy, usual), np.ascontiguousarray(seen)]
            for number, place, extreme in extremes:
                arrays[number][place] = extreme
            (result,) = session.run(None, dict(zip(graph.feeds, arrays, strict=True)))
            expected = by_numpy(masking, *arrays)
            finite = np.isfinite(expected)
            np.testing.assert_array_equal(np.isfinite(result), finite, name)
            np.testing.assert_allclose(result[finite], expected[finite], 2e-5, 2e-5, err_msg=name)


@pytest.mark.parametrize("masking", MASKINGS)
def test_each_masking_is_recognised(masking):
    sources = plan(attention(masking, SEEN["causal"]).model(), CPU).sources
    assert any("may_skip" in source.text and "planes[1]" in source.text for source in sources)
