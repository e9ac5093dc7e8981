"""ONNX's own node tests through `clinfer.backend`, and through ONNX Runtime in the same run.

python -m benchmarks.conformance [--device D] [--record NAME] [--match REGEX] [--sample N] [--jobs N]
[--form open|stored] [--check]
"""

import argparse
import copy
import json
import multiprocessing
import random
import re
import sys
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx

import clinfer
from clinfer import backend
from clinfer.errors import UnsupportedError

KNOWN = Path(__file__).with_name("conformance_known.txt")

# Tests whose expected outputs no engine can be held to, and why. They still run, and never count as passed
# unless they pass.
DISPUTED = {
    r"test_(bernoulli|training_dropout(?!_zero_ratio))": "the expected values come from numpy's generator",
    r"test_logsoftmax_small_log_probability.*_expanded": "ONNX's own evaluator fails it",
    r"test_dft_inverse(_opset19)?$": "expects another FFT's rounding noise (1.9e-7) where the answer is 0",
}


def disputed(name: str) -> str | None:
    return next((reason for pattern, reason in DISPUTED.items() if re.match(pattern, name)), None)


@cache
def node_tests() -> list:
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind="node")


def as_numpy(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def assert_same(actual, expected, rtol: float, atol: float) -> None:
    """As ONNX's runner compares, but integers must be equal."""
    if expected is None or isinstance(expected, list):
        assert type(actual) is type(expected) and len(actual or ()) == len(expected or ()), "another sequence"
        for pair in zip(actual or (), expected or (), strict=True):
            assert_same(*pair, rtol, atol)
        return
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape, f"shape {actual.shape}, not {expected.shape}"
    if expected.dtype.kind in "OUS":
        np.testing.assert_array_equal(actual.astype(str), expected.astype(str))
        return
    assert actual.dtype == expected.dtype, f"type {actual.dtype}, not {expected.dtype}"
    if expected.dtype.kind in "iub":
        np.testing.assert_array_equal(actual, expected)
        return
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    rtol = max(rtol, 2**-6) if expected.dtype.name == "bfloat16" else rtol
    np.testing.assert_allclose(actual.astype(wide), expected.astype(wide), rtol=rtol, atol=atol)


def check(test, run) -> None:
    """`run` takes the inputs in order."""
    for inputs, outputs in test.data_sets:
        for actual, expected in zip(run([as_numpy(item) for item in inputs]), outputs, strict=True):
            assert_same(actual, as_numpy(expected), test.rtol, test.atol)


def in_form(test, form: str):
    """As exporters write models: "open" leaves all sizes open, and "stored" also has weights."""
    if form == "given":
        return test
    changed = copy.deepcopy(test)
    graph, (inputs, outputs) = changed.model.graph, changed.data_sets[0]
    if form == "stored":
        kept = [place for place, item in enumerate(graph.input) if not place or not _is_tensor(item)]
        for place in sorted(set(range(len(inputs))) - set(kept), reverse=True):
            name = graph.input.pop(place).name
            graph.initializer.append(onnx.numpy_helper.from_array(as_numpy(inputs[place]), name))
        changed.data_sets = [([inputs[place] for place in kept], outputs)]
    open_all_sizes(graph)
    return changed


def open_all_sizes(graph: onnx.GraphProto) -> None:
    del graph.value_info[:]
    for item in filter(_is_tensor, (*graph.input, *graph.output)):
        for axis, size in enumerate(item.type.tensor_type.shape.dim):
            size.dim_param = f"{item.name}_{axis}"


def _is_tensor(item: onnx.ValueInfoProto) -> bool:
    return item.type.HasField("tensor_type")


def on_clinfer(test, device) -> tuple[str, str]:
    """One of device, fallback, refused, wrong and crashed, with what was said."""
    try:
        try:
            check(test, backend.prepare(test.model, device, fallback="error").run)
            return "device", ""
        except UnsupportedError as refusal:
            check(test, backend.prepare(test.model, device, fallback="allow").run)
            return "fallback", str(refusal)
    except Exception as error:
        outcome = "refused" if isinstance(error, clinfer.ClinferError) else "crashed"
        said = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
        return "wrong" if isinstance(error, AssertionError) and "assert_same" in _frames(
            error
        ) else outcome, said


def _frames(error: Exception) -> list[str]:
    return [frame.name for frame in traceback.extract_tb(error.__traceback__)]


def passes_on_onnx_runtime(test) -> bool:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        session = onnxruntime.InferenceSession(
            test.model.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        names = [item.name for item in test.model.graph.input]
        check(test, lambda inputs: session.run(None, dict(zip(names, inputs, strict=True))))
    except Exception:
        return False
    return True


@cache
def open_device(spec: str, record: str | None):
    from clinfer.device.discovery import select_device
    from clinfer.device.records import RECORDS

    device = select_device(spec)
    return device.restricted(RECORDS[record]) if record else device


def _row(spec: str, record: str | None, form: str, with_peer: bool, test) -> dict:
    outcome, said = on_clinfer(in_form(test, form), open_device(spec, record))
    if outcome == "wrong" and disputed(test.name):
        outcome, said = "disputed", disputed(test.name)
    row = {"name": test.name, "outcome": outcome, "said": said}
    return row | {"onnxruntime": passes_on_onnx_runtime(test)} if with_peer else row


def known_outcomes() -> dict[str, str]:
    return dict(line.split() for line in KNOWN.read_text().splitlines() if not line.startswith("#"))


def surprises(rows: list[dict]) -> list[str]:
    """A test that does better than listed is one too, so that the list holds it to that from then on."""
    known = known_outcomes()
    return [
        f"{row['name']}: {row['outcome']}, where {KNOWN.name} expects {expected}. {row['said']}"
        for row in rows
        if row["outcome"] != (expected := known.get(row["name"], "device"))
    ]


def _summary(rows: list[dict], device) -> str:
    import onnxruntime

    counts = Counter(row["outcome"] for row in rows)
    figures = {
        "clinfer, wholly on the device": counts["device"],
        "clinfer, with fallback": counts["device"] + counts["fallback"],
        **{f"clinfer, {outcome}": counts[outcome] for outcome in ("disputed", "refused", "wrong", "crashed")},
    }
    if "onnxruntime" in rows[0]:
        figures[f"ONNX Runtime {onnxruntime.__version__}"] = sum(row["onnxruntime"] for row in rows)
    lines = [f"{len(rows)} node tests of onnx {onnx.__version__} on {device.name} ({device.platform})", ""]
    lines += ["| | tests | share |", "|---|--:|--:|"]
    return "\n".join(
        lines + [f"| {name} | {count} | {count / len(rows):.1%} |" for name, count in figures.items()]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--record", help="open the device under this capability record, such as generic-gpu")
    parser.add_argument("--match", default="", help="only tests whose names have this pattern")
    parser.add_argument("--sample", type=int, help="only so many, drawn at random")
    parser.add_argument("--seed", type=int, default=0, help="of the sample")
    parser.add_argument("--form", choices=("given", "open", "stored"), default="given", help=in_form.__doc__)
    parser.add_argument("--check", action="store_true", help=f"compare with {KNOWN.name}, not ONNX Runtime")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--json", type=argparse.FileType("w"), help="write a line for each test here")
    asked = parser.parse_args()
    tests = [test for test in node_tests() if re.search(asked.match, test.name)]
    if not tests:
        parser.error("no test matches")
    if asked.sample:
        tests = random.Random(asked.seed).sample(tests, min(asked.sample, len(tests)))
    rows = []
    with ProcessPoolExecutor(asked.jobs, multiprocessing.get_context("spawn")) as pool:
        for row in pool.map(partial(_row, asked.device, asked.record, asked.form, not asked.check), tests):
            rows.append(row)
            if asked.json:
                print(json.dumps(row), file=asked.json, flush=True)
            if row["outcome"] in ("refused", "wrong", "crashed"):
                print(row["outcome"], row["name"], row["said"], file=sys.stderr, flush=True)
    print(_summary(rows, open_device(asked.device, asked.record)))
    if asked.check:
        sys.exit("\n".join(surprises(rows)) or 0)
    sys.exit(any(row["outcome"] in ("wrong", "crashed") for row in rows))


if __name__ == "__main__":
    main()
