"""The made-up device and the model that the stored tuning results and cache entries are about."""

import numpy as np
import onnx

from clinfer.device.discovery import make_device
from clinfer.device.drivers import Driver
from clinfer.device.probe.listing import Listing
from clinfer.device.probe.survey import Tried

LISTING = Listing(
    platform_index=0,
    device_index=0,
    platform="Example",
    platform_version="OpenCL 3.0",
    name="Example GPU",
    vendor="Example",
    driver="1.0",
    profile="FULL_PROFILE",
    extensions="",
    uuid="",
    kind="gpu",
    compute_units=32,
    clock_mhz=1000,
    memory_bytes=8 << 30,
    max_allocation=2 << 30,
    local_memory=48 << 10,
    dedicated_local_memory=True,
    max_work_group=1024,
    native_float_width=1,
    shares_host_memory=False,
    compute_capability=0,
)


def example_gpu():
    return make_device(Driver("libexample.so", "example.icd"), LISTING, Tried(None))


def tuned_model():
    """A product, attention and a reduction."""
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 17]> tuned (float[2,256,64] x) => (float[2,256,64] y) {
            q = MatMul(x, w)
            k = Transpose<perm=[0,2,1]>(x)
            scores = MatMul(q, k)
            shares = Softmax(scores)
            mixed = MatMul(shares, x)
            y = Softmax(mixed) }"""
    )
    weights = np.linspace(-1, 1, 64 * 64, dtype=np.float32).reshape(64, 64)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return model
