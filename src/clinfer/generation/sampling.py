"""How the next token is drawn from a model's scores."""

from dataclasses import dataclass

import numpy as np

from clinfer.errors import ClinferError


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 always takes the likeliest token
    top_p: float = 1.0  # draw among the likeliest tokens that have this share together
    seed: int | None = None

    def __post_init__(self) -> None:
        if not (0 <= self.temperature < np.inf and 0 < self.top_p <= 1 and (self.seed or 0) >= 0):
            raise ClinferError(
                "The temperature and the seed must be 0 or more, and top-p above 0 and at most 1."
            )

    def pick(self, logits: np.ndarray, generator: np.random.Generator) -> int:
        """-1 if the scores are not finite."""
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            return -1
        if not self.temperature:
            return best
        order = np.argsort(-logits, kind="stable")
        with np.errstate(over="ignore"):
            running = np.exp((logits[order].astype(np.float64) - logits[best]) / self.temperature).cumsum()
        total = running[np.searchsorted(running, self.top_p * running[-1])]
        return int(order[np.searchsorted(running, generator.random() * total)])
