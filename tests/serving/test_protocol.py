"""The server as NVIDIA's client sees it, and as a careless one does."""

import gzip
import json
import queue
import subprocess
import zlib

import grpc
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from tests.serving.running import json_request

X = np.arange(8, dtype=np.float32).reshape(2, 4)
INFER = "/v2/models/affine/infer"


@pytest.fixture(params=["http", "grpc"])
def triton(request, server):
    library = getattr(tritonclient, request.param)
    with library.InferenceServerClient(getattr(server, request.param)) as client:
        yield library, client


def inputs_of(library, array=X, **how):
    return [library.InferInput("x", array.shape, "FP32").set_data_from_numpy(array, **how)]


def test_tritonclient_reads_health_and_metadata(triton):
    library, client = triton
    as_json = {"as_json": True} if library is tritonclient.grpc else {}
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("affine", "1")
    assert not client.is_model_ready("absent")
    assert "binary_tensor_data" in client.get_server_metadata(**as_json)["extensions"]
    (described,) = client.get_model_metadata("affine", **as_json)["inputs"]
    assert (described["name"], described["datatype"], [*map(int, described["shape"])]) == (
        "x",
        "FP32",
        [-1, 4],
    )
    config, index = client.get_model_config("affine", **as_json), client.get_model_repository_index(**as_json)
    if as_json:
        config, index = config["config"], index["models"]
    assert config["max_batch_size"] == 32
    assert (config["output"][0]["data_type"], [*map(int, config["output"][0]["dims"])]) == ("TYPE_FP32", [4])
    assert [entry["name"] for entry in index] == ["affine", "lookup", "centred"]


def test_tritonclient_gets_every_output_or_those_it_names(triton):
    library, client = triton
    result = client.infer("affine", inputs_of(library))
    np.testing.assert_array_equal(result.as_numpy("y"), 2 * X + 1)
    np.testing.assert_array_equal(result.as_numpy("negated"), -X)
    result = client.infer(
        "affine", inputs_of(library), "1", [library.InferRequestedOutput("negated")], "id-7"
    )
    response = result.get_response()
    assert (response["id"] if isinstance(response, dict) else response.id) == "id-7"
    assert result.as_numpy("y") is None
    np.testing.assert_array_equal(result.as_numpy("negated"), -X)


def test_a_request_larger_than_a_batch_is_answered_whole(triton):
    library, client = triton
    large = np.random.default_rng(0).standard_normal((20_000, 4), np.float32)
    np.testing.assert_array_equal(
        client.infer("affine", inputs_of(library, large)).as_numpy("negated"), -large
    )


def test_tritonclient_is_told_the_cause_of_a_refusal(triton):
    library, client = triton
    with pytest.raises(InferenceServerException, match=r"'x' has shape \[2, 3\]"):
        client.infer("affine", inputs_of(library, X[:, :3]))
    with pytest.raises(InferenceServerException, match="No model is named 'absent'"):
        client.infer("absent", inputs_of(library))
    with pytest.raises(InferenceServerException, match="classification"):
        client.infer("affine", inputs_of(library), outputs=[library.InferRequestedOutput("y", class_count=2)])
    with pytest.raises(InferenceServerException, match=r"over the limit of 1 MB|larger than max"):
        client.infer("affine", inputs_of(library, np.zeros((100_000, 4), np.float32)))


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_json_and_binary_outputs_mix(server, compression):
    library = tritonclient.http
    wanted = [library.InferRequestedOutput("y", binary_data=False), library.InferRequestedOutput("negated")]
    with library.InferenceServerClient(server.http) as client:
        given = inputs_of(library, binary_data=False)
        result = client.infer("affine", given, outputs=wanted, request_compression_algorithm=compression)
    assert result.get_output("y")["data"] == (2 * X + 1).ravel().tolist()
    assert "data" not in result.get_output("negated")
    np.testing.assert_array_equal(result.as_numpy("negated"), -X)


def test_a_grpc_stream_outlives_a_refused_request(server):
    answers = queue.Queue()
    with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
        client.start_stream(lambda result, error: answers.put(error or result))
        for model in ("absent", "affine"):
            client.async_stream_infer(model, inputs_of(tritonclient.grpc))
        assert "absent" in str(answers.get(timeout=60))
        np.testing.assert_array_equal(answers.get(timeout=60).as_numpy("negated"), -X)


def test_grpc_takes_typed_contents(server):
    tensor = {"name": "ids", "datatype": "INT64", "shape": [1, 2], "contents": {"int64_contents": [3, 0]}}
    with grpc.insecure_channel(server.grpc) as channel:
        request = service_pb2.ModelInferRequest(model_name="lookup", inputs=[tensor])
        response = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request)
        assert np.frombuffer(response.raw_output_contents[0], np.float32).tolist() == [13, 10]
        with pytest.raises(grpc.RpcError) as refused:
            channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(b"\xff\xff")
        assert refused.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def changed(**fields):
    return {"inputs": [{**json_request("x", X)["inputs"][0], **fields}]}


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        pytest.param(b"{", 400, "not valid JSON", id="cut short"),
        pytest.param(b"[" * 100_000, 400, "not valid JSON", id="deeply nested"),
        pytest.param(b" " * (10**6 + 1), 413, "limit of 1 MB", id="too large"),
        ({}, 400, "'inputs'"),
        ({"inputs": []}, 400, "takes the inputs ['x']"),
        (changed(name="z"), 400, "got ['z']"),
        (changed(datatype="FP64"), 400, "is FP64, and the model takes FP32"),
        (changed(shape=[8], data=[0] * 8), 400, "has shape [8]"),
        (changed(shape=[3, 4]), 400, "has 8 values"),
        ({**changed(), "outputs": [{"name": "z"}]}, 400, "no output 'z'"),
        ({**changed(), "id": 5}, 400, "$.id"),
    ],
)
def test_a_bad_request_gets_a_4xx_that_names_the_cause(server, body, status, cause):
    got, answer = server.request(INFER, body)
    assert got == status
    assert cause in answer["error"]


def test_the_size_limit_holds_for_chunked_and_compressed_bodies(server):
    body = json.dumps(changed()).encode() + b" " * 2**20
    assert server.request(INFER, iter([body]))[0] == 413
    assert server.request(INFER, gzip.compress(body), {"Content-Encoding": "gzip"})[0] == 413


def test_a_gzip_body_of_two_members_is_read_whole(server):
    body = json.dumps(changed()).encode()
    members = gzip.compress(body[:20]) + gzip.compress(body[20:])
    status, answer = server.request(INFER, members, {"Content-Encoding": "gzip"})
    assert (status, answer["outputs"][0]["data"]) == (200, (2 * X + 1).ravel().tolist())


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_a_compressed_body_that_is_damaged_is_refused(server, encoding, compress):
    whole = compress(json.dumps(changed()).encode())
    for body in (whole[:-1], whole[:-4], whole[:30], whole[:-1] + bytes([whole[-1] ^ 1]), whole + b"more"):
        status, answer = server.request(INFER, body, {"Content-Encoding": encoding})
        assert status == 400 and f"not valid {encoding}" in answer["error"]


@pytest.mark.parametrize("rows", [1, 10_000])
def test_outputs_that_are_not_finite_come_only_as_binary(server, rows):
    x = np.ones((rows, 4), np.float32)
    x[-1, -1] = 3e38  # doubled, it is infinite
    request = json_request("x", x)
    status, answer = server.request(INFER, request)
    assert status == 400 and "'y' holds NaN or infinity" in answer["error"]
    assert '"parameters": {"binary_data_output": true}' in answer["error"]
    status, answer = server.request(INFER, {**request, "parameters": {"binary_data_output": True}})
    y = np.frombuffer(answer[-2 * x.nbytes : -x.nbytes], np.float32)
    assert (status, y[-2:].tolist()) == (200, [3, np.inf])


def test_a_request_that_offers_http2_is_answered(server):
    command = ["curl", "--noproxy", "*", "--silent", "--http2", "--data", json.dumps(changed())]
    answer = json.loads(subprocess.check_output([*command, server.status["http"] + INFER], timeout=60))
    assert answer["outputs"][0]["data"] == (2 * X + 1).ravel().tolist()


def test_wrong_paths_and_methods_are_refused(server):
    assert server.request("/v3/models")[0] == 404
    assert server.request("/v1/models")[1]["data"] == []  # none of them takes text
    assert server.request("/v2/models/affine/versions/2")[0] == 404
    assert server.request(INFER)[0] == 405


def test_it_listens_on_loopback(server):
    assert server.http.startswith("127.0.0.1:") and server.grpc.startswith("127.0.0.1:")
