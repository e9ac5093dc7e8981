"""Steps that only make a value."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from clinfer.runtime.steps.host import Host, Step, on_host


def open_sequence(options: Mapping[str, Any]) -> Step:
    return lambda inputs, host: [[on_host(item, host) for item in inputs]]


def open_random_key(options: Mapping[str, Any]) -> Step:
    """A new key for each run. With a seed, the keys are the same in every session."""
    seed = options["seed"]
    generator = np.random.default_rng(None if seed is None else int(np.float64(seed).view(np.uint64)))

    def step(inputs: list[Any], host: Host) -> list[Any]:
        return [host.upload(generator.integers(0, 2**32, (options["count"], 2), np.uint32))]

    return step
