"""A choice is one way to write a group's kernel: a template with its tile sizes."""

from dataclasses import asdict, dataclass
from typing import ClassVar

from clinfer.compiler.kernels.writer import Kernel, KernelWriter
from clinfer.compiler.schedule.groups import Group


@dataclass(frozen=True)
class Choice:
    variant: ClassVar[str]  # the name under which the self-test checks it

    def write(self, writer: KernelWriter, group: Group) -> Kernel:
        raise NotImplementedError

    def as_member(self, threads: int) -> "Choice | None":
        """This choice, or its like, as a member of a chain whose work-groups have this size."""
        return None

    @property
    def names(self) -> tuple[str, ...]:
        """Those under which it may be avoided."""
        return self.variant, str(self)

    def __str__(self) -> str:
        """Tuning results store this."""
        return " ".join([self.variant, *(f"{name}={int(number)}" for name, number in asdict(self).items())])


Costs = dict[Choice, float]  # the expected time of each choice, in any one unit


def ranked(choices: list[Choice]) -> Costs:
    """Costs for choices that a rule puts in order, best first."""
    return {
        choice: 1.0 + 0.3 * bool(rank) + 0.01 * rank for rank, choice in enumerate(dict.fromkeys(choices))
    }


def power_of_two_at_most(number: float) -> int:
    return 1 << max(int(number), 1).bit_length() - 1


def power_of_two_at_least(number: float) -> int:
    return 1 << max(int(number) - 1, 0).bit_length()
