"""Which tensors and products may be half. Arithmetic inside a kernel is fp32 whatever is chosen here."""

from collections.abc import Sequence

from clinfer.ir.arithmetic import REDUCTIONS
from clinfer.ir.dtypes import FLOAT16, FLOAT32
from clinfer.ir.evaluate import evaluate
from clinfer.ir.rewriting import walk
from clinfer.ir.tensor import Attention, Contract, Map, Tensor
from clinfer.ir.values import Value

_SAFE_MAGNITUDE = 2048.0  # half holds every integer up to here
_LARGEST_HALF = 65504.0
_BOUNDED = ("sin", "cos", "tanh", "erf", "lt", "le", "eq", "round_to")
_GROWING = ("exp", "expm1", "pow", "sinh", "cosh", "tan", "sum", "product")


def find_wide(tensors: Sequence[Tensor]) -> set[Tensor]:
    """Tensors that may need fp32's range or digits: masks, positions, squares, and what is made of them."""
    wide: set[Tensor] = set()
    normalised: set[Tensor] = set()  # statistics: dividing by one brings values back near 1
    for tensor in tensors:
        definition = tensor.definition
        if tensor.dtype == FLOAT16 or tensor.dtype.kind != "f":
            continue
        if isinstance(definition, Contract) and any(source in wide for source in tensor.sources):
            wide.add(tensor)
        if not isinstance(definition, Map):
            continue
        parts = list(walk(definition.body))
        same_size = [source for source in tensor.sources if source.size == tensor.size]
        if any(_is_statistic(part) for part in parts) or any(source in normalised for source in same_size):
            if not any(source not in normalised and not source.is_constant for source in same_size):
                normalised.add(tensor)
        rescaled = tensor not in normalised and definition.body.op in ("div", "mul")
        if not (rescaled and normalised.intersection(tensor.sources)) and _is_wide(parts, wide):
            wide.add(tensor)
    return wide


def _is_statistic(value: Value) -> bool:
    return value.op in REDUCTIONS and not is_window(value)


def is_window(reduction: Value) -> bool:
    """Pooling or a depthwise convolution, as against a sum over whole axes."""
    inner = frozenset(reduction.args[1])
    places = [place for part in walk(reduction.args[0]) if part.op == "load" for place in part.index]
    return any(not isinstance(place, int) and place.axes & inner and place.axes - inner for place in places)


def _is_wide(parts: list[Value], wide_tensors: set[Tensor]) -> bool:
    wide: set[Value] = set()
    for part in parts:
        operands = [arg for arg in part.args if isinstance(arg, Value)]
        if part.op in _BOUNDED or part.dtype.kind != "f":
            found = False
        elif part.op == "const":
            found = abs(part.number) > _SAFE_MAGNITUDE
        elif part.op == "cast":
            found = operands[0].dtype.itemsize > 1 and (operands[0].dtype.kind != "f" or operands[0] in wide)
        elif part.op == "load":
            found = part.source in wide_tensors
        elif part.op == "div" and operands[0].op == "const":
            found = operands[0] in wide  # a sigmoid's exponential does not make it large
        elif part.op in ("min", "max", "greatest", "least") and any(item.op == "const" for item in operands):
            found = any(item in wide and item.op != "const" for item in operands)
        elif part.op == "greatest":
            found = any(item.op == "load" and item in wide for item in parts)  # not for its padding of -inf
        else:
            grows = part.op in _GROWING and not (part.op == "sum" and is_window(part))
            found = (
                grows or (part.op == "mul" and operands[0] is operands[1]) or not wide.isdisjoint(operands)
            )
        if found:
            wide.add(part)
    return parts[-1] in wide


def fits_half(constant: Tensor) -> bool:
    array = evaluate(constant)
    return not array.size or max(-float(array.min()), float(array.max())) <= _LARGEST_HALF


def runs_in_half(tensor: Tensor, wide: set[Tensor], allowed: bool) -> bool:
    definition = tensor.definition
    assert isinstance(definition, Contract | Attention)
    operands = [
        load.source for load in definition.expressions[: 2 if isinstance(definition, Contract) else 3]
    ]
    if tensor.dtype == FLOAT16:
        return True
    if not allowed or tensor.dtype != FLOAT32:
        return False
    return all(fits_half(item) if item.is_constant else item not in wide for item in operands)
