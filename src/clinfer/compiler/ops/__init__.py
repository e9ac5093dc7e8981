"""ONNX operators, each a short function that returns primitives. One family a file."""

from clinfer.compiler.ops import (  # noqa: F401  (importing a family registers its operators)
    activations,
    attention,
    casts,
    control_flow,
    convolution,
    einsum,
    elementwise,
    gathers,
    generators,
    microsoft,
    normalisation,
    pooling,
    products,
    quantisation,
    randomness,
    recurrent,
    reductions,
    resize,
    sampling,
    scans,
    scatters,
    selection,
    sequences,
    signal,
    views,
    withdrawn,
)
from clinfer.compiler.ops.lowering import InputSpec, lower_model

__all__ = ["InputSpec", "lower_model"]
