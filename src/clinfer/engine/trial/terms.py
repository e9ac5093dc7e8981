"""What both sides of the trial speak of. The parent imports neither onnx nor the compiler."""

from dataclasses import dataclass

from clinfer.runtime.description import Precision

IN_BYTES = "8-bit product"
TOLERANCES = {"fp32": 2e-5, "fp16": 4e-3}  # the largest error, as a share of the largest result


@dataclass(frozen=True)
class Layer:
    name: str
    precision: Precision

    def __str__(self) -> str:
        return self.name if self.name == IN_BYTES else f"{self.precision} {self.name}"


@dataclass(frozen=True)
class Timing:
    seconds: float  # the best sample
    is_steady: bool  # enough others came near it, so other work didn't decide it
    flops: int


LAYERS = (
    Layer("convolution", "fp32"),
    Layer("product", "fp32"),
    Layer("convolution", "fp16"),
    Layer("product", "fp16"),
    Layer("attention", "fp16"),
    Layer(IN_BYTES, "fp32"),
)
