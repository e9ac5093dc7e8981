"""What the host does between segments of launches: branch, repeat, and run what the device can't."""

from collections.abc import Callable, Mapping
from typing import Any

from clinfer.runtime.steps.control_flow import open_if, open_loop
from clinfer.runtime.steps.fallback import open_fallback
from clinfer.runtime.steps.host import Host, Step
from clinfer.runtime.steps.values import open_random_key, open_sequence

__all__ = ["Host", "Step", "open_step"]

_OPENERS: dict[str, Callable[[Mapping[str, Any]], Step]] = {
    "if": open_if,
    "loop": open_loop,
    "fallback": open_fallback,
    "random_key": open_random_key,
    "sequence": open_sequence,
}


def open_step(kind: str, options: Mapping[str, Any]) -> Step:
    """A program among the options has become a function from its inputs to its outputs."""
    return _OPENERS[kind](options)
