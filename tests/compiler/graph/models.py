"""Small models for the loader's tests."""

import numpy as np
import onnx
from onnx import numpy_helper

from clinfer.compiler.graph import load_model
from clinfer.models.sources import resolve_source


def parse(text, opsets='"": 18, "local": 1', **weights):
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]> {text}")
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def load(model):
    return load_model(resolve_source(model))


def operators(graph):
    return [node.op_type for node in graph.nodes]


def dense_layer(seed=0):
    weights = np.random.default_rng(seed).standard_normal((64, 64), np.float32)
    return parse("g (float[n,64] x) => (float[n,64] y) { y = MatMul(x, w) }", w=weights), weights


def save_external(model, path, location="weights.bin"):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, save_as_external_data=True, location=location, size_threshold=0)
    return path


def point_weights_at(path, location):
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())
