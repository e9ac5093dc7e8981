"""Compares a model's outputs with ONNX Runtime's, and finds the first node that diverges.

Asking for every value at once would stop all fusion, and hide its faults. So a binary search cuts the
graph in two, and asks only for the values that cross the cut. What lies before it fuses as in a real run.
"""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from clinfer.compiler.ops.fallback import reads_of
from clinfer.engine.plans import Plans, Recipe
from clinfer.engine.session import InferenceSession, engine_of
from clinfer.errors import ClinferError, import_extra
from clinfer.models.bundle_file import is_bundle
from clinfer.models.sources import is_tflite
from clinfer.progress import build_progress
from clinfer.runtime.saturation import may_saturate, unsaturated
from clinfer.tools.workbench import open_engine

TOLERANCES = {"fp32": 1e-4, "fp16": 2e-2}

_SENTINEL = 1e30  # masks hold such values, which say nothing of a tensor's scale
_LARGEST_PROTO = 2**31 - 1


@dataclass(frozen=True)
class Difference:
    name: str
    error: float | None  # the largest, as a share of the largest value; None where no number can say it
    problem: str | None  # None if the value agrees


@dataclass(frozen=True)
class Divergence:
    node: str
    operator: str
    value: Difference
    error_before: float  # among the values before the node: near the tolerance, the error grew gradually
    kernel_nodes: tuple[str, ...]  # all that share a kernel with the node
    agrees_unfused: bool


@dataclass(frozen=True)
class Verification:
    tolerance: float
    outputs: tuple[Difference, ...]
    divergence: Divergence | None

    @property
    def agrees(self) -> bool:
        return not any(output.problem for output in self.outputs)


def verify(
    session: InferenceSession, inputs: Mapping[str, Any], *, tolerance: float | None = None
) -> Verification:
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise ClinferError(f"The tolerance is {tolerance}. Give a share of the largest value, such as 1e-3.")
    plans, names = engine_of(session).plans, [output.name for output in session.get_outputs()]
    ours = session.run(None, inputs)
    theirs = _on_onnx_runtime(_original(plans, inputs), inputs)
    if tolerance is None:
        coarse = any("float16" in item.type for item in (*session.get_inputs(), *session.get_outputs()))
        tolerance = TOLERANCES["fp16" if coarse else plans.precision]
    outputs = tuple(compare(*items, tolerance) for items in zip(names, ours, theirs, strict=True))
    if not any(output.problem for output in outputs):
        return Verification(tolerance, outputs, None)
    return Verification(tolerance, outputs, _Search(session, inputs, tolerance).run())


def require_onnx_runtime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    # The inner module, since `clinfer.ort` may have taken the place of the package's own session.
    return import_extra("onnxruntime.capi.onnxruntime_inference_collection", "onnxruntime")


def compare(name: str, ours: Any, theirs: Any, tolerance: float) -> Difference:
    if isinstance(theirs, list | dict):
        if isinstance(theirs, dict) and isinstance(ours, dict) and ours.keys() == theirs.keys():
            return compare(
                name, np.array([ours[key] for key in theirs]), np.array([*theirs.values()]), tolerance
            )
        if not isinstance(ours, list) or not isinstance(theirs, list) or len(ours) != len(theirs):
            return Difference(name, None, "holds other items")
        parts = [compare(name, *pair, tolerance) for pair in zip(ours, theirs, strict=True)]
        return max(
            parts, key=lambda part: (bool(part.problem), part.error or 0), default=Difference(name, 0, None)
        )
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    if ours.shape != theirs.shape:
        return Difference(name, None, f"has the shape {list(ours.shape)}, not {list(theirs.shape)}")
    if "float" not in theirs.dtype.name:
        wrong = int(np.count_nonzero(ours != theirs))
        problem = f"differs in {wrong:,} of {theirs.size:,} elements"
        return Difference(name, None, problem) if wrong else Difference(name, 0.0, None)
    ours, theirs = ours.astype(np.float64).ravel(), theirs.astype(np.float64).ravel()
    usual = np.abs(theirs) < _SENTINEL
    extremes_match = np.allclose(ours[~usual], theirs[~usual], rtol=tolerance, atol=0, equal_nan=True)
    if not (extremes_match and np.isfinite(ours[usual]).all()):
        return Difference(name, None, "has NaNs, infinities or huge values in other places")
    largest = np.abs(ours[usual] - theirs[usual]).max(initial=0.0)
    error = float(largest / (np.abs(theirs[usual]).max(initial=0.0) or 1.0))
    return Difference(
        name, error, f"is off by {error:.2g} of its largest value" if error > tolerance else None
    )


def _original(plans: Plans, inputs: Mapping[str, Any]) -> str | bytes:
    """The user's own file where possible, so that our loader is checked too."""
    if is_bundle(plans.source) or is_tflite(plans.source):
        return unsaturated(plans.model().to_proto().SerializeToString())
    if may_saturate(_operators(plans)):
        model = plans.model()
        feeds_weights = any(value.name in inputs for value in model.overridable)  # our copy has them fixed
        if model.weight_bytes <= _LARGEST_PROTO and not feeds_weights:
            written = model.to_proto().SerializeToString()
            if (exact := unsaturated(written)) != written:
                return exact
    return str(plans.source.path) if plans.source.path else plans.source.read()


def _operators(plans: Plans) -> Iterator[str]:
    yield from (node.op_type for graph in plans.model().graph.nested() for node in graph.nodes)


def _on_onnx_runtime(model: str | bytes, inputs: Mapping[str, Any]) -> list[Any]:
    classes = require_onnx_runtime()
    options = classes.C.SessionOptions()
    options.graph_optimization_level = classes.C.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4  # its complaints come back as exceptions
    try:
        return classes.InferenceSession(model, options, ["CPUExecutionProvider"]).run(None, dict(inputs))
    except Exception as error:  # it has many classes of error, with no common base
        raise ClinferError(
            f"ONNX Runtime can't run this model, so nothing can be compared: {error}"
        ) from None


class _Search:
    """A cut is named by the number of nodes before it."""

    def __init__(self, session: InferenceSession, inputs: Mapping[str, Any], tolerance: float) -> None:
        self._engine, self._inputs, self._tolerance = engine_of(session), inputs, tolerance
        model = self._engine.plans.model()
        self._nodes, self._proto = model.graph.nodes, model.to_proto()
        self._last_read = {value: place for place, node in enumerate(self._nodes) for value in reads_of(node)}
        self._last_read |= dict.fromkeys(model.graph.outputs, len(self._nodes))
        self._kernels: dict[int, list[tuple[str, ...]]] = {}

    def run(self) -> Divergence | None:
        weights = sum(len(tensor.raw_data) for tensor in self._proto.graph.initializer)
        if weights > _LARGEST_PROTO:
            return None
        good, bad, before = 0, len(self._nodes), 0.0
        wrong = None
        with build_progress("Looking for the first node that diverges") as progress:
            steps = bad.bit_length() + 1
            while bad - good > 1:
                progress(steps - (bad - good).bit_length(), steps)
                middle = (good + bad) // 2
                differences = self._probe(middle)
                if found := _first_problem(differences):
                    bad, wrong = middle, found
                else:
                    good, before = middle, max((item.error or 0.0 for item in differences), default=0.0)
            wrong = wrong or _first_problem(self._probe(bad))
            if wrong is None:
                return None
            node = self._nodes[bad - 1]
            together = [name for kernel in self._kernels[bad] if node.name in kernel for name in kernel]
            agrees_unfused = not _first_problem(self._probe(bad, fuse=False))
        return Divergence(
            node.name, node.op_type, wrong, before, tuple(dict.fromkeys(together)), agrees_unfused
        )

    def _probe(self, cut: int, *, fuse: bool = True) -> list[Difference]:
        made = (value for node in reversed(self._nodes[:cut]) for value in node.outputs)
        names = tuple(value.name for value in made if self._last_read.get(value, -1) >= cut)
        if not names:
            return []
        device = self._engine.device
        plans = Plans(
            self._engine.plans.source, device, Recipe(self._engine.plans.precision, True, fuse, names)
        )
        engine = open_engine(plans, device, self._engine.ports)
        ours = engine.run(self._inputs)
        segments = [segment for loaded in engine.loader.loaded() for segment in loaded.executor.plan.segments]
        self._kernels[cut] = [launch.nodes for segment in segments for launch in segment.launches]
        del self._proto.graph.output[:]
        self._proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        theirs = _on_onnx_runtime(unsaturated(self._proto.SerializeToString()), self._inputs)
        return [compare(*items, self._tolerance) for items in zip(names, ours, theirs, strict=True)]


def _first_problem(differences: Sequence[Difference]) -> Difference | None:
    return next((item for item in differences if item.problem), None)
