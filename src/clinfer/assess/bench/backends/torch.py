"""The PyTorch module that the model was exported from."""

import inspect
import runpy
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from clinfer.assess.bench.backends.base import Backend, Configuration, Missing, host_device, require
from clinfer.assess.bench.machine import nvidia_device
from clinfer.assess.bench.model import ModelFacts
from clinfer.errors import ClinferError
from clinfer.tools.tensors import Shape, Tensors

_RUNS_BEFORE_CAPTURE = 3


class Runner(Backend):
    def __init__(self, configuration: Configuration, model: ModelFacts, shapes: Mapping[str, Shape]) -> None:
        self._torch = torch = require("torch", "torch")
        self._place = "cpu" if "cpu" in configuration.flags else "cuda"
        if self._place == "cuda" and not torch.cuda.is_available():
            raise Missing("PyTorch finds no CUDA device. Add @cpu to run it on the CPU.")
        torch.set_grad_enabled(False)
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.benchmark = True
        self._half = configuration.precision == "fp16"
        module = _build_module(configuration.target).eval().to(self._place)
        self._inputs = [spec.name for spec in model.inputs]
        self._outputs = model.outputs
        self._by_name = set(self._inputs) <= set(inspect.signature(module.forward).parameters)
        self._module = module.half() if self._half else module
        if "compile" in configuration.flags:
            torch._inductor.config.freezing = True
            self._module = torch.compile(self._module)
        self._graphs: dict[object, Any] | None = None
        self.version, self.device = str(torch.__version__), host_device()
        if self._place == "cuda":
            self._graphs = {} if "graph" in configuration.flags else None
            self.api = "hip" if torch.version.hip else "cuda"
            driver = (nvidia_device() or {}).get("driver")
            self.device = {"name": torch.cuda.get_device_name(), "kind": "gpu", "driver": driver}

    def run(self, inputs: Tensors) -> Tensors:
        tensors = [self._torch.from_numpy(inputs[name]) for name in self._inputs]
        if self._graphs is None:
            outputs = self._call([tensor.to(self._place) for tensor in tensors])
        else:
            key = tuple(tensor.shape for tensor in tensors)
            if key not in self._graphs:
                self._graphs[key] = self._capture(tensors)
            graph, slots, outputs = self._graphs[key]
            for slot, tensor in zip(slots, tensors, strict=True):
                slot.copy_(tensor)
            graph.replay()
        return {name: output.cpu().numpy() for name, output in zip(self._outputs, outputs, strict=False)}

    def _call(self, tensors: Sequence[Any]) -> list[Any]:
        if self._half:
            tensors = [tensor.half() if tensor.is_floating_point() else tensor for tensor in tensors]
        if self._by_name:
            result = self._module(**dict(zip(self._inputs, tensors, strict=True)))
        else:
            result = self._module(*tensors)
        if isinstance(result, Mapping):
            result = [
                result[name] for name in (self._outputs if set(self._outputs) <= set(result) else result)
            ]
        outputs = [result] if self._torch.is_tensor(result) else result[: len(self._outputs)]
        return [output.float() if self._half and output.is_floating_point() else output for output in outputs]

    def _capture(self, tensors: Sequence[Any]) -> tuple[Any, list[Any], list[Any]]:
        cuda = self._torch.cuda
        slots = [tensor.to(self._place) for tensor in tensors]
        cuda.synchronize()
        with cuda.stream(cuda.Stream()):
            for _ in range(_RUNS_BEFORE_CAPTURE):
                self._call(slots)
        cuda.synchronize()
        graph = cuda.CUDAGraph()
        with cuda.graph(graph):
            outputs = self._call(slots)
        return graph, slots, outputs


def _build_module(target: str) -> Any:
    """FILE.py:NAME, where NAME is a module or a function that returns one."""
    file, _, name = target.rpartition(":")
    if not Path(file).is_file():
        raise ClinferError(f"'{target}' is not FILE.py:FUNCTION with a file that exists.")
    sys.path.insert(0, str(Path(file).resolve().parent))
    found: Callable[..., Any] | None = runpy.run_path(file).get(name)
    if found is None:
        raise ClinferError(f"'{file}' defines no '{name}'.")
    return found if hasattr(found, "forward") and not isinstance(found, type) else found()
