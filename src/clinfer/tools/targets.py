"""A model's plan for a device that isn't there. Its weights are left unpacked."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from clinfer.compiler.describe import describe
from clinfer.compiler.graph import load_model
from clinfer.compiler.pipeline import compile_model
from clinfer.compiler.planner import Options
from clinfer.device.capabilities import Capabilities
from clinfer.device.records import RECORDS
from clinfer.errors import ClinferError
from clinfer.models.bundle_file import BundleReader, is_bundle
from clinfer.models.sources import resolve_source
from clinfer.runtime import signature as signatures
from clinfer.runtime.description import Precision, as_precision
from clinfer.runtime.formulas import evaluate_steps, steps_of
from clinfer.runtime.plan import Compiled, Needs, Plan, launches_in
from clinfer.tools.feeds import Given, complete_inputs, given_inputs


@dataclass(frozen=True)
class PlannedKernel:
    """Its figures are None where the inputs' sizes don't decide them, as in a loop's body."""

    name: str
    choice: str
    kind: str  # "product", "attention" or "other"
    nodes: tuple[str, ...]
    work_group: int
    local_memory: int
    source: str
    quantisation: tuple[str, ...]
    work_items: int | None  # 0 where it serves other sizes
    flops: int | None
    bytes: int | None
    rows: int | None


def record_of(target: str) -> Capabilities:
    if target not in RECORDS:
        raise ClinferError(f"There is no target {target!r}. The targets are {', '.join(RECORDS)}.")
    return RECORDS[target]


class AbsentModel:
    """A model, loaded once for any number of targets."""

    def __init__(
        self,
        model: Any,
        given: Sequence[Given] = (),
        shapes: Mapping[str, Sequence[int]] | None = None,
        sizes: Mapping[str, int] | None = None,
    ) -> None:
        """`shapes` are fixed. The given inputs and `sizes` fix only what no plan can leave open."""
        source = resolve_source(model)
        manifest = BundleReader(source).manifest if is_bundle(source) else {}
        self._precision: Precision = "fp16" if manifest.get("precision") == "fp16" else "fp32"
        self._model, self._given, self._sizes = load_model(source), given, sizes or {}
        inputs = describe(source, self._model).inputs
        self._ports = signatures.with_shapes(inputs, {**manifest.get("shapes", {}), **(shapes or {})})
        self._arrays, _ = given_inputs(self._ports, given, self._sizes)

    def precision(self, asked: str | None) -> Precision:
        return as_precision(asked) or self._precision

    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        """Those that a run would be given, with the usual sizes where none is named."""
        ports = [port for port in self._ports if port.dtype != "object" or port.name in self._arrays]
        feeds = complete_inputs(ports, self._given, self._sizes, lambda: self._model)
        return {name: array.shape for name, array in feeds.arrays.items()}

    def plan(self, record: Capabilities, precision: str | None, *, fallback: bool = True) -> Compiled:
        options = Options(record, self.precision(precision), packed=None)
        for port in self._ports:
            if port.shape is None and port.dtype != "object" and port.name not in self._arrays:
                raise ClinferError(f"Input {port.name!r} has no declared shape. Give it one with --shape.")
        signature = signatures.general(self._ports, [self._arrays.get(port.name) for port in self._ports])
        while isinstance(found := compile_model(self._model, signature, options, fallback=fallback), Needs):
            signature = self._narrowed(signature, found)
        return found

    def kernels(self, compiled: Compiled) -> list[PlannedKernel]:
        """Every launch of the plan and of those in it, for all ranges of sizes."""
        shapes = self.input_shapes()
        values = _values(compiled.plan, [shapes.get(port.name, ()) for port in self._ports])
        own = sum(len(segment.launches) for segment in compiled.plan.segments)
        kernels = []
        for number, launch in enumerate(launches_in(compiled.plan)):
            known: Mapping[Any, int] = values if number < own else {}
            figures = [
                known.get(slot) for slot in (launch.work_items, launch.flops, launch.bytes, launch.rows)
            ]
            if figures[0] == 0:
                figures[1:3] = 0, 0
            facts = launch.name, launch.choice, launch.kind, launch.nodes, launch.work_group
            source = compiled.sources[launch.source].text
            kernels.append(PlannedKernel(*facts, launch.local_memory, source, launch.quantisation, *figures))
        return kernels

    def _narrowed(self, signature: signatures.Signature, needs: Needs) -> signatures.Signature:
        if absent := [name for name in needs.inputs if name not in self._arrays]:
            raise ClinferError(
                f"The plan depends on the values of {', '.join(map(repr, absent))}. "
                "Give each as NAME=FILE.npy."
            )
        known = dict(self._sizes)
        for slot in signature:
            if slot.name in self._arrays:
                known |= dict(zip(map(str, slot.shape), self._arrays[slot.name].shape, strict=False))
        holders = {size: slot.name for slot in signature for size in slot.shape}
        if from_data := [name for name in needs.sizes if name not in holders]:
            raise ClinferError(
                f"The model needs a size that depends on its data ({', '.join(from_data)}) "
                "to be known in advance."
            )
        if absent := [f"{name!r} of input {holders[name]!r}" for name in needs.sizes if name not in known]:
            raise ClinferError(
                f"The plan needs fixed sizes: {', '.join(absent)}. Give them with --shape or --size."
            )
        return signatures.satisfying(signature, needs, [*self._stand_ins(signature, known)])

    def _stand_ins(self, signature: signatures.Signature, known: Mapping[str, int]) -> Iterator[np.ndarray]:
        for slot in signature:
            shape = [size if isinstance(size, int) else known.get(size, 1) for size in slot.shape]
            yield self._arrays.get(slot.name, np.broadcast_to(False, shape))


def _values(plan: Plan, shapes: Sequence[Sequence[int]]) -> dict[int, int]:
    """The slots that follow from the inputs' shapes: none, if the plan doesn't serve those."""
    given = [
        pair
        for array, shape in zip(plan.inputs, shapes, strict=True)
        for pair in zip(array.shape, shape, strict=False)
    ]
    values: Any = dict(given)
    for step in steps_of(plan.formulas, 0, len(plan.formulas)):
        try:
            evaluate_steps([step], values)
        except KeyError:  # it depends on data
            continue
    margins = [(values.get(guard.margin, 0), guard.exact) for part in plan.segments for guard in part.guards]
    is_broken = any(margin < 0 or (exact and margin) for margin, exact in margins)
    return {} if is_broken or any(values[slot] != size for slot, size in given) else values
