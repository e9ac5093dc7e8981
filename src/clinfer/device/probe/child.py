"""What a probing process does with a driver. Each step yields a report."""

import ctypes
from collections.abc import Iterator
from dataclasses import asdict

from clinfer.device.probe.listing import read_listing
from clinfer.device.probe.trials import Trial, basic_trial, feature_trials
from clinfer.device.probe.vendor import DriverError, Platform, Workbench, build_options, load_platforms

Report = dict[str, object]


def list_devices(*libraries: str) -> Iterator[Report]:
    """List the last library's devices, with the others loaded beside it."""
    for library in libraries:
        try:
            platforms = [Platform(address) for address in load_platforms(library)]
        except OSError as error:
            yield {"failure": "load", "detail": str(error)}
            return
        listings = [
            asdict(read_listing(platform, device, platform_index, device_index))
            for platform_index, platform in enumerate(platforms)
            for device_index, device in enumerate(platform.devices())
        ]
    yield {"listings": listings}


def try_device(library: str, platform_index: int, device_index: int) -> Iterator[Report]:
    stage = "context"
    try:
        platform = Platform(load_platforms(library)[platform_index])
        device = platform.devices()[device_index]
        bench = Workbench(platform, device)
        trial = basic_trial()
        stage = "build"
        kernel = bench.build(trial.source)
        stage = "run"
        if not _is_right(bench, kernel, trial):
            raise DriverError("a test kernel gave the wrong answer")
    except (DriverError, OSError, IndexError) as error:
        yield {"failure": stage, "detail": str(error)}
        return
    yield {"works": True}
    found, trials = set(), [*feature_trials(read_listing(platform, device, 0, 0))]
    kernels = _built_together(bench, trials, False) | _built_together(bench, trials, True)
    for trial in trials:
        if trial.feature in found:
            continue
        bench.options = build_options(trial.language)
        try:
            kernel = kernels.get(trial) or bench.build(
                trial.source, exact_architecture=trial.exact_architecture
            )
            if not _is_right(bench, kernel, trial):
                raise DriverError("wrong answer")
        except DriverError as error:
            yield {f"refused.{trial.feature}": str(error)[:400]}
        else:
            found.add(trial.feature)
            yield {f"feature.{trial.feature}": trial.value}


def _built_together(
    bench: Workbench, trials: list[Trial], exact_architecture: bool
) -> dict[Trial, ctypes.c_void_p]:
    """Most of a tiny build is its fixed cost. If one is refused, each is built apart, to show which."""
    trials = [trial for trial in trials if trial.is_plain and trial.exact_architecture == exact_architecture]
    names = [f"probe{number}" for number in range(len(trials))]
    sources = (
        trial.source.replace(" probe(", f" {name}(") for trial, name in zip(trials, names, strict=True)
    )
    try:
        kernels = bench.build_all("\n".join(sources), names, exact_architecture) if trials else []
    except DriverError:
        return {}
    return dict(zip(trials, kernels, strict=True))


def _is_right(bench: Workbench, kernel: ctypes.c_void_p, trial: Trial) -> bool:
    buffers = (*trial.inputs, b"\xff" * len(trial.expected))
    return bench.run(kernel, buffers, trial.items, trial.group) == trial.expected
