"""Joins the evidence, the routes and the rules into advice."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from clinfer.assess.advice.evidence import Evidence, gather
from clinfer.assess.advice.flips import find_flips
from clinfer.assess.advice.result import ADVICE, Advice
from clinfer.assess.advice.routes import evaluate, fleet
from clinfer.assess.advice.rules import choose
from clinfer.assess.advice.settings import Settings, check_settings
from clinfer.assess.profile.result import Profile
from clinfer.assess.scan.kinds import KINDS
from clinfer.assess.scan.result import Scan
from clinfer.errors import ClinferError


def advise(
    profile: Profile,
    settings: Settings | None = None,
    *,
    scan: Scan | None = None,
    records: Sequence[Mapping[str, Any]] = (),
) -> Advice:
    if profile.verdict is None:
        raise ClinferError(f"The profile can't carry a decision. {profile.reason}")
    settings = settings or Settings()
    check_settings(settings)
    evidence = gather(profile, scan, records)
    routes = evaluate(evidence, settings)
    verdict, reason = choose(evidence, settings, routes)
    notes = [*evidence.notes, *_cautions(evidence, settings, verdict)]
    if verdict in routes and routes[verdict].meets_goal is False:
        notes.insert(0, f"On these figures {verdict} alone does not reach the latency goal.")
    return Advice(
        **ADVICE.header,
        verdict=verdict,
        reason=reason,
        flips=find_flips(evidence, settings, verdict),
        routes=tuple(routes.values()),
        shares=profile.shares,
        offloadable=evidence.offloadable,
        compile=profile.compile,
        latency_now_ms=evidence.latency_now(settings),
        horizon_months=settings.horizon_months,
        targets=tuple(target.name for target in fleet(settings)),
        assumptions=dataclasses.asdict(settings.assumptions),
        notes=tuple(notes),
    )


def _cautions(evidence: Evidence, settings: Settings, verdict: str) -> Iterator[str]:
    if evidence.profile.ending == "crashed":
        yield "The profiled program crashed, so its profile may not be typical."
    else:
        yield from (f"From the profile: {note}" for note in evidence.profile.notes)
    if verdict in ("opencl", "mixed") and evidence.ties.without_opencl:
        titles = ", ".join(
            KINDS[kind].title if kind in KINDS else kind for kind in evidence.ties.without_opencl
        )
        yield f"These hard ties have no OpenCL counterpart, and need a new design: {titles}."
    claimed: set[str] = set()
    for target in settings.targets:
        if target not in fleet(settings):
            yield f"'{target.name}' joins after the horizon, and is left out."
        found = [each for api in ("opencl", "cuda", "hip") if (each := evidence.measured(target, api))]
        claimed |= evidence.devices_of(target, "opencl")
        if len({each.precision for each in found}) > 1:
            yield f"On '{target.name}' the routes were measured at different precisions."
    for device in sorted({each.device for each in evidence.measurements if each.api == "opencl"} - claimed):
        if settings.targets:
            yield f"The measurement on '{device}' is not used: no target's `device` names it."
