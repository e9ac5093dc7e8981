"""Batching, overload and faults. A stopped worker holds the queue still, so nothing here depends on speed."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import grpc
import numpy as np
import onnx
import pytest
import tritonclient.grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from clinfer import ClinferError
from clinfer.assess.bench.trace import read_trace
from clinfer.serving import ServeOptions, serve
from clinfer.serving.protocol import HEADER_LENGTH, encode_body
from tests.serving.running import (
    frozen,
    json_request,
    parse_model,
    raw_request,
    running_server,
    save_model,
    wait_until,
)

ROW = np.ones((1, 4), np.float32)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(32) as executor:
        yield executor


@contextlib.contextmanager
def busy_worker(server, model, pool, array):
    """The model's first worker is stuck on one request, whose future is given."""
    taken = server.metric("queue_seconds_count", model)
    with frozen(server.worker_pids(model)[0]):
        first = pool.submit(server.infer, model, array)
        wait_until(lambda: server.metric("queue_seconds_count", model) > taken)
        yield first


def queued_together(server, model, pool, arrays):
    with busy_worker(server, model, pool, arrays[0]):
        futures = [pool.submit(server.infer, model, array) for array in arrays]
        wait_until(lambda: server.metric("queue_length", model) == len(arrays))
    return [future.result() for future in futures]


def values(answer):
    status, body = answer
    assert status == 200, body
    return np.reshape(body["outputs"][0]["data"], body["outputs"][0]["shape"]).tolist()


def test_waiting_requests_of_like_shape_share_a_batch(server, pool):
    arrays = [[[0, 1]], [[2, 3], [1, 1]], [[3, 2, 1]], [[3, 3]], [[0, 0, 2]]]
    before = server.metric("batch_rows_count", "lookup")
    answers = queued_together(server, "lookup", pool, arrays)
    assert [values(answer) for answer in answers] == [(np.array(array) + 10).tolist() for array in arrays]
    assert server.metric("batch_rows_count", "lookup") - before == 3  # the blocker, and one for each length
    for part in ("queue", "transfer", "compute"):
        assert server.metric(f"{part}_seconds_sum", "lookup") > 0


def test_a_model_that_mixes_rows_is_not_batched(server, pool):
    answers = queued_together(server, "centred", pool, [ROW, 3 * ROW, 8 * ROW])
    assert [values(answer) for answer in answers] == [[[0, 0, 0, 0]]] * 3


def test_a_bad_index_does_not_spoil_its_batch_mates(server, pool):
    answers = queued_together(server, "lookup", pool, [[[0]], [[1]], [[99]], [[2]], [[3]]])
    assert answers.pop(2)[0] == 400
    assert [values(answer) for answer in answers] == [[[10]], [[11]], [[12]], [[13]]]


def test_overload_is_shed_while_the_worker_is_still_busy(server, pool):
    with busy_worker(server, "affine", pool, ROW):
        futures = [pool.submit(server.infer, "affine", ROW) for _ in range(20)]
        finished = as_completed(futures, timeout=60)
        assert [next(finished).result()[0] for _ in range(12)] == [429] * 12
    assert sorted(future.result()[0] for future in futures) == [200] * 8 + [429] * 12
    assert server.metric("requests_total", "affine", status="429") == 12


def test_requests_leave_the_queue_with_their_clients(server, pool):
    computed = server.metric("batch_rows_sum", "affine")
    request = raw_request("affine", json.dumps(json_request("x", ROW)).encode())
    inputs = [tritonclient.grpc.InferInput("x", ROW.shape, "FP32").set_data_from_numpy(ROW)]
    with (
        tritonclient.grpc.InferenceServerClient(server.grpc) as client,
        busy_worker(server, "affine", pool, ROW),
    ):
        connections = [socket.create_connection(server.http.split(":"), timeout=60) for _ in range(6)]
        for connection in connections:
            connection.sendall(request)
        calls = [client.async_infer("affine", inputs, lambda result, error: None) for _ in range(2)]
        wait_until(lambda: server.metric("queue_length", "affine") == 8)
        for connection in connections:
            connection.close()
        for call in calls:
            call.cancel()
        wait_until(lambda: server.metric("queue_length", "affine") == 0)
        live = pool.submit(server.infer, "affine", ROW)
    assert values(live.result()) == [[3, 3, 3, 3]]
    assert server.metric("batch_rows_sum", "affine") - computed == 2  # the blocker and the live one
    assert server.metric("requests_total", "affine", status="499") == 8


def test_others_are_answered_while_a_large_body_is_converted(server, pool):
    x = np.arange(40_000, dtype=np.float32).reshape(-1, 4)
    assert values(server.infer("affine", x)) == (2 * x + 1).tolist()
    converters = [
        int(folder.name)
        for folder in Path("/proc").glob("[0-9]*")
        if is_converter_of(server.process.pid, folder)
    ]
    assert converters
    tensor = {"name": "x", "datatype": "FP32", "shape": x.shape, "contents": {"fp32_contents": x.ravel()}}
    with grpc.insecure_channel(server.grpc) as channel, contextlib.ExitStack() as stopped:
        for pid in converters:
            stopped.enter_context(frozen(pid))
        computed = server.metric("batch_rows_count", "affine")
        binary, length = encode_body({}, "inputs", {"x": x}, ["x"])
        message = service_pb2.ModelInferRequest(model_name="affine", inputs=[tensor])
        typed = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer.future(message)
        reading = pool.submit(server.infer, "affine", x)
        writing = pool.submit(server.request, "/v2/models/affine/infer", binary, {HEADER_LENGTH: length})
        wait_until(lambda: server.metric("batch_rows_count", "affine") > computed)
        assert server.request("/v2/health/ready")[0] == 200
        assert values(server.infer("affine", ROW)) == [[3, 3, 3, 3]]
        assert not (typed.done() or reading.done() or writing.done())
        stopped.close()
        assert typed.result().raw_output_contents[0] == (2 * x + 1).tobytes()
    assert values(reading.result()) == values(writing.result()) == (2 * x + 1).tolist()

    for pid in converters:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: server.infer("affine", x)[0] == 200)


def is_converter_of(parent, folder):
    with contextlib.suppress(OSError):  # processes come and go
        is_child = f"\nPPid:\t{parent}\n" in (folder / "status").read_text()
        return is_child and b"LokyProcess" in (folder / "cmdline").read_bytes()
    return False


def test_a_connection_goes_on_after_refusals_whole_or_in_pieces(server, pool):
    body = json.dumps(json_request("x", ROW)).encode()
    head = b"POST /v2/models/centred/infer HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n"
    request = head % len(body) + body

    def ask(*pieces):
        for piece in pieces:
            connection.sendall(piece)
            server.request("/v2/health/live")  # by now the server has read that piece
        response = http.client.HTTPResponse(connection)
        response.begin()
        return response.status, json.loads(response.read())

    with socket.create_connection(server.http.split(":"), timeout=60) as connection:
        with busy_worker(server, "centred", pool, ROW):
            waiting = [pool.submit(server.infer, "centred", ROW) for _ in range(8)]
            wait_until(lambda: server.metric("queue_length", "centred") == 8)
            refusals = [
                ask(request),
                ask(request[:-5], request[-5:]),
                ask(head % len(request), request),  # a body that looks like a request is still a body
                ask(request),
            ]
        assert refusals == [(429, {"error": "The queue is full. Try again later."})] * 4
        assert [future.result()[0] for future in waiting] == [200] * 8
        assert values(ask(request)) == [[0, 0, 0, 0]]
    assert server.metric("requests_total", "centred", status="429") == 4


def test_requests_sent_without_waiting_are_answered_in_order(server):
    def request(value):
        body = json.dumps(json_request("x", ROW * value)).encode()
        return raw_request("affine", body)

    with socket.create_connection(server.http.split(":"), timeout=60) as connection:
        with frozen(server.worker_pids("affine")[0]):
            for piece in (
                request(1),
                b"GET /v2/health/live HTTP/1.1\r\nHost: x\r\n\r\n",
                request(2),
                request(3),
            ):
                connection.sendall(piece)
                server.request("/v2/health/live")  # by now the server has read that piece
        with connection.makefile("rb") as answers:
            bodies = []
            for _ in range(4):
                assert answers.readline() == b"HTTP/1.1 200 OK\r\n"
                bodies.append(
                    json.loads(answers.read(int(http.client.parse_headers(answers)["content-length"])))
                )
    assert bodies.pop(1) == {"live": True}
    assert [body["outputs"][0]["data"][0] for body in bodies] == [3, 5, 7]


@pytest.mark.parametrize(
    "line", [b"Transfer-Encoding : chunked", b"X: y\nContent-Length: 1", b"Content-Length: 1"]
)
def test_a_head_that_leaves_the_end_of_its_request_in_doubt_is_refused(server, line):
    request = raw_request("affine", json.dumps(json_request("x", ROW)).encode())
    with socket.create_connection(server.http.split(":"), timeout=60) as connection:
        connection.sendall(request.replace(b"\r\n\r\n", b"\r\n%s\r\n\r\n" % line))
        assert connection.recv(12) == b"HTTP/1.1 400"


def test_a_second_worker_serves_while_the_first_is_stuck_then_crashes(models, pool):
    with running_server(models["affine"], "--device", "cpu", "--queue-seconds", 600) as server:
        first, second = server.worker_pids("affine")
        with busy_worker(server, "affine", pool, ROW) as stuck:
            assert values(server.infer("affine", ROW)) == [[3, 3, 3, 3]]
            os.kill(first, signal.SIGKILL)
            status, body = stuck.result()
        assert status == 503 and "crashed" in body["error"]
        os.kill(second, signal.SIGKILL)  # while idle
        wait_until(lambda: server.metric("worker_restarts_total", "affine") == 2)
        assert values(server.infer("affine", ROW)) == [[3, 3, 3, 3]]
        wait_until(lambda: server.metric("workers_ready", "affine") == 2)


def test_a_hung_worker_is_replaced_and_every_request_is_answered(tmp_path):
    model = save_model(tmp_path, "affine")
    with running_server(model, "--hang-seconds", 1, "--queue-seconds", 0.5) as server:
        (worker,) = server.worker_pids("affine")
        model.unlink()  # so that no replacement can start, and the next request must wait
        with frozen(worker):
            hung, waited = server.infer("affine", ROW), server.infer("affine", ROW)
        assert hung[0] == 503 and "no answer in 1 s" in hung[1]["error"]
        assert waited[0] == 503 and "No worker was free" in waited[1]["error"]
        save_model(tmp_path, "affine")
        wait_until(lambda: server.infer("affine", ROW)[0] == 200)
        assert not Path(f"/proc/{worker}").exists()


def test_a_batch_is_no_longer_than_measured_times_allow(models, pool):
    """A row seems to take over a quarter of the hang limit, because its worker was stopped meanwhile."""
    with running_server(models["affine"], "--hang-seconds", 8) as server:
        with busy_worker(server, "affine", pool, ROW):
            futures = [pool.submit(server.infer, "affine", ROW) for _ in range(6)]
            wait_until(lambda: server.metric("queue_length", "affine") == 6)
            time.sleep(2)
        assert [values(future.result()) for future in futures] == [[[3, 3, 3, 3]]] * 6
        assert server.metric("batch_rows_count", "affine") >= 3  # the blocker, one alone, and the rest


def test_a_new_worker_serves_the_first_weights_or_none(tmp_path):
    def deploy(factor):
        model = parse_model("(float[n, 4] x) => (float[n, 4] y) { y = Mul(x, k) }")
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(4, factor, np.float32), "k"))
        (tmp_path / "weights").unlink(missing_ok=True)
        onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)

    path = tmp_path / "scale.onnx"
    deploy(2)
    with running_server(path, "--queue-seconds", 600) as server:
        deploy(3)
        assert values(server.infer("scale", ROW)) == [[2, 2, 2, 2]]
        os.kill(server.worker_pids("scale")[0], signal.SIGKILL)
        wait_until(lambda: server.metric("worker_restarts_total", "scale") == 1)
        status, body = server.infer("scale", ROW)
        assert status == 503 and "'weights' has changed" in body["error"]
        assert server.request("/v2/health/ready")[0] != 200
        deploy(2)
        wait_until(lambda: server.request("/v2/health/ready")[0] == 200)
        assert values(server.infer("scale", ROW)) == [[2, 2, 2, 2]]


def test_the_delay_budget_fills_a_batch_and_a_drain_answers_what_waits(models, pool):
    arguments = ("--max-batch", 3, "--max-delay-ms", 600_000, "--queue-seconds", 700)
    with running_server(models["affine"], *arguments) as server:
        assert [status for status, _ in pool.map(server.infer, ["affine"] * 3, [ROW] * 3)] == [200] * 3
        assert server.metric("batch_rows_count", "affine") == 1
        waiting = pool.submit(server.infer, "affine", ROW)
        wait_until(lambda: server.metric("queue_length", "affine") == 1)
        with frozen(server.worker_pids("affine")[0]):
            server.process.terminate()
            wait_until(lambda: server.request("/v2/health/ready")[0] != 200)
            assert server.infer("affine", ROW)[0] == 503
        assert values(waiting.result()) == [[3, 3, 3, 3]]
        assert server.process.wait(60) == 0


def test_a_token_guards_all_but_health_and_requests_are_recorded(models, tmp_path):
    trace, bearer = tmp_path / "trace.jsonl", {"authorization": "Bearer opensesame"}
    arguments = ("--token", "opensesame", "--record", trace, "--max-delay-ms", 5)
    with running_server(models["affine"], *arguments) as server:
        assert server.request("/v2/health/ready")[0] == 200
        assert server.request("/metrics")[0] == 401
        assert server.infer("affine", ROW)[0] == 401
        assert server.infer("affine", ROW, {"authorization": "Bearer other"})[0] == 401
        assert server.infer("affine", ROW, bearer)[0] == 200
        with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
            rows = np.ones((3, 4), np.float32)
            inputs = [tritonclient.grpc.InferInput("x", rows.shape, "FP32").set_data_from_numpy(rows)]
            with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
                client.infer("affine", inputs)
            client.infer("affine", inputs, headers=bearer)
    first, second = read_trace(trace, "affine")
    assert (first.shapes, second.shapes) == ({"x": (1, 4)}, {"x": (3, 4)})
    assert first.seconds == 0 < second.seconds


def test_a_request_that_the_model_refuses_is_not_recorded(models, tmp_path):
    with running_server(models["lookup"], "--record", tmp_path / "trace.jsonl") as server:
        assert [server.infer("lookup", np.array(ids))[0] for ids in ([[99], [0]], [[1]])] == [400, 200]
    assert [one.shapes for one in read_trace(tmp_path / "trace.jsonl", "lookup")] == [{"ids": (1, 1)}]


def test_a_model_that_will_not_load_is_one_message(tmp_path):
    (tmp_path / "broken.onnx").write_bytes(b"\x08\x07 not a model")
    command = [sys.executable, "-m", "clinfer", "serve", tmp_path / "broken.onnx", "--port=0", "--device=cpu"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert "Can't serve 'broken'" in done.stderr and "Traceback" not in done.stderr


def test_mistakes_in_starting_are_named(models):
    with pytest.raises(ClinferError, match="both be served as 'affine'"):
        serve([models["affine"], "other/affine.onnx"], port=0)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        with pytest.raises(ClinferError, match="Choose another port"):
            serve([models["affine"]], port=taken.getsockname()[1])
        with pytest.raises(ClinferError, match="Choose another port"):
            serve([models["affine"]], port=0, grpc_port=taken.getsockname()[1])
    with pytest.raises(ClinferError, match="max_queue is 0"):
        ServeOptions(max_queue=0)
