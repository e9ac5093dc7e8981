"""A session that is called like the module it was made from."""

import inspect
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.utils import _pytree as pytree

from clinfer.engine.session import InferenceSession, engine_of
from clinfer.errors import ClinferError
from clinfer.pytorch.export import Exported, export
from clinfer.runtime.description import Port

_LARGEST_MESSAGE = 1 << 30  # of weights; protobuf ends at 2 GiB


class ExportedSession(InferenceSession):
    """Takes tensors in the order of its inputs, and gives back what the exported function returned."""

    def __init__(self, exported: Exported, **options: Any) -> None:
        weights = exported.program.model.graph.initializers.values()
        if sum(value.const_value.nbytes for value in weights) < _LARGEST_MESSAGE:
            model = exported.program.model_proto
        else:
            # It lives as long as the session.
            self._folder = tempfile.TemporaryDirectory(prefix="clinfer-torch-")
            model = Path(self._folder.name, "module.onnx")
            exported.program.save(model, external_data=True)
        super().__init__(model, **options)
        self._exported = replace(exported, program=None)
        self._ports = self.get_inputs()

    def accepts(self, tensors: Sequence[torch.Tensor]) -> bool:
        return all(
            not isinstance(size, int) or size == given
            for port, tensor in zip(self._ports, tensors, strict=True)
            for size, given in zip(port.shape, tensor.shape, strict=False)  # a complex port adds pairs
        )

    def run_tensors(self, tensors: Sequence[torch.Tensor]) -> Any:
        feed = {port.name: _to_array(tensor) for port, tensor in zip(self._ports, tensors, strict=True)}
        home = tensors[0].device if tensors else torch.device("cpu")
        return self._exported.rebuild([_to_tensor(array).to(home) for array in self.run(None, feed)])


class TorchSession(ExportedSession):
    """An `InferenceSession` that can also be called with tensors, as its module was."""

    def __init__(
        self,
        module: torch.nn.Module,
        example_inputs: Any,
        open_axes: Mapping[str, Sequence[int]],
        **options: Any,
    ) -> None:
        if not isinstance(module, torch.nn.Module):
            raise ClinferError(f"from_torch takes a torch.nn.Module, not a {type(module).__name__}.")
        self._signature = inspect.signature(module.forward)
        if isinstance(example_inputs, Mapping):
            arguments, named = (), dict(example_inputs)
        else:
            is_several = isinstance(example_inputs, tuple | list)
            arguments, named = tuple(example_inputs) if is_several else (example_inputs,), {}
        leaves, self._structure = self._flatten(arguments, named)
        inputs = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, torch.Tensor)}
        self._fixed = {name: leaf for name, leaf in leaves.items() if name not in inputs}
        if not inputs:
            raise ClinferError("example_inputs holds no tensor. Give a tensor, a tuple or a dict of them.")
        axes = _check_open_axes(open_axes, inputs)

        def call(owner: torch.nn.Module, *tensors: torch.Tensor) -> Any:
            given = leaves | dict(zip(inputs, tensors, strict=True))
            bound = self._signature.bind_partial()
            bound.arguments.update(pytree.tree_unflatten(list(given.values()), self._structure))
            return owner(*bound.args, **bound.kwargs)

        modes = [(part, part.training) for part in module.modules()]
        try:
            exported = export(module.eval(), call, inputs, axes)
        finally:
            for part, training in modes:
                part.training = training
        super().__init__(exported, **options)
        engine = engine_of(self)
        check_ports, branches = engine.check_inputs, exported.branches

        def check_inputs(feed: Mapping[str, Any]) -> tuple[Sequence[Port], list[Any]]:
            fed, arrays = check_ports(feed)
            branches.check({port.name: array.shape for port, array in zip(fed, arrays, strict=True)})
            return fed, arrays

        engine.check_inputs = check_inputs

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        leaves, structure = self._flatten(arguments, named)
        if structure != self._structure:
            expected = [port.name for port in self._ports] + list(self._fixed)
            raise ClinferError(f"The session was made for the arguments {expected}, and got {list(leaves)}.")
        for name, leaf in leaves.items():
            if name not in self._fixed and not isinstance(leaf, torch.Tensor):
                raise ClinferError(
                    f"'{name}' must be a tensor, not a {type(leaf).__name__}. Arrays go to run()."
                )
            if name in self._fixed and (isinstance(leaf, torch.Tensor) or leaf != self._fixed[name]):
                raise ClinferError(f"'{name}' was {self._fixed[name]!r} in the example, and is compiled in.")
        return self.run_tensors([leaf for name, leaf in leaves.items() if name not in self._fixed])

    def _flatten(self, arguments: Sequence[Any], named: Mapping[str, Any]) -> tuple[dict[str, Any], Any]:
        """Each leaf of the arguments, named after its parameter."""
        try:
            bound = self._signature.bind(*arguments, **named)
        except TypeError as error:
            raise ClinferError(f"The inputs don't fit the module's forward(): {error}.") from None
        paths, structure = pytree.tree_flatten_with_path(dict(bound.arguments))
        leaves = {re.sub(r"\W+", "_", pytree.keystr(path)).strip("_"): leaf for path, leaf in paths}
        if len(leaves) < len(paths):
            raise ClinferError(f"Two of the inputs would have one name, among {list(leaves)}. Rename one.")
        return leaves, structure


def _check_open_axes(
    open_axes: Mapping[str, Sequence[int]], inputs: Mapping[str, torch.Tensor]
) -> list[list[int]]:
    for name, axes in open_axes.items():
        if name not in inputs:
            raise ClinferError(f"open_axes names '{name}', but the inputs are {list(inputs)}.")
        for axis in axes:
            if not -inputs[name].ndim <= axis < inputs[name].ndim:
                raise ClinferError(f"open_axes: '{name}' has no axis {axis}.")
            if inputs[name].shape[axis] < 2:
                raise ClinferError(
                    f"open_axes: PyTorch fixes sizes of 0 and 1, so give the example of '{name}' a size "
                    f"of at least 2 on axis {axis}. The session then takes 1 as well."
                )
    return [[axis % tensor.ndim for axis in open_axes.get(name, ())] for name, tensor in inputs.items()]


def _to_array(tensor: torch.Tensor) -> np.ndarray:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if tensor.dtype == torch.bfloat16:  # numpy has no such type of its own
        return tensor.detach().view(torch.int16).numpy(force=True).view(ml_dtypes.bfloat16)
    return tensor.numpy(force=True)


def _to_tensor(array: np.ndarray) -> torch.Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
