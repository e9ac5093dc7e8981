"""ONNX operators, each a short function that returns primitives. One family a file."""

from clinfer.ops import (  # noqa: F401  (importing a family registers its operators)
    activations,
    casts,
    convolution,
    elementwise,
    gathers,
    generators,
    normalisation,
    pooling,
    products,
    reductions,
    views,
)
from clinfer.ops.lowering import InputSpec, lower_model

__all__ = ["InputSpec", "lower_model"]
