"""Runs the checks in a child process for as long as there is time, and remembers what failed."""

import contextlib
import itertools
import math
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from clinfer.assess.doctor.speed import Ceilings, ceilings_of
from clinfer.assess.selftest.cases import CASES, TYPICAL, Case
from clinfer.assess.selftest.checks import TOLERANCES, Check, build_together, list_checks, measure
from clinfer.assess.selftest.paths import PLAIN, SPLIT, Path, Speed, paths_of, speeds_of
from clinfer.assess.selftest.report import Outcome, SelfTest, to_avoid
from clinfer.child import Isolated
from clinfer.device import verdicts
from clinfer.device.discovery import Device, select_device
from clinfer.engine.trial.run import after_trial
from clinfer.errors import ClinferError, ClinferWarning
from clinfer.progress import build_progress

_KINDS = ("loops", "product", "attention", "chain")  # each may use the kernels of those before it
_BATCH = 12  # checks whose kernels are built together
_PATIENCE = 90.0  # seconds for one check, with its build on a slow board
_MEASURING = 30.0  # seconds for the peaks
# The shares of the budget by which each part ends. The rest is for starting up and for the report.
_TRIAL_ENDS, _SPEEDS_END, _CHECKS_END = 0.3, 0.45, 0.97


class _OutOfTime(Exception):
    pass


@dataclass(frozen=True, eq=False)
class _Task:
    path: Path
    case: Case
    precision: str

    @property
    def rank(self) -> int:
        return _KINDS.index(self.case.kind)

    def __str__(self) -> str:
        return f"{self.path.name}: {self.case.name} in {self.precision}"


def selftest(
    device: Any = "auto",
    *,
    per_variant: int = 2,
    cases: Sequence[Case] = CASES,
    seconds: float = 300.0,
    speeds: bool = True,
) -> SelfTest:
    """What failed before is tried again, and is used again if it passes in a test that reaches its end."""
    if not seconds > 0:
        raise ClinferError(f"The self-test's time is {seconds}. Give a number of seconds above 0.")
    started, chosen, unreached = time.monotonic(), select_device(device), []

    def until(share: float) -> Callable[[], float]:
        def left() -> float:
            if (rest := started + share * seconds - time.monotonic()) <= 0:
                raise _OutOfTime
            return rest

        return left

    try:
        chosen = after_trial(chosen, again=True, while_waiting=until(_TRIAL_ENDS))
    except _OutOfTime:
        chosen = chosen.up_to_date()
        unreached.append("the end of the trial")
    paths = paths_of(chosen)
    ceilings, timed = _measure(chosen, paths, until(_SPEEDS_END), unreached) if speeds else (None, [])
    outcomes = _check(_agenda(paths, cases), per_variant, until(_CHECKS_END), unreached)
    result = SelfTest(
        chosen, (*outcomes,), time.monotonic() - started, True, ceilings, (*timed,), (*unreached,)
    )
    cleared = set() if unreached else {item.blames for item in outcomes}
    try:
        verdicts.store(chosen.identity, {*result.avoided, *set(verdicts.load(chosen.identity)) - cleared})
    except ClinferError as error:  # the report is still worth having
        warnings.warn(str(error), ClinferWarning, stacklevel=2)
        return replace(result, is_remembered=False)
    return result


def _measure(
    device: Device, paths: Sequence[Path], left: Callable[[], float], unreached: list[str]
) -> tuple[Ceilings | None, list[Speed]]:
    ceilings, speeds, waiting = None, [], deque(paths)
    with contextlib.suppress(_OutOfTime), Isolated(left) as child, build_progress("Timing paths") as progress:
        try:
            ceilings = ceilings_of(device, fresh=True, seconds=min(left(), _MEASURING))
        except ClinferError as error:
            speeds.append(Speed("peak", "", failure=str(error)))
        while waiting and left():
            progress(len(paths) - len(waiting), len(paths))
            speeds += speeds_of(waiting[0], child, ceilings)
            waiting.popleft()
    unreached += [f"{path.name}: its speed" for path in waiting]
    return ceilings, speeds


def _agenda(paths: Sequence[Path], cases: Sequence[Case]) -> deque[_Task]:
    """Every path meets a typical case of each kind before any path meets a second."""
    typical_first = sorted(cases, key=lambda case: case.name not in TYPICAL)
    lanes = [
        [_Task(path, case, precision) for case in typical_first if case.kind == kind]
        for kind, path, precision in itertools.product(_KINDS, paths, TOLERANCES)
        if (path.name == PLAIN or kind != "chain") and (path.name, precision) != (SPLIT, "fp16")
    ]
    return deque(task for turn in itertools.zip_longest(*lanes) for task in turn if task)


def _check(
    agenda: deque[_Task], per_variant: int, left: Callable[[], float], unreached: list[str]
) -> list[Outcome]:
    done: dict[_Task, list[Outcome]] = {}

    def faults_before(task: _Task) -> list[str]:
        earlier = [done[other] for other in done if other.path.name == PLAIN and other.rank < task.rank]
        return to_avoid(itertools.chain(*earlier))

    total, avoiding = len(agenda), {}
    with contextlib.suppress(_OutOfTime), Isolated(left) as child, build_progress("Checking") as progress:
        while agenda:
            batch = [*_next_batch(agenda, per_variant, faults_before, left)]
            pairs = [(check, device) for _, device, checks in batch for check in checks]
            with contextlib.suppress(ClinferError):  # the guilty check will meet it again, alone
                child.call(build_together, pairs, seconds=4 * _PATIENCE)
            for task, device, checks in batch:
                progress(total - len(agenda), total)
                done[task], avoiding[task] = [], [*device.capabilities.avoided_variants]
                for check in checks:
                    left()
                    done[task] += _run_check(child, task, check, device)
                agenda.popleft()
            # A failure may have come from a kernel beneath it that has since been found wrong.
            for task in [task for task in done if to_avoid(done[task])]:
                if avoiding[task] != faults_before(task):
                    del done[task]
                    agenda.appendleft(task)
    unreached += map(str, agenda)
    return [outcome for outcomes in done.values() for outcome in outcomes]


def _next_batch(
    agenda: deque[_Task],
    per_variant: int,
    faults_before: Callable[[_Task], list[str]],
    left: Callable[[], float],
) -> Iterator[tuple[_Task, Device, list[Check]]]:
    listed = 0
    for task in agenda:
        if listed >= _BATCH or not left():
            return
        path, is_split = task.path, task.path.name == SPLIT
        device = _avoiding(path.device, faults_before(task))
        base = None if is_split or not path.base else _avoiding(path.base, faults_before(task))
        checks = list_checks(task.case, task.precision, device, 1 if is_split else per_variant, beyond=base)
        listed += len(checks)
        yield task, device, checks


def _run_check(child: Isolated, task: _Task, check: Check, device: Device) -> list[Outcome]:
    """No outcome, if the device's limits keep the choice from ever being launched, or being split."""
    path = task.path.name

    def outcome(error: float | None, failure: str | None) -> list[Outcome]:
        blames = check.variant if path == PLAIN or check.is_new else path
        return [
            Outcome(check.case, check.precision, check.variant, check.choice, error, failure, path, blames)
        ]

    try:
        measured = child.call(measure, check, device, seconds=_PATIENCE)
    except ClinferError as error:
        return outcome(None, str(error))
    if not measured.launched or (path == SPLIT and not measured.was_split):
        return []
    if not math.isfinite(measured.error):
        return outcome(None, "gave NaNs or infinities")
    wrong = measured.error > TOLERANCES[check.precision]
    return outcome(measured.error, f"is off by {measured.error:.2g}" if wrong else None)


def _avoiding(device: Device, variants: Sequence[str]) -> Device:
    return replace(device, capabilities=replace(device.capabilities, avoided_variants=tuple(variants)))
