"""The elementwise operations: how they are spelled on values and tensors, and what they mean."""

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np

COMPARISONS = ("lt", "le", "eq")
REDUCTIONS = {"sum": "add", "product": "mul", "greatest": "max", "least": "min"}


def _divide(left: Any, right: Any) -> Any:
    if left.dtype.kind == "f":
        return left / right
    return (left - np.fmod(left, right)) // right


def _erf(values: Any) -> Any:
    return np.vectorize(math.erf, otypes=[values.dtype])(values)


def _steps(number: Any, zero: Any) -> Any:
    """The nearest whole number that gives a byte when the zero point is added. NaN gives the lowest."""
    return np.fmin(np.fmax(np.rint(number), -zero), 255 - zero) + 0


# Integer division rounds towards zero, and gives 0 for a divisor of 0. A shift past the width gives 0.
MEANINGS: dict[str, Callable[..., Any]] = {
    "neg": np.negative, "abs": np.abs, "floor": np.floor, "ceil": np.ceil, "rint": np.rint, "trunc": np.trunc,
    "sqrt": np.sqrt, "exp": np.exp, "expm1": np.expm1, "log": np.log, "log1p": np.log1p, "erf": _erf,
    "sin": np.sin, "cos": np.cos, "tan": np.tan, "asin": np.arcsin, "acos": np.arccos, "atan": np.arctan,
    "sinh": np.sinh, "cosh": np.cosh, "tanh": np.tanh,
    "asinh": np.arcsinh, "acosh": np.arccosh, "atanh": np.arctanh,
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": _divide, "rem": np.fmod, "pow": np.power,
    "max": np.maximum, "min": np.minimum, "lt": np.less, "le": np.less_equal, "eq": np.equal,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert,
    "shl": np.left_shift, "shr": np.right_shift, "where": np.where,
    "steps": _steps, "quantise": lambda number, zero: (_steps(number, zero) + zero).astype(np.uint8),
}  # fmt: skip


def _forward(op: str) -> Callable[..., Any]:
    return lambda self, *others: self.combine(op, self, *others)


def _reflected(op: str) -> Callable[..., Any]:
    return lambda self, other: self.combine(op, other, self)


class Arithmetic:
    """Operands share one type, which Python numbers and sizes adopt. `==` stays identity: use `equals`."""

    __array_ufunc__ = None

    @classmethod
    def combine(cls, op: str, *operands: Any) -> Self:
        raise NotImplementedError

    __add__, __radd__ = _forward("add"), _reflected("add")
    __sub__, __rsub__ = _forward("sub"), _reflected("sub")
    __mul__, __rmul__ = _forward("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _forward("div"), _reflected("div")
    __pow__, __rpow__ = _forward("pow"), _reflected("pow")
    __and__, __rand__ = _forward("and"), _reflected("and")
    __or__, __ror__ = _forward("or"), _reflected("or")
    __xor__, __rxor__ = _forward("xor"), _reflected("xor")
    __lshift__, __rlshift__ = _forward("shl"), _reflected("shl")
    __rshift__, __rrshift__ = _forward("shr"), _reflected("shr")
    __lt__, __gt__ = _forward("lt"), _reflected("lt")
    __le__, __ge__ = _forward("le"), _reflected("le")
    __neg__, __invert__, __abs__ = _forward("neg"), _forward("not"), _forward("abs")
    equals, rem = _forward("eq"), _forward("rem")
    quantise = _forward("quantise")
    maximum, minimum = _forward("max"), _forward("min")
    floor, ceil, rint, trunc = _forward("floor"), _forward("ceil"), _forward("rint"), _forward("trunc")
    sqrt, exp, log = _forward("sqrt"), _forward("exp"), _forward("log")
    tanh, erf, sin, cos = _forward("tanh"), _forward("erf"), _forward("sin"), _forward("cos")

    def apply(self, op: str) -> Self:
        """Any one-argument operation of `MEANINGS`, by name."""
        return self.combine(op, self)

    def where(self, if_true: Any, if_false: Any) -> Self:
        return self.combine("where", self, if_true, if_false)

    def clip(self, low: Any, high: Any) -> Self:
        return self.maximum(low).minimum(high)

    def sigmoid(self) -> Self:
        return 1 / (1 + (-self).exp())

    def is_nan(self) -> Self:
        return ~self.equals(self)

    def __bool__(self) -> bool:
        raise TypeError("A value is not known while lowering: use `where`, or ask for it on the host.")
