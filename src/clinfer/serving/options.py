"""How models are served."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from clinfer.errors import ClinferError
from clinfer.readable import MB
from clinfer.runtime.description import as_precision


@dataclass(frozen=True, kw_only=True)
class ServeOptions:
    devices: Sequence[str] = ("auto",)  # each model gets a worker on each; the first idle one is used
    precision: str | None = None
    fallback: str = "warn"
    shapes: Mapping[str, tuple[int, ...]] | None = None
    max_batch: int = 32  # rows, or chats at once; 1 turns batching off
    max_delay_ms: float = 0.0  # how long an idle worker may wait for a fuller batch
    max_queue: int = 128  # requests waiting for one model
    queue_seconds: float = 30.0
    hang_seconds: float = 60.0
    drain_seconds: float = 30.0
    max_request_mb: float = 68.0
    token: str | None = field(default=None, repr=False)
    record: str | Path | None = None
    tokenizer: str | None = None  # a folder or a repository, by default the model's
    cache_mb: float | None = None  # for a worker's chats; by default a third of the device's free memory
    default_max_tokens: int = 2048  # of a chat's answer, where the request sets no limit

    def __post_init__(self) -> None:
        positive = ["max_batch", "max_queue", "queue_seconds", "hang_seconds", "max_request_mb"]
        for name in (*positive, "default_max_tokens", *["cache_mb"] * (self.cache_mb is not None)):
            if not 0 < getattr(self, name) < math.inf:
                raise ClinferError(f"{name} is {getattr(self, name)}. It must be above 0.")
        for name in ("max_delay_ms", "drain_seconds"):
            if not 0 <= getattr(self, name) < math.inf:
                raise ClinferError(f"{name} is {getattr(self, name)}. It must be 0 or more.")
        as_precision(self.precision)
        if self.max_delay_ms >= self.queue_seconds * 1000:
            raise ClinferError("max_delay_ms must be shorter than queue_seconds.")
        if self.max_request_mb > 2100:
            raise ClinferError("max_request_mb can be 2100 at most, which is what gRPC can carry.")
        if isinstance(self.devices, str) or not self.devices:
            raise ClinferError("devices must be a list with at least one device, such as ['auto'].")
        if self.token is not None and not self.token.strip():
            raise ClinferError("The token is empty. Give one, or leave the option out.")

    @property
    def max_request_bytes(self) -> int:
        return int(self.max_request_mb * MB)

    @property
    def max_held_bytes(self) -> int:
        """The most that one queue may hold, and the most that may be on its way in."""
        return max(256 << 20, 8 * self.max_request_bytes)
