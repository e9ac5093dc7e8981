"""The fused operators that ONNX Runtime writes into transformers."""

import numpy as np
import pytest

from clinfer.errors import UnsupportedError
from tests.compiler.ops.models import (
    MICROSOFT,
    Fixed,
    assert_all_same,
    assert_like_onnx_runtime,
    integers,
    normal,
    on_onnx_runtime,
    run,
    single,
)

FLAGS = np.array([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]], np.int32)


def fused(op, *operands, **attributes):
    return single(op, *operands, domain=MICROSOFT, **attributes)


def weights(*shape):
    return Fixed(normal(*shape) / 2)


def int32(*numbers):
    return np.array(numbers, np.int32)


@pytest.mark.parametrize(("op", "biased"), [("Gelu", 0), ("BiasGelu", 1), ("FastGelu", 1), ("QuickGelu", 0)])
def test_gelus_match(engine, op, biased):
    assert_like_onnx_runtime(fused(op, normal(2, 3, 8) * 3, *[weights(8)] * biased), engine)


@pytest.mark.parametrize(
    ("op", "vectors"), [("SkipLayerNormalization", 3), ("SkipSimplifiedLayerNormalization", 2)]
)
def test_skip_norms_also_give_their_sum(engine, op, vectors):
    parameters = [Fixed(row) for row in normal(vectors, 8)]
    graph = fused(op, normal(2, 3, 8), normal(3, 2, 8).reshape(2, 3, 8), *parameters, outputs=4, epsilon=1e-5)
    graph.nodes[0].output[1:3] = ["", ""]
    graph.add("Add", *filter(None, graph.nodes[0].output))
    assert_like_onnx_runtime(graph, engine)


def test_embeddings_are_summed_and_normalised(engine):
    ids = integers(0, 9, 2, 5, dtype=np.int32), integers(0, 2, 2, 5, dtype=np.int32)
    tables = weights(9, 8), weights(6, 8), weights(2, 8), weights(8), Fixed(normal(8))
    assert_like_onnx_runtime(fused("EmbedLayerNormalization", *ids, *tables, FLAGS, outputs=2), engine)


def test_quantised_embeddings_match(engine):
    ids = integers(0, 9, 2, 5, dtype=np.int32), integers(0, 2, 2, 5, dtype=np.int32)
    tables = [
        Fixed(integers(0, 256, *shape, dtype=np.uint8)) for shape in ((9, 8), (6, 8), (2, 8), (8,), (8,))
    ]
    zeros = [Fixed(np.array(120 + number, np.uint8)) for number in range(5)]
    operands = *ids, *tables, FLAGS, 0.01, 0.02, 0.03, 0.015, 0.005, *zeros
    assert_like_onnx_runtime(fused("QEmbedLayerNormalization", *operands, outputs=2), engine)


def test_fused_products_match(engine):
    product = fused("FusedMatMul", normal(4, 2, 3), normal(2, 5, 3), transBatchA=1, transB=1, alpha=0.3)
    assert_like_onnx_runtime(product, engine)
    activation = {"activation": "LeakyRelu", "activation_alpha": 0.2}
    assert_like_onnx_runtime(
        fused("FusedGemm", normal(3, 4), weights(5, 4), weights(5), transB=1, **activation), engine
    )
    clipped = {"activation": "Clip", "activation_params": [0.0, 1.0], "pads": [1] * 4}
    operands = normal(1, 2, 4, 4), weights(3, 2, 3, 3), weights(3), normal(1, 3, 4, 4)
    assert_like_onnx_runtime(fused("FusedConv", *operands, **clipped), engine)


@pytest.mark.parametrize(
    "mask", [None, FLAGS, int32(3, 5), int32(4, 5, 1, 0)], ids=["none", "flags", "counts", "ranges"]
)
def test_attention_takes_each_kind_of_mask(engine, mask):
    assert_like_onnx_runtime(
        fused("Attention", normal(2, 5, 8), weights(8, 24), weights(24), mask, num_heads=2), engine
    )


def test_attention_extends_its_past(engine):
    operands = normal(2, 2, 8), weights(8, 24), weights(24), None, normal(2, 2, 2, 3, 4)
    assert_like_onnx_runtime(fused("Attention", *operands, num_heads=2, unidirectional=1, outputs=2), engine)


def test_quantised_attention_matches(engine):
    codes = integers(0, 256, 2, 5, 8, dtype=np.uint8), Fixed(integers(0, 256, 8, 24, dtype=np.uint8))
    zeros = [Fixed(np.array(128, np.uint8))] * 2
    assert_like_onnx_runtime(
        fused("QAttention", *codes, weights(24), 0.01, 0.005, FLAGS, *zeros, num_heads=2), engine, 1e-4
    )


def test_multi_head_attention_matches_with_bias_mask_and_past(engine):
    query, key, value = normal(3, 2, 2, 8)
    operands = query, key, value, weights(24), FLAGS, normal(1, 2, 2, 5), *normal(2, 2, 2, 3, 4)
    assert_like_onnx_runtime(fused("MultiHeadAttention", *operands, num_heads=2, outputs=3), engine)


@pytest.mark.parametrize(("fresh", "past"), [(4, 0), (1, 5), (3, 2)])
@pytest.mark.parametrize(
    "settings", [{}, {"do_rotary": 1}, {"local_window_size": 2, "softcap": 1.5}], ids=str
)
def test_grouped_query_attention_matches_in_prompts_and_steps(engine, fresh, past, settings):
    tensors = normal(1, fresh, 64), *normal(2, 1, fresh, 32), *normal(2, 1, 2, past, 16)
    lengths = int32(fresh + past - 1), Fixed(np.array(fresh + past, np.int32))
    angles = [Fixed(table) for table in normal(2, 9, 8)] if "do_rotary" in settings else []
    graph = fused(
        "GroupQueryAttention", *tensors, *lengths, *angles, num_heads=4, kv_num_heads=2, outputs=3, **settings
    )
    assert_like_onnx_runtime(graph, engine, 1e-4)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("positions", [np.array([2]), integers(0, 9, 2, 3)], ids=["first", "each"])
def test_rotary_embeddings_match(engine, positions, interleaved):
    angles = [Fixed(table) for table in normal(2, 9, 4)]
    assert_like_onnx_runtime(
        fused("RotaryEmbedding", normal(2, 3, 16), positions, *angles, interleaved=interleaved), engine
    )


def test_a_feature_without_a_kernel_is_refused_not_ignored():
    with pytest.raises(UnsupportedError, match="do_rotary"):
        run(fused("Attention", normal(2, 5, 8), weights(8, 24), weights(24), num_heads=2, do_rotary=1))


def assert_like(graph, plain, engine, rearrange=lambda result: result):
    """For operators that ONNX Runtime has only on CUDA: `plain` says the same in others."""
    (expected,) = on_onnx_runtime(plain.model(), plain.feeds)
    assert_all_same(run(graph, engine), [rearrange(expected)], 1e-4)


def test_packed_heads_match_separate_ones(engine):
    packed = normal(2, 5, 2, 3, 4)
    parts = [packed[:, :, :, part].reshape(2, 5, 8) for part in range(3)]
    plain = fused("MultiHeadAttention", *parts, num_heads=2)
    assert_like(fused("MultiHeadAttention", packed, num_heads=2), plain, engine)
    assert_like(fused("MultiHeadAttention", parts[0], packed[:, :, :, 1:], num_heads=2), plain, engine)


def test_diffusion_models_operators_match(engine):
    image, filters, vector = normal(2, 4, 3, 5), normal(6, 4, 3, 2), Fixed(normal(4))

    def last(array):
        return array.transpose(0, 2, 3, 1)

    assert_like(fused("NhwcConv", last(image), last(filters)), single("Conv", image, filters), engine, last)
    plain = single("GroupNormalization", image, vector, weights(4), num_groups=2)
    plain.add("QuickGelu", plain.nodes[0].output[0], alpha=1.0, domain=MICROSOFT)
    assert_like(
        fused("GroupNorm", last(image), vector, weights(4), groups=2, activation=1), plain, engine, last
    )
    x = normal(2, 3, 4)
    assert_like(fused("BiasAdd", x, vector, x * 2), single("Add", x * 3, vector), engine)
    value, gate = np.split(x + vector.array, 2, -1)
    assert_like(
        fused("BiasSplitGelu", x, vector), single("Gelu", gate), engine, lambda result: result * value
    )
