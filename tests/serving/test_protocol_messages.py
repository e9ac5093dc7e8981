import json

import numpy as np
import pytest

from clinfer import ClinferError
from clinfer.serving.protocol import SLICE, decode_body, encode_body
from clinfer.tools.tensors import DTYPES


@pytest.mark.parametrize("binary", [[], ["a"], ["a", "b"]])
@pytest.mark.parametrize("shape", [(), (0, 3), (3, 2)])
def test_every_type_survives_the_round_trip(binary, shape):
    for dtype in DTYPES.values():
        array = np.arange(np.prod(shape)).astype(dtype).reshape(shape).T
        body, length = encode_body({}, "inputs", {"a": array, "b": array}, binary)
        _, tensors = decode_body(body, "inputs", length and str(length))
        for name in "ab":
            np.testing.assert_array_equal(tensors[name], array, strict=True)


def tensor(**fields):
    return {"name": "x", "datatype": "INT8", "shape": [2], "data": [1, 2], **fields}


def test_wide_integers_stay_exact():
    body = json.dumps({"inputs": [tensor(datatype="UINT64", data=[2**64 - 1, 1])]}).encode()
    assert decode_body(body, "inputs", None)[1]["x"].tolist() == [2**64 - 1, 1]


@pytest.mark.parametrize("shape", [(1,), (2, 1), (1, 2), (2, 3, 1, 2), (3, SLICE // 2)])
@pytest.mark.parametrize("indent", [None, 1])
def test_nested_values_of_any_length_are_read_and_written_in_order(shape, indent):
    array = np.random.default_rng(0).standard_normal(shape, np.float32)
    body = json.dumps({"inputs": [tensor(datatype="FP32", shape=shape, data=array.tolist())]}, indent=indent)
    tensors = decode_body(body.encode(), "inputs", None)[1]
    np.testing.assert_array_equal(tensors["x"], array, strict=True)
    (written,) = json.loads(encode_body({}, "outputs", tensors, ())[0])["outputs"]
    assert written["data"] == array.ravel().tolist()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_what_python_writes_for_values_that_are_not_finite_is_read(encoding):
    name, data = 'a "NaN", -Infinity é', [np.nan, np.inf, -np.inf, -1.5]
    body = json.dumps({"inputs": [tensor(name=name, datatype="FP32", shape=[4], data=data)]})
    np.testing.assert_array_equal(decode_body(body.encode(encoding), "inputs", None)[1][name], data)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("datatype", ["FP16", "BF16", "FP32", "FP64"])
def test_a_value_that_json_cannot_carry_is_never_written(value, datatype):
    with pytest.raises(ClinferError, match=r"'y' holds NaN or infinity.*binary"):
        encode_body({}, "outputs", {"y": np.array([1, value], DTYPES[datatype])}, ())


@pytest.mark.parametrize(
    ("entries", "tail", "cause"),
    [
        ([tensor(data=[1, 300])], b"", "outside the range of INT8"),
        ([tensor(datatype="FP16", data=[1, 1e9])], b"", "outside the range of FP16"),
        ([tensor(data=[1, 1.5])], b"", "holds 1.5"),
        ([tensor(data=[1, "2"])], b"", "holds a string"),
        ([tensor(data=[1, None])], b"", "holds None"),
        ([tensor(shape=[2, 2], data=[[1], [2, 3, 4]])], b"", "rows of different lengths"),
        ([tensor(shape=[2, 2], data=[[1, 2, 3], [4]])], b"", "rows of different lengths"),
        ([tensor(data=[[1], 2])], b"", "rows of different lengths"),
        ([tensor(data=[1, float("nan")])], b"", "holds nan"),
        ([tensor(datatype="FP32", data=[1, 10**400])], b"", "outside the range of FP32"),
        ([tensor(datatype="float")], b"", "datatype 'float'"),
        ([tensor(shape=[-1])], b"", "none negative"),
        ([tensor(shape=[2**40, 0], data=[])], b"", "more than"),
        ([tensor(data=None)], b"", "needs a list"),
        ([tensor(), tensor()], b"", "given twice"),
        ([5], b"", r"Expected `object`, got `int` - at `\$.inputs\[0\]`"),
        ([tensor(parameters={"binary_data_size": 2})], b"1", "1 bytes are left"),
        ([tensor(parameters={"binary_data_size": 3})], b"123", "needs 2"),
        ([tensor(parameters={"binary_data_size": 2})], b"123", "belong to no tensor"),
    ],
)
def test_a_malformed_tensor_is_refused_with_its_cause(entries, tail, cause):
    header = json.dumps({"inputs": entries}).encode()
    with pytest.raises(ClinferError, match=cause):
        decode_body(header + tail, "inputs", str(len(header)))


@pytest.mark.parametrize("length", ["-1", "many", "999"])
def test_a_wrong_header_length_is_refused(length):
    with pytest.raises(ClinferError, match="Inference-Header-Content-Length"):
        decode_body(b"{}", "inputs", length)
