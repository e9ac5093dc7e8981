"""The branches that a module's own code took on its open sizes. An export holds only the side taken."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from clinfer.errors import ClinferError

_SIZES_KEPT = 256


class Branches:
    def __init__(self, traced: torch.export.ExportedProgram, names: Sequence[str]) -> None:
        places = {node.name: node for node in traced.graph.nodes if node.op == "placeholder"}
        examples = [places[str(name)].meta["val"] for name in traced.graph_signature.user_inputs]
        self._homes: dict[Any, tuple[str, int]] = {}
        guards: Sequence[Any] = ()
        for name, example in zip(names, examples, strict=True):
            for axis, size in enumerate(example.shape):
                if isinstance(size, torch.SymInt) and size.node._expr.is_Symbol:
                    self._homes[size.node._expr], guards = (name, axis), size.node.shape_env.guards
        # PyTorch's own are about strides and sizes of 1, on which ONNX's operators don't depend.
        self._conditions = {
            guard.expr: place
            for guard in guards
            if (place := _in_users_code(guard.sloc.framework_loc))
            and guard.expr.free_symbols <= self._homes.keys()
        }
        self._check_sizes = functools.lru_cache(_SIZES_KEPT)(self._evaluate)

    def check(self, shapes: Mapping[str, Sequence[int]]) -> None:
        if self._conditions:
            self._check_sizes(*(shapes[name][axis] for name, axis in self._homes.values()))

    def _evaluate(self, *sizes: int) -> None:
        given = dict(zip(self._homes, sizes, strict=True))
        for condition, place in self._conditions.items():
            if not condition.subs(given):
                named = ", ".join(
                    f"{size} on axis {self._homes[symbol][1]} of '{self._homes[symbol][0]}'"
                    for symbol, size in given.items()
                    if symbol in condition.free_symbols
                )
                raise ClinferError(
                    f"With {named}, the module takes another branch than with the example, at {place}. "
                    "Make a session from an example of this size, or use torch.compile."
                )


def _in_users_code(frame: Any) -> str | None:
    file = getattr(frame, "filename", None)
    if file is None or Path(file).is_relative_to(Path(torch.__file__).parent):
        return None
    return f"{Path(file).name}, line {frame.lineno}"
