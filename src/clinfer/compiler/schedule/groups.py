"""The result of scheduling: fused groups over flat buffers. Here a load's source is a Buffer."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.dtypes import FLOAT32, INT32
from clinfer.compiler.ir.indexing import flat_place, stride_along
from clinfer.compiler.ir.sizes import Atom, Size
from clinfer.compiler.ir.tensor import Attention, Call, Tensor
from clinfer.compiler.ir.values import Mask, Value, loads_in
from clinfer.compiler.schedule.formats import Format

RESULT = Value("hole", ("result",), FLOAT32)  # what a product or attention hands to its epilogue
DOT = Value("hole", ("dot",), FLOAT32)  # query times key, in an attention's score
LOG_TOTAL = Value("log_total", (RESULT,), FLOAT32)
PAIR = tuple(Value("hole", (name,), FLOAT32) for name in ("even", "odd"))  # a paired product's results
WIDEST_VECTOR = 16


@dataclass(frozen=True, eq=False)
class Buffer:
    """`shared` buffers are whole arrays that the caller or a host step sees. Scratch is reused.

    Counters, and the progress of a chain, start at 0, and each kernel leaves them so. A `local` one is a
    work-group's own, and no argument.
    """

    role: Literal["constant", "scratch", "shared", "counters", "progress", "local"]
    dtype: np.dtype
    size: Size
    contents: Tensor | None = None  # for a constant, with its axes in memory order
    blamed: tuple[
        str, ...
    ] = ()  # the nodes or inputs to name for a value that doesn't fit, if that is a fault
    range_at: "tuple[Buffer, int] | None" = None  # where whoever writes it leaves its extremes


@dataclass(frozen=True)
class Store:
    buffer: Buffer
    address: Size
    value: Value
    mask: Mask = ()  # of a product's columns: whole vectors of them, or one of each pair


@dataclass(frozen=True)
class Factors:
    """The scale and the zero point of a block of weights, in terms of axes of their own."""

    column: Atom
    block: Atom
    size: int
    scale: Value
    zero: Value


class Slide(NamedTuple):
    """How a window moves along one axis of an image."""

    stride: int
    reach: int
    padding: int  # before the first pixel


@dataclass(frozen=True)
class Window:
    """The product's last two row axes are an image, of which only a pooling or a depthwise filter is kept.

    The group's axes and stores are that one's. They read the image through `pixel_at`.
    """

    pixel: Value  # the product's epilogue
    slides: tuple[Slide, ...]


def pixel_at(line: Size, column: Size, channel: Size) -> Value:
    """It is 0 outside the image."""
    return Value("hole", ("pixel", line, column, channel), FLOAT32)


@dataclass(frozen=True)
class Product:
    """For each batch, row and column, the sum over `inner` of `left` times packed weights."""

    batch: tuple[Atom, ...]
    rows: tuple[Atom, ...]
    columns: tuple[Atom, ...]
    inner: tuple[Atom, ...]
    left: Value
    packed: Value  # the first element of the packed right operand
    format: Format
    winograd: bool = False  # the weights are packed for each point of Winograd's transform
    skips_zeros: bool = False  # many of the left operand's elements are likely to be 0, and add nothing
    factors: Factors | None = None
    paired: bool = False
    prologue: "Group | None" = None  # makes the left operand a row at a time, in each work-group's own memory
    window: Window | None = None
    note: str = ""  # why quantised weights are widened first

    @property
    def result(self) -> Value:
        return Value("hole", RESULT.args, INT32) if self.format.sums == INT32 else RESULT

    @property
    def quantisation(self) -> str:
        if self.format.sums == INT32:
            return "8-bit integers"
        if self.format.bits:
            return f"{self.format.bits}-bit weights"
        return self.note and f"weights widened at each run, since {self.note}"

    @property
    def is_one_matrix(self) -> bool:
        """Of weights, times rows that are each one run of memory."""
        is_plain = len(self.inner) == 1 and not self.left.mask and count(self.batch) == 1
        return is_plain and self.packed.source.role == "constant"

    @property
    def dense_left(self) -> tuple[Size, Size] | None:
        """Where the first row starts, and the pitch, if rows are runs of memory at equal distances."""
        if not self.is_one_matrix or not self.rows or self.prologue:
            return None
        address = self.left.index[0]
        pitch = stride_along(address, self.rows[-1])
        if pitch is None or sizes.bounds(pitch - count(self.inner))[0] < 0:
            return None
        start = address - flat_place(self.rows) * pitch - flat_place(self.inner)
        return None if sizes.axes_of(start) or sizes.reads_data(start) else (start, pitch)

    @property
    def expressions(self) -> tuple[Value, ...]:
        left = self.prologue.stores[0].value if self.prologue else self.left
        factors = (self.factors.scale, self.factors.zero) if self.factors else ()
        return left, self.packed, *factors, *([self.window.pixel] if self.window else [])


@dataclass(frozen=True)
class Routine:
    call: Call
    inputs: tuple[Buffer, ...]
    results: tuple[Buffer, ...]


@dataclass(frozen=True)
class Group:
    """One launch. Without a core it is loops: its reductions are shared by all `columns` of a row."""

    axes: tuple[Atom, ...]  # in memory order, outermost first
    columns: tuple[Atom, ...]
    core: Product | Attention | Routine | None
    stores: tuple[Store, ...]
    nodes: tuple[str, ...]
    windowed: bool = False  # its reductions slide over their operand, as in pooling


@dataclass(frozen=True)
class ReadSizes:
    buffer: Buffer
    symbols: tuple[Size, ...]
    node: str


@dataclass(frozen=True)
class Schedule:
    steps: tuple[Group | ReadSizes, ...]
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]


def count(axes: "tuple[Atom, ...] | list[Atom] | frozenset[Atom]") -> Size:
    return sizes.product(axis.extent for axis in axes)


def loads_of(group: Group) -> list[Value]:
    own = group.core.expressions if isinstance(group.core, Product | Attention) else ()
    return loads_in(*own, *(part for store in group.stores for part in (store.value, store.address)))


def buffers_of(group: Group) -> list[Buffer]:
    if isinstance(group.core, Routine):
        return [*group.core.inputs, *group.core.results]
    return list(
        dict.fromkeys([*(load.source for load in loads_of(group)), *(store.buffer for store in group.stores)])
    )
