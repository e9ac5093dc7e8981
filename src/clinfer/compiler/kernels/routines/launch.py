"""What the routines share: names for their buffers, and the size of their work-groups."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.kernels import access, long_integers
from clinfer.compiler.kernels.choice import power_of_two_at_least, power_of_two_at_most
from clinfer.compiler.kernels.writer import KernelWriter
from clinfer.compiler.schedule.groups import Buffer, Routine

NewWriter = Callable[[], KernelWriter]  # each of a routine's kernels takes a writer of its own

_LARGEST_GROUP = 256


@dataclass(frozen=True)
class Named:
    """A buffer in a template. One that may hold 64-bit integers is used only through `at` and `put`."""

    writer: KernelWriter
    buffer: Buffer

    @classmethod
    def written(cls, writer: KernelWriter, buffer: Buffer) -> "Named":
        writer.buffer(buffer, written=True)
        return cls(writer, buffer)

    def __str__(self) -> str:
        return self.writer.buffer(self.buffer)

    def at(self, address: str) -> str:
        if access.is_split(self.writer, self.buffer):
            _, text = access.fetch(self.writer, access.Run(self.buffer, address))
            return long_integers.checked(self.writer, text, self.buffer.dtype)
        return f"{self}[{address}]"

    def combined(self, op: str, first: str, last: str) -> str:
        """The sum, product, greater or lesser of two of its elements. A NaN wins."""
        if op in ("max", "min"):
            return f"{last} {'>' if op == 'max' else '<'} {first} || {last} != {last} ? {last} : {first}"
        if access.is_split(self.writer, self.buffer):
            return long_integers.combined(self.writer, op, first, last, self.buffer.dtype)
        return f"{first} {'+' if op == 'add' else '*'} {last}"

    def put(self, address: str, value: str) -> str:
        if access.is_split(self.writer, self.buffer):
            # The value may read the element, so it is settled before either half is written.
            store = access.write(self.writer, access.Run(self.buffer, address), "settled")
            return f"{{ const {self.writer.stored_type(self.buffer.dtype)} settled = {value}; {store} }}"
        return f"{self}[{address}] = {value};"


def name_buffers(
    writer: KernelWriter, routine: Routine, inputs: Sequence[str], results: Sequence[str]
) -> dict[str, Named]:
    """Each buffer, under the name that the template has for it."""
    pairs = [*zip(results, routine.results, strict=True), *zip(inputs, routine.inputs, strict=True)]
    for _, item in pairs:
        writer.buffer(item, written=item in routine.results)
    return {name: Named(writer, item) for name, item in pairs}


def float_literal(number: float) -> str:
    if math.isfinite(number):
        return f"({float(number)!r}f)"
    return "NAN" if math.isnan(number) else "INFINITY" if number > 0 else "(-INFINITY)"


def lanes_for(writer: KernelWriter, work: Size) -> int:
    """How many work-items share some work. On a CPU a work-group is one thread, so one item does it all."""
    if writer.capabilities.family == "cpu":
        return 1
    most = power_of_two_at_most(min(writer.capabilities.max_work_group, _LARGEST_GROUP))
    return min(most, power_of_two_at_least(sizes.bounds(work)[1]))


def independent_items(writer: KernelWriter, count: Size) -> tuple[Size, int]:
    """The number and size of work-groups for many items that share nothing."""
    group = min(64, writer.capabilities.max_work_group)
    return sizes.ceil_div(count, group), group
