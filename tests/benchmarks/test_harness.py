import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.catalog import Case
from benchmarks.contenders import Contender, Measurement, Settings
from benchmarks.harness import MAX_ERROR, MIN_COSINE, Harness, check, compare
from benchmarks.suites import SUITES, Choice
from benchmarks.tables import judge, render


def flat(array):
    return [(array.shape, array.ravel())]


@pytest.mark.parametrize(
    "spoil", [lambda array: array.T, lambda array: array * np.nan, np.zeros_like, lambda array: array[::-1]]
)
def test_a_wrong_output_fails_both_checks(spoil):
    expected = np.arange(6.0).reshape(2, 3)
    assert compare(flat(expected), flat(expected)) == (0, 1)
    error, cosine = compare(flat(spoil(expected)), flat(expected))
    assert error > MAX_ERROR and cosine < MIN_COSINE


def at_cosine(cosine):
    return flat(np.array([cosine, np.sqrt(1 - cosine**2)]))


@pytest.mark.parametrize(
    ("model", "ours", "references", "correct"),
    [
        ("resnet50-qdq", 0.9988, [0.999, 1], True),
        ("resnet50-qdq", 0.9984, [0.999, 1], False),
        ("minilm-int8", 0.979, [0.98, 1, 0.99], True),
        ("minilm-int8", 0.989, [0.98, 1, 0.99], True),
        ("minilm-int8", 0.977, [0.98, 1, 0.99], False),
        ("smollm2-q4", 0.996, [1], True),
        ("smollm2-q4", 0.994, [1], False),
        ("bert-q4", 0.996, [1], False),
    ],
)
def test_a_quantised_output_is_judged_by_its_scheme_and_its_length(model, ours, references, correct):
    ((shape, values),), result = at_cosine(ours), Measurement()
    for scale, verdict in [(1, correct), (1.05, False)]:
        check(
            Contender("clinfer", Case(model)), result, [(shape, scale * values)], *map(at_cosine, references)
        )
        assert result.correct is verdict


@pytest.mark.parametrize(
    ("ours", "peer", "verdicts"),
    [
        (Measurement(ms=0.5, correct=True), 1, [True, True]),
        (Measurement(ms=1.5, correct=True), 1, [True, False]),  # the other row lifts the mean
        (Measurement(ms=0.5, correct=False), 1, [False, False]),
        (Measurement(ms=0.5), 1, [False, False]),
        (Measurement(ms=0.5, correct=True), None, [None, None]),
    ],
)
def test_a_target_is_met_only_by_complete_and_right_rows(ours, peer, verdicts):
    table = SUITES["cpu"](Choice(models=["bert", "vit"]))
    measured = {
        "bert ×1": {"clinfer": ours, "onnxruntime": Measurement(ms=peer)},
        "vit ×1": {"clinfer": Measurement(ms=0.5, correct=True), "onnxruntime": Measurement(ms=1)},
    }
    assert [verdict.met for verdict in judge(table, measured)] == [*verdicts, None, None]  # no OpenVINO


@pytest.mark.parametrize("suite", SUITES)
def test_every_table_prints_when_everything_failed(suite):
    table = SUITES[suite](Choice())
    measured = {
        row.label: {name: Measurement(failure="crashed") for name in row.contenders} for row in table.rows
    }
    assert len(measured) == len(table.rows)
    assert "failed: crashed" in render(table, measured)
    assert [verdict.met for verdict in judge(table, measured)] == [None] * len(table.targets)


def test_one_failing_contender_does_not_lose_the_other(tmp_path):
    harness = Harness(Settings(tmp_path, tmp_path, device="abacus"), jobs=2, timeout=300)
    contenders = {engine: Contender(engine, Case("one-node")) for engine in ("clinfer", "onnxruntime")}
    try:
        harness.prepare(contenders.values())
        results = harness.measure(contenders, rounds=1, seconds=0.01)
    finally:
        harness.close()
    assert "abacus" in results["clinfer"].failure and results["clinfer"].ms is None
    assert results["onnxruntime"].correct and results["onnxruntime"].calls >= 3


def test_a_suite_runs_from_the_command_line(tmp_path, cpu_device):
    options = ["--device", "cpu", "--peers", "none", "--rounds", "1", "--seconds", "0.01"]
    printed = subprocess.check_output(
        [
            sys.executable,
            "-m",
            "benchmarks",
            "call",
            "--models",
            "one-node",
            *options,
            "--json",
            tmp_path / "call.json",
        ],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"CLINFER_BENCHMARK_MODELS": str(tmp_path)},
        text=True,
    )
    assert cpu_device.driver in printed and "Target: clinfer µs" in printed
    (row,) = json.loads((tmp_path / "call.json").read_text())["suites"]["call"]["rows"].values()
    assert list(row["contenders"]) == ["clinfer"] and row["contenders"]["clinfer"]["correct"]
