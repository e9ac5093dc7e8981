"""A plan's kernels, as a device builds them."""

import itertools

from clinfer.device.sources import Source
from clinfer.runtime.plan import Compiled, launches_in


def sources_of(compiled: Compiled) -> list[Source]:
    changes = [0] * (len(compiled.sources) + 1)
    for pair in itertools.pairwise(launch.source for launch in launches_in(compiled.plan)):
        changes[min(pair) + 1] += 1
        changes[max(pair) + 1] -= 1
    return [
        Source(item.text, item.exact_architecture, crossings)
        for item, crossings in zip(compiled.sources, itertools.accumulate(changes), strict=False)
    ]
