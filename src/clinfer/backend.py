"""clinfer as an ONNX backend: `clinfer.backend.prepare(model).run(inputs)`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from clinfer.engine.session import InferenceSession
from clinfer.errors import ClinferError


class PreparedModel(base.BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Inputs are given by name, in order, or as one array. Outputs can be read by name or position."""
        if not isinstance(inputs, Mapping):
            names = [item.name for item in self.session.get_inputs()]
            given = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
            if len(given) != len(names):
                raise ClinferError(f"The model takes {len(names)} inputs {names}, and got {len(given)}.")
            inputs = dict(zip(names, given, strict=True))
        feeds = {
            name: np.asarray(item) if isinstance(item, np.generic) else item for name, item in inputs.items()
        }
        outputs = base.namedtupledict("Outputs", [item.name for item in self.session.get_outputs()])
        return outputs(*self.session.run(None, feeds))


class Backend(base.Backend):
    """ONNX's devices are "CPU" and "CUDA". "CPU" is its default, so it stands for the best OpenCL device.

    Any other name, and any keyword, goes to `InferenceSession`.
    """

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: Any = "CPU", **kwargs: Any) -> PreparedModel:
        return PreparedModel(InferenceSession(model, device="auto" if device == "CPU" else device, **kwargs))

    @classmethod
    def run_model(
        cls, model: onnx.ModelProto, inputs: Any, device: Any = "CPU", **kwargs: Any
    ) -> tuple[Any, ...]:
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: Any = "CPU",
        outputs_info: Sequence[tuple[np.dtype, tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping) and len(inputs) != len(names):
            raise ClinferError(f"The node takes {len(names)} inputs {names}, and got {len(inputs)}.")
        given = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        feeds = {name: np.asarray(item) for name, item in given.items()}
        declared = [
            onnx.helper.make_tensor_value_info(
                name, onnx.helper.np_dtype_to_tensor_dtype(item.dtype), item.shape
            )
            for name, item in feeds.items()
        ]
        results = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        version = kwargs.pop("opset_version", 1 if node.domain else onnx.defs.onnx_opset_version())
        model = onnx.helper.make_model(
            onnx.helper.make_graph([node], "node", declared, results),
            opset_imports=[onnx.helper.make_opsetid(node.domain, version)],
        )
        return cls.run_model(model, feeds, device, **kwargs)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device == "CPU"


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
