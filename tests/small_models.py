"""Small models in ONNX's text form, and ways to plan and judge them."""

from dataclasses import replace

import numpy as np
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import clinfer
from clinfer.assess.selftest.cases import make_feeds, parse_model
from clinfer.compiler.describe import describe
from clinfer.compiler.graph import load_model
from clinfer.compiler.pipeline import compile_model
from clinfer.compiler.planner import Options
from clinfer.device.records import RECORDS
from clinfer.models.sources import resolve_source
from clinfer.runtime.formulas import evaluate_steps, steps_of
from clinfer.runtime.signature import general

GPU = RECORDS["generic-gpu"]
CPU = replace(GPU, family="cpu", compute_units=4, vector_width=16, vector_registers=32)
NVIDIA = replace(
    GPU,
    compute_units=132,
    local_memory=227 << 10,
    ptx=True,
    tensor_cores=True,
    warpgroup_mma=True,
    tensor_maps=True,
)


def dense():
    return parse_model("float[n, 8] x, float[8, 4] Weights", "a = MatMul(x, Weights) y = Relu(a)")


def lookup():
    return parse_model("int64[n] ids, float[7, 4] Table", "y = Gather(Table, ids)")


def plan(model, capabilities, *, precision="fp32"):
    """Nothing is built, so any device's record will do."""
    source = resolve_source(model)
    loaded = load_model(source)
    signature = general(describe(source, loaded).inputs)
    return compile_model(loaded, signature, Options(capabilities, precision), fallback=False)


def sizes_of(compiled, *shapes):
    """The value of each slot for inputs of these shapes. A model of fixed sizes needs none."""
    whole = compiled.plan
    values = [0] * len(whole.formulas)
    for array, shape in zip(whole.inputs, shapes, strict=False):
        for slot, size in zip(array.shape, shape, strict=True):
            values[slot] = size
    evaluate_steps(steps_of(whole.formulas, 0, len(values)), values)
    return values


def launches_of(compiled, *shapes):
    """Those that serve inputs of these shapes."""
    (segment,), values = compiled.plan.segments, sizes_of(compiled, *shapes)
    return [launch for launch in segment.launches if values[launch.work_items]]


def reference(model, feeds):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, feeds)


def assert_close(outputs, expected, tolerance=2e-5):
    """The tolerance is a share of each output's largest value."""
    for output, wanted in zip(outputs, expected, strict=True):
        assert (output.shape, output.dtype) == (wanted.shape, wanted.dtype)
        assert np.isfinite(wanted).all()
        np.testing.assert_allclose(output, wanted, rtol=0, atol=tolerance * np.abs(wanted).max(initial=0))


def check(model, device, *, feeds=None, tolerance=2e-5, **options):
    """Run a model once and compare it with numpy. Returns the session."""
    feeds = feeds or make_feeds(model, {})
    session = clinfer.InferenceSession(model, device=device, fallback="error", **options)
    assert_close(session.run(None, feeds), reference(model, feeds), tolerance)
    return session


def with_constants(inputs, nodes, **constants):
    model = parse_model(inputs, nodes)
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()
    )
    return model


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)
