"""Files that 5ea3b9e wrote open whole. Never write them again with later code.

Only the names of the machine and its folders were replaced, in the profile and the record. The tuning
results are that release's second choices, so that a plan shows whether it followed them. The verdicts and the
doctor's figures are made up, and the record's timings mean nothing. The fleet is that release's template,
with its target filled in.
"""

import json
import shutil
import zipfile
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import clinfer
from clinfer.assess.advice import advise_files, read_settings
from clinfer.assess.bench import read_model
from clinfer.assess.bench.compare import compare
from clinfer.assess.bench.record import read_record
from clinfer.assess.bench.trace import read_trace
from clinfer.assess.bench.workload import load_workload
from clinfer.assess.doctor.speed import read_history
from clinfer.compiler.tuning import results
from clinfer.device import cache
from clinfer.device.discovery import COMPILER_VARIABLES
from clinfer.engine.plans import Plans, Recipe
from clinfer.models.sources import resolve_source
from clinfer.runtime.precautions import NONE
from clinfer.runtime.signature import general
from clinfer.serving.recording import Recorder
from clinfer.tools.feeds import read_inputs
from tests.cli.program import clinfer as command
from tests.small_models import CPU, GPU, NVIDIA, launches_of
from tests.stored.made_up import example_gpu, tuned_model
from tests.vision.models import colour_classifier

X, Y = np.float32([[1, 2, 3], [3, 2, -1]]), np.float32([[14, 2], [4, 0]])


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    """A copy, as the current folder."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("5ea3b9e"), tmp_path / "stored"))


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CLINFER_CACHE_DIR", str(tmp_path / "empty"))
    for name in COMPILER_VARIABLES:  # they are part of a device's identity
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def stored_cache(empty_cache, monkeypatch):
    monkeypatch.setenv("CLINFER_CACHE_DIR", str(Path("cache").absolute()))


def document(name):
    return json.loads(Path(name).read_text())


def choices_on(device, precision="fp32"):
    plans = Plans(resolve_source(tuned_model()), device, Recipe(precision, fallback=False))
    return {launch.choice for launch in launches_of(plans.get(general(plans.description.inputs), NONE))}


def test_a_bundle_is_built_again_with_its_weights_shapes_and_metadata(cpu_device):
    with pytest.warns(clinfer.ClinferWarning, match="another build of clinfer"):
        session = clinfer.InferenceSession("tiny.clinfer", device=cpu_device)
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], Y)
    assert session.get_inputs()[0].shape == [2, 3]
    assert session.get_modelmeta().custom_metadata_map == {"purpose": "example"}


def test_a_bundle_can_be_compiled_into_a_new_one_in_place_of_an_old_one(cpu_device):
    shutil.copy("tiny.clinfer", "new.clinfer")
    with pytest.warns(clinfer.ClinferWarning, match="another build of clinfer"):
        clinfer.compile_bundle("tiny.clinfer", "new.clinfer", device=cpu_device)
    session = clinfer.InferenceSession("new.clinfer", device=cpu_device)
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], Y)


@pytest.mark.parametrize(
    ("family", "record", "precision"),
    [("cpu", CPU, "fp32"), ("gpu", GPU, "fp32"), ("nvidia", NVIDIA, "fp16")],
)
def test_imported_tuning_results_decide_the_plan(empty_cache, family, record, precision):
    stored = document(f"tuning-{family}.json")
    device = replace(example_gpu(), identity=stored["identity"], capabilities=record)
    winners = {choice for entries in stored["results"].values() for choice in entries.values()}
    assert choices_on(device, precision) != winners
    assert results.import_results(Path(f"tuning-{family}.json")) == len(winners)
    assert choices_on(device, precision) == winners


def test_the_cache_keeps_its_tuning_results_and_the_doctors_figures(stored_cache):
    cache.clear()
    assert results.load(example_gpu()) == document("tuning-gpu.json")["results"]
    figures = asdict(read_history(example_gpu())["1.0"])
    assert [*figures.values()] == [1000, None, None, 200, 10, 12, 20, 24, 5, 15, 300]


def test_the_self_tests_verdicts_still_keep_a_variant_out_of_plans(stored_cache):
    cache.clear(tuning=True)
    device = example_gpu()
    assert device.capabilities.avoided_variants == ("gpu-attention", "gpu-chain")
    assert "gpu-attention" not in "".join(choices_on(device))
    assert "gpu-attention" in "".join(choices_on(replace(device, capabilities=GPU)))


@pytest.mark.parametrize(("name", "input_name"), [("outputs.npy", ""), ("outputs.npz", "y")])
def test_a_runs_outputs_serve_as_inputs(name, input_name):
    (given,) = read_inputs([name])
    assert given.name == input_name
    np.testing.assert_array_equal(given.array, Y, strict=True)


def test_a_recorded_trace_is_read_and_added_to():
    recorder = Recorder("trace.jsonl")
    recorder.write("tiny", {"x": np.zeros((5, 3))}, 101.0)
    recorder.close()
    found = [(arrival.seconds, *arrival.shapes["x"]) for arrival in read_trace("trace.jsonl", "tiny")]
    assert found == [(0, 1, 3), (0.25, 4, 3), (0.75, 2, 3), (1, 5, 3)]


def test_a_workload_is_the_one_that_its_record_names():
    with zipfile.ZipFile("tiny.clinfer") as bundle:
        Path("tiny.onnx").write_bytes(bundle.read("model.onnx"))
        Path("tiny.data").write_bytes(bundle.read("weights/tiny.data"))
    model, record = read_model("tiny.onnx"), document("record.json")
    workload = load_workload("workload.npz", model)
    assert workload.digest() == record["workload"]["sha256"]
    assert workload.arrivals.tolist() == [0, 0.25, 0.75]
    assert [workload.samples[number]["x"].shape for number in workload.order] == [(1, 3), (4, 3), (2, 3)]
    assert (model.sha256, model.weights_hash) == (record["model"]["sha256"], record["model"]["weights_hash"])


def test_a_benchmark_record_is_read_whole_and_compared():
    assert read_record("record.json") == document("record.json")
    assert compare(["record.json", shutil.copy("record.json", "other.json")])["comparable"]
    command("compare", "record.json", "other.json", "--html", "both.html")
    assert "onnxruntime" in Path("both.html").read_text()


def test_a_fleet_file_gives_its_settings():
    settings = read_settings("fleet.toml")
    assert (settings.horizon_months, settings.hourly_rate, settings.second_vendor_chance) == (24, 100, 0.1)
    (target,) = settings.targets
    assert (target.name, target.vendor, target.device) == ("office", "nvidia", "L4")
    assert target.price_per_hour == 0.8


def test_a_profile_and_a_scan_lead_to_the_advice_that_the_release_gave():
    advice = advise_files(["profile.json", "scan.json", "fleet.toml", "record.json"])
    assert (advice.verdict, advice.targets) == ("cuda", ("office",))
    assert asdict(advice.shares) == document("profile.json")["shares"]
    without_scan = advise_files(["profile.json", "fleet.toml", "record.json"])
    hours, without = (
        {route.name: route.port_hours.value for route in each.routes} for each in (advice, without_scan)
    )
    assert hours["opencl"] == without["opencl"] + read_settings("fleet.toml").assumptions.tie_hours


def test_stream_knows_its_own_log_and_writes_the_same_fields():
    from PIL import Image

    def lines():
        return [json.loads(line) for line in Path("decisions.jsonl").read_text().splitlines()]

    def decided(line):
        return line["version"], line["source"], line["frame"], line["origin"], line["classes"][0]["label"]

    onnx.save(colour_classifier(), "colours.onnx")
    Path("photos").mkdir()
    for colour in "red", "blue":
        Image.new("RGB", (16, 16), colour).save(f"photos/{colour}.png")
    before = lines()
    command("stream", "colours.onnx", "photos", "--preset", "0-1", "-o", "decisions.jsonl")
    for old, new in zip(before, lines(), strict=True):
        assert new != old and decided(new) == decided(old) and old.keys() <= new.keys()
