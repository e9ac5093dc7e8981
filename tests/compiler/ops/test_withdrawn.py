import pytest

from tests.compiler.ops.models import assert_like_onnx_runtime, normal, single


@pytest.mark.parametrize(
    ("op", "operands", "attributes"),
    [
        ("Affine", [], {"alpha": 0.5, "beta": 2.0}),
        ("ImageScaler", [], {"scale": 0.1, "bias": [1.0, 2.0, 3.0]}),
        ("ScaledTanh", [], {"alpha": 0.5, "beta": 2.0}),
        ("ParametricSoftplus", [], {"alpha": 0.5, "beta": 2.0}),
        ("Crop", [], {"border": [1, 2, 3, 0]}),
        ("Crop", [], {"border": [1, 2, 0, 0], "scale": [2, 4]}),
        ("DynamicSlice", [[1], [-1], [3]], {}),
    ],
)
def test_withdrawn_operators_match(engine, op, operands, attributes):
    assert_like_onnx_runtime(single(op, normal(1, 3, 5, 7), *operands, opset=8, **attributes), engine)
