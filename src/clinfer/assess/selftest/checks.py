"""Runs a case with one of its kernels forced to one choice, and compares the result with numpy's."""

import contextlib
import functools
import random
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np
from onnx.reference import ReferenceEvaluator

from clinfer.assess.selftest.cases import CASES, Case, Kind, make_feeds
from clinfer.compiler.graph import load_model
from clinfer.compiler.ir.tensor import Attention
from clinfer.compiler.kernels.choice import Choice, Costs
from clinfer.compiler.kernels.families import costs_of
from clinfer.compiler.kernels.writer import KernelWriter, Tables
from clinfer.compiler.schedule.groups import Group, Product, buffers_of
from clinfer.compiler.tuning.candidates import SizedGroup
from clinfer.compiler.tuning.keys import describe
from clinfer.device.binaries import BuildError
from clinfer.device.context import open_context
from clinfer.device.discovery import Device
from clinfer.device.programs import build_programs
from clinfer.device.sources import Source
from clinfer.engine.plans import Plans, Recipe
from clinfer.engine.trial import terms
from clinfer.errors import ClinferError
from clinfer.models.sources import ModelSource, resolve_source
from clinfer.runtime import signature as signatures
from clinfer.runtime.description import as_precision
from clinfer.runtime.plan import Compiled
from clinfer.runtime.precautions import CHAIN, NONE
from clinfer.runtime.sources import sources_of
from clinfer.tools.workbench import groups_of, launched_choices, open_engine

TOLERANCES = terms.TOLERANCES

_CASES = {case.name: case for case in CASES}


@dataclass(frozen=True)
class Check:
    case: str
    precision: str
    variant: str
    choice: str
    group: str
    work: int
    is_new: bool = False  # there is no such variant without the path under test


@dataclass(frozen=True)
class Measurement:
    error: float
    launched: bool  # false where the device's limits for this kernel ruled the choice out
    was_split: bool = False


def list_checks(
    case: Case,
    precision: str,
    device: Device,
    per_variant: int,
    *,
    seed: str = "",
    beyond: Device | None = None,
) -> list[Check]:
    """Some choices of each variant that can serve the case. Different cases get different ones.

    With `beyond`, only kernels that this other record doesn't lead to.
    """
    if case.kind == "chain":  # nothing is forced: its links choose for themselves
        return [Check(case.name, precision, CHAIN, CHAIN, "", 0)] if device.capabilities.chains else []
    if (sized := _tested_group(case, precision, device)) is None:
        return []
    costs, known = costs_of(sized.group, device.capabilities, sized.work), set()
    if beyond and (other := _tested_group(case, precision, beyond)):
        old = costs_of(other.group, beyond.capabilities, other.work)
        known = {choice.variant for choice in old}
        samples = {choice.variant: choice for choice in costs if choice in old}
        alike = {
            variant
            for variant, choice in samples.items()
            if _written(choice, sized.group, device) == _written(choice, other.group, beyond)
        }
        costs = {
            choice: cost for choice, cost in costs.items() if not (choice in old and choice.variant in alike)
        }
    group, picks = (
        describe(sized.group),
        _varied(costs, per_variant, random.Random(case.name + precision + seed)),
    )
    return [
        Check(
            case.name,
            precision,
            pick.variant,
            str(pick),
            group,
            sized.work,
            bool(beyond) and pick.variant not in known,
        )
        for pick in picks
    ]


def _written(choice: Choice, group: Group, device: Device) -> str:
    return choice.write(KernelWriter(device.capabilities, Tables(), buffers_of(group)), group).source


def _tested_group(case: Case, precision: str, device: Device) -> SizedGroup | None:
    """None where attention is left unfused, since its tiles don't fit."""
    source, feeds = _source(case.name, precision), _expected(case.name, precision)[-1][0]
    signature = signatures.general(Plans(source, device, Recipe(None, False)).description.inputs)
    shapes = [array.shape for array in feeds.values()]
    groups = groups_of(
        load_model(source),
        signature,
        shapes,
        device.capabilities,
        precision=as_precision(precision) or "fp32",
    )
    tested = [item for item in groups if _kind_of(item.group) == case.kind]
    return max(tested, key=lambda item: len(item.group.nodes), default=None)


def build_checks(checks: Iterable[Check], device: Device) -> None:
    build_together([(check, device) for check in checks])


def build_together(pairs: Sequence[tuple[Check, Device]]) -> None:
    """Fill the cache on all cores. A kernel that doesn't build fails its own check later."""
    sources = [source for check, device in pairs for source in _sources(check, _device_for(check, device))]
    with contextlib.suppress(BuildError):
        for _, device in pairs[:1]:
            build_programs(open_context(device), sources)


def _sources(check: Check, device: Device) -> list[Source]:
    plans = _plans(check, device)
    compiled = plans.get(signatures.general(plans.description.inputs), NONE)
    assert isinstance(compiled, Compiled)
    return sources_of(compiled)


def measure(check: Check, device: Device) -> Measurement:
    device = _device_for(check, device)
    engine = open_engine(_plans(check, device), device)
    runs = _expected(check.case, check.precision)
    errors = []
    # A repeat finds what a kernel leaves wrong for its next launch.
    for feeds, expected in (*runs, runs[-1]):
        scrambled = {name: np.ascontiguousarray(np.flip(array)) for name, array in feeds.items()}
        engine.run(scrambled)  # or a reused buffer might hold the right answer already
        (result,) = engine.run(feeds)
        if engine.plans.precautions.avoided:  # the session has stepped round what is being checked
            build_programs(open_context(device), _sources(check, device))  # raises with the compiler's log
            raise ClinferError(f"{', '.join(engine.plans.precautions.avoided)} failed to build or to run.")
        errors.append(_error(result, expected))
    launched = [CHAIN if ";" in choice else choice for choice in launched_choices(engine)]
    pieces = sum(bound.table.count for loaded in engine.loader.loaded() for bound in loaded.executor.segments)
    return Measurement(max(errors), check.choice in launched, pieces > len(launched))


def _device_for(check: Check, device: Device) -> Device:
    """A chain would take other choices than the one to check."""
    return device.restricted(replace(device.capabilities, chains=check.variant == CHAIN))


def _error(result: np.ndarray, expected: np.ndarray) -> float:
    if result.shape != expected.shape or not np.isfinite(result).all():
        return np.inf
    wanted = expected.astype(np.float64)
    return float(np.abs(result - wanted).max() / max(np.abs(wanted).max(), 1e-6))


def _kind_of(group: Group) -> Kind:
    if isinstance(group.core, Product):
        return "product"
    return "attention" if isinstance(group.core, Attention) else "loops"


def _varied(costs: Costs, per_variant: int, generator: random.Random) -> list[Choice]:
    """Each pick has as many settings as possible that no earlier pick has."""
    waiting = sorted(costs, key=str)
    generator.shuffle(waiting)
    picked: list[Choice] = []
    for variant in sorted({choice.variant for choice in waiting}):
        own = [choice for choice in waiting if choice.variant == variant]
        seen: set[tuple[str, int]] = set()
        for _ in range(min(per_variant, len(own))):
            choice = max(own, key=lambda choice: len(asdict(choice).items() - seen))
            seen |= asdict(choice).items()
            own.remove(choice)
            picked.append(choice)
    return picked


def _plans(check: Check, device: Device) -> Plans:
    """The choice is forced as a tuning result is, for every amount of work."""
    amounts = (check.work, *(1 << power for power in range(32)))
    tuned = {check.group: {str(amount): check.choice for amount in amounts}}
    return Plans(
        _source(check.case, check.precision), device, Recipe(as_precision(check.precision), False), tuned
    )


@functools.cache
def _source(name: str, precision: str) -> ModelSource:
    return resolve_source(_CASES[name].model(half=precision == "fp16"))


@functools.cache
def _expected(name: str, precision: str) -> Sequence[tuple[dict[str, np.ndarray], np.ndarray]]:
    """Each run's inputs, and the result of ONNX's reference implementation, which is plain numpy."""
    case = _CASES[name]
    model = case.model(half=precision == "fp16")
    reference, all_feeds = ReferenceEvaluator(model), [make_feeds(model, sizes) for sizes in case.sizes]
    with np.errstate(all="ignore"):
        return [(feeds, np.asarray(next(iter(reference.run(None, feeds))))) for feeds in all_feeds]
