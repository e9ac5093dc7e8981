"""Arithmetic, logic and comparisons, with broadcasting."""

from functools import partial, reduce

import numpy as np

from clinfer.compiler.ir.dtypes import FLOAT32, FLOAT64, INT64, is_float, is_raw
from clinfer.compiler.ir.tensor import Tensor, elementwise
from clinfer.compiler.ir.values import Value, const
from clinfer.compiler.ops.arguments import as_float, require_choice, scalar
from clinfer.compiler.ops.casts import convert
from clinfer.compiler.ops.registry import operator

_UNARY = {
    "Neg": "neg", "Abs": "abs", "Floor": "floor", "Ceil": "ceil", "Round": "rint", "Sqrt": "sqrt",
    "Exp": "exp", "Expm1": "expm1", "Log": "log", "Log1p": "log1p", "Not": "not", "BitwiseNot": "not",
    "Sin": "sin", "Cos": "cos", "Tan": "tan", "Asin": "asin", "Acos": "acos", "Atan": "atan",
    "Sinh": "sinh", "Cosh": "cosh", "Tanh": "tanh", "Asinh": "asinh", "Acosh": "acosh", "Atanh": "atanh",
}  # fmt: skip
_BINARY = {
    "Add": "add", "Sub": "sub", "Mul": "mul", "Div": "div", "Equal": "eq", "Less": "lt", "LessOrEqual": "le",
    "And": "and", "Or": "or", "Xor": "xor", "BitwiseAnd": "and", "BitwiseOr": "or", "BitwiseXor": "xor",
}  # fmt: skip
_VARIADIC = {"Sum": "add", "Max": "max", "Min": "min"}


def _unary(op: str, x: Tensor) -> Tensor:
    return x.apply(op)


def _binary(op: str, left: Tensor, right: Tensor) -> Tensor:
    return Tensor.combine(op, left, right)


def _variadic(op: str, first: Tensor, *others: Tensor) -> Tensor:
    return reduce(partial(_binary, op), others, first)


for _table, _function in ((_UNARY, _unary), (_BINARY, _binary), (_VARIADIC, _variadic)):
    for _name, _op in _table.items():
        operator(_name)(partial(_function, _op))


@operator("Greater")
def greater(left: Tensor, right: Tensor) -> Tensor:
    return left > right


@operator("GreaterOrEqual")
def greater_or_equal(left: Tensor, right: Tensor) -> Tensor:
    return left >= right


@operator("Mean", widen=True)
def mean(first: Tensor, *others: Tensor) -> Tensor:
    return _variadic("add", first, *others) / (1 + len(others))


@operator("Where")
def where(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    return condition.where(if_true, if_false)


@operator("Reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return 1 / x


@operator("Erf")
def erf(x: Tensor) -> Tensor:
    return x.erf() if is_float(x.dtype) else x.cast(FLOAT32).erf().cast(x.dtype)


@operator("Sign")
def sign(x: Tensor) -> Tensor:
    return elementwise(lambda value: (value > 0).where(1, (value < 0).where(-1, value)), x, dtype=x.dtype)


@operator("Clip")
def clip(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    x = x if min is None else x.maximum(scalar(min).cast(x.dtype))
    return x if max is None else x.minimum(scalar(max).cast(x.dtype))


@operator("IsNaN")
def is_nan(x: Tensor) -> Tensor:
    return (convert(x, FLOAT32) if is_raw(x.dtype) else x).is_nan()


@operator("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    x = convert(x, FLOAT32) if is_raw(x.dtype) else x
    return (x.equals(np.inf) & bool(detect_positive)) | (x.equals(-np.inf) & bool(detect_negative))


@operator("Mod")
def mod(dividend: Tensor, divisor: Tensor, *, fmod: int = 0) -> Tensor:
    def floored(left: Value, right: Value) -> Value:
        rest = left.rem(right)
        if is_float(rest.dtype):  # even a remainder of 0 takes the divisor's sign
            rest = rest.equals(0).where((right < 0).where(const(-0.0, rest.dtype), 0), rest)
        return (((rest < 0) & (right > 0)) | ((rest > 0) & (right < 0))).where(rest + right, rest)

    if fmod or dividend.dtype.kind == "u":
        return dividend.rem(divisor)
    return elementwise(floored, dividend, divisor, dtype=dividend.dtype)


@operator("BitShift")
def bit_shift(x: Tensor, amount: Tensor, *, direction: str) -> Tensor:
    require_choice("direction", direction, "LEFT", "RIGHT")
    width = 8 * x.dtype.itemsize
    too_far = (amount < 0) | (amount >= width)
    amount = too_far.where(width - 1, amount)
    if direction == "RIGHT" and x.dtype.kind == "i":
        return x >> amount  # the sign fills the result
    return too_far.where(0, x << amount if direction == "LEFT" else x >> amount)


@operator("Pow")
def power(base: Tensor, exponent: Tensor) -> Tensor:
    if is_float(base.dtype):
        wide = FLOAT64 if base.dtype == FLOAT64 else FLOAT32
        return elementwise(lambda left, right: left ** right.cast(wide), base, exponent, dtype=base.dtype)
    if is_float(exponent.dtype):
        real = as_float(base)
        return (real ** exponent.cast(real.dtype)).cast(base.dtype)
    return elementwise(_integer_power, base, exponent, dtype=base.dtype)


def _integer_power(base: Value, exponent: Value) -> Value:
    """By squaring, since floats lose large powers. Past 63, only 0, 1 and -1 don't overflow."""
    exponent = exponent.cast(INT64)
    odd = (exponent & 1).equals(1)
    result, square = const(1, base.dtype), base
    for bit in range(6):
        result = result * ((exponent >> bit) & 1).equals(1).where(square, 1)
        needed = (exponent >> bit + 1 > 0).where(square, 1)  # an idle square may pass a device's 32 bits
        square = needed * needed
    extreme = abs(base).equals(1).where(odd.where(base, 1), 0)
    return ((exponent < 0) | (exponent > 63)).where(extreme, result)
