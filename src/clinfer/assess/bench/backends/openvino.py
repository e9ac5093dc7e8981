"""OpenVINO."""

import sys
from collections.abc import Mapping

from clinfer.assess.bench.backends.base import Backend, Configuration, Missing, require
from clinfer.assess.bench.model import ModelFacts
from clinfer.tools.tensors import Shape, Tensors


class Runner(Backend):
    def __init__(self, configuration: Configuration, model: ModelFacts, shapes: Mapping[str, Shape]) -> None:
        # Importing its converter, which we don't use, reports the import to a telemetry service.
        sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
        openvino = require("openvino", "openvino")
        core, target = openvino.Core(), configuration.target.upper() or "CPU"
        if not any(name == target or name.startswith(f"{target}.") for name in core.available_devices):
            raise Missing(
                f"OpenVINO has no device '{target}' here, only {', '.join(core.available_devices)}."
            )
        network = core.read_model(model.path)
        if shapes:
            network.reshape({name: list(shape) for name, shape in shapes.items()})
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": configuration.precision.replace("fp", "f"),  # its default may be bf16
        }
        self._request = core.compile_model(network, target, settings).create_infer_request()
        self._outputs = model.outputs
        self.api, self.version = "opencl" if target.startswith("GPU") else "cpu", openvino.__version__
        name = core.get_property(target, "FULL_DEVICE_NAME").strip()
        self.device = {"name": name, "kind": target.split(".")[0].lower(), "driver": None}

    def run(self, inputs: Tensors) -> Tensors:
        return dict(zip(self._outputs, self._request.infer(inputs).to_tuple(), strict=True))
