"""A route over the whole fleet: its hours, its cost over the horizon, and when it pays for itself."""

import dataclasses
from collections.abc import Iterable, Sequence

from clinfer.assess.advice.deployments import deploy, host_speedup
from clinfer.assess.advice.evidence import LIBRARIES, Evidence
from clinfer.assess.advice.result import DEVICE_ROUTES, HOST_ROUTES, Basis, Deployment, Figure, Route, unknown
from clinfer.assess.advice.settings import Settings, Target

LAST_MONTH = 120
_TODAY = Target("today's machine", "cpu")
_WEAKEST_FIRST = (Basis.UNKNOWN, Basis.ASSUMED, Basis.ESTIMATED, Basis.MEASURED)


def fleet(settings: Settings) -> tuple[Target, ...]:
    """Targets that join after the horizon are no part of this decision."""
    return tuple(target for target in settings.targets if target.from_month < settings.horizon_months)


def evaluate(evidence: Evidence, settings: Settings) -> dict[str, Route]:
    settings = dataclasses.replace(settings, targets=fleet(settings))
    routes: dict[str, Route] = {}
    for name in HOST_ROUTES + DEVICE_ROUTES:
        routes[name] = _route(name, evidence, settings, routes.get("stay"))
    return routes


def _route(name: str, evidence: Evidence, settings: Settings, stay: Route | None) -> Route:
    targets = settings.targets or ((_TODAY,) if name in HOST_ROUTES else ())
    deployments = tuple(deploy(name, target, evidence, settings) for target in targets)
    served = [(target, each) for target, each in zip(targets, deployments, strict=True) if each.api]
    used = [each for _, each in served]
    apis = {each.api for each in used}
    leaves_cuda = {"hip": "hip", "opencl": "opencl", "native": "opencl", "mixed": "opencl"}.get(name)
    replacement = {
        LIBRARIES[library]: Figure(_library_hours(library, leaves_cuda, settings), Basis.ASSUMED)
        for library in evidence.ties.libraries
    }
    port_hours = _port_hours(name, evidence, settings)
    upkeep = _total(each.upkeep_hours_per_year for each in used)
    second_stack = settings.assumptions.second_stack_upkeep_hours if name == "mixed" and len(apis) > 1 else 0

    # A route that runs on one vendor only must be ported again if another comes.
    rewrite = _port_hours("opencl", evidence, settings) + sum(
        _library_hours(library, "opencl", settings) for library in evidence.ties.libraries
    )
    has_others = any(target.maker != "nvidia" for target in settings.targets)
    chance = 1.0 if has_others else settings.second_vendor_chance
    portable = name in ("opencl", "mixed") or (name == "hip" and len(served) == len(targets))
    risk = settings.second_vendor_chance * rewrite * (name in ("cuda", "hip"))

    def engineering(months: int) -> float:
        hours = port_hours + _total(replacement.values()) + second_stack * months / 12
        for target, each in served:
            if target.from_month < months:
                yearly = each.upkeep_hours_per_year.value or 0
                hours += (
                    _total([each.retune_hours, each.revalidate_hours])
                    + yearly * (months - target.from_month) / 12
                )
        return hours * settings.hourly_rate

    monthly = _monthly_hardware(deployments, settings)
    horizon = settings.horizon_months
    break_even = unknown("It needs measurements, a volume and prices for this route and for today.")
    if stay is None:
        break_even = unknown("Other routes are set against this one.")
    elif monthly and (today := _monthly_hardware(stay.deployments, settings)):
        paid_back = (
            month
            for month in range(1, max(LAST_MONTH, horizon) + 1)
            if _spent(today, month) - _spent(monthly, month) >= engineering(month)
        )
        month = next(paid_back, None)
        break_even = Figure(
            month, Basis.ESTIMATED, "" if month else f"not within {max(LAST_MONTH, horizon)} months"
        )
    on_arrival = [figure for each in used for figure in (each.retune_hours, each.revalidate_hours)]
    goals = [each.meets_goal for each in used]
    return Route(
        name=name,
        targets_served=len(served) if settings.targets else 0,
        speedup=host_speedup(name, evidence, settings) if name in HOST_ROUTES else _slowest(used),
        port_hours=Figure(port_hours, Basis.ASSUMED),
        replacement_hours=replacement,
        retune_and_revalidate_hours=Figure(_total(on_arrival), Basis.ASSUMED),
        upkeep_hours_per_year=Figure(upkeep + second_stack, Basis.ASSUMED),
        rewrite_hours_avoided=Figure(
            chance * rewrite * portable, Basis.ASSUMED, "against CUDA now and a port later"
        ),
        devices=_sum([each.devices for each in used]),
        meets_goal=False if False in goals else True if goals and all(goals) else None,
        engineering_cost=Figure(engineering(horizon) + risk * settings.hourly_rate, Basis.ASSUMED),
        hardware_cost=(
            Figure(_spent(monthly, horizon), Basis.ESTIMATED)
            if monthly
            else unknown("It needs measurements, a volume and a price on every target.")
        ),
        break_even_month=break_even,
        deployments=deployments,
    )


def _library_hours(library: str, api: str | None, settings: Settings) -> float:
    return getattr(settings.assumptions, f"{api}_{library}_hours") if api else 0.0


def _port_hours(name: str, evidence: Evidence, settings: Settings) -> float:
    assumed, ties = settings.assumptions, evidence.ties
    cuda = 0.0 if ties.bind_to_cuda else assumed.device_port_hours
    opencl = (
        assumed.device_port_hours
        + ties.small * assumed.tie_hours
        + ties.kernels * assumed.opencl_kernel_hours
    )
    return {
        "stay": 0.0,
        "fix-io": assumed.fix_io_hours,
        "restructure": assumed.restructure_hours,
        "cython": assumed.cython_hours + assumed.cython_function_hours * len(evidence.profile.compile),
        "native": assumed.native_hours,
        "cuda": cuda,
        "hip": assumed.device_port_hours + ties.kernels * assumed.hip_kernel_hours,
        "opencl": opencl,
        "mixed": cuda + opencl,
    }[name]


def _monthly_hardware(deployments: Sequence[Deployment], settings: Settings) -> list[tuple[int, float]]:
    """For each target, its first month and what a month costs. Empty if any is unserved or unpriced."""
    costs = []
    for target, each in zip(settings.targets or (_TODAY,), deployments, strict=False):
        if (cost := each.hardware_cost.value) is None:
            return []
        costs.append((target.from_month, cost / (settings.horizon_months - target.from_month)))
    return costs


def _spent(monthly: Sequence[tuple[int, float]], months: int) -> float:
    return sum(cost * max(0, months - first) for first, cost in monthly)


def _total(figures: Iterable[Figure]) -> float:
    return sum(figure.value or 0.0 for figure in figures)


def _sum(figures: Sequence[Figure]) -> Figure:
    if not figures:
        return unknown("It serves no target.")
    weakest = min(figures, key=lambda figure: _WEAKEST_FIRST.index(figure.basis))
    return weakest if weakest.value is None else Figure(_total(figures), weakest.basis)


def _slowest(used: Sequence[Deployment]) -> Figure:
    speedups = [each.speedup for each in used]
    return min(speedups, key=lambda figure: figure.value or 0.0, default=unknown("It serves no target."))
