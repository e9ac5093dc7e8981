"""From shared-out wall time to a profile: the split, the hot spots and the verdict."""

import math
from collections import defaultdict
from collections.abc import Mapping

from clinfer.assess.profile import amdahl, places
from clinfer.assess.profile.launch import Ending
from clinfer.assess.profile.result import PROFILE, Hotspot, Profile, Shares
from clinfer.assess.profile.spans import Activity, Cause, Frame, Kind, Recording
from clinfer.assess.profile.timeline import WallTime

SHORTEST_SECONDS = 0.25
FEWEST_SAMPLES = 20
DOMINANT_SHARE = 0.4
_HOTSPOTS = 20
_WORTH_COMPILING = 0.03
_HOST_KINDS = (Kind.NUMERIC, Kind.INTERPRETER, Kind.IO)
_OWN = (Cause.ARITHMETIC, Cause.OBJECTS)


def is_offloadable(activity: Activity) -> bool:
    return activity.kind is Kind.NUMERIC and activity.library not in places.HOST_ONLY_PACKAGES


def summarise(recording: Recording, wall: WallTime, command: tuple[str, ...], ending: Ending) -> Profile:

    by_kind = dict.fromkeys(Kind, 0.0)
    by_cause = dict.fromkeys(Cause, 0.0)
    for activity, seconds in wall.seconds.items():
        by_kind[activity.kind] += seconds
        if activity.cause:
            by_cause[activity.cause] += seconds
    host = sum(by_kind[kind] for kind in _HOST_KINDS)
    judged = host + by_kind[Kind.GPU]
    divisor = host or 1.0
    shares = {kind.value: by_kind[kind] / divisor for kind in _HOST_KINDS}
    causes = {cause.value: seconds / divisor for cause, seconds in by_cause.items()}
    offloadable = sum(spent for activity, spent in wall.seconds.items() if is_offloadable(activity)) / divisor
    host_fraction = host / (judged or 1.0)

    samples = recording.samples
    if samples is not None:
        samples = round(samples * judged / ((sum(by_kind.values()) + wall.idle_seconds) or 1.0))
    if judged < SHORTEST_SECONDS or (samples is not None and samples < FEWEST_SAMPLES):
        verdict, reason = None, _too_short(judged, samples, by_kind[Kind.STARTUP], wall)
    else:
        verdict, reason = _verdict(shares, causes, offloadable, host_fraction)

    counted = {
        activity: seconds for activity, seconds in wall.seconds.items() if activity.kind in _HOST_KINDS
    }
    compilable = {activity: seconds for activity, seconds in counted.items() if activity.cause in _OWN}
    return Profile(
        **PROFILE.header,
        verdict=verdict,
        reason=reason,
        shares=Shares(**shares),
        margin=_margin(shares, samples),
        seconds=host,
        gpu_wait_seconds=by_kind[Kind.GPU],
        startup_seconds=by_kind[Kind.STARTUP],
        idle_seconds=wall.idle_seconds,
        interpreter_causes=causes,
        offloadable=offloadable,
        ceilings={name: amdahl.ceiling(share * host_fraction) for name, share in shares.items()},
        predictions=amdahl.predict(shares["io"], causes, host_fraction, amdahl.Gains(), samples),
        compile=tuple(
            spot
            for spot in _hotspots(compilable, divisor, by_line=False)
            if spot.interpreter >= _WORTH_COMPILING
        ),
        functions=_hotspots(counted, divisor, by_line=False),
        lines=_hotspots(counted, divisor, by_line=True),
        offload=None,
        models=(),
        server=wall.is_server,
        requests=None,
        command=command,
        ending=ending.how,
        exit_code=ending.exit_code,
        sampler=recording.sampler,
        samples=samples,
        notes=recording.notes,
    )


def _margin(shares: Mapping[str, float], samples: int | None) -> float | None:
    if not samples:
        return None
    variance = max(share * (1 - share) for share in shares.values())
    return min(1.0, max(1.96 * math.sqrt(variance / samples), 3 / samples))


def _too_short(judged: float, samples: int | None, startup: float, wall: WallTime) -> str:
    seen = f"{judged:.2f} s" + ("" if samples is None else f" ({samples} samples)")
    if wall.is_server:
        return (
            f"Too short to judge: the server spent {seen} inside requests and {wall.idle_seconds:.1f} s "
            "idle. Send it requests with --load URL, or profile for longer."
        )
    return (
        f"Too short to judge: {seen} of work, after {startup:.2f} s of start-up and imports. "
        "Repeat the work in a loop, or give it more input, so that it runs for a few seconds."
    )


def _verdict(
    shares: Mapping[str, float], causes: Mapping[str, float], offloadable: float, host_fraction: float
) -> tuple[str, str]:
    if host_fraction < 0.5:
        return (
            "stay",
            f"The program waits for a GPU {1 - host_fraction:.0%} of the time: its work is already there.",
        )
    largest = max(shares, key=lambda name: shares[name])
    share = shares[largest]
    best = f"{amdahl.ceiling(offloadable * host_fraction):.2f}×"
    if share < DOMINANT_SHARE:
        return (
            "stay",
            f"No share dominates: removing even the largest gains only {amdahl.ceiling(share):.2f}×.",
        )
    if largest == "io":
        return "fix-io", (
            f"IO-bound: {share:.0%} of the time is IO and waiting, so no device can give more than {best}. "
            "Overlap, batch or cache the calls that wait."
        )
    if largest == "numeric":
        if offloadable < share / 2:
            return (
                "stay",
                f"{share:.0%} of the time is native work that devices don't run, such as compression.",
            )
        return "offload", (
            f"Compute-bound: {share:.0%} of the time is numeric library work, so a device can give up to "
            f"{best}. `clinfer advise` chooses between CUDA, HIP and OpenCL for your fleet."
        )
    opening = (
        f"Interpreter-bound: {share:.0%} of the time runs Python, so no device can give more than {best}."
    )
    if sum(causes[cause] for cause in _OWN) >= share / 2:
        return "cython", f"{opening} Most of it is in your own functions, which Cython can compile."
    if causes[Cause.TINY_CALLS] >= causes[Cause.OTHERS]:
        return "restructure", (
            f"{opening} It goes to many tiny library calls, which Cython can't shorten: vectorise or "
            "batch them."
        )
    return "restructure", (
        f"{opening} It goes to others' code, which Cython won't compile for you: call it less, cache its "
        "results or replace it."
    )


def _hotspots(seconds: Mapping[Activity, float], total: float, *, by_line: bool) -> tuple[Hotspot, ...]:
    groups: dict[Frame, list[tuple[Activity, float]]] = defaultdict(list)
    for activity, spent in seconds.items():
        owner = places.owner_of(activity.stack)
        function = owner.function.split(".<locals>.<")[0]  # a comprehension belongs to its function
        groups[Frame(owner.file, function, owner.line if by_line else 0)].append((activity, spent))
    spots = []
    for place, parts in groups.items():
        hottest = places.owner_of(max(parts, key=lambda part: part[1])[0].stack)
        by_kind = [sum(spent for activity, spent in parts if activity.kind is kind) for kind in _HOST_KINDS]
        fractions = (spent / total for spent in by_kind)
        spots.append(
            Hotspot(place.file, place.function, hottest.line, places.is_own(place), sum(by_kind), *fractions)
        )
    return tuple(sorted(spots, key=lambda spot: -spot.seconds)[:_HOTSPOTS])
