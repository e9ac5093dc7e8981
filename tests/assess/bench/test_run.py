"""Whole benchmarks, on the real engine and real peers."""

import copy
import http.server
import itertools
import json
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import onnx
import pytest

from clinfer import ClinferError
from clinfer.assess.bench.backends.base import parse_configuration
from clinfer.assess.bench.backends.onnxruntime import Runner as OnnxRuntime
from clinfer.assess.bench.backends.server import Runner
from clinfer.assess.bench.compare import compare
from clinfer.assess.bench.cost import line_item, request_costs
from clinfer.assess.bench.criteria import describe_noise, judge
from clinfer.assess.bench.load import RequestFailed, Schedule, run_load
from clinfer.assess.bench.model import read_model
from clinfer.assess.bench.pages import record_blocks
from clinfer.assess.bench.percentiles import summarise
from clinfer.assess.bench.ratios import compare_sides
from clinfer.assess.bench.record import read_record
from clinfer.assess.bench.run import BenchOptions, bench
from clinfer.assess.bench.workload import make_workload
from clinfer.tools.decoding import DecodingLoop
from tests.assess.report.browser import shown_by_browser, sideways_overflow
from tests.assess.report.test_page import Parsed
from tests.serving.running import GRAPHS, running_server, save_model
from tests.small_models import parse_model

NAME = "<b onclick=x()>$a_b$ & co"

# The cache holds the tokens so far, and the next token is the one nearest to a quarter of their sum.
DECODER = """(int64[n, new] input_ids, float[n, old] "past_key_values.0.key") => (
        float[n, 1, 4] logits, float[n, all] "present.0.key")
        <float[1, 1, 4] choices = {0, 4, 8, 12}, int64[1] one = {1}> {
    fresh = Cast<to = 1>(input_ids)
    "present.0.key" = Concat<axis = 1>("past_key_values.0.key", fresh)
    total = ReduceSum("present.0.key", one)
    column = Unsqueeze(total, one)
    apart = Sub(choices, column)
    distance = Abs(apart)
    logits = Neg(distance)
}"""


def clinfer_command(*arguments):
    command = [sys.executable, "-m", "clinfer", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


@pytest.fixture(scope="module")
def server(affine, tmp_path_factory):
    """Serves the benchmarked model, and a faulty copy of it."""
    faulty = save_model(tmp_path_factory.mktemp("faulty"), "faulty", GRAPHS["affine"].replace("{2}", "{2.1}"))
    with running_server(affine.path, faulty, "--token", "opensesame") as running:
        yield running


@pytest.fixture(scope="module")
def result(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("result")
    url = f"http://{server.http}/v2/models"
    sides = ("onnxruntime:cpu", f"{url}/affine", f"{url}/faulty", "onnxruntime:migraphx")
    done = clinfer_command(
        *("bench", save_model(folder, NAME, GRAPHS["affine"]), "--device=cpu", "--token=opensesame"),
        *(f"--against={side}" for side in sides),
        *("--rate=200", "--seconds=0.5", "--rounds=2", "--slo-ms=10000"),
        *("--price-per-hour=2", "--price-per-hour=onnxruntime:cpu=0.5"),
        *("--monthly-requests=1e9", "--monthly-revenue=50000"),
        *("--json", "--output", folder / "record.json", "--html", folder / "page.html"),
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), folder


def test_every_side_is_measured_or_says_why_not(result):
    record, folder = result
    ours, peer, served, faulty, absent = record["sides"]
    assert read_record(folder / "record.json") == record
    for side in (ours, peer, served):
        assert side["status"] == "ok"
        assert (side["load"]["requests"], side["load"]["errors"]) == (100, 0)
        assert 0 < side["load"]["p50"]["ms"] <= side["load"]["p95"]["ms"] <= side["load"]["p99"]["ms"]
        assert 0 < side["slo_rate"] <= side["capacity"]
    assert (faulty["status"], faulty["cost"], faulty["load"]) == ("wrong", None, None)
    assert "Output 'y' is off" in faulty["reason"]
    assert absent["status"] == "missing" and "migraphx" in absent["reason"]


def test_the_record_is_priced_and_explained(result):
    record, _ = result
    ours, peer = record["sides"][:2]
    assert ours["cost"]["per_request_at_capacity"] == pytest.approx(2 / 3600 / ours["capacity"])
    assert peer["cost"]["price_per_hour"] == 0.5
    assert ours["device"]["driver"] and len(record["model"]["sha256"]) == 64
    assert all(0 < kernel["occupancy"] <= 1 for kernel in ours["causes"]["kernels"])
    assert ours["causes"]["kernels"] and ours["usage"]["cpu_ms_per_request"] > 0
    assert record["criteria"][0]["result"] == record["criteria"][4]["result"] == "not established"
    capacity = record["ratios"][0]["capacity"]
    assert capacity["low"] <= capacity["ratio"] == ours["capacity"] / peer["capacity"] <= capacity["high"]


@pytest.mark.parametrize(
    ("change", "met", "headline"),
    [
        ({}, "11111", "clinfer is faster"),
        ({"theirs": (2000, 2020, 1980)}, "11111", "clinfer is slower"),
        ({"seconds": 6}, "?111?", "clinfer is faster"),
        ({"seconds": 6, "busy": 1.0}, "?????", "Which is faster is not established"),
        ({"busy": 0.5}, "1????", "Which is faster is not established"),
        ({"theirs": (1010, 980, 1000)}, "1111?", "Which is faster is not established"),
        ({"theirs": (400, 900, 650)}, "11?1?", "Which is faster is not established"),
        ({"theirs": (100, 101, 99)}, "?111?", "clinfer is faster"),  # less than the load
    ],
)
def test_a_verdict_that_the_data_cannot_carry_is_not_established(result, change, met, headline):
    given = {"seconds": 60, "busy": 0.0, "theirs": (500, 505, 495)} | change
    record = copy.deepcopy(result[0])
    record["workload"]["seconds"], record["machine"]["background_load"] = given["seconds"], given["busy"]
    sides = record["sides"] = record["sides"][:2]
    for side, rates in zip(sides, [(1000, 1010, 990), given["theirs"]], strict=True):
        capacity = sum(rates) / 3
        side.update(capacity=capacity, capacity_by_round=rates, slo_rate=None)
        side["cost"] = request_costs(2, 200, 200, capacity, None)
    record["line_item"] = line_item(sides, 1e9, 50_000)
    record["ratios"] = compare_sides(sides, record["line_item"], noisy=bool(describe_noise(record)))
    record["criteria"] = judge(record)
    assert [entry["result"] for entry in record["criteria"]] == [
        {"1": "met", "?": "not established"}[mark] for mark in met
    ]
    verdict = next(record_blocks(record))
    assert verdict.title == headline and "95% interval" in verdict.text


def test_a_browser_shows_the_charts_and_the_models_name_as_text(result, tmp_path):
    source = (result[1] / "page.html").read_text()
    assert sideways_overflow(source, tmp_path) == []
    page = Parsed(shown_by_browser(source, tmp_path))
    assert f"Benchmark of {NAME}" in page.texts and "b" not in page.tags
    assert {"p95, ms", "GFLOP/s", "at capacity"} <= set(page.texts)


def test_compare_points_out_records_that_are_not_comparable(result, tmp_path):
    records = {name: copy.deepcopy(result[0]) for name in ("here", "there", "model", "load")}
    records["there"]["machine"]["host"] = "another"
    records["model"]["model"]["sha256"] = "0" * 64
    records["load"]["workload"]["sha256"] = "0" * 64
    for name, record in records.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(record))
    paths = [tmp_path / f"{name}.json" for name in records]
    assert compare(paths[:2])["comparable"]
    done = clinfer_command("compare", *paths, "--html", tmp_path / "page.html")
    assert "would overwrite" in clinfer_command("compare", *paths, "--html", result[1] / "page.html").stderr
    for shown in (done.stdout, (tmp_path / "page.html").read_text()):
        assert "model is not comparable" in shown and "load is not comparable" in shown
        assert "there: onnxruntime:cpu" in shown and "there is not comparable" not in shown


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "of version 2"),
        ({"format": "other"}, "not a benchmark record"),
        ({"sides": [{"name": "x"}]}, r"sides\[0\].backend is missing"),
        ({"slo_ms": "fast"}, "slo_ms is missing or malformed"),
    ],
)
def test_a_foreign_or_damaged_record_is_refused(result, tmp_path, change, message):
    (tmp_path / "record.json").write_text(json.dumps(result[0] | change))
    with pytest.raises(ClinferError, match=message):
        read_record(tmp_path / "record.json")


def test_a_server_frozen_mid_run_shows_in_p95(affine, server):
    """With one connection only one request stalls. The others that fell due must count as late too."""
    runner = Runner(parse_configuration(f"http://{server.http}", "opensesame"), affine, {})
    sample, sent = make_workload(affine).samples[0], itertools.count()
    thaw = threading.Timer(1.5, server.process.send_signal, [signal.SIGCONT])

    def send(_number):
        if next(sent) == 20:
            server.process.send_signal(signal.SIGSTOP)
            os.waitpid(server.process.pid, os.WUNTRACED)
            thaw.start()
        runner.run(sample)

    load = summarise(run_load(send, Schedule(2, np.zeros(1, int), np.arange(0, 2, 0.005)), lanes=1))
    assert load["requests"] == 400
    assert load["p95"]["ms"] > 1200  # 40 fell due in the first 0.2 s of the freeze


def test_a_token_that_a_server_repeats_stays_out_of_the_record(affine):
    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(401)
            self.end_headers()
            self.wfile.write(f"Unknown: {self.headers['Authorization']}".encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as refusing:
        threading.Thread(target=refusing.serve_forever, daemon=True).start()
        runner = Runner(parse_configuration(f"http://127.0.0.1:{refusing.server_port}", "secret"), affine, {})
        with pytest.raises(RequestFailed, match=r"401: Unknown: Bearer \*\*\*$"):
            runner.run(make_workload(affine).samples[0])
        refusing.shutdown()


def test_decoding_feeds_back_the_chosen_token_and_the_cache(tmp_path):
    from onnx.reference import ReferenceEvaluator

    model = read_model(save_model(tmp_path, "decoder", DECODER))
    evaluator, caches = ReferenceEvaluator(str(model.path)), []

    def step(inputs, carried):
        logits, cache = evaluator.run(None, inputs)
        caches.append(cache)
        return {"logits": logits, **dict.fromkeys(carried, cache)}

    steps = DecodingLoop(model.inputs, model.outputs).run(step, np.array([[2, 3]]), lambda x: x.argmax(-1))
    assert [next(steps)[1].item() for _ in range(4)] == [1, 1, 2, 2]
    next(steps)
    assert caches[-1].tolist() == [[2, 3, 1, 1, 2, 2]]


def test_onnx_runtime_takes_a_shape_whose_open_sizes_share_a_name(tmp_path):
    onnx.save(parse_model("float[size, size] x", "y = Neg(x)"), tmp_path / "paddle.onnx")
    side = OnnxRuntime(
        parse_configuration("onnxruntime:cpu"), read_model(tmp_path / "paddle.onnx"), {"x": (1, 2)}
    )
    assert side.run({"x": np.ones((1, 2), np.float32)})["y"].tolist() == [[-1, -1]]


def test_a_generative_model_is_priced_by_the_token(tmp_path):
    model = read_model(save_model(tmp_path, "decoder", DECODER))
    workload = make_workload(model, seconds=0.2, shapes={"input_ids": (2, 3)}, tokens=5)
    options = BenchOptions(
        device="cpu", against=["onnxruntime:cpu"], prices={None: 1.0}, rounds=1, causes=False
    )
    record = bench(model, workload, options)
    for side in record["sides"]:
        assert side["cost"]["per_token_at_load"] == pytest.approx(side["cost"]["per_request_at_load"] / 10)
    assert [entry["result"] for entry in record["criteria"]] == ["not met"] * 2 + ["not established"] + [
        "not met"
    ] * 2
    assert record["ratios"][0]["capacity"]["low"] is None


@pytest.mark.slow
def test_openvino_and_pytorch_are_sides_and_a_crash_spares_the_others(affine, tmp_path):
    from importlib.util import find_spec

    if not (find_spec("torch") and find_spec("openvino")):
        pytest.skip("needs PyTorch and OpenVINO")
    (tmp_path / "net.py").write_text(
        "import os, torch\n"
        "class Net(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        return 2 * x + 1, -x\n"
        "def crash():\n"
        "    os._exit(3)\n"
    )
    against = ["openvino", f"torch:{tmp_path}/net.py:Net@cpu@fp16", f"torch:{tmp_path}/net.py:crash@cpu"]
    workload = make_workload(affine, concurrency=2, seconds=0.3)
    sides = bench(affine, workload, BenchOptions(device="cpu", against=against, causes=False))["sides"]
    assert [side["status"] for side in sides] == ["ok", "ok", "ok", "failed"]
    assert "crashed" in sides[3]["reason"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"against": ["caffe"]}, "is none of"),
        ({"against": ["openvino@int"]}, "can end only in"),
        ({"against": ["http://user:word@127.0.0.1"]}, "Give a token with --token"),
        ({"prices": {"other": 1.0}}, "names 'other'"),
        ({"against": ["http://127.0.0.1"], "token": "secret\r"}, "^The token holds a line break"),
        ({"prices": {None: -1.0}}, "above 0"),
        ({"prices": {"clinfer": float("nan")}}, "above 0"),
    ],
)
def test_mistaken_options_are_refused_before_anything_runs(arguments, message):
    with pytest.raises(ClinferError, match=message):
        BenchOptions(**arguments)
