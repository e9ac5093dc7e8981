"""What users may rely on. A release can add to these lists, and can't take from them."""

import dataclasses
import importlib
import inspect

import onnx.backend.base
import pyopencl as cl
import pytest
import typer

import clinfer
from clinfer.cli.main import build_app
from clinfer.device.discovery import Device
from clinfer.device.records import RECORDS
from clinfer.engine.session import Stats

NAMES = {
    "clinfer": "ClinferError ClinferWarning Device DeviceArray InferenceSession "
    "compile_bundle devices from_torch register_kernel",
    "clinfer.generation": "Decoder Sampling TextModel",
    "clinfer.serving": "ServeOptions ray_application serve serve_on_ray",
    "clinfer.vision": "AdaptiveSession Classes Convolution Detect Detections Frame Gaussian Mask OpenCLStep "
    "Pipeline Preprocess Result Segment Sobel TopK from_iterable open_source",
    "clinfer.assess.advice": "Advice Assumptions Settings Target "
    "advise advise_files read_settings write_template",
    "clinfer.assess.bench": "BenchOptions bench make_workload read_model",
    "clinfer.assess.doctor": "Ceilings DeviceReport Diagnosis Finding ceilings_of diagnose",
    "clinfer.assess.profile": "Profile profile_file profile_process profile_program profiling",
    "clinfer.assess.scan": "Finding Scan scan",
    "clinfer.assess.selftest": "SelfTest selftest",
}
COMMANDS = typer.main.get_command(build_app()).commands


def members(owner):
    return {name for name in dir(owner) if not name.startswith("_")}


@pytest.mark.parametrize("name", NAMES)
def test_a_module_exports_these(name):
    module = importlib.import_module(name)
    assert set(module.__all__) == set(NAMES[name].split())
    assert all(callable(getattr(module, exported)) for exported in module.__all__)


def test_a_session_has_these_members_and_options():
    assert members(clinfer.InferenceSession) == {
        *("run", "run_on_device", "to_device", "synchronize", "warm_up"),
        *("get_inputs", "get_outputs", "get_overridable_initializers", "get_modelmeta"),
        *("device", "stats"),
    }
    model, *options = inspect.signature(clinfer.InferenceSession).parameters.values()
    assert model.name == "model" and all(option.kind is option.KEYWORD_ONLY for option in options)
    assert {option.name: option.default for option in options} == {
        "device": "auto",
        "precision": None,
        "fallback": "warn",
        "shapes": None,
        "memory_limit": None,
        "wait": "spin",
        "threads": None,
    }


def test_records_have_these_fields():
    assert {field.name for field in dataclasses.fields(Stats)} == {
        *("kernels_built", "launches", "bytes_to_device", "bytes_from_device"),
        *("device_bytes", "fallback_nodes"),
    }
    shown = [field.name for field in dataclasses.fields(clinfer.Device) if field.repr]
    assert shown == ["name", "kind", "platform", "driver"]
    assert members(clinfer.DeviceArray) == {"shape", "dtype", "nbytes", "numpy", "to_pyopencl"}


def test_a_device_can_be_made_from_a_queue(cpu_device):
    context = cl.Context([cpu_device.handle])
    device = Device.from_queue(cl.CommandQueue(context))
    assert Device is clinfer.Device and device.name == cpu_device.name


@pytest.mark.parametrize(
    "name", ["generic-gpu", "mali-g610", "adreno-6xx", "powervr", "intel-gen9", "amd-rdna"]
)
def test_a_device_can_be_restricted_to_these_records(cpu_device, name):
    restricted = cpu_device.restricted(RECORDS[name]).capabilities
    assert restricted.family == "gpu" and restricted.max_work_group <= RECORDS[name].max_work_group


def test_the_backend_module_has_the_members_of_an_onnx_backend():
    assert issubclass(clinfer.backend.Backend, onnx.backend.base.Backend)
    assert members(onnx.backend.base.Backend) <= members(clinfer.backend)


def test_the_commands_are_these_and_each_takes_json():
    assert set(COMMANDS) == {
        *("devices", "run", "inspect", "verify", "tune", "compile", "selftest", "doctor", "cache"),
        *("generate", "stream", "serve", "bench", "compare", "profile", "scan", "advise"),
    }
    assert all(any("--json" in item.opts for item in command.params) for command in COMMANDS.values())
