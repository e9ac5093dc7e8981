"""What lowering a graph leaves behind besides tensors: its assumptions, and sizes that depend on data."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from clinfer.ir import sizes
from clinfer.ir.sizes import Atom, Size

if TYPE_CHECKING:
    from clinfer.ir.tensor import Tensor


class ShapeError(Exception):
    """Sizes that can't be right. Lowering adds the node's name."""


@dataclass(frozen=True)
class Guard:
    """A plan is valid only while `margin` is 0 (if `exact`) or at least 0."""

    margin: Size
    exact: bool
    node: str
    reason: str


@dataclass
class Trace:
    node: str = ""
    guards: dict[tuple[Size, bool], Guard] = field(default_factory=dict)
    # The tensor that each data-dependent size comes from: one of its elements, or the host step that made it.
    origins: dict[Atom, Tensor] = field(default_factory=dict)
    read_sizes: dict[Tensor, tuple[Size, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Program:
    """A lowered graph. Each open size of an input is a bare symbol."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    trace: Trace


_current: ContextVar[Trace | None] = ContextVar("trace", default=None)


@contextmanager
def tracing() -> Iterator[Trace]:
    trace = Trace()
    token = _current.set(trace)
    try:
        yield trace
    finally:
        _current.reset(token)


def current_trace() -> Trace:
    trace = _current.get()
    assert trace is not None, "open sizes need a trace"
    return trace


def current_node() -> str:
    trace = _current.get()
    return trace.node if trace else ""


def _guard(margin: Size, exact: bool, reason: str) -> None:
    low, high = sizes.bounds(margin)
    if high < 0 or (exact and low > 0):
        raise ShapeError(reason)
    if low < 0 or (exact and high > 0):
        current_trace().guards.setdefault((margin, exact), Guard(margin, exact, current_node(), reason))


def assume_equal(left: Size, right: Size, reason: str) -> Size:
    """Returns the simpler of the two."""
    _guard(left - right, True, reason)
    return min(left, right, key=lambda size: (isinstance(size, sizes.Expr), sizes.length_of(size)))


def assume_at_least(size: Size, least: Size, reason: str) -> None:
    _guard(size - least, False, reason)
