"""Signed and unsigned bytes are the same steps, 128 apart. One is the other with its top bit flipped."""

from clinfer.compiler.ir.dtypes import INT8, UINT8
from clinfer.compiler.ir.sizes import position
from clinfer.compiler.ir.tensor import Map, Tensor, elementwise
from clinfer.compiler.ir.values import Value

SIGN = 128


def flipped(byte: Value) -> Value:
    return (byte.bitcast(UINT8) ^ SIGN).bitcast(UINT8 if byte.dtype == INT8 else INT8)


def with_other_sign(codes: Tensor) -> Tensor:
    return elementwise(flipped, codes)


def unsigned(codes: Tensor) -> Tensor:
    """Signed codes plus 128: the tensor that they were made from, if there is one."""
    definition = codes.definition
    if isinstance(definition, Map) and len(codes.sources) == 1:
        (source,), index = codes.sources, tuple(map(position, definition.axes))
        if (
            source.shape == codes.shape
            and source.dtype == UINT8
            and definition.body is flipped(source.load(index))
        ):
            return source
    return with_other_sign(codes)
