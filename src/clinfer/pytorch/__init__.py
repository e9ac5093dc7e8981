"""PyTorch modules, through PyTorch's own ONNX exporter. PyTorch is imported on first use."""

import inspect
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from clinfer.engine.session import InferenceSession
from clinfer.errors import ClinferError, import_extra

if TYPE_CHECKING:
    import torch

    from clinfer.pytorch.backend import CompiledGraph
    from clinfer.pytorch.session import TorchSession

__all__ = ["compile_graph", "from_torch"]


def from_torch(
    module: "torch.nn.Module",
    example_inputs: Any,
    *,
    open_axes: Mapping[str, Sequence[int]] | None = None,
    **options: Any,
) -> "TorchSession":
    """A session for a module in evaluation mode, with a copy of its present weights.

    example_inputs: a tensor, a tuple of arguments, or a dict of keyword arguments.
    open_axes: for each input, the axes whose size may change, such as {"input_ids": [0, 1]}.
    options: those of `InferenceSession`.
    """
    _prepare(options)
    from clinfer.pytorch.session import TorchSession

    return TorchSession(module, example_inputs, open_axes or {}, **options)


def compile_graph(
    graph: "torch.fx.GraphModule",
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> "CompiledGraph":
    """What `torch.compile(model, backend="clinfer")` calls.

    options: those of `InferenceSession`, and `frozen_weights`. If that is True, the caller promises not to
        change a weight, and calls don't compare the weights with those that were compiled in.
    mode: steers only PyTorch's own compiler.
    """
    options = dict(options or {})
    _prepare(options, "frozen_weights")
    frozen = options.pop("frozen_weights", False)
    if not isinstance(frozen, bool):
        raise ClinferError(f"frozen_weights is {frozen!r}. Use True or False.")
    from clinfer.pytorch.backend import CompiledGraph

    return CompiledGraph(graph, example_inputs, options, frozen_weights=frozen)


def _prepare(options: Mapping[str, Any], *own: str) -> None:
    """Finds mistakes before an export, which can take minutes."""
    import_extra("torch", "torch")
    import_extra("onnxscript", "torch")
    known = [*inspect.signature(InferenceSession).parameters, *own][1:]
    if unknown := [name for name in options if name not in known]:
        raise ClinferError(f"There is no option '{unknown[0]}'. The options are {', '.join(known)}.")
