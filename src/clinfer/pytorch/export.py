"""Exports a function of tensors, whatever nest of tuples, dictionaries and output classes it returns."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from clinfer.errors import UnsupportedError
from clinfer.pytorch.branches import Branches

PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device)


@dataclass(frozen=True)
class Computed:
    """Stands for the next of the model's outputs."""

    is_size: bool = False  # a Python int, which travels as a tensor
    is_complex: bool = False  # it travels as pairs, on one more axis

    def restore(self, output: torch.Tensor) -> Any:
        if self.is_size:
            return int(output)
        return torch.view_as_complex(output) if self.is_complex else output


@dataclass(frozen=True)
class Exported:
    program: Any  # torch.onnx.ONNXProgram
    leaves: tuple[Any, ...]
    structure: pytree.TreeSpec
    branches: Branches

    def rebuild(self, outputs: Sequence[torch.Tensor]) -> Any:
        remaining = iter(outputs)
        leaves = [
            leaf.restore(next(remaining)) if isinstance(leaf, Computed) else leaf for leaf in self.leaves
        ]
        return pytree.tree_unflatten(leaves, self.structure)


class _Flat(torch.nn.Module):
    def __init__(self, owner: torch.nn.Module, call: Callable[..., Any], seen: list[Any]) -> None:
        super().__init__()
        self.owner = owner  # so that the exporter finds the weights
        self._call, self._note = call, seen.append

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        leaves, structure = pytree.tree_flatten(self._call(self.owner, *tensors))
        outputs = []
        marks: list[Any] = []
        for leaf in leaves:
            if isinstance(leaf, torch.Tensor | torch.SymInt):
                is_size = isinstance(leaf, torch.SymInt)
                outputs.append(torch.full((), leaf, dtype=torch.int64) if is_size else leaf)
                marks.append(Computed(is_size, not is_size and leaf.is_complex()))
            elif isinstance(leaf, PLAIN):
                marks.append(leaf)
            else:
                kind = type(leaf).__name__
                advice = ". Add use_cache=False to the inputs." if kind.endswith("Cache") else ""
                raise TypeError(f"it returns a {kind}, which is not made of tensors{advice}")
        self._note((tuple(marks), structure))
        return tuple(outputs)


def export(
    owner: torch.nn.Module,
    call: Callable[..., Any],
    inputs: dict[str, torch.Tensor],
    open_axes: Sequence[Sequence[int]],
) -> Exported:
    """Exports `call(owner, *inputs.values())`. An open axis that the code fixes is fixed."""
    seen: list[Any] = []
    # Copies, since the exporter takes one tensor given twice for one input.
    examples = tuple(tensor.detach().clone() for tensor in inputs.values())
    shapes = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in open_axes)
    try:
        with _quietly(), torch.no_grad():
            traced = torch.export.export(
                _Flat(owner, call, seen).train(owner.training),
                examples,
                dynamic_shapes=(shapes,) if any(shapes) else None,
                strict=False,
            )
            branches = Branches(traced, list(inputs))
            program = torch.onnx.export(traced, input_names=list(inputs), dynamo=True, verbose=False)
    except Exception as error:  # tracing runs the user's code, which may raise anything
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        summary = str(cause).strip().partition("\n")[0][:400]
        raise UnsupportedError(f"PyTorch could not export the module to ONNX: {summary}") from error
    assert program is not None and program.exported_program is not None
    signature = program.exported_program.graph_signature
    changed = signature.buffers_to_mutate | signature.user_inputs_to_mutate | signature.parameters_to_mutate
    if changed:
        raise UnsupportedError(
            f"The module changes '{next(iter(changed.values()))}' in place, and clinfer only computes "
            "outputs. If it is in training mode, call .eval() first."
        )
    leaves, structure = seen[-1]
    return Exported(program, leaves, structure, branches)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter remarks on every optional package that is missing."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
