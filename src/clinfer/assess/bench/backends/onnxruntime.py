"""ONNX Runtime, with any provider that it has."""

import os
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from clinfer.assess.bench.backends.base import Backend, Configuration, Missing, host_device, require
from clinfer.assess.bench.machine import nvidia_device
from clinfer.assess.bench.model import ModelFacts
from clinfer.errors import ClinferError
from clinfer.host import usable_cores
from clinfer.tools.tensors import Shape, Tensors

_SUFFIX = "executionprovider"
_BEST_FIRST = ("cuda", "migraphx", "rocm", "cpu")
_APIS = {"cuda": "cuda", "tensorrt": "cuda", "migraphx": "hip", "rocm": "hip"}
_PACKAGES = {"cuda": "onnxruntime-gpu", "tensorrt": "onnxruntime-gpu", "migraphx": "onnxruntime-migraphx"}
_FP16_OPTIONS = {"tensorrt": "trt_fp16_enable", "migraphx": "migraphx_fp16_enable"}


class Runner(Backend):
    def __init__(self, configuration: Configuration, model: ModelFacts, shapes: Mapping[str, Shape]) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        wanted = configuration.target.lower().removesuffix(_SUFFIX)
        self._library = runtime = require("onnxruntime", _PACKAGES.get(wanted, "onnxruntime"))
        available = {name.lower().removesuffix(_SUFFIX): name for name in runtime.get_available_providers()}
        wanted = wanted or next(name for name in _BEST_FIRST if name in available)
        if wanted not in available:
            advice = f" The package {_PACKAGES[wanted]} has it." if wanted in _PACKAGES else ""
            raise Missing(
                f"This ONNX Runtime has no '{wanted}' provider, only {', '.join(available)}.{advice}"
            )
        on_cuda = _APIS.get(wanted) == "cuda"
        options: dict[str, dict[str, str]] = {wanted: {}}
        if on_cuda and "cuda" in available:
            options["cuda"] = {"use_tf32": "0"}  # it also takes the nodes that TensorRT leaves
        if configuration.precision == "fp16":
            if wanted not in _FP16_OPTIONS:
                raise ClinferError(
                    f"The '{wanted}' provider runs a model in the model's own types: drop @fp16."
                )
            options[wanted][_FP16_OPTIONS[wanted]] = "1"
        providers = [(available[name], settings) for name, settings in options.items()]
        self._session = runtime.InferenceSession(str(model.path), self._options(model, shapes), providers)
        if self._session.get_providers()[0] != available[wanted]:  # it falls back to the CPU by itself
            raise Missing(f"The '{wanted}' provider did not start: its libraries or its device are missing.")
        self._session.disable_fallback()
        self._outputs = list(model.outputs)
        self._cache_device = "cuda" if on_cuda else "cpu"
        self.api, self.version = _APIS.get(wanted, "cpu"), runtime.__version__
        other = {"name": available[wanted], "kind": "gpu" if wanted in _APIS else None, "driver": None}
        self.device = host_device() if wanted == "cpu" else (on_cuda and nvidia_device()) or other

    def _options(self, model: ModelFacts, shapes: Mapping[str, Shape]) -> Any:
        options = self._library.SessionOptions()
        options.log_severity_level = 4  # its errors reach us as exceptions
        if usable_cores() < (os.cpu_count() or 1):  # by itself it would count cores that we may not use
            options.intra_op_num_threads = usable_cores()
        sizes: dict[str, set[int]] = {}
        for spec in model.inputs:
            for name, size in zip(spec.shape, shapes.get(spec.name, ()), strict=False):
                if isinstance(name, str):
                    sizes.setdefault(name, set()).add(size)
        for name, given in sizes.items():
            if len(given) == 1:  # Paddle's exporter names every open size "?"
                options.add_free_dimension_override_by_name(name, *given)
        return options

    def run(self, inputs: Tensors) -> Tensors:
        return dict(zip(self._outputs, self._session.run(self._outputs, inputs), strict=True))

    def step(self, inputs: dict[str, Any], carried: Collection[str]) -> dict[str, Any]:
        binding = self._session.io_binding()
        for name, value in inputs.items():
            (binding.bind_cpu_input if isinstance(value, np.ndarray) else binding.bind_ortvalue_input)(
                name, value
            )
        for name in self._outputs:
            binding.bind_output(name, self._cache_device if name in carried else "cpu")
        self._session.run_with_iobinding(binding)
        outputs = zip(self._outputs, binding.get_outputs(), strict=True)
        return {name: value if name in carried else value.numpy() for name, value in outputs}
