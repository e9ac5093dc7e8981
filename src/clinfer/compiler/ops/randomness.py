"""Random numbers: a hash of each element's position, and of a key that the host draws for each run."""

import math
from collections.abc import Sequence

from clinfer.compiler.ir import build
from clinfer.compiler.ir.dtypes import BOOL, FLOAT32, UINT32
from clinfer.compiler.ir.indexing import ravel
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.tensor import Tensor, compute, constant
from clinfer.compiler.ir.values import Value, as_value
from clinfer.compiler.ops.arguments import number, require_rank, scalar, type_of
from clinfer.compiler.ops.reductions import position_of_extreme
from clinfer.compiler.ops.registry import operator


def _mixed(bits: Value) -> Value:
    """MurmurHash3's finaliser: each bit of the input flips about half of the output's."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


def _uniforms(shape: Sequence[Size], seed: float | None, count: int = 1) -> list[Tensor]:
    """Independent tensors of float32 that lie strictly between 0 and 1."""
    (key,) = build.host_step("random_key", [], [([count, 2], UINT32)], {"seed": seed, "count": count})

    def stream(number: int) -> Tensor:
        def element(*index: Size) -> Value:
            bits = _mixed(
                _mixed(as_value(ravel(index, shape), UINT32) ^ key.at(number, 0)) + key.at(number, 1)
            )
            return ((bits >> 9).cast(FLOAT32) + 0.5) * 2.0**-23

        return compute(shape, element)

    return [stream(number) for number in range(count)]


def _uniform(shape: Sequence[Size], low: float, high: float, seed: float | None) -> Tensor:
    return low + _uniforms(shape, seed)[0] * (high - low)


def _normal(shape: Sequence[Size], mean: float, scale: float, seed: float | None) -> Tensor:
    radius, angle = _uniforms(shape, seed, 2)
    return mean + scale * (-2 * radius.log()).sqrt() * (2 * math.pi * angle).cos()


@operator("RandomUniform", repeatable=False)
def random_uniform(
    *, shape: Sequence[int], dtype: int = 1, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Tensor:
    return _uniform(shape, low, high, seed).cast(type_of(dtype))


@operator("RandomUniformLike", repeatable=False)
def random_uniform_like(
    x: Tensor, *, dtype: int | None = None, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Tensor:
    return _uniform(x.shape, low, high, seed).cast(type_of(dtype) if dtype else x.dtype)


@operator("RandomNormal", repeatable=False)
def random_normal(
    *, shape: Sequence[int], dtype: int = 1, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Tensor:
    return _normal(shape, mean, scale, seed).cast(type_of(dtype))


@operator("RandomNormalLike", repeatable=False)
def random_normal_like(
    x: Tensor, *, dtype: int | None = None, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Tensor:
    return _normal(x.shape, mean, scale, seed).cast(type_of(dtype) if dtype else x.dtype)


@operator("Bernoulli", repeatable=False)
def bernoulli(x: Tensor, *, dtype: int | None = None, seed: float | None = None) -> Tensor:
    return (_uniforms(x.shape, seed)[0] < x.cast(FLOAT32)).cast(type_of(dtype) if dtype else x.dtype)


@operator("Multinomial", repeatable=False)
def multinomial(logits: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Tensor:
    """The greatest of the logits plus Gumbel noise is a sample of their softmax."""
    require_rank(logits, "input", 2)
    batch, classes = logits.shape
    noise = -(-_uniforms((batch, sample_size, classes), seed)[0].log()).log()
    picks = position_of_extreme(
        "greatest", build.reshape(logits.cast(FLOAT32), (batch, 1, classes)) + noise, 2
    )
    return build.reshape(picks, (batch, sample_size)).cast(type_of(dtype))


@operator("Dropout", since=10, repeatable=False)
def dropout(
    x: Tensor, ratio: Tensor | None = None, training_mode: Tensor | None = None, *, seed: int | None = None
) -> tuple[Tensor, Tensor]:
    if training_mode is None or (training_mode.is_constant and not number(training_mode)):
        return x, build.full(x.shape, True, BOOL)
    share = scalar(training_mode).where(constant(0.5) if ratio is None else scalar(ratio).cast(FLOAT32), 0)
    kept = _uniforms(x.shape, seed)[0] >= share
    return kept.where(x * (1 / (1 - share)).cast(x.dtype), 0), kept


@operator("Dropout", ignores=("ratio",))
def dropout_with_float_mask(x: Tensor) -> tuple[Tensor, Tensor]:
    return x, build.full(x.shape, 1, x.dtype)
