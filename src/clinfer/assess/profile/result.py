"""A finished profile. `dataclasses.asdict` of it is the JSON that is printed and saved."""

import math
from dataclasses import dataclass, field

from clinfer.formats import Format

PROFILE = Format("clinfer-profile", 1, "a profile", "clinfer profile --output")


@dataclass(frozen=True)
class Range:
    expected: float
    low: float
    high: float


@dataclass(frozen=True)
class Shares:
    """Fractions of the time on the host. They add up to 1, unless nothing was seen."""

    numeric: float
    interpreter: float
    io: float


@dataclass(frozen=True)
class Hotspot:
    """A function or a line. Time inside libraries is charged to the user's line that called them."""

    file: str
    function: str
    line: int
    own: bool
    seconds: float
    numeric: float  # these three are fractions of the whole program's time on the host
    interpreter: float
    io: float


@dataclass(frozen=True)
class Requests:
    count: int
    median_ms: float
    p95_ms: float


@dataclass(frozen=True)
class DeviceCosts:
    """Measured on the target device."""

    name: str
    kind: str
    round_trip_seconds: float  # a small upload, a launch and a small download, waited for
    upload_bytes_per_second: float
    download_bytes_per_second: float


@dataclass(frozen=True)
class ModelRun:
    """An ONNX model that the program ran, and the same inputs on clinfer."""

    name: str
    sha256: str
    provider: str
    calls: int = field(metadata={"range": (1, math.inf)})
    program_ms: float  # the mean of a call on the program's engine: a warm one, where there is a speed-up
    covered: float  # the fraction of the model's time whose input shapes were captured
    clinfer_ms: float | None = None  # the same mix of shapes, host array to host array
    speedup: float | None = None
    largest_error: float | None = None  # relative to the largest output
    problem: str | None = None
    share: float | None = None  # of the program's time, waiting for a GPU included


@dataclass(frozen=True)
class Offload:
    device: DeviceCosts
    basis: str  # "measured" where models that clinfer ran are most of the numeric time, else "estimated"
    speedup: Range  # of the whole program, net of transfers and launches
    break_even_call_seconds: float | None  # a shorter call loses even if it moves no data
    break_even_bytes: int | None  # of the hottest call's operands; None if no size pays, or sizes are unknown
    explanation: str


@dataclass(frozen=True)
class Profile:
    format: str
    version: int
    verdict: str | None  # None if the run was too short to judge
    reason: str
    shares: Shares
    margin: float | None  # 95% bound on the sampling error of a share
    seconds: float  # what the shares divide
    gpu_wait_seconds: float
    startup_seconds: float
    idle_seconds: float
    interpreter_causes: dict[str, float]  # fractions of `seconds`
    offloadable: float  # the fraction of `seconds` in libraries whose work a device can do
    ceilings: dict[str, float]  # Amdahl's: the speed-up if a share took no time at all
    predictions: dict[str, Range]  # of the routes that need no device
    compile: tuple[Hotspot, ...]  # the user's functions that Cython can help
    functions: tuple[Hotspot, ...]
    lines: tuple[Hotspot, ...]
    offload: Offload | None
    models: tuple[ModelRun, ...]
    server: bool
    requests: Requests | None
    command: tuple[str, ...]  # the script or module, without its arguments
    ending: str  # finished, crashed, stopped, interrupted, or read from a file
    exit_code: int | None
    sampler: str
    samples: int | None
    notes: tuple[str, ...]
    cuda_libraries: tuple[str, ...] | None = None  # of cuda, cudnn, nccl and tensorrt, those loaded, if known

    @property
    def host_fraction(self) -> float:
        return self.seconds / (self.seconds + self.gpu_wait_seconds) if self.seconds else 0.0
