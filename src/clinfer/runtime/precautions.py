"""What a plan may not do, because a run or a build has shown it to be wrong for this model and device.

A plan is first made under none. Each assumption that it makes is checked, and names the precaution
under which the next plan does without it.
"""

from dataclasses import dataclass
from typing import Literal

# What lowering assumes of sizes that only a run tells.
NO_BROADCAST = "open sizes that meet are equal"
SHORT_SIZES = "arithmetic on sizes fits 32 bits"
EXACT_SIZES = "sizes computed in floats are not rounded"

CHAIN = "gpu-chain"  # avoided like a kernel variant
HALF_SUMS = "half-sums"  # likewise
IN_PLACE = "the cache of keys and values"  # widened like a node


@dataclass(frozen=True)
class Precautions:
    unassumed: tuple[str, ...] = ()
    wide: tuple[str, ...] = ()  # the nodes and inputs whose values are too large for half
    no_half: bool = False
    avoided: tuple[str, ...] = ()  # kernel variants, or single choices
    max_work_group: int = 1 << 30

    def __or__(self, other: "Precautions") -> "Precautions":
        return Precautions(
            tuple(sorted({*self.unassumed, *other.unassumed})),
            tuple(sorted({*self.wide, *other.wide})),
            self.no_half or other.no_half,
            tuple(sorted({*self.avoided, *other.avoided})),
            min(self.max_work_group, other.max_work_group),
        )

    def cover(self, other: "Precautions") -> bool:
        return self | other == self


NONE = Precautions()

# A run keeps only its gravest report, so each kind stands after those that it can cause.
ReportKind = Literal["index", "integer", "overflow", "stall"]
_GRAVITY: tuple[ReportKind, ...] = ("index", "integer", "overflow", "stall")
_MOST_REPORTS = 1 << 24


@dataclass(frozen=True)
class Report:
    """Something that a kernel can say in its run's status word."""

    kind: ReportKind
    node: str
    remedy: Precautions | None = None  # without one, the inputs are at fault

    def word(self, number: int) -> int:
        """The greater, the graver and the earlier in its plan."""
        return (_GRAVITY.index(self.kind) + 2) * _MOST_REPORTS - 1 - number

    @staticmethod
    def number_in(word: int) -> int:
        return ~word % _MOST_REPORTS
