"""A plan is plain data. Sizes are numbers of slots, whose values follow from formulas at run time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

import numpy as np

from clinfer.runtime.precautions import Report

# ["given"], ["sum", [factor, slot, ...], ...], or
# ["div" | "mod" | "min" | "max" | "float32" | "float64", slot, slot]
Formula = list[Any]

# A chain finds each constant by a word: `ARENAS` times its start in units, plus its arena's number.
ARENAS, ARENA_UNIT = 8, 512
LEAST_HALVED = 1 << 19  # elements; fewer cross the bus in the time that it takes to widen them


class Onlooker(Protocol):
    """Is told how a compile goes, so that building can start before it ends."""

    def expect(self, nodes: int) -> None:
        """A model of this size is about to be compiled."""

    def offer(self, text: str, exact_architecture: bool, is_general: bool, flops: int) -> None:
        """A source has been written. A general one serves every size, with `flops` in a typical run."""

    def expect_no_more(self) -> None:
        """The sources have been written, perhaps but for those of nested plans."""


@dataclass(frozen=True)
class Place:
    """Where a kernel's argument lives: the `number`th of its kind. An image is that constant, in texels."""

    kind: Literal["constant", "image", "scratch", "counters", "progress", "shared"]
    number: int


@dataclass(frozen=True)
class Array:
    """A shared buffer as callers and host steps see it."""

    place: Place
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Launch:
    source: int
    name: str
    arguments: tuple[Place, ...]
    listed: tuple[int, ...]  # the constants in its table. That and the arenas follow the other arguments
    reads_sizes: bool
    starts: tuple[int, ...]  # arguments by which layers that read at other places share a kernel
    reports: tuple[Report, ...]
    work_items: int  # a slot; 0 where another choice serves these sizes
    early_items: int | None  # the same, until all kernels are built. None if this one isn't needed till then
    work_group: int
    turn_items: int | None  # a slot, if the work-items go in turns that must not overlap
    # For `inspect`, and the last two for a watchdog:
    nodes: tuple[str, ...]
    choice: str
    local_memory: int
    flops: int
    bytes: int
    kind: str = "other"  # or "product", which may be a convolution, or "attention"
    rows: int | None = None  # of those two
    quantisation: tuple[str, ...] = ()  # what becomes of it in each quantised product


@dataclass(frozen=True)
class Guard:
    margin: int
    exact: bool
    message: str
    # For each `{}` of the message, a size's slot or a shape's slots. None for a size that isn't known yet.
    shown: tuple[int | tuple[int | None, ...] | None, ...]
    assumption: str


@dataclass(frozen=True)
class Need:
    """A buffer must hold this many elements."""

    place: Place
    elements: int
    early_elements: int  # see `Launch`
    item_size: int


@dataclass(frozen=True)
class Segment:
    """Launches with no host step between them. The ends say how far the plan's lists are known by now."""

    formulas_end: int
    kernel_sizes_end: int
    guards: tuple[Guard, ...]
    needs: tuple[Need, ...]
    created: tuple[Array, ...]
    launches: tuple[Launch, ...]


@dataclass(frozen=True)
class Read:
    """Sizes that depend on data come to the host."""

    array: Array
    slots: tuple[int, ...]
    least: int
    node: str


@dataclass(frozen=True)
class HostStep:
    kind: str
    options: dict[str, Any]  # JSON data, bytes and plans
    inputs: tuple[Array, ...]
    results: tuple[Array, ...]
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class Head:
    """A plan's first launches again, for one piece of a large input from the host."""

    input: int
    pieces: int
    plan: "Plan"  # it takes a piece of the input, perhaps as halves, and then a piece of each result
    results: tuple[Place, ...]  # in the whole plan


@dataclass(frozen=True)
class Plan:
    inputs: tuple[Array, ...]
    outputs: tuple[Array, ...]
    formulas: tuple[Formula, ...]
    kernel_sizes: tuple[int, ...]  # the slots that kernels read
    segments: tuple[Segment, ...]
    between: tuple[Read | HostStep, ...]  # one fewer than the segments
    head: Head | None = None


@dataclass(frozen=True)
class KernelSource:
    text: str
    exact_architecture: bool


@dataclass(frozen=True)
class Weights:
    digest: str
    data: np.ndarray  # bytes
    is_table: bool  # a run reads only the rows that its data name


@dataclass(frozen=True)
class Pack:
    """Weights that are stored together, for any of a model's plans."""

    constants: tuple[Weights, ...]


@dataclass(frozen=True)
class Halving:
    """These inputs may come from the host as halves, which the kernel in this source widens."""

    inputs: tuple[int, ...]
    source: int


@dataclass(frozen=True)
class Compiled:
    """A plan, and what it shares with the plans nested in it."""

    plan: Plan
    sources: tuple[KernelSource, ...]
    constants: tuple[Weights, ...]
    fallbacks: tuple[tuple[str, str], ...]  # each node that runs on the host, and why
    why_rows_mix: str | None  # None if each row of a batch is proved to get the answer that it gets alone
    halving: Halving | None = None

    def with_weights(self, find: Callable[[str], np.ndarray | None]) -> "Compiled | None":
        """Each as `find` has it, by its digest. None if it lacks one."""
        constants = []
        for weights in self.constants:
            if (data := find(weights.digest)) is None:
                return None
            constants.append(replace(weights, data=data))
        return replace(self, constants=tuple(constants))

    def without_weights(self) -> "Compiled | None":
        return self.with_weights(lambda _: np.empty(0, np.uint8))


@dataclass(frozen=True)
class Needs:
    """No plan can be made until these open sizes and these inputs' values are fixed."""

    sizes: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()


def launches_in(item: Any) -> Iterator[Launch]:
    """Those of a plan and of the plans nested in it."""
    if isinstance(item, Plan):
        yield from (launch for segment in item.segments for launch in segment.launches)
        nested = [[*step.options.values()] for step in item.between if isinstance(step, HostStep)]
        item = [*nested, item.head and item.head.plan]
    for part in item if isinstance(item, list | tuple) else ():
        yield from launches_in(part)


def dtype_named(name: str) -> np.dtype:
    if name not in np.sctypeDict:
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name))
    return np.dtype(name)
