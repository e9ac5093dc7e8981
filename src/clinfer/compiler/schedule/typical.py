"""What cost rules take each open size for: a model that strides far is meant for long inputs."""

from collections.abc import Sequence

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.tensor import Tensor

_SHORTEST = 7  # the side of a classifier's last image
_LARGEST = 1 << 14


def settle_typical_sizes(tensors: Sequence[Tensor]) -> None:
    for size in dict.fromkeys(size for tensor in tensors for size in tensor.shape):
        if len(symbols := sizes.symbols_of(size)) != 1:
            continue
        (symbol,) = symbols
        before = symbol.typical
        while sizes.typical_value(size) < _SHORTEST and symbol.typical < _LARGEST:
            symbol.typical *= 2
        if sizes.typical_value(size) < _SHORTEST:  # it doesn't grow with the input
            symbol.typical = before
