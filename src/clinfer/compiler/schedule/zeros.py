"""Which products can leave out the zeros among their activations. After a ReLU, most are."""

import math

from clinfer.compiler.ir.sizes import is_static
from clinfer.compiler.ir.tensor import Contract, Map
from clinfer.compiler.ir.values import Value
from clinfer.compiler.schedule.weights import column_peaks, is_constant, weight_axes


def may_skip_zeros(product: Contract) -> bool:
    """Zero times a weight must be zero, so none may be infinite or NaN."""
    extents = [axis.extent for axis in (*product.inner, *weight_axes(product))]
    is_fixed = is_constant(product.right) and is_static(extents)
    return is_fixed and _is_rectified(product.left) and math.isfinite(column_peaks(product).max(initial=0))


def _is_rectified(value: Value) -> bool:
    """Whether a ReLU lies behind it, with only steps between that keep zeros. Kernels still count them."""
    pending, seen = [(value, False)], set[tuple[Value, bool]]()
    while pending:
        if (entry := pending.pop()) in seen:
            continue
        seen.add(entry)
        part, is_factor = entry
        operands = [arg for arg in part.args if isinstance(arg, Value) and arg.dtype == part.dtype]
        if part.op == "max" and any(arg.is_number(0) for arg in operands):
            return True
        if part.op == "load" and isinstance(part.source.definition, Map):
            pending.append((part.source.definition.body, is_factor))
        # A factor that is clipped from above too is a gate, as in a hard swish, and is seldom shut.
        elif part.op in ("mul", "max", "where", "greatest") or (part.op == "min" and not is_factor):
            pending += [(arg, is_factor or part.op == "mul") for arg in operands]
    return False
