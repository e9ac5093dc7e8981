"""Matrix products and determinants."""

from collections.abc import Sequence
from typing import Any

from clinfer.compiler.ir import build, values
from clinfer.compiler.ir.dtypes import is_float
from clinfer.compiler.ir.notes import assume_equal
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.tensor import Tensor, compute
from clinfer.compiler.ir.values import Value
from clinfer.compiler.ops.arguments import as_float, require, require_rank, require_shape
from clinfer.compiler.ops.reductions import position_of_extreme
from clinfer.compiler.ops.registry import Unsupported, operator

_LARGEST_DETERMINANT = 32  # each row costs a few kernels


def transposed(x: Tensor) -> Tensor:
    """With the last two axes swapped."""
    return build.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


@operator("MatMul")
def _matmul(left: Tensor, right: Tensor) -> Tensor:
    return matmul(left, right)


def matmul(left: Tensor, right: Tensor, dtype: Any = None) -> Tensor:
    require(left.rank and right.rank, "a scalar is no matrix")
    result = build.matmul(
        build.reshape(left, (1, *left.shape)) if left.rank == 1 else left,
        build.reshape(right, (*right.shape, 1)) if right.rank == 1 else right,
        dtype,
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
    require_rank(right, "B", 2)
    product = matmul(
        transposed(left) if trans_a and left.rank > 1 else left, transposed(right) if trans_b else right
    )
    result = _scaled(product, alpha)
    if bias is not None and beta != 0:
        shift = _scaled(bias, beta)
        result = result + shift if result.dtype == shift.dtype else as_float(result) + as_float(shift)
        require_shape(result, product.shape, "C")
    return result.cast(left.dtype)


@operator("Det", widen=True, note=f"matrices of at most {_LARGEST_DETERMINANT} rows")
def determinant(x: Tensor) -> Tensor:
    """Gaussian elimination with row pivoting, a column at a time."""
    require(x.rank >= 2, "its input is no matrix")
    order = int(assume_equal(x.shape[-1], x.shape[-2], "its matrices are not square"))
    if order > _LARGEST_DETERMINANT:
        raise Unsupported(f"its matrices have more than {_LARGEST_DETERMINANT} rows")
    result = build.full(x.shape[:-2], 1, x.dtype)
    for _ in range(order):
        pivots, x = _eliminated(x)
        result = result * pivots
    return result


def _eliminated(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each matrix's signed pivot, and what is left without the pivot's row and the first column."""
    *batch, order, _ = x.shape
    best = position_of_extreme("greatest", abs(build.narrow(x, x.rank - 1, 0, 1)), x.rank - 2)

    def pivot_row(item: Sequence[Size], column: Size) -> Value:
        return x.at(*item, values.lookup(best.at(*item, 0, 0), order), column)

    def rest(*index: Size) -> Value:
        *item, row, column = index
        swapped = best.at(*item, 0, 0).equals(row + 1)
        first, own = (swapped.where(x.at(*item, 0, at), x.at(*item, row + 1, at)) for at in (0, column + 1))
        pivot = pivot_row(item, 0)
        return own - pivot.equals(0).where(0, first / pivot) * pivot_row(item, column + 1)

    def signed(*item: Size) -> Value:
        return best.at(*item, 0, 0).equals(0).where(pivot_row(item, 0), -pivot_row(item, 0))

    return compute(batch, signed), compute((*batch, order - 1, order - 1), rest)
