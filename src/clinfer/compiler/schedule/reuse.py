"""Scratch buffers whose lives don't overlap share one allocation."""

from collections.abc import Sequence

from clinfer.compiler.ir import sizes
from clinfer.compiler.schedule.groups import Buffer


def assign_slots(uses: Sequence[Sequence[Buffer]], segments: Sequence[int], role: str) -> dict[Buffer, int]:
    """For the buffers with this role. `uses` has those of each step, and `segments` its segment.

    A slot may grow whenever a segment starts, which loses its contents. So a buffer that lives through such
    a start has a slot that no other segment uses.
    """
    lives: dict[Buffer, tuple[int, int]] = {}
    for step, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer.role == role:
                lives[buffer] = lives.get(buffer, (step,))[0], step
    tenants: list[list[tuple[int, int]]] = []
    slots = {}
    for buffer in sorted(lives, key=lambda item: -sizes.estimate(item.size) * item.dtype.itemsize):
        first, last = lives[buffer]
        if segments[first] != segments[last]:
            first = segments.index(segments[first])
            last = max(step for step, segment in enumerate(segments) if segment == segments[last])
        free = (
            slot
            for slot, taken in enumerate(tenants)
            if all(last < start or end < first for start, end in taken)
        )
        slots[buffer] = next(free, len(tenants))
        if slots[buffer] == len(tenants):
            tenants.append([])
        tenants[slots[buffer]].append((first, last))
    return slots
