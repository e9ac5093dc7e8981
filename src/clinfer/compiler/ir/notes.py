"""What lowering a graph leaves behind besides tensors: its assumptions, and sizes that depend on data."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.sizes import Atom, Size

Shown = Size | Sequence[Size]  # a size or a shape, for one `{}` of a reason


class ShapeError(Exception):
    """Sizes that can't be right. Lowering adds the node's name."""


@dataclass(frozen=True)
class Guard:
    """A plan is valid only while `margin` is 0 (if `exact`) or at least 0."""

    margin: Size
    exact: bool
    node: str
    message: str
    shown: tuple[Shown, ...]
    assumption: str = ""  # if there is one, a plan that doesn't make it serves these sizes


@dataclass(frozen=True)
class Blamed:
    """The node that is being lowered."""

    name: str = ""
    operator: str = ""
    inputs: tuple[tuple[str, Sequence[Size]], ...] = ()

    def complaint(self, reason: str, shown: Sequence[Shown]) -> tuple[str, tuple[Shown, ...]]:
        """A message with a `{}` for each size or shape, and those."""
        inputs = ", ".join(f"{as_literal(repr(name))} {{}}" for name, _ in self.inputs)
        message = f"Node {as_literal(repr(self.name))} ({as_literal(self.operator)}) can't run"
        shapes = (shape for _, shape in self.inputs)
        return f"{message}{' on ' * bool(inputs)}{inputs}: {reason}.", (*shapes, *shown)


@dataclass
class Notes:
    unassumed: tuple[str, ...] = ()
    # The sizes for which a plan of their own can be made, so that a broadcast needs no precaution.
    given: frozenset[Atom] = frozenset()
    node: Blamed = Blamed()
    guards: dict[tuple[Size, bool], Guard] = field(default_factory=dict)
    # The tensor that each data-dependent size comes from: one of its elements, or the host step that made it.
    origins: dict[Atom, Any] = field(default_factory=dict)
    read_sizes: dict[Any, tuple[Size, ...]] = field(default_factory=dict)


_current: ContextVar[Notes | None] = ContextVar("notes", default=None)


@contextmanager
def noting(notes: Notes) -> Iterator[Notes]:
    token = _current.set(notes)
    try:
        yield notes
    finally:
        _current.reset(token)


def current_notes() -> Notes:
    notes = _current.get()
    assert notes is not None, "open sizes need a notes"
    return notes


def current_node() -> str:
    notes = _current.get()
    return notes.node.name if notes else ""


def as_literal(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def spelled(message: str, shown: Sequence[Shown]) -> str:
    """Before a run, an open size has only a name, or not even that."""

    def text(item: Shown) -> str:
        if isinstance(item, Sequence):
            return f"[{', '.join(map(text, item))}]"
        is_named = not isinstance(item, sizes.Expr) or item.atom in current_notes().given
        return str(item) if is_named else "?"

    return message.format(*map(text, shown))


def _guard(margin: Size, exact: bool, reason: str, shown: Sequence[Shown], assumption: str = "") -> None:
    low, high = sizes.bounds(margin)
    if high < 0 or (exact and low > 0):
        raise ShapeError(spelled(reason, shown))
    if low < 0 or (exact and high > 0):
        notes = current_notes()
        if (margin, exact) not in notes.guards:
            notes.guards[margin, exact] = Guard(
                margin, exact, notes.node.name, *notes.node.complaint(reason, shown), assumption
            )


def assume_equal(left: Size, right: Size, reason: str, *shown: Shown) -> Size:
    """Returns the simpler of the two."""
    _guard(left - right, True, reason, shown)
    return simpler(left, right)


def simpler(left: Size, right: Size) -> Size:
    return min(left, right, key=lambda size: (isinstance(size, sizes.Expr), sizes.length_of(size)))


def assume_at_least(size: Size, least: Size, reason: str, *shown: Shown) -> None:
    _guard(size - least, False, reason, shown)


def is_unassumed(assumption: str) -> bool:
    notes = _current.get()
    return notes is not None and assumption in notes.unassumed


def presume(assumption: str, margin: Size, *, exact: bool = False) -> bool:
    """Whether a short cut may be taken that is right while `margin` is 0 (if `exact`) or at least 0.

    A run at which it isn't so gets a plan for which the answer is no.
    """
    low, high = sizes.bounds(margin)
    if low >= 0 and (high == 0 or not exact):
        return True
    if high < 0 or (exact and low > 0) or _current.get() is None or is_unassumed(assumption):
        return False
    _guard(margin, exact, f"its plan assumes that {assumption}", (), assumption)
    return True
