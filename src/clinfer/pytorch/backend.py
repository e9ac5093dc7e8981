"""The back end behind `torch.compile(model, backend="clinfer")`."""

import threading
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import torch
from torch.utils import _pytree as pytree

from clinfer.errors import ClinferError, ClinferWarning, UnsupportedError
from clinfer.pytorch.export import export
from clinfer.pytorch.fast_paths import spell_out
from clinfer.pytorch.session import ExportedSession
from clinfer.pytorch.views import Views
from clinfer.pytorch.weights import CheckCost, Snapshot

_MOST_VARIANTS = 64  # layers of one class can share a graph, each with weights of its own


@dataclass
class _Variant:
    """The graph with one set of weights compiled in."""

    weights: Snapshot
    sessions: list[ExportedSession] = field(default_factory=list)


class CompiledGraph:
    """PyTorch passes weights, sizes and inputs alike as arguments.

    Weights are compiled in, and again if they change. Sizes are read from the inputs that have them. The
    export waits for the first call, which has real tensors and runs outside PyTorch's own tracing.
    """

    def __init__(
        self,
        graph: torch.fx.GraphModule,
        examples: Sequence[Any],
        options: Mapping[str, Any],
        *,
        frozen_weights: bool,
    ) -> None:
        spell_out(graph)
        self._graph, self._options, self._views = graph, options, Views(graph)
        places = [node for node in graph.graph.nodes if node.op == "placeholder"]
        traced = [
            node.meta.get("example_value", example) for node, example in zip(places, examples, strict=True)
        ]
        tensors = [at for at, example in enumerate(examples) if isinstance(example, torch.Tensor)]
        self._weights = [at for at in tensors if _is_weight(places[at], examples[at])]
        self._inputs = {at: places[at].name for at in tensors if at not in self._weights}
        self._open_axes = {
            at: [axis for axis, size in enumerate(traced[at].shape) if isinstance(size, torch.SymInt)]
            for at in self._inputs
        }
        homes = {
            str(traced[at].shape[axis]): (at, axis) for at, axes in self._open_axes.items() for axis in axes
        }
        others = [at for at in range(len(examples)) if at not in tensors]
        self._sizes = {at: homes[str(traced[at])] for at in others if str(traced[at]) in homes}
        self._numbers = [at for at in others if at not in self._sizes]
        self._variants: dict[tuple[Any, ...], _Variant] = {}
        self._is_frozen, self._check_cost = frozen_weights, CheckCost()
        self._lock = threading.Lock()
        self._is_refused = False

    def __call__(self, *arguments: Any) -> Any:
        if not self._is_refused:
            tensors = [arguments[at] for at in self._inputs]
            try:
                with self._lock:
                    began = perf_counter()
                    variant = self._variant(arguments)
                    checked = perf_counter()
                    session = next((known for known in variant.sessions if known.accepts(tensors)), None)
                    if session is None:
                        variant.sessions.append(session := self._export(arguments))
                outputs = session.run_tensors(tensors)
                if not self._is_frozen:
                    self._check_cost.note(checked - began, perf_counter() - checked)
                return self._views.restore(_without_gradients(outputs, arguments), arguments)
            except UnsupportedError as error:
                fallback = self._options.get("fallback", "warn")
                if fallback == "error":
                    raise
                if fallback == "warn":
                    warnings.warn(
                        f"A part of the model stays in PyTorch. {error}", ClinferWarning, stacklevel=2
                    )
                with self._lock:
                    self._is_refused = True
                    self._variants.clear()
        return self._graph(*arguments)

    def _variant(self, arguments: Sequence[Any]) -> _Variant:
        # Under some settings PyTorch leaves weights inside the graph.
        weights = [
            *(arguments[at] for at in self._weights),
            *self._graph.parameters(),
            *self._graph.buffers(),
        ]
        key = (*map(id, weights), *(arguments[at] for at in self._numbers))
        variant = self._variants.pop(key, None)
        if variant is None or not variant.weights.matches(weights):
            self._variants = {known: each for known, each in self._variants.items() if each.weights.is_alive}
            variant = _Variant(Snapshot(weights, is_frozen=self._is_frozen))
        self._variants[key] = variant  # the most recently used comes last
        if len(self._variants) > _MOST_VARIANTS:
            del self._variants[next(iter(self._variants))]
        return variant

    def _export(self, arguments: Sequence[Any]) -> ExportedSession:
        owner = torch.nn.Module()
        owner.graph = self._graph
        for at in self._weights:
            owner.register_buffer(f"weight{at}", arguments[at].detach())

        def call(holder: Any, *tensors: torch.Tensor) -> Any:
            given = dict(enumerate(arguments)) | dict(zip(self._inputs, tensors, strict=True))
            given |= {at: getattr(holder, f"weight{at}") for at in self._weights}
            given |= {at: given[home].shape[axis] for at, (home, axis) in self._sizes.items()}
            return holder.graph(*given.values())

        inputs = {name: arguments[at] for at, name in self._inputs.items()}
        return ExportedSession(export(owner, call, inputs, list(self._open_axes.values())), **self._options)


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, outputs: list[torch.Tensor], source: torch.Tensor) -> torch.Tensor:
        return outputs[0]  # in a list, or it would become a view that can't be changed in place

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        raise ClinferError("clinfer is for inference, and has no gradients. Train with another back end.")


def _without_gradients(outputs: Any, arguments: Sequence[Any]) -> Any:
    """Makes backward() raise. Detached outputs would let the rest of a model train, and this part not."""
    source = next((each for each in arguments if getattr(each, "requires_grad", False)), None)
    if source is None or not torch.is_grad_enabled():
        return outputs
    return pytree.tree_map_only(torch.Tensor, lambda each: _NoGradient.apply([each], source), outputs)


def _is_weight(place: torch.fx.Node, example: torch.Tensor) -> bool:
    """A module's parameter or buffer, which PyTorch marks as staying at one address."""
    marks = place.meta.get("tensor_dict", {})
    return isinstance(example, torch.nn.Parameter) or "_dynamo_static_input_type" in marks
