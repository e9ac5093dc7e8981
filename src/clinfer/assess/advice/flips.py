"""Finds what would change the verdict, by deciding again with one setting moved at a time."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

from clinfer.assess.advice.evidence import Evidence
from clinfer.assess.advice.result import Flip
from clinfer.assess.advice.routes import evaluate, fleet
from clinfer.assess.advice.rules import choose
from clinfer.assess.advice.settings import Settings
from clinfer.readable import money

_FACTORS = (1.5, 4, 30)
_BISECTIONS = 10
_MOST_FLIPS = 3
_MONEY = ("hourly_rate", "price_per_hour", "price_per_hour_now")
_MIRRORED = "fixed_fleet_chance"  # says the same as second_vendor_chance, from the other side

Change = Callable[[float], Settings]


def find_flips(evidence: Evidence, settings: Settings, verdict: str) -> tuple[Flip, ...]:
    def decide(changed: Settings) -> str:
        return choose(evidence, changed, evaluate(evidence, changed))[0]

    flips = []
    for name, now, field, change in _knobs(settings):
        low, high = field.metadata["range"]
        for direction in (1, -1):
            trials = [min(high, max(low, now * factor**direction)) for factor in _FACTORS]
            trials += [high] if high == 1 and direction == 1 else []
            far = next((value for value in trials if value != now and decide(change(value)) != verdict), None)
            if far is None:
                continue
            near = now
            for _ in range(_BISECTIONS):
                middle = (near + far) / 2
                near, far = (middle, far) if decide(change(middle)) == verdict else (near, middle)
            far = round(far) if field.type is int else far
            other = decide(change(far))
            new, old = (money(value) if field.name in _MONEY else f"{value:.3g}" for value in (far, now))
            text = f"If {name} were {new} or {'more' if far > now else 'less'}, not {old}: {other}."
            flips.append(Flip(name, other, text, now, far))
    flips.sort(key=lambda flip: abs(math.log((flip.flips_at or 1e-9) / (flip.now or 1e-9))))
    return (*flips[:_MOST_FLIPS], *_other_flips(evidence, settings, verdict, decide))


def _knobs(settings: Settings) -> Iterator[tuple[str, float, dataclasses.Field[Any], Change]]:
    def numbers(record: Any, label: str, put_back: Callable[[Any], Settings]) -> Iterator[Any]:
        for field in dataclasses.fields(record):
            now = getattr(record, field.name)
            if "range" in field.metadata and now is not None and field.name != _MIRRORED:

                def change(value: float, field: dataclasses.Field[Any] = field) -> Settings:
                    value = round(value) if field.type is int else value
                    return put_back(dataclasses.replace(record, **{field.name: value}))

                yield label + field.name, now, field, change

    yield from numbers(settings, "", lambda changed: changed)
    yield from numbers(
        settings.assumptions, "", lambda changed: dataclasses.replace(settings, assumptions=changed)
    )
    for target in settings.targets:

        def with_target(changed: Any) -> Settings:
            targets = tuple(changed if each.name == changed.name else each for each in settings.targets)
            return dataclasses.replace(settings, targets=targets)

        yield from numbers(target, f"{target.name}'s ", with_target)


def _other_flips(
    evidence: Evidence, settings: Settings, verdict: str, decide: Callable[[Settings], str]
) -> Iterator[Flip]:
    targets = fleet(settings)
    on_nvidia = tuple(target for target in targets if target.maker == "nvidia")
    if on_nvidia and on_nvidia != targets:
        other = decide(dataclasses.replace(settings, targets=on_nvidia))
        if other != verdict:
            yield Flip("targets", other, f"If only the NVIDIA targets came to be used: {other}.")
    if verdict in ("cuda", "hip") and not all(evidence.measured(target, "opencl") for target in targets):
        yield Flip("measurements", "opencl", "If OpenCL were measured to be cheaper on this fleet: opencl.")
    if verdict == "opencl" and not all(evidence.measured(target, "cuda") for target in on_nvidia):
        other = "cuda" if on_nvidia == targets else "mixed"
        text = f"If CUDA were measured to save more than it costs to keep: {other}."
        yield Flip("measurements", other, text)
    shares = sorted(dataclasses.asdict(evidence.profile.shares).items(), key=lambda item: -item[1])
    (first, largest), (second, next_largest) = shares[:2]
    other = {"io": "fix-io", "interpreter": "cython or restructure", "numeric": "offload"}[second]
    if next_largest > 0 and not evidence.already_on_gpu:
        text = (
            f"If in production {second} time outweighed {first} time ({next_largest:.0%} against "
            f"{largest:.0%} here)"
        )
    else:
        text, other = "If the profiled run is unlike production", "profile there, and ask again"
    yield Flip("the profiled run is typical", other, f"{text}: {other}.")
