"""Nodes that a user has registered a kernel for."""

from functools import partial

import numpy as np

from clinfer.compiler.ir import build, sizes
from clinfer.compiler.ir.dtypes import computed_in, is_float
from clinfer.compiler.ir.tensor import Tensor
from clinfer.compiler.ops.arguments import require
from clinfer.compiler.ops.registry import Node, Operator, find_operator
from clinfer.compiler.user_kernels import REGISTERED, UserKernel


def meaning_of(domain: str, name: str, opset: int) -> Operator | None:
    """The user's kernel if there is one, else clinfer's own."""
    kernel = REGISTERED.get((domain, name))
    return (
        find_operator(domain, name, opset) if kernel is None else Operator(partial(_lower, kernel), since=1)
    )


def _in_kernel(dtype: np.dtype) -> np.dtype:
    """Half precision is widened, so that one source serves every device."""
    return computed_in(dtype) if is_float(dtype) else dtype


def _lower(kernel: UserKernel, *inputs: Tensor, node: Node, **_: object) -> tuple[Tensor, ...]:
    fits = (
        len(inputs) == len(kernel.inputs) and None not in inputs and len(node.wanted) <= len(kernel.outputs)
    )
    require(fits, f"its kernel takes {list(kernel.inputs)} and gives {list(kernel.outputs)}")
    attributes = {}
    for name, default in kernel.attributes.items():
        given = node.source.get(name, default)
        whole = isinstance(default, int)
        require(
            isinstance(given, int if whole else int | float), f"its attribute '{name}' is not like {default}"
        )
        attributes[name] = int(given) if whole else float(given)
    declared = [describe(*inputs, **attributes) for describe in kernel.outputs.values()]
    count = (
        sizes.product(declared[0][0])
        if kernel.work_items is None
        else kernel.work_items(*inputs, **attributes)
    )
    results = build.routine(
        "user",
        [x.cast(_in_kernel(x.dtype)) for x in inputs],
        [(shape, _in_kernel(np.dtype(dtype))) for shape, dtype in declared],
        names=[*kernel.inputs, *kernel.outputs],
        source=kernel.source,
        helpers=kernel.helpers,
        attributes=attributes,
        work_items=count,
    )
    return tuple(result.cast(np.dtype(dtype)) for result, (_, dtype) in zip(results, declared, strict=True))
