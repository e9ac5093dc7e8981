"""One route on one target: its speed, the devices it needs, and the hours that the target itself costs."""

import dataclasses
import math
import shlex

from clinfer.assess.advice import sizing
from clinfer.assess.advice.evidence import Evidence
from clinfer.assess.advice.result import HOST_ROUTES, Basis, Deployment, Figure, assumed, unknown
from clinfer.assess.advice.settings import Settings, Target
from clinfer.assess.bench.cost import HOURS_A_MONTH
from clinfer.assess.profile import amdahl

_NEEDS_VOLUME = "Set requests_per_second."
_PEERS = {"cuda": "onnxruntime:CUDA", "hip": "onnxruntime:MIGraphX", "opencl": "onnxruntime"}


def api_of(route: str, target: Target) -> str | None:
    if not target.runs_python:
        return "host" if route == "native" else None
    if route in HOST_ROUTES:
        return "host"
    if route == "cuda" or (route in ("hip", "mixed") and target.maker == "nvidia"):
        return "cuda" if target.maker == "nvidia" else None  # on NVIDIA, HIP is a thin layer over CUDA
    if route == "hip":
        return "hip" if target.maker == "amd" else None
    return "opencl"


def load_on(target: Target, settings: Settings) -> float | None:
    if target.requests_per_second is not None or settings.requests_per_second is None:
        return target.requests_per_second
    given = [each.requests_per_second for each in settings.targets if each.requests_per_second is not None]
    return max(0.0, settings.requests_per_second - sum(given)) / max(1, len(settings.targets) - len(given))


def deploy(route: str, target: Target, evidence: Evidence, settings: Settings) -> Deployment:
    api = api_of(route, target)
    needs_cuda = evidence.already_on_gpu and evidence.ties.bind_to_cuda
    if api is None or (api == "host" and route != "native" and needs_cuda and target.maker != "nvidia"):
        nothing = unknown("not served")
        return Deployment(target.name, None, nothing, nothing, nothing, None, nothing, nothing, nothing)
    if api == "host":
        deployment, price = _on_host(route, target, evidence, settings), settings.price_per_hour_now
    else:
        deployment, price = _on_device(api, target, evidence, settings), target.price_per_hour
    if price is None or deployment.devices.value is None:
        return deployment
    cost = deployment.devices.value * price * HOURS_A_MONTH * (settings.horizon_months - target.from_month)
    return dataclasses.replace(deployment, hardware_cost=Figure(cost, Basis.ESTIMATED))


def host_speedup(route: str, evidence: Evidence, settings: Settings) -> Figure:
    if route == "stay":
        return Figure(1.0, Basis.MEASURED)
    profile = evidence.profile
    gains = settings.assumptions.gains()
    shares = profile.shares.io, profile.interpreter_causes, profile.host_fraction
    gain = amdahl.predict(*shares, gains, profile.samples)[route]
    return Figure(gain.expected, Basis.ESTIMATED, "on the machine that was profiled", gain.low, gain.high)


def _on_host(route: str, target: Target, evidence: Evidence, settings: Settings) -> Deployment:
    """These routes keep the work on machines like the one profiled, so they are sized in those."""
    assumptions, goal = settings.assumptions, settings.latency_goal_ms
    speedup, now = host_speedup(route, evidence, settings), evidence.latency_now(settings)
    load = load_on(target, settings)
    latency, devices, meets_goal = now, unknown(now.note), None
    if not target.runs_python:
        speedup = latency = devices = unknown("unmeasured: only a build for that target can tell")
    elif now.value and speedup.value:
        service_ms = now.value / speedup.value
        latency = now if route == "stay" else Figure(service_ms, Basis.ESTIMATED)
        meets_goal = service_ms <= goal if goal else None
        budget = goal if goal and meets_goal else math.inf
        utilisation = sizing.safe_utilisation(service_ms, budget, assumptions.highest_utilisation)
        rate = utilisation * assumptions.workers_per_machine * 1000 / service_ms
        devices = _count(load, rate, Basis.ESTIMATED, meets_goal, "machines like the one profiled")
    revalidate = assumptions.host_revalidate_hours * (route != "stay")
    upkeep = assumptions.compiled_upkeep_hours * (route in ("cython", "native"))
    hours = assumed(0), assumed(revalidate), assumed(upkeep)
    return Deployment(target.name, "host", speedup, latency, devices, meets_goal, *hours)


def _on_device(api: str, target: Target, evidence: Evidence, settings: Settings) -> Deployment:
    assumptions, goal = settings.assumptions, settings.latency_goal_ms
    is_opencl = api == "opencl"
    retune = assumptions.opencl_retune_hours if is_opencl else assumptions.vendor_retune_hours
    upkeep = assumptions.opencl_upkeep_hours if is_opencl else assumptions.vendor_upkeep_hours
    hours = assumed(retune), assumed(assumptions.device_revalidate_hours), assumed(upkeep)
    measurement = evidence.measured(target, api)
    if measurement is None:
        ceiling = Figure(None, Basis.UNKNOWN, "unmeasured", high=amdahl.ceiling(evidence.offloadable))
        missing = unknown("unmeasured")
        command = _command(api, target, evidence, settings)
        return Deployment(target.name, api, ceiling, missing, missing, None, *hours, measure_with=command)

    now, calls = evidence.latency_now(settings), evidence.calls_a_request(settings)
    source = (
        f"{measurement.service_ms:.3g} ms in {measurement.precision} on {measurement.device}, by "
        f"{measurement.source}"
    )
    rest_ms = (now.value or 0.0) * (1 - evidence.in_models)
    latency_ms = measurement.service_ms * calls + rest_ms
    if now.value:
        speedup = Figure(now.value / latency_ms, Basis.ESTIMATED, source)
        latency = Figure(latency_ms, Basis.ESTIMATED, "the measured models, and the rest of today's request")
    else:
        speedup, latency = now, Figure(latency_ms, Basis.MEASURED, f"the model alone: {source}")
    rate, basis = sizing.safe_rate(
        measurement, (goal - rest_ms) / calls if goal else math.inf, assumptions.highest_utilisation
    )
    meets_goal = rate > 0 if goal else None
    if not rate:
        rate, basis = sizing.safe_rate(measurement, math.inf, assumptions.highest_utilisation)
    devices = _count(load_on(target, settings), rate / calls, basis, meets_goal, measurement.device)
    return Deployment(target.name, api, speedup, latency, devices, meets_goal, *hours)


def _count(load: float | None, rate: float, basis: Basis, meets_goal: bool | None, what: str) -> Figure:
    if load is None or rate <= 0:
        return unknown(_NEEDS_VOLUME if load is None else "It had errors at every rate measured.")
    note = (
        f"{what}: enough for the load, but no number holds the latency goal" if meets_goal is False else what
    )
    return Figure(max(1, math.ceil(load / rate)), basis, note)


def _command(api: str, target: Target, evidence: Evidence, settings: Settings) -> str:
    peer = {"nvidia": _PEERS["cuda"], "amd": _PEERS["hip"]}.get(target.maker, _PEERS[api])
    flags = ["--against", peer]
    flags += ["--device", target.device] if target.device else []
    flags += ["--slo-ms", f"{settings.latency_goal_ms:g}"] if settings.latency_goal_ms else []
    lines = []
    for model in evidence.unmeasured(target, api):
        record = target.name if len(evidence.models) == 1 else f"{target.name}-{model.name}"
        lines.append(
            shlex.join(["clinfer", "bench", f"{model.name}.onnx", *flags, "--output", f"{record}.json"])
        )
    return "\n".join(lines)
