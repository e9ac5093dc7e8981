"""Fourier transforms as matrix products. A long one is split into two shorter ones, as in an FFT."""

import math

import numpy as np

from clinfer.compiler.ir import build, sizes
from clinfer.compiler.ir.dtypes import FLOAT64
from clinfer.compiler.ir.notes import assume_at_least, assume_equal
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.tensor import Tensor, compute, constant
from clinfer.compiler.ir.values import Value, as_value
from clinfer.compiler.ops.arguments import (
    axis_of,
    number,
    opaque,
    open_size,
    require,
    require_rank,
    type_of,
)
from clinfer.compiler.ops.products import matmul, transposed
from clinfer.compiler.ops.registry import Node, operator

_LONGEST_DIRECT = 1024
Complex = tuple[Tensor, Tensor | None]  # the real part, and the imaginary one unless it is 0


def _roots(rows: Size, columns: Size, length: Size, dtype: np.dtype) -> tuple[Tensor, Tensor]:
    """exp(-2πi · row · column / length). Angles are reduced in integers, so that zeros are exact."""
    exact = FLOAT64 if sizes.is_static([rows, columns, length]) else dtype  # a constant is made on the host

    def sine(quarters: Value) -> Value:
        turn = quarters.rem(4 * length)
        half = turn.rem(2 * length)
        value = (half.minimum(2 * length - half).cast(exact) * (math.pi / 2) / length).sin()
        return (turn < 2 * length).where(value, -value).cast(dtype)

    real = compute((rows, columns), lambda row, column: sine(opaque(row) * column * 4 + length))
    return real, compute((rows, columns), lambda row, column: -sine(opaque(row) * column * 4))


def _transform(signal: Complex, count: Size) -> tuple[Tensor, Tensor]:
    """The first `count` frequencies along the last axis."""
    real, imaginary = signal
    *batch, length = real.shape
    if isinstance(length, int) and length > _LONGEST_DIRECT:
        fine = next(factor for factor in range(math.isqrt(length), 0, -1) if length % factor == 0)
        if fine > 1:
            return _split_transform(signal, (*batch, length // fine, fine), count)
    cosine, sine = _roots(length, count, length, real.dtype)
    if imaginary is None:
        return matmul(real, cosine), matmul(real, sine)
    return matmul(real, cosine) - matmul(imaginary, sine), matmul(real, sine) + matmul(imaginary, cosine)


def _split_transform(signal: Complex, shape: tuple[Size, ...], count: Size) -> tuple[Tensor, Tensor]:
    *batch, coarse, fine = shape
    real, imaginary = (None if part is None else transposed(build.reshape(part, shape)) for part in signal)
    assert real is not None
    real, imaginary = _transform((real, imaginary), coarse)
    cosine, sine = _roots(fine, coarse, coarse * fine, real.dtype)
    turned = transposed(real * cosine - imaginary * sine), transposed(real * sine + imaginary * cosine)
    real, imaginary = (
        build.narrow(build.reshape(transposed(part), (*batch, coarse * fine)), len(batch), 0, count)
        for part in _transform(turned, fine)
    )
    return real, imaginary


def _is_complex(x: Tensor) -> bool:
    require(x.rank >= 2 and int(x.shape[-1]) in (1, 2), "its last axis should hold 1 or 2 numbers")
    return x.shape[-1] == 2


def _joined(*parts: Tensor) -> Tensor:
    return build.concat([build.reshape(part, (*part.shape, 1)) for part in parts], parts[0].rank)


@operator("DFT", widen=True)
def dft(
    x: Tensor,
    dft_length: Tensor | None = None,
    axis: Tensor | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    node: Node,
) -> Tensor:
    along = axis_of((1 if node.opset < 20 else -2) if axis is None else number(axis), x.rank)
    require(along < x.rank - 1, "its last axis holds the parts of a number, and is no signal")
    to_real = inverse and onesided
    length = 2 * (x.shape[along] - 1) if to_real else x.shape[along]
    length = length if dft_length is None else open_size(dft_length, low=1)
    assume_at_least(length, 1, "its signal is empty")
    others = [other for other in range(x.rank - 1) if other != along]

    def part(which: int) -> Tensor:
        def element(*index: Size) -> Value:
            place = sizes.minimum(index[-1], length - index[-1]) if to_real else index[-1]
            value = x.padded(*index[:along], place, *index[along:-1], which)
            if to_real and which:  # the missing half mirrors the given one
                value = as_value(index[-1]).equals(place).where(value, -value)
            return -value if inverse and which else value

        return compute([*(x.shape[other] for other in others), length], element)

    count = length // 2 + 1 if onesided and not inverse else length
    real, imaginary = _transform((part(0), part(1) if _is_complex(x) else None), count)
    if inverse:
        real, imaginary = real / length, -imaginary / length
    result = _joined(real) if to_real else _joined(real, imaginary)
    return build.transpose(result, [*range(along), x.rank - 2, *range(along, x.rank - 2), x.rank - 1])


@operator("STFT", widen=True)
def stft(
    x: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    x = build.reshape(x, (*x.shape, 1)) if x.rank == 2 else x  # as PyTorch exports a real signal
    require_rank(x, "signal", 3)
    step, length = open_size(frame_step, low=1), x.shape[1]
    if window is not None:
        require_rank(window, "window", 1)
        length = window.size
    if frame_length is not None:
        asked = open_size(frame_length, low=1)
        length = asked if window is None else assume_equal(length, asked, "its window is not one frame long")
    assume_at_least(step, 1, "its step is not positive")
    assume_at_least(x.shape[1], length, "its signal is shorter than a frame")
    shape = (x.shape[0], (x.shape[1] - length) // step + 1, length)

    def part(which: int) -> Tensor:
        frames = compute(shape, lambda item, frame, place: x.at(item, frame * step + place, which))
        return frames if window is None else frames * window

    return _joined(
        *_transform((part(0), part(1) if _is_complex(x) else None), length // 2 + 1 if onesided else length)
    )


@operator("MelWeightMatrix")
def mel_weight_matrix(
    bands: Tensor,
    dft_length: Tensor,
    rate: Tensor,
    lowest: Tensor,
    highest: Tensor,
    *,
    output_datatype: int = 1,
) -> Tensor:
    count, length = number(bands), number(dft_length)
    require(0 <= count < 2**20 and length > 0 and number(rate) > 0, "its sizes or its rate are out of range")
    ends = np.log1p(np.array([number(lowest), number(highest)]) / 700)
    hertz = 700 * np.expm1(np.linspace(ends[0], ends[1], count + 2, endpoint=False))
    edges = constant((length + 1) * hertz // number(rate), np.float32)

    def weight(frequency: Size, band: Size) -> Value:
        left, peak, right = (edges.at(band + step) - frequency for step in range(3))
        slope = (peak > 0).where(-left / (peak - left), right / (right - peak))
        return peak.equals(0).where(1, ((left < 0) & (right > 0)).where(slope, 0))

    return compute((length // 2 + 1, count), weight).cast(type_of(output_datatype))
