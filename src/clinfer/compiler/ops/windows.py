"""The geometry of a sliding window, shared by convolution and pooling."""

from collections.abc import Sequence
from dataclasses import dataclass

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.indexing import Index, Shape
from clinfer.compiler.ir.notes import assume_at_least
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ops.arguments import require, require_choice


@dataclass(frozen=True)
class Window:
    kernel: Shape
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape  # padding
    after: Shape
    output: Shape

    def source(self, place: Sequence[Size], tap: Sequence[Size]) -> Index:
        """Where a tap of the window at `place` lies in the input. It may lie in the padding."""
        return tuple(
            place[axis] * stride + tap[axis] * self.dilations[axis] - self.before[axis]
            for axis, stride in enumerate(self.strides)
        )

    def apart(self, axis: int, image: Sequence[Size]) -> tuple["Window", "Window"]:
        """A window along this axis alone, and one along the others that follows it."""
        axes = [
            *zip(self.kernel, self.strides, self.dilations, self.before, self.after, self.output, strict=True)
        ]
        line = [own if number == axis else (1, 1, 1, 0, 0, image[number]) for number, own in enumerate(axes)]
        axes[axis] = 1, 1, 1, 0, 0, self.output[axis]
        return Window(*zip(*line, strict=True)), Window(*zip(*axes, strict=True))


def per_axis(name: str, given: Sequence[int], count: int, least: int) -> tuple[int, ...]:
    """An attribute with a number for each axis. `least` is also its default."""
    items = tuple(given) or (least,) * count
    require(len(items) == count, f"its {name} {list(items)} should be {count} numbers")
    require(all(item >= least for item in items), f"its {name} {list(items)} should be at least {least}")
    return items


def split_padding(amount: Size, auto_pad: str) -> tuple[Size, Size]:
    half = amount // 2
    return (half, amount - half) if auto_pad == "SAME_UPPER" else (amount - half, half)


def sliding_window(
    image: Sequence[Size],
    kernel: Sequence[Size],
    *,
    auto_pad: str = "NOTSET",
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    ceil_mode: int | None = None,
    batch: Size = 1,
) -> Window:
    """`ceil_mode` is None for a convolution, whose window never hangs over the padding's end.

    Only an empty `batch` may have no windows.
    """
    rank = len(image)
    require(rank and len(kernel) == rank, f"a window of {list(kernel)} doesn't fit an image of {list(image)}")
    require_choice("auto_pad", auto_pad or "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    strides, dilations = per_axis("strides", strides, rank, 1), per_axis("dilations", dilations, rank, 1)
    pads = per_axis("pads", () if auto_pad == "VALID" else pads, 2 * rank, 0)
    axes = []
    for axis, (size, stride) in enumerate(zip(image, strides, strict=True)):
        assume_at_least(kernel[axis], 1, "its window is empty")
        reach = (kernel[axis] - 1) * dilations[axis] + 1
        before: Size
        after: Size
        if auto_pad.startswith("SAME"):
            count = sizes.ceil_div(size, stride)
            before, after = split_padding(sizes.maximum((count - 1) * stride + reach - size, 0), auto_pad)
        else:
            before, after = pads[axis], pads[axis + rank]
            room = size + before + after - reach
            count = room // stride + 1
            if ceil_mode is not None and isinstance(room, int) and -stride < room < 0:
                count = 1  # as ONNX's shape inference has it, and models for small images rely on
            if ceil_mode:  # a window may hang over the end, but not start there
                count = sizes.minimum(sizes.ceil_div(room, stride) + 1, sizes.ceil_div(size + before, stride))
            assume_at_least(
                count,
                sizes.minimum(batch, 1),
                "an image of {} is smaller than its window of {}",
                image,
                kernel,
            )
        axes.append((before, after, count))
    return Window(tuple(kernel), strides, dilations, *zip(*axes, strict=True))
