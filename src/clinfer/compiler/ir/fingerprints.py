"""Names a constant by how it is made, which is far quicker than making it."""

import hashlib
from typing import Any

import numpy as np

from clinfer.compiler.ir.sizes import Atom, Expr
from clinfer.compiler.ir.tensor import Constant, Contract, Map, Tensor, in_order
from clinfer.compiler.ir.values import Value

_QUICK_TO_HASH = 16 << 10  # bytes


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="surrogatepass")).hexdigest()[:40]


def fingerprint(tensor: Tensor, known: dict[Tensor, str]) -> str:
    """Among one model's constants, equal fingerprints mean equal values."""
    for item in in_order([tensor], stop=known.__contains__):
        if item not in known:
            known[item] = digest(item.shape, item.dtype.name, _recipe(item, known))
    return known[tensor]


def _recipe(tensor: Tensor, known: dict[Tensor, str]) -> str:
    definition = tensor.definition
    if isinstance(definition, Constant):
        if definition.name and definition.array.nbytes > _QUICK_TO_HASH:
            return f"initializer {definition.name}"
        return hashlib.sha256(
            np.ascontiguousarray(definition.array).reshape(-1).view(np.uint8).data
        ).hexdigest()
    assert isinstance(definition, Map | Contract)
    names: dict[Any, str] = {axis: f"axis {number}" for number, axis in enumerate(definition.axes)}

    def name(node: Any) -> str:
        if isinstance(node, tuple):
            return f"({', '.join(map(name, node))})"
        if isinstance(node, Tensor):
            return known[node]
        if not isinstance(node, Value | Expr | Atom):
            return repr(node)
        if node not in names:
            if isinstance(node, Expr):
                parts: Any = sorted(
                    (factor, sorted(map(name, atoms))) for atoms, factor in node.terms.items()
                )
            elif isinstance(node, Atom):
                parts = node.kind, name(node.args), len(names) * (node.kind == "axis")
            else:
                parts = node.op, node.dtype.name, name(node.args)
            names[node] = digest(parts)
        return names[node]

    return name(definition.body)
