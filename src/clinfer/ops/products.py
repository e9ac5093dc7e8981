"""Matrix products."""

from clinfer.ir import build
from clinfer.ir.dtypes import is_float
from clinfer.ir.tensor import Tensor
from clinfer.ops.arguments import as_float, require, require_rank, require_shape
from clinfer.ops.registry import operator


def transposed(x: Tensor) -> Tensor:
    """With the last two axes swapped."""
    return build.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


@operator("MatMul")
def matmul(left: Tensor, right: Tensor) -> Tensor:
    require(left.rank and right.rank, "a scalar is no matrix")
    result = build.matmul(
        build.reshape(left, (1, *left.shape)) if left.rank == 1 else left,
        build.reshape(right, (*right.shape, 1)) if right.rank == 1 else right,
    )
    *batch, rows, columns = result.shape
    return build.reshape(result, (*batch, *[rows] * (left.rank > 1), *[columns] * (right.rank > 1)))


def _scaled(x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    return x * factor if is_float(x.dtype) or float(factor).is_integer() else as_float(x) * factor


@operator("Gemm")
def gemm(
    left: Tensor,
    right: Tensor,
    bias: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Tensor:
    require_rank(left, "A", 2)
    require_rank(right, "B", 2)
    product = build.matmul(transposed(left) if trans_a else left, transposed(right) if trans_b else right)
    result = _scaled(product, alpha)
    if bias is not None and beta != 0:
        shift = _scaled(bias, beta)
        result = result + shift if result.dtype == shift.dtype else as_float(result) + as_float(shift)
        require_shape(result, product.shape, "C")
    return result.cast(left.dtype)
