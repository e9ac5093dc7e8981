"""Small models, and a real `clinfer serve` on loopback."""

import contextlib
import functools
import http.client
import json
import os
import signal
import ssl
import subprocess
import sys
import time

import msgspec
import numpy as np
import onnx
import onnx.parser

GRAPHS = {
    "affine": """(float[n, 4] x) => (float[n, 4] y, float[n, 4] negated) <float two = {2}, float one = {1}> {
        doubled = Mul(x, two)
        y = Add(doubled, one)
        negated = Neg(x)
    }""",
    "lookup": """(int64[n, length] ids) => (float[n, length] y) <float[4] table = {10, 11, 12, 13}> {
        y = Gather(table, ids)
    }""",
    "centred": """(float[n, 4] x) => (float[n, 4] y) {
        mean = ReduceMean<axes = [0]>(x)
        y = Sub(x, mean)
    }""",
}


def parse_model(graph):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> model {graph}')


def save_model(folder, name, graph=None):
    path = folder / f"{name}.onnx"
    onnx.save(parse_model(graph or GRAPHS[name]), path)
    return path


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def json_request(name, array):
    array = np.asarray(array)
    datatype = "FP32" if array.dtype.kind == "f" else "INT64"
    return {"inputs": [{"name": name, "datatype": datatype, "shape": array.shape, "data": array.tolist()}]}


def raw_request(model, body):
    head = f"POST /v2/models/{model}/infer HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


class Server:
    def __init__(self, process, status):
        self.process, self.status = process, status
        self.connect = http.client.HTTPConnection
        self.http, self.grpc = status["http"].partition("://")[2], status["grpc"]

    def trust(self, authority):
        context = ssl.create_default_context(cafile=authority)
        self.connect = functools.partial(http.client.HTTPSConnection, context=context)

    def request(self, path, body=None, headers=None):
        """The status and the body, parsed if it is JSON: strictly, unlike by Python's parser."""
        address, slash, prefix = self.http.partition("/")
        with contextlib.closing(self.connect(address, timeout=120)) as connection:
            content = json.dumps(body) if isinstance(body, dict) else body
            connection.request(
                "GET" if body is None else "POST", slash + prefix + path, content, headers or {}
            )
            response = connection.getresponse()
            data = response.read()
            is_json = response.getheader("content-type") == "application/json"
            return response.status, msgspec.json.decode(data) if is_json else data

    def infer(self, model, array, headers=None):
        name = "ids" if model == "lookup" else "x"
        return self.request(f"/v2/models/{model}/infer", json_request(name, array), headers)

    def metric(self, name, model, headers=None, **labels):
        from prometheus_client.parser import text_string_to_metric_families

        return sum(
            sample.value
            for family in text_string_to_metric_families(self.request("/metrics", None, headers)[1].decode())
            for sample in family.samples
            if sample.name == f"clinfer_{name}" and sample.labels == {"model": model, **labels}
        )

    def worker_pids(self, model):
        (entry,) = (entry for entry in self.status["models"] if entry["name"] == model)
        return [worker["pid"] for worker in entry["workers"]]


@contextlib.contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


@contextlib.contextmanager
def running_server(*arguments, port=0, environment=None):
    command = [sys.executable, "-m", "clinfer", "serve", "--port", str(port), "--device", "cpu", "--json"]
    with subprocess.Popen(
        [*command, *map(str, arguments)], stdout=subprocess.PIPE, env=environment
    ) as process:
        try:
            line = process.stdout.readline()
            assert line, "the server ended before it was ready"
            yield Server(process, json.loads(line))
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()
