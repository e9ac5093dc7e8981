"""Runs a benchmark from start to record."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

import numpy as np

from clinfer.assess.bench import causes, cost, criteria, ratios, rounds
from clinfer.assess.bench.agreement import compare_outputs, varying_outputs
from clinfer.assess.bench.backends.base import Configuration, parse_configuration
from clinfer.assess.bench.load import Measurement
from clinfer.assess.bench.machine import background_load, describe_machine
from clinfer.assess.bench.model import ModelFacts
from clinfer.assess.bench.percentiles import holds_goal, summarise
from clinfer.assess.bench.record import RECORD
from clinfer.assess.bench.side import Side
from clinfer.assess.bench.workload import Workload
from clinfer.device.energy import EnergyMeter
from clinfer.errors import ClinferError, ClinferWarning
from clinfer.host import usable_cores
from clinfer.tools.tensors import Shape, Tensors
from clinfer.version import __version__

Progress = Callable[[str], None]

_CHECKED_SAMPLES = 16
_WARM_UP_RUNS = 8
_WARMED_SHAPES = 256
_MAX_ROUNDS = 100
_JUDGES = (
    Configuration("ONNX Runtime on the CPU", "onnxruntime", "cpu"),
    Configuration("onnx.reference", "reference"),
)


@dataclass(frozen=True, kw_only=True)
class BenchOptions:
    against: Sequence[str] = ()
    device: str = "auto"
    precision: str = "fp32"
    shapes: Mapping[str, Shape] | None = None  # sizes that every side may compile for
    rounds: int = 3
    slo_ms: float | None = None
    tolerance: float | None = None
    prices: Mapping[str | None, float] = field(default_factory=dict)  # an hour, by side; None for the rest
    monthly_requests: float | None = None
    monthly_revenue: float | None = None
    causes: bool = True
    token: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        amounts = [
            (name, getattr(self, name))
            for name in ("slo_ms", "tolerance", "monthly_requests", "monthly_revenue")
        ]
        for name, value in (*amounts, *(("price_per_hour", price) for price in self.prices.values())):
            if value is not None and not 1e-12 < value < 1e18:
                raise ClinferError(f"--{name.replace('_', '-')} is {value:g}. It must be a number above 0.")
        if not 1 <= self.rounds <= _MAX_ROUNDS:
            raise ClinferError(f"--rounds is {self.rounds}. It must be from 1 to {_MAX_ROUNDS}.")
        if self.precision not in ("fp32", "fp16"):
            raise ClinferError(f"--precision is '{self.precision}'. Use fp32 or fp16.")
        names = [configuration.name for configuration in self.configurations()]
        for side in self.prices:
            if side is not None and side not in names:
                raise ClinferError(f"--price-per-hour names '{side}', and the sides are {names}.")

    def configurations(self) -> list[Configuration]:
        found = [Configuration("clinfer", "clinfer", self.device, self.precision)]
        seen = Counter(["clinfer"])
        for text in self.against:
            one = parse_configuration(text, self.token)
            seen[one.name] += 1
            found.append(one if seen[one.name] == 1 else replace(one, name=f"{one.name} ({seen[one.name]})"))
        return found


def bench(
    model: ModelFacts,
    workload: Workload,
    options: BenchOptions | None = None,
    progress: Progress = lambda _: None,
) -> dict[str, Any]:
    """The record of a comparison. `model` is from `read_model`, `workload` from `make_workload`."""
    options = options or BenchOptions()
    opening = (model, _fixed_shapes(workload, options), workload.samples, workload.tokens)
    checked = np.unique(np.linspace(0, len(workload.samples) - 1, _CHECKED_SAMPLES).astype(int)).tolist()
    progress("Computing the reference outputs")
    judge, expected, unchecked = _reference_outputs(opening, checked)
    with contextlib.ExitStack() as stack:
        sides: list[Side] = []
        for configuration in options.configurations():
            progress(f"Opening {configuration.name}")
            side = stack.enter_context(contextlib.closing(Side(configuration)))
            sides.append(side)
            side.open(*opening)
            if outputs := side.call("outputs", checked):
                agreement = compare_outputs(
                    outputs, expected, configuration.precision, tolerance=options.tolerance, skipped=unchecked
                )
                side.figures["agreement"] = asdict(agreement)
                if agreement.problem:
                    side.disqualify("wrong", agreement.problem)
            elif len(sides) == 1:
                raise ClinferError(f"clinfer can't run '{model.name}'. {side.reason}")
            side.call("warm_up", _warm_up_order(workload))
        background = []

        def between_phases(step: str) -> None:
            background.append(background_load())
            progress(step)

        _measure([side for side in sides if side.ok], workload, options, between_phases)
        background.append(background_load())
        findings = _find_causes(sides, workload, progress) if options.causes else None
    described, volume = [*map(_describe, sides)], options.monthly_requests
    record: dict[str, Any] = {
        **RECORD.header,
        "created": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "clinfer": __version__,
        "model": {"name": model.name, "sha256": model.sha256, "weights_hash": model.weights_hash},
        "machine": {**describe_machine(), "background_load": max(background)},
        "workload": {**workload.settings(), "rate": workload.rate, "sha256": workload.digest()},
        "rounds": options.rounds,
        "slo_ms": options.slo_ms,
        "reference": judge,
        "unchecked_outputs": sorted(unchecked),
        "sides": described,
        "findings": findings,
        "line_item": cost.line_item(described, volume, options.monthly_revenue) if volume else None,
    }
    noisy = bool(criteria.describe_noise(record))
    record["ratios"] = ratios.compare_sides(described, record["line_item"], noisy=noisy)
    return {**record, "criteria": criteria.judge(record)}


def _fixed_shapes(workload: Workload, options: BenchOptions) -> dict[str, Shape]:
    first = {name: array.shape for name, array in workload.samples[0].items()}
    uniform = all(array.shape == first[name] for sample in workload.samples for name, array in sample.items())
    return first if options.shapes and uniform and not workload.tokens else {}


def _reference_outputs(opening: tuple[Any, ...], checked: list[int]) -> tuple[str, list[Tensors], set[str]]:
    reasons = []
    for configuration in _JUDGES:
        with contextlib.closing(Side(configuration)) as side:
            side.open(*opening)
            expected, again = side.call("outputs", checked), side.call("outputs", checked[:1])
            if side.ok:
                return configuration.name, expected, varying_outputs(expected, again)
            reasons.append(f"{configuration.name}: {side.reason}")
    raise ClinferError(
        "\n".join(["No reference can run the model on these inputs. Try --inputs or --shape.", *reasons])
    )


def _warm_up_order(workload: Workload) -> list[int]:
    """Each shape once, since some backends compile for each, then a few plain runs."""
    by_shape = {
        tuple(array.shape for array in sample.values()): number
        for number, sample in enumerate(workload.samples)
    }
    return [*list(by_shape.values())[:_WARMED_SHAPES], *np.resize(workload.order, _WARM_UP_RUNS).tolist()]


def _measure(sides: Sequence[Side], workload: Workload, options: BenchOptions, progress: Progress) -> None:
    devices = {side: side.facts["device"] for side in sides}
    meters = {side: EnergyMeter(device["name"] or "", device["kind"]) for side, device in devices.items()}
    progress("Measuring single requests and capacity")
    alone = rounds.run_closed(sides, workload, options.rounds, saturate=False)
    servers = [side for side in sides if side.facts["api"] == "remote"]
    saturated = alone | rounds.run_closed(servers, workload, options.rounds, saturate=True)
    progress(criteria.describe_load({**workload.settings(), "rate": workload.rate}))
    loaded = rounds.run_workload(sides, workload, options.rounds, meters)
    fastest = {
        side: max((alone[side], saturated[side], loaded[side]), key=lambda one: one.answered / one.elapsed)
        for side in loaded
    }
    capacities = {side: phase.answered / phase.elapsed for side, phase in fastest.items()}
    progress("Measuring latency against load")
    points = rounds.run_curve(capacities, workload)
    goal_rates: dict[Side, float] = {}
    if goal := options.slo_ms:
        progress(f"Finding the highest rate that holds p95 at {goal:g} ms")
        hopeful = {
            side: rounds.goal_ceiling(capacity, points[side], goal)
            for side, capacity in capacities.items()
            if holds_goal(alone[side], goal)
        }
        goal_rates = dict.fromkeys(capacities, 0.0) | rounds.search_goal(hopeful, workload, goal)
    for side, capacity in capacities.items():
        if not side.ok:
            continue
        load = summarise(loaded[side], open_loop=not workload.concurrency)
        side.figures.update(
            service_ms=summarise(alone[side])["p50"]["ms"],
            load=load,
            capacity=capacity,
            capacity_by_round=fastest[side].round_rates,
            slo_rate=goal_rates.get(side),
            curve=sorted(map(summarise, points[side]), key=lambda point: point["rate"]),
            usage=_usage(side, loaded[side], meters[side]),
        )
        if price := options.prices.get(side.configuration.name, options.prices.get(None)):
            side.figures["cost"] = cost.request_costs(
                price, workload.rate, load["throughput"], capacity, _tokens_a_request(workload)
            )


def _tokens_a_request(workload: Workload) -> float | None:
    if not workload.tokens:
        return None
    rows = np.array([len(np.atleast_2d(sample["input_ids"])) for sample in workload.samples])
    return workload.tokens * float(rows[workload.order].mean())


def _usage(side: Side, measured: Measurement, meter: EnergyMeter) -> dict[str, float | None]:
    if side.facts["api"] == "remote":  # we would be measuring our own client
        return dict.fromkeys(("utilisation", "cpu_ms_per_request", "joules_per_request"))
    on_cpu, joules = side.facts["device"]["kind"] == "cpu", meter.joules()
    busy = min(1.0, measured.cpu_seconds / measured.elapsed / usable_cores())
    return {
        "utilisation": busy if on_cpu else meter.utilisation(),
        "cpu_ms_per_request": measured.cpu_seconds * 1e3 / measured.answered,
        "joules_per_request": joules / measured.answered if joules else None,
    }


def _find_causes(sides: Sequence[Side], workload: Workload, progress: Progress) -> list[dict[str, Any]]:
    """Explains each of our own sides, and returns the doctor's findings."""
    from clinfer.assess.doctor import ceilings_of, diagnose

    findings: dict[str, dict[str, Any]] = {}
    examined = set()
    commonest = int(np.bincount(workload.order).argmax())
    for side in sides:
        if not side.ok or side.configuration.backend != "clinfer":
            continue
        progress(f"Profiling the kernels of {side.configuration.name}, and its device")
        try:
            status, profile = side.ask("profile", commonest)
            if status != "ok":
                raise ClinferError(profile)
            if profile.device.identity not in examined:
                examined.add(profile.device.identity)
                for finding in diagnose(device=profile.device).findings:
                    findings[finding.summary] = {**asdict(finding), "fix": list(finding.fix)}
            ceilings = ceilings_of(profile.device)
            peak = ceilings.peak_gflops(side.configuration.precision)
            side.figures["causes"] = causes.explain(
                profile, causes.Roofs(peak, ceilings.memory_gbps, ceilings.launch_us)
            )
        except ClinferError as error:  # the timings stand without it
            side.figures["why_no_causes"] = str(error)
            warnings.warn(f"The kernels could not be profiled. {error}", ClinferWarning, stacklevel=3)
    return list(findings.values())


def _describe(side: Side) -> dict[str, Any]:
    return {
        "name": side.configuration.name,
        "backend": side.configuration.backend,
        "precision": side.configuration.precision,
        "status": side.status,
        "reason": side.reason,
        **side.facts,
        **side.figures,
    }
