"""Nodes that are malformed, too large or unknown."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from clinfer import ClinferError
from clinfer.compiler.ops.table import operator_page
from clinfer.errors import UnsupportedError
from tests.compiler.ops.models import Fixed, integers, lowered, normal, single

MALFORMED = {
    "don't broadcast": single("Add", normal(2, 3), normal(4)),
    "is int64, and another is float32": single("Add", normal(2), integers(0, 2, 2)),
    "can't be int64": single("Sqrt", integers(0, 2, 2)),
    "don't fit the operator": single("Relu", normal(2), normal(2)),
    "'weight' is missing": single("Conv", normal(1, 1, 3), None, normal(1)),
    "'axis' is FLOAT": single("Softmax", normal(2), axis=0.5),
    "axis 3 is outside": single("Concat", normal(2), normal(2), axis=3),
    "can't be reshaped": single("Reshape", normal(2, 3), [4, -1]),
    "strides .* at least 1": single("MaxPool", normal(1, 1, 4), kernel_shape=[2], strides=[0]),
    "doesn't fit weights": single("Conv", normal(1, 3, 4), Fixed(normal(2, 2, 1))),
    "outside its axis": single("Gather", normal(3), 5),
    "mode is 'bicubic'": single("Resize", normal(3), None, [2.0], mode="bicubic"),
    "past clinfer's limit": single("ConstantOfShape", [2**30, 2**30]),
}


@pytest.mark.parametrize("cause", MALFORMED)
def test_a_malformed_node_is_named_with_the_cause(cause):
    graph = MALFORMED[cause]
    with pytest.raises(ClinferError, match=f"{graph.nodes[0].name}.*{cause}"):
        lowered(graph.model(), fallback=True)


def test_an_unknown_attribute_is_never_ignored():
    with pytest.raises(UnsupportedError, match="attribute 'twist'"):
        lowered(single("Abs", normal(2), twist=1).model())


def test_a_function_operator_is_inlined():
    program = lowered(single("NegativeLogLikelihoodLoss", normal(4, 3), np.zeros(4, np.int64)).model())
    assert program.outputs[0].shape == () and program.outputs[0].nodes == ("NegativeLogLikelihoodLoss_0",)


def test_the_operator_table_is_up_to_date():
    page = (Path(__file__).parents[3] / "docs/operators.md").read_text()
    if f"onnx {onnx.__version__}" not in page:
        pytest.skip("the table lists the operators of another release of onnx")
    assert page == operator_page(), "run: python -m clinfer.compiler.ops.table > docs/operators.md"
