"""The fast paths that a GPU offers, and the trial's verdict on which of them its record gets."""

import json
import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from clinfer.device import cache
from clinfer.device.capabilities import Capabilities

# Fields of the record, in the order of their trial. Each is timed on top of the earlier ones that won.
FAST_PATHS = ("subgroup_blocks", "image_texels", "half_sums", "half_dot", "byte_dot", "matrix_unit")
TILES = "tile_costs"  # the trial's last step

_KIND = "trials"
_RETRY_UNCLEAR_AFTER_S = 3600


@dataclass(frozen=True)
class Finding:
    """An unclear one says nothing against its path: the machine was busy, or the plain kernels failed."""

    step: str
    outcome: Literal["faster", "slower", "unused", "failed", "unclear", "measured"]
    detail: str = ""
    share: float | None = None  # its time, over the time without it
    costs: tuple[tuple[str, float], ...] = ()  # of the tile families
    time: float = 0.0


Verdict = tuple[Finding, ...]


def without(record: Capabilities, names: Iterable[str]) -> Capabilities:
    """With those fields off. Other names, such as variants', are passed over."""
    return replace(record, **{name: getattr(Capabilities, name) for name in names if name in vars(record)})


def steps_of(offered: Capabilities) -> list[str]:
    """A path that failed the self-test gets no trial."""
    paths = [path for path in FAST_PATHS if getattr(offered, path) and path not in offered.avoided_variants]
    return [*paths, TILES]


def is_complete(offered: Capabilities, verdict: Verdict) -> bool:
    return {finding.step for finding in verdict} >= set(steps_of(offered))


def steps_due(offered: Capabilities, verdict: Verdict) -> list[str]:
    done = {
        finding.step
        for finding in verdict
        if finding.outcome != "unclear" or abs(time.time() - finding.time) < _RETRY_UNCLEAR_AFTER_S
    }
    return [step for step in steps_of(offered) if step not in done]


def granted(offered: Capabilities, verdict: Verdict) -> dict[str, Any]:
    """The record's fields under these findings."""
    winners = {finding.step for finding in verdict if finding.outcome == "faster"} & set(steps_of(offered))
    record = without(offered, set(FAST_PATHS) - winners)
    costs = tuple(cost for finding in verdict for cost in finding.costs)
    return {**{path: getattr(record, path) for path in FAST_PATHS}, TILES: costs}


def from_json(findings: Iterable[Mapping[str, Any]]) -> Verdict:
    return tuple(
        Finding(**{**found, "costs": tuple((str(name), float(cost)) for name, cost in found["costs"])})
        for found in findings
    )


def load(identity: str, offered: Capabilities) -> Verdict:
    return from_json(json.loads(bytes(cache.read(_KIND, _key(identity, offered)) or b"[]")))


def store(identity: str, offered: Capabilities, verdict: Verdict) -> None:
    cache.write(_KIND, _key(identity, offered), [json.dumps([*map(asdict, verdict)]).encode()])


def _key(identity: str, offered: Capabilities) -> str:
    steady = replace(offered, memory_bytes=0, max_allocation=0)  # some drivers list what is free
    return cache.cache_key(identity, cache.compiler_digest(), repr(steady))
