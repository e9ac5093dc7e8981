"""The rules that choose a route. docs/porting.md states each in words."""

from collections.abc import Mapping

from clinfer.assess.advice.evidence import Evidence
from clinfer.assess.advice.result import DEVICE_ROUTES, Basis, Route
from clinfer.assess.advice.routes import fleet
from clinfer.assess.advice.settings import Settings

Choice = tuple[str, str]  # a verdict and its reason
_VENDOR_ROUTES = {"nvidia": ("cuda", "CUDA", "NVIDIA"), "amd": ("hip", "HIP", "AMD")}


def choose(evidence: Evidence, settings: Settings, routes: Mapping[str, Route]) -> Choice:
    profile = evidence.profile
    without_python = [target.name for target in fleet(settings) if not target.runs_python]
    if without_python and profile.verdict != "fix-io":
        return "native", f"Python can't run on '{without_python[0]}', so the path needs C++ or WebAssembly."
    if profile.verdict == "offload" or evidence.already_on_gpu:
        verdict, reason = _for_compute(evidence, settings, routes)
    else:
        verdict, reason = str(profile.verdict), profile.reason
    if (
        verdict in ("cython", "restructure")
        and routes[verdict].meets_goal is False
        and routes["native"].meets_goal
    ):
        return (
            "native",
            f"Interpreter-bound, and {verdict} would leave the latency goal unmet, which C++ would meet.",
        )
    if verdict in ("stay", "offload"):
        return verdict, reason
    return _not_worth_it(routes[verdict], routes["stay"], evidence, settings) or (verdict, reason)


def _not_worth_it(route: Route, stay: Route, evidence: Evidence, settings: Settings) -> Choice | None:
    if stay.targets_served < route.targets_served or (
        evidence.already_on_gpu and route.name in DEVICE_ROUTES
    ):
        return None  # the port is for reach, not for speed
    gains = [each.speedup.value for each in route.deployments if each.api]
    if all(gain is not None and gain < settings.assumptions.least_speedup for gain in gains):
        best = max(filter(None, gains), default=1.0)
        return "stay", f"The route that fits, {route.name}, would give only {best:.2f}×."
    month = route.break_even_month
    if (
        stay.meets_goal
        and month.basis is not Basis.UNKNOWN
        and (month.value or float("inf")) > settings.horizon_months
    ):
        return "stay", (
            f"The latency goal holds today, and the route that fits, {route.name}, would not pay for itself "
            f"within {settings.horizon_months} months."
        )
    return None


def _for_compute(evidence: Evidence, settings: Settings, routes: Mapping[str, Route]) -> Choice:
    targets = fleet(settings)
    makers = {target.maker for target in targets}
    if not targets:
        if evidence.already_on_gpu:
            return "stay", evidence.profile.reason
        return (
            "offload",
            "Compute-bound. Name the fleet's [[targets]] to choose between CUDA, HIP and OpenCL.",
        )
    if makers == {"cpu"} and not evidence.already_on_gpu:
        if routes["opencl"].speedup.value is None:
            return (
                "stay",
                "Compute-bound, but the fleet has only CPUs, and OpenCL has not been measured on them.",
            )
        return "opencl", "Compute-bound, and OpenCL was measured to be faster on the fleet's CPUs."
    is_fixed = settings.second_vendor_chance < settings.assumptions.fixed_fleet_chance
    if len(makers) == 1 and (own := _VENDOR_ROUTES.get(targets[0].maker)) and is_fixed:
        name, api, maker = own
        if why := _measured_better(routes["opencl"], routes[name], faster_is_enough=True):
            return (
                "opencl",
                f"Compute-bound on a fixed {maker} fleet, but by measurement OpenCL {why} than {api}.",
            )
        return name, f"Compute-bound on a fixed {maker} fleet, and no measurement favours OpenCL over {api}."
    spread = (
        "a fleet of several vendors"
        if len(makers) > 1
        else "a fleet that CUDA alone can't be relied on to serve"
    )
    if "nvidia" in makers and (
        why := _measured_better(routes["mixed"], routes["opencl"], faster_is_enough=False)
    ):
        if len(makers) == 1:
            return (
                "cuda",
                f"Compute-bound. Even with a second vendor likely, by measurement CUDA {why} than OpenCL.",
            )
        return (
            "mixed",
            f"Compute-bound on {spread}, where by measurement adding CUDA on NVIDIA {why} than OpenCL alone.",
        )
    return "opencl", f"Compute-bound on {spread}: one OpenCL path serves every target."


def _measured_better(challenger: Route, usual: Route, *, faster_is_enough: bool) -> str | None:
    """How the challenger wins on the targets where the two differ, if all of those are measured."""
    pairs = [
        (ours, theirs)
        for ours, theirs in zip(challenger.deployments, usual.deployments, strict=True)
        if ours.api != theirs.api
    ]
    if not pairs or any(each.latency_ms.value is None for pair in pairs for each in pair):
        return None
    ours_hold, theirs_hold = (all(pair[side].meets_goal is not False for pair in pairs) for side in (0, 1))
    if ours_hold != theirs_hold:
        return "holds the latency goal better" if ours_hold else None
    hardware = [_hardware_cost(route, {pair[0].target for pair in pairs}) for route in (challenger, usual)]
    if hardware[0] is not None and hardware[1] is not None:
        extra_work = (challenger.engineering_cost.value or 0) - (usual.engineering_cost.value or 0)
        return "costs less over the horizon" if hardware[0] + extra_work < hardware[1] else None
    is_faster = all((ours.latency_ms.value or 0) < (theirs.latency_ms.value or 0) for ours, theirs in pairs)
    return "is faster" if faster_is_enough and is_faster else None


def _hardware_cost(route: Route, targets: set[str]) -> float | None:
    costs = [each.hardware_cost.value for each in route.deployments if each.target in targets]
    return None if None in costs else sum(filter(None, costs))
