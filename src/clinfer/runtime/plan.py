"""A plan is plain data. Sizes are numbers of slots, whose values follow from formulas at run time."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

# ["given"], ["sum", [factor, slot, ...], ...], or ["div" | "mod" | "min" | "max", slot, slot]
Formula = list[Any]


@dataclass(frozen=True)
class Place:
    """Where a kernel's argument lives: the `number`th of its kind."""

    kind: Literal["constant", "scratch", "counters", "progress", "shared"]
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
    reads_sizes: bool
    reports: bool
    work_items: int  # a slot; 0 where another variant serves these sizes
    work_group: int
    # For `inspect` alone:
    nodes: tuple[str, ...]
    choice: str
    local_memory: int
    flops: int
    bytes: int


@dataclass(frozen=True)
class Guard:
    margin: int
    exact: bool
    node: str
    reason: str


@dataclass(frozen=True)
class Need:
    """A buffer must hold this many elements."""

    place: Place
    elements: int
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
class Plan:
    inputs: tuple[Array, ...]
    outputs: tuple[Array, ...]
    formulas: tuple[Formula, ...]
    kernel_sizes: tuple[int, ...]  # the slots that kernels read
    segments: tuple[Segment, ...]
    between: tuple[Read | HostStep, ...]  # one fewer than the segments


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
class Compiled:
    """A plan, and what it shares with the plans nested in it."""

    plan: Plan
    sources: tuple[KernelSource, ...]
    constants: tuple[Weights, ...]
    nodes: tuple[str, ...]  # by the number that a kernel reports, less one
    fallbacks: tuple[tuple[str, str], ...]  # each node that runs on the host, and why


@dataclass(frozen=True)
class Needs:
    """No plan can be made until these open sizes and these inputs' values are fixed."""

    sizes: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()


def dtype_named(name: str) -> np.dtype:
    if name not in np.sctypeDict:
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name))
    return np.dtype(name)
