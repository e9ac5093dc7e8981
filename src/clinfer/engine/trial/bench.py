"""The child's side of the trial: layers are planned, built, checked and timed as any model would be.

Each function takes a device whose record is the one to try.
"""

import functools
import math
import time
from collections.abc import Sequence

import numpy as np

from clinfer.compiler.kernels.families import DeviceTarget, costs_of, work_of
from clinfer.compiler.pipeline import deep_recursion, lower
from clinfer.compiler.schedule.groups import Group, Product
from clinfer.compiler.schedule.scheduler import schedule
from clinfer.device.context import open_context
from clinfer.device.discovery import Device
from clinfer.device.programs import build_programs
from clinfer.engine.plans import Plans, Recipe
from clinfer.engine.runs import Engine
from clinfer.engine.trial.layers import Example, example
from clinfer.engine.trial.terms import TOLERANCES, Layer, Timing
from clinfer.errors import ClinferError
from clinfer.runtime.plan import Compiled, KernelSource, launches_in
from clinfer.runtime.precautions import NONE
from clinfer.runtime.signature import general
from clinfer.runtime.sources import sources_of

_LARGEST_BATCH = 32
_FAINT = 2.0**-12  # inputs times this give products that, as halves, are subnormal
_SAMPLE_S = 0.002  # long beside a wait, and short enough that some samples escape the GPU's other work
_FEWEST_ROUNDS, _MOST_ROUNDS, _WATCH_S = 6, 40, 0.5
_STEADY = 1.1  # a fifth of the samples are within this of the best


def sources(device: Device, layers: Sequence[Layer]) -> list[tuple[KernelSource, ...]]:
    return [_compiled(device, layer).sources for layer in layers]


def predictions(device: Device, layers: Sequence[Layer], variant: str) -> dict[Layer, float]:
    """The cost model's time for each layer whose product is of that variant."""
    found = {}
    for layer in layers:
        if any(item.choice.split()[0] == variant for item in launches_in(_compiled(device, layer).plan)):
            plans, record = _plans(device, layer), device.capabilities
            with deep_recursion():
                program = lower(plans.model(), general(plans.description.inputs), fallback=False)
                steps = schedule(program, DeviceTarget(record), precision=layer.precision).steps
                groups = [
                    step for step in steps if isinstance(step, Group) and isinstance(step.core, Product)
                ]
                found[layer] = sum(
                    min(costs_of(item, record, int(work_of(item))).values()) for item in groups
                )
    return found


def build(device: Device, layers: Sequence[Layer]) -> None:
    """Here a refusal comes with its log. A session would take another kernel."""
    wanted = [source for layer in layers for source in sources_of(_compiled(device, layer))]
    build_programs(open_context(device), wanted)


def check(device: Device, layers: Sequence[Layer]) -> None:
    for layer in layers:
        _subject(device, layer).check()


def time_by_turns(pairs: Sequence[tuple[Device, Layer]]) -> list[Timing]:
    """By turns, since clocks and load drift."""
    subjects = [_subject(*pair) for pair in pairs]
    repeats = [math.ceil(_SAMPLE_S / min(item.seconds(1), item.seconds(1))) for item in subjects]
    rounds: list[list[float]] = []
    spent = 0.0
    while len(rounds) < _FEWEST_ROUNDS or (len(rounds) < _MOST_ROUNDS and spent < _WATCH_S):
        rounds.append([item.seconds(count) for item, count in zip(subjects, repeats, strict=True)])
        spent += float(np.dot(rounds[-1], repeats))
    timings = []
    for item, samples in zip(subjects, map(sorted, zip(*rounds, strict=True)), strict=True):
        item.check()  # a device that was lost meanwhile would have seemed fast
        is_steady = samples[len(samples) // 5] <= _STEADY * samples[0]
        timings.append(Timing(samples[0], is_steady, item.example.flops))
    return timings


class Subject:
    """One layer on the device, under one record."""

    def __init__(self, device: Device, layer: Layer) -> None:
        self.device, self.layer, self.example = device, layer, _example(device, layer)
        plans = _plans(device, layer)
        ports = plans.description.inputs
        self._engine = Engine(plans, ports, device, warn=False, sleeps=False, memory_limit=None)
        self._bound: list[object] = []

    def check(self) -> None:
        layer, record, given = self.layer, self.device.capabilities, self.example.given
        faint = record.half_sums and layer.precision == "fp16" and layer.name == "product"
        # Another scale first, or a reused buffer might hold the right answer already.
        for scale in (_FAINT if faint else 0.5, 1):
            (result,) = self._engine.run({"x": (given * scale).astype(given.dtype)})
            if scale == 1 or faint:
                self._compare(result, scale)
        taken = self._engine.plans.precautions
        if taken.avoided or taken.wide or taken.no_half:  # the session has stepped round what is being tried
            raise ClinferError(f"the {layer} reported a fault that its data don't have")

    def seconds(self, repeats: int) -> float:
        """Of the launches alone. Binding costs as much as one of these layers does on a large GPU."""
        engine = self._engine
        if not self._bound:
            given = engine.link.upload(self.example.given)
            self._bound = [given, *engine.complete({"x": given})]
        (bound,) = engine.loader.loaded()[0].executor.segments
        started = time.perf_counter()
        for _ in range(repeats):
            bound.table.replay()
        engine.link.drain()
        return (time.perf_counter() - started) / repeats

    def _compare(self, result: np.ndarray, scale: float) -> None:
        self._bound = []  # that run has bound other arrays
        expected = self.example.expected * scale
        error = np.abs(result - expected).max() / np.abs(expected).max()
        if not error <= (TOLERANCES[self.layer.precision] if result.dtype.kind == "f" else 0):
            data = " on faint data, as where subnormal halves are flushed" * (scale != 1)
            raise ClinferError(f"the {self.layer} is off by {error:.2g}{data}")


_subject = functools.lru_cache(16)(Subject)


def _example(device: Device, layer: Layer) -> Example:
    batch = min(max(device.capabilities.compute_units // 2, 1), _LARGEST_BATCH)
    return example(layer.name, layer.precision, batch)


def _plans(device: Device, layer: Layer) -> Plans:
    """Tuning results are left out: it is the defaults that the verdict decides."""
    return Plans(_example(device, layer).source, device, Recipe(layer.precision, fallback=False), {})


def _compiled(device: Device, layer: Layer) -> Compiled:
    plans = _plans(device, layer)
    compiled = plans.get(general(plans.description.inputs), NONE)
    assert isinstance(compiled, Compiled)
    return compiled
