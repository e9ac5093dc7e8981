"""Users' own OpenCL kernels, for operators that clinfer lacks or in place of its own."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from clinfer.errors import ClinferError


@dataclass(frozen=True)
class UserKernel:
    source: str
    inputs: tuple[str, ...]
    outputs: Mapping[str, Callable[..., tuple[Sequence[Any], Any]]]
    attributes: Mapping[str, int | float]
    work_items: Callable[..., Any] | None
    helpers: str


REGISTERED: dict[tuple[str, str], UserKernel] = {}  # by domain and operator


def register_kernel(
    operator: str,
    source: str,
    *,
    inputs: Sequence[str],
    outputs: Mapping[str, Callable[..., tuple[Sequence[Any], Any]]],
    domain: str = "",
    attributes: Mapping[str, int | float] | None = None,
    work_items: Callable[..., Any] | None = None,
    helpers: str = "",
) -> None:
    """Run an operator with these OpenCL C statements, in sessions that are opened from now on.

    The statements run once for each `index` below `work_items`, by default the first output's elements.
    They see each tensor as a row-major array `name`, with its sizes as `name_size0`, `name_size1` and so on.

    inputs      a name for each of the node's inputs
    outputs     for each output, a function that gives its (shape, type)
    attributes  the node's numeric attributes that the statements read, with their defaults
    helpers     OpenCL C functions that the statements call

    The functions get the inputs, which have `.shape` and `.dtype`, and then the attributes as keywords.
    """
    attributes = dict(attributes or {})
    names = ["index", *inputs, *outputs, *attributes]
    valid = all(isinstance(name, str) and re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name) for name in names)
    if not valid or len(set(names)) < len(names):
        raise ClinferError(f"The kernel for {operator!r} needs distinct C names, and has {names}.")
    if not isinstance(outputs, Mapping) or not outputs or not all(map(callable, outputs.values())):
        raise ClinferError(f"The kernel for {operator!r} needs a function for each output's shape and type.")
    if not all(isinstance(default, int | float) for default in attributes.values()):
        raise ClinferError(f"The kernel for {operator!r} can take only numbers as attributes.")
    kernel = UserKernel(source, tuple(inputs), dict(outputs), attributes, work_items, helpers)
    REGISTERED["" if domain == "ai.onnx" else domain, operator] = kernel
