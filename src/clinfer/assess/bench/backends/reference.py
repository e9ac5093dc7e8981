"""ONNX's own evaluator: slow, and the judge of outputs where ONNX Runtime can't be."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from clinfer.assess.bench.backends.base import Backend, Configuration, host_device
from clinfer.assess.bench.model import ModelFacts
from clinfer.tools.tensors import Shape, Tensors


class Runner(Backend):
    version = onnx.__version__

    def __init__(self, configuration: Configuration, model: ModelFacts, shapes: Mapping[str, Shape]) -> None:
        self._evaluator = ReferenceEvaluator(onnx.load(model.path))
        self._outputs = model.outputs
        self.device = host_device()

    def run(self, inputs: Tensors) -> Tensors:
        return dict(zip(self._outputs, map(np.asarray, self._evaluator.run(None, inputs)), strict=True))
