"""The ways in which a device may compute, each as the record that takes it, and how fast each is."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from clinfer.assess.doctor.speed import Ceilings
from clinfer.assess.selftest.unit_peak import unit_gflops
from clinfer.child import Isolated
from clinfer.device import fast_paths
from clinfer.device.discovery import Device
from clinfer.engine.trial.judge import Judge
from clinfer.engine.trial.terms import IN_BYTES, LAYERS
from clinfer.errors import ClinferError

PLAIN, SPLIT = "plain", "launch_flops"  # the other paths are named after their fields too

_PATIENCE = 60.0  # seconds
_PIECE_FLOPS = 1 << 26  # a few pieces for each of the trial's layers


@dataclass(frozen=True)
class Path:
    name: str
    device: Device
    base: Device | None  # the same without it


@dataclass(frozen=True)
class Speed:
    path: str
    layer: str
    gflops: float | None = None
    peak_gflops: float | None = None  # as measured for the matrix unit, or else for the layer's precision
    share: float | None = None
    failure: str | None = None


def paths_of(device: Device) -> list[Path]:
    """All that are offered, and those that failed before. Each lies on the earlier ones that are in use."""
    offered = device.offered or device.capabilities
    record = fast_paths.without(offered, [*fast_paths.FAST_PATHS, fast_paths.TILES, "avoided_variants"])
    plain = base = replace(device, capabilities=record, offered=None, verdict=())
    paths = [Path(PLAIN, plain, None)]
    for name in fast_paths.FAST_PATHS:
        if value := getattr(offered, name):
            paths.append(
                Path(name, replace(base, capabilities=replace(base.capabilities, **{name: value})), base)
            )
            base = paths[-1].device if getattr(device.capabilities, name) else base
    if record.launch_flops:  # as many pieces as there can be
        paths.append(Path(SPLIT, replace(plain, capabilities=replace(record, launch_flops=1)), plain))
    return paths


def speeds_of(path: Path, child: Isolated, ceilings: Ceilings | None) -> Iterator[Speed]:
    """On those of the trial's layers that the path changes."""
    device, layers, judge, own_peak = path.device, [*LAYERS], Judge(path.device, child), None
    try:
        if path.name == SPLIT:
            device = replace(device, capabilities=replace(device.capabilities, launch_flops=_PIECE_FLOPS))
            layers = layers[:1]
        elif path.base:
            _, device, layers = judge.contest(path.base, path.name)
        judge.prove(device, layers)
        timings = judge.time([(device, layer) for layer in layers])
        if path.name == "matrix_unit":
            own_peak = float(f"{child.call(unit_gflops, device, seconds=_PATIENCE):.4g}")
    except ClinferError as error:
        yield Speed(path.name, "", failure=str(error))
        return
    for layer, timing in zip(layers, timings, strict=True):
        gflops = float(f"{timing.flops / timing.seconds / 1e9:.4g}")
        peak = own_peak or (ceilings.peak_gflops(layer.precision) if ceilings else None)
        peak = None if layer.name == IN_BYTES else peak  # the peaks are those of floats
        yield Speed(path.name, str(layer), gflops, peak, peak and round(gflops / peak, 3))
