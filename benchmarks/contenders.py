"""What is timed, and what comes back."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.catalog import Case


@dataclass(frozen=True)
class Settings:
    folder: Path  # of models
    scratch: Path  # lasts for one run of the benchmark
    device: str = "auto"
    torch_device: str = "cuda"
    offline: bool = False


@dataclass(frozen=True)
class Contender:
    """One engine, set up one way, on one case."""

    engine: str  # a key of engines.ENGINES
    case: Case
    precision: str = "fp32"
    on_device: bool = False  # inputs and outputs stay there; every call still waits for its result
    portable: bool = False  # clinfer under `engines.portable_record`
    record: str = ""  # clinfer under another GPU's record
    wait: str = ""  # clinfer's way of waiting; the calls are then paced as a camera's frames
    burst: int = 1  # runs between waits, where a single kernel's rate is wanted
    cores: int = 0  # 0 is all that the process may use
    warm: bool = False  # in a process that finds the cache filled by an earlier one
    source: str = ""  # a folder with another version of clinfer
    fixed: bool = False  # clinfer is given the open sizes with `shapes=`

    @property
    def rounds_values(self) -> bool:
        """Rounding to halves or integers magnifies any difference, so such outputs are judged by cosine."""
        return self.precision == "fp16" or bool(self.case.scheme)

    @property
    def process(self) -> object:
        """Contenders for which this is equal share a process, to save imports and compiles."""
        if self.engine in ("eager", "cuda-graph"):
            return "torch", self.case.model
        if self.engine == "clinfer" and not self.warm and not self.cores:
            file = replace(self.case, batch=0) if self.case.open_sizes and not self.fixed else self.case
            # Where the host's launches set the time, two processes differ by more than two precisions do.
            return file, self.portable or self.precision, self.record, self.source
        return self


@dataclass(frozen=True)
class Runner:
    """A contender that is ready."""

    call: Callable[[], Any]  # one run, finished when it returns
    read: Callable[[Any], list[np.ndarray]] = list  # a call's result as arrays
    facts: Callable[[], dict[str, Any]] = dict  # asked after the timing, while the others are idle


@dataclass
class Measurement:
    ms: float | None = None  # the median call
    cpu_ms: float | None = None  # of all the process's threads, for each call
    calls: int = 0
    turns_ms: list[float] = field(default_factory=list)  # the median call of each turn
    error: float | None = None  # the largest difference from ONNX Runtime, over its largest output
    cosine: float | None = None
    correct: bool | None = None
    failure: str = ""
    facts: dict[str, Any] = field(default_factory=dict)
