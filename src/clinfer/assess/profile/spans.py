"""What every sampler and every file reader produces: stretches of a thread's time, each with a stack."""

from dataclasses import dataclass
from enum import IntEnum, StrEnum


class Kind(StrEnum):
    NUMERIC = "numeric"
    INTERPRETER = "interpreter"
    IO = "io"
    GPU = "gpu"
    STARTUP = "startup"


class Cause(StrEnum):
    """What interpreter time goes to, which decides what can help it."""

    ARITHMETIC = "own_arithmetic"  # the user's loops over numbers
    OBJECTS = "own_objects"  # the user's code on strings, dictionaries and objects
    TINY_CALLS = "tiny_calls"  # library calls too small to repay their overhead
    OTHERS = "others_code"  # installed packages and the standard library


class Claim(IntEnum):
    """Where threads overlap, the moment belongs to those with the strongest claim."""

    WORKING = 0
    WAITING_FOR_IO = 1
    WAITING_FOR_PEERS = 2  # on a lock, a child or an event loop: what those wait for says more


@dataclass(frozen=True)
class Frame:
    file: str
    function: str
    line: int


@dataclass(frozen=True)
class Activity:
    stack: tuple[Frame, ...]  # Python frames, outermost first
    kind: Kind
    claim: Claim = Claim.WORKING
    cause: Cause | None = None
    library: str = ""
    call_seconds: float | None = None  # how long one native call takes here
    operand_bytes: int | None = None


@dataclass(frozen=True)
class Span:
    activity: Activity
    seconds: float
    start: float | None = None  # on the monotonic clock; files keep no order
    thread: str = ""
    main: bool = False  # the first thread of the first process


@dataclass(frozen=True)
class Recording:
    spans: tuple[Span, ...]
    sampler: str
    samples: int | None  # None where calls were timed, not sampled
    notes: tuple[str, ...] = ()
