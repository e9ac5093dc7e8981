"""When the trial runs: behind a session's first result, or before a command that must have its verdict."""

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from clinfer.child import Isolated
from clinfer.device import fast_paths
from clinfer.device.discovery import Device, select_device
from clinfer.device.fast_paths import Finding, Verdict
from clinfer.device.turns import turn
from clinfer.engine.bundle_plans import judged_by_bundle
from clinfer.engine.trial.judge import Judge, NoBaseline
from clinfer.errors import ClinferError
from clinfer.models.sources import ModelSource
from clinfer.progress import build_progress

_DELAY_S = 0.5  # a program that ends with its first result need start no child
_LONGEST_WAIT_S = 900.0  # for another process's trial
_started: set[str] = set()  # by this process, in the background


def after_trial(
    device: Any,
    model: ModelSource | None = None,
    *,
    again: bool = False,
    while_waiting: Callable[[], object] = lambda: None,
) -> Device:
    """The device under its verdict, which is waited for unless `model` is a bundle that brings one."""
    chosen = select_device(device).up_to_date()
    if model and (bundled := judged_by_bundle(model, chosen)):
        return bundled
    if not (chosen.needs_trial and (again or chosen.steps_due)):
        return chosen
    with build_progress("Trying fast paths") as progress, _alone(while_waiting):
        return chosen.judged(_conduct(chosen, again=again, progress=progress, while_waiting=while_waiting))


def start_in_background(device: Device) -> None:
    """For sessions that are opened later. The child ends with this process, and the next one goes on."""

    def conduct() -> None:
        # Python refuses new threads and processes with a RuntimeError once it is shutting down.
        with contextlib.suppress(ClinferError, OSError, RuntimeError), _alone(lambda: None) as is_alone:
            if is_alone:  # or the verdict couldn't be stored either
                _conduct(device, in_background=True)

    if device.identity not in _started:
        _started.add(device.identity)
        timer = threading.Timer(_DELAY_S, conduct)
        timer.name, timer.daemon = "clinfer-trial", True
        timer.start()


def _conduct(
    device: Device,
    *,
    again: bool = False,
    in_background: bool = False,
    progress: Callable[[int, int], None] = lambda *_: None,
    while_waiting: Callable[[], object] = lambda: None,
) -> Verdict:
    """Each finding is stored as it comes. A repeat's are kept back, so that the old verdict serves on."""
    offered = device.offered
    assert offered is not None
    stored = fast_paths.load(device.identity, offered)
    verdict = () if again else stored
    due, hindrance = fast_paths.steps_due(offered, verdict), ""
    with Isolated(while_waiting, quiet=True) as child:
        judge = Judge(device, child, in_background=in_background)
        for number, step in enumerate(due):
            progress(number, len(due))
            try:
                finding = Finding(step, "unclear", hindrance) if hindrance else judge.find(step, verdict)
            except NoBaseline as error:
                finding = Finding(step, "unclear", hindrance := f"the plain kernels failed: {error}")
            verdict = (*(old for old in verdict if old.step != step), replace(finding, time=time.time()))
            if fast_paths.is_complete(offered, verdict) or not fast_paths.is_complete(offered, stored):
                fast_paths.store(device.identity, offered, verdict)
    return verdict


def _alone(while_waiting: Callable[[], object]) -> contextlib.AbstractContextManager[bool]:
    """Two trials at once would spoil each other's timings."""

    def keeps_waiting() -> bool:
        while_waiting()
        return True

    return turn("trial", _LONGEST_WAIT_S, keeps_waiting)
