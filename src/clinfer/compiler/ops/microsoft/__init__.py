"""The `com.microsoft` operators that ONNX Runtime's optimiser and quantiser write into published models."""

from clinfer.compiler.ops.microsoft import attention, blocks, fused, quantised  # noqa: F401
