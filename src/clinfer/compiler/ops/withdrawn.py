"""Experimental operators that ONNX dropped in opset 10. Models converted from Core ML and Caffe have them."""

from collections.abc import Sequence

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.notes import assume_at_least
from clinfer.compiler.ir.tensor import Tensor, constant
from clinfer.compiler.ops.activations import softplus
from clinfer.compiler.ops.arguments import along, require, require_rank
from clinfer.compiler.ops.registry import operator
from clinfer.compiler.ops.views import padded, slice_

operator("DynamicSlice")(slice_)


@operator("Affine", widen=True)
def affine(x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return alpha * x + beta


@operator("ImageScaler", widen=True)
def image_scaler(x: Tensor, *, scale: float = 1.0, bias: Sequence[float] = (0.0,)) -> Tensor:
    require_rank(x, "input", 4)
    return scale * x + along(constant(bias, x.dtype), 1, x.rank)


@operator("ScaledTanh", widen=True)
def scaled_tanh(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return alpha * (beta * x).tanh()


@operator("ParametricSoftplus", widen=True)
def parametric_softplus(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return alpha * softplus(beta * x)


@operator("Crop")
def crop(x: Tensor, *, border: Sequence[int], scale: Sequence[int] = ()) -> Tensor:
    """`border` is left, top, right and bottom. `scale` is the height and width to keep."""
    require_rank(x, "input", 4)
    left, top, right, bottom = border
    if scale:
        bottom, right = x.shape[2] - top - scale[0], x.shape[3] - left - scale[1]  # type: ignore[assignment]
    assume_at_least(sizes.minimum(bottom, right), 0, "it keeps more than there is")
    require(min(border) >= 0, f"its border {list(border)} is negative")
    return padded(x, {2: (-top, -bottom), 3: (-left, -right)}, "constant")
