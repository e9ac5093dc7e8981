"""Activation functions, and softmax."""

import math

from clinfer.compiler.ir import build, sizes
from clinfer.compiler.ir.tensor import Tensor, compute
from clinfer.compiler.ir.values import as_value
from clinfer.compiler.ops.arguments import as_float, axis_of, require_choice
from clinfer.compiler.ops.reductions import position_of_extreme, total
from clinfer.compiler.ops.registry import Node, operator


@operator("Relu")
def relu(x: Tensor) -> Tensor:
    return x.maximum(0)


@operator("LeakyRelu", widen=True)
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return (x < 0).where(alpha * x, x)


@operator("PRelu")
def parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    return (x < 0).where(slope * x, x)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return (x > alpha).where(x, 0)


@operator("Elu", widen=True)
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return (x < 0).where(alpha * x.minimum(0).apply("expm1"), x)


@operator("Celu", widen=True)
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x.maximum(0) + (alpha * (x / alpha).apply("expm1")).minimum(0)


@operator("Selu", widen=True)
def selu(x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Tensor:
    return gamma * elu(x, alpha=alpha)


@operator("Sigmoid", widen=True)
def sigmoid(x: Tensor) -> Tensor:
    return x.sigmoid()


@operator("HardSigmoid", widen=True)
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return (alpha * x + beta).clip(0, 1)


@operator("HardSwish", widen=True)
def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, alpha=1 / 6)


@operator("Swish", widen=True)
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * (alpha * x).sigmoid()


@operator("Softplus", widen=True)
def softplus(x: Tensor) -> Tensor:
    return x.maximum(0) + (-abs(x)).exp().apply("log1p")  # exp(x) itself overflows from 89 on


@operator("Softsign", widen=True)
def softsign(x: Tensor) -> Tensor:
    return x / (1 + abs(x))


@operator("Mish", widen=True)
def mish(x: Tensor) -> Tensor:
    return x * softplus(x).tanh()


@operator("Gelu", widen=True)
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    require_choice("approximation", approximate, "none", "tanh")
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh())
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())


@operator("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    real = as_float(x)
    return (real < -lambd).where(real + bias, (real > lambd).where(real - bias, 0)).cast(x.dtype)


def softmax_axes(x: Tensor, axis: int | None, opset: int) -> list[int]:
    """Before opset 13, everything from the axis on is one row."""
    if opset >= 13:
        return [axis_of(-1 if axis is None else axis, x.rank)]
    return list(range(axis_of(1 if axis is None else axis, x.rank), x.rank))


@operator("Softmax", widen=True)
def softmax(x: Tensor, *, axis: int | None = None, node: Node) -> Tensor:
    return build.softmax(x, softmax_axes(x, axis, node.opset))


@operator("LogSoftmax", widen=True)
def log_softmax(x: Tensor, *, axis: int | None = None, node: Node) -> Tensor:
    axes = softmax_axes(x, axis, node.opset)
    shifted = x - build.reduce_axes("greatest", x, axes)
    # The sum is 1 and a rest. Kept apart from the 1, a tiny rest is not rounded away.
    peaks = shifted.equals(0)
    rest = total(peaks.where(0, shifted.exp()), axes) + (total(peaks.cast(x.dtype), axes) - 1)
    return shifted - rest.apply("log1p")


@operator("Hardmax")
def hardmax(x: Tensor, *, axis: int | None = None, node: Node) -> Tensor:
    axes = softmax_axes(x, axis, node.opset)
    first = axes[0]
    rows = x if len(axes) == 1 else build.reshape(x, (*x.shape[:first], sizes.product(x.shape[first:])))
    places = compute(rows.shape, lambda *index: as_value(index[first]))
    return build.reshape(places.equals(position_of_extreme("greatest", rows, first)).cast(x.dtype), x.shape)
