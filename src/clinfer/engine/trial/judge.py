"""The parent's side of the trial: what to ask of the child, and what its answers mean."""

import os
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from clinfer.child import Isolated, TimedOut
from clinfer.device import fast_paths
from clinfer.device.api import OutOfMemory
from clinfer.device.discovery import Device
from clinfer.device.fast_paths import FAST_PATHS, TILES, Finding, Verdict
from clinfer.engine.trial.terms import LAYERS, Layer, Timing
from clinfer.errors import ClinferError

# Each tile family, and the fast path without which there is none.
TILE_FAMILIES = {"gpu-local-tiles": "", "gpu-register-tiles": "", "gpu-subgroup-tiles": "subgroup_blocks"}

_WORTHWHILE = 0.97  # a smaller gain may be noise
_SURELY_FASTER, _SURELY_SLOWER = 0.8, 1.5  # even among unsteady timings
_FAILED_COST = 1000.0  # such a family serves only where no other can
_PATIENCE, _PATIENCE_TO_BUILD = 60.0, 180.0  # seconds, for a slow board
_NICENESS = 10


class NoBaseline(ClinferError):
    """Something failed that has none of the fast paths to blame."""


class Judge:
    def __init__(self, device: Device, child: Isolated, *, in_background: bool = False) -> None:
        self._offered = device.offered or device.capabilities
        self._device = replace(device, offered=None, verdict=(), callers_queue=None, callers_context=None)
        self._child, self._in_background = child, in_background

    def find(self, step: str, verdict: Verdict) -> Finding:
        """On top of the paths before it that the verdict has found faster."""
        order = [*FAST_PATHS, TILES]
        earlier = tuple(finding for finding in verdict if order.index(finding.step) < order.index(step))
        record = replace(self._device.capabilities, **fast_paths.granted(self._offered, earlier))
        base = replace(self._device, capabilities=record)
        try:
            return self._rank_tiles(base) if step == TILES else self._try_path(base, step)
        except NoBaseline:
            raise
        except ClinferError as error:
            return Finding(
                step, "unclear" if isinstance(error, OutOfMemory | _Starved) else "failed", str(error)
            )

    def contest(self, base: Device, path: str) -> tuple[Device, Device, list[Layer]]:
        """The device without the path and with it, and the layers whose kernels then differ."""
        value: dict[str, Any] = {path: getattr(self._offered, path)}
        device = replace(base, capabilities=replace(base.capabilities, **value))
        # The cost model has yet to be corrected, and may prefer a tile family that has no use for the path.
        pairs = [(base, _forcing(device, family)) for family, needs in TILE_FAMILIES.items() if needs == path]
        pairs += [
            (base, device),
            *((_forcing(base, name), _forcing(device, name)) for name in _families(base)),
        ]
        for plain, ours in pairs:
            before, after = _blameless(self.ask, "sources", plain, LAYERS), self.ask("sources", ours, LAYERS)
            if layers := [layer for layer, old, new in zip(LAYERS, before, after, strict=True) if old != new]:
                return plain, ours, layers
        return base, device, []

    def prove(self, device: Device, layers: Sequence[Layer]) -> None:
        try:
            self.ask("build", device, layers, seconds=_PATIENCE_TO_BUILD)
        except TimedOut as error:
            if self._in_background:
                raise _Starved(f"its compiler {error}") from None
            raise
        self.ask("check", device, layers)

    def time(self, pairs: Sequence[tuple[Device, Layer]]) -> list[Timing]:
        return self.ask("time_by_turns", pairs) if pairs else []

    def ask(self, function: str, *arguments: object, seconds: float = _PATIENCE) -> Any:
        return self._child.call(_in_child, function, self._in_background, *arguments, seconds=seconds)

    def _try_path(self, base: Device, path: str) -> Finding:
        base, device, layers = self.contest(base, path)
        if not layers:
            return Finding(path, "unused", "no kernel of a typical layer has it")
        _blameless(self.prove, base, layers)
        self.prove(device, layers)
        timings = self.time([(each, layer) for layer in layers for each in (base, device)])
        share = statistics.geometric_mean(
            ours.seconds / plain.seconds for plain, ours in zip(timings[::2], timings[1::2], strict=True)
        )
        if _are_steady(timings) or not _SURELY_FASTER < share < _SURELY_SLOWER:
            return Finding(path, "faster" if share < _WORTHWHILE else "slower", share=round(share, 3))
        return Finding(path, "unclear", "the device was busy", round(share, 3))

    def _rank_tiles(self, base: Device) -> Finding:
        costs, failures = {}, []
        predicted: dict[str, dict[Layer, float]] = {}
        for family in _families(base):
            if served := _blameless(self.ask, "predictions", _forcing(base, family), LAYERS, family):
                try:
                    self.prove(_forcing(base, family), [*served])
                    predicted[family] = served
                except (OutOfMemory, _Starved):
                    raise
                except ClinferError as error:
                    costs[family] = _FAILED_COST
                    failures.append(f"{family}: {error}")
        if not predicted and failures:
            raise NoBaseline("; ".join(failures))
        layers = [layer for layer in LAYERS if all(layer in served for served in predicted.values())]
        pairs = [(family, layer) for layer in layers for family in predicted] * (len(predicted) > 1)
        timings = self.time([(_forcing(base, family), layer) for family, layer in pairs])
        # A busy device makes all families seem alike, which would undo what the cost model knows.
        if is_steady := _are_steady(timings):
            seconds = {pair: timing.seconds for pair, timing in zip(pairs, timings, strict=True)}
            ratios = {
                family: statistics.geometric_mean(seconds[family, layer] / served[layer] for layer in layers)
                for family, served in predicted.items()
                if pairs
            }
            costs |= {family: round(ratio / min(ratios.values()), 1) for family, ratio in ratios.items()}
        detail = "; ".join([*failures, *["the device was busy"] * (not is_steady)])
        return Finding(TILES, "measured" if is_steady else "unclear", detail, costs=(*sorted(costs.items()),))


class _Starved(ClinferError):
    """A build at low priority ran out of time, as it may on a busy machine."""


def _are_steady(timings: Sequence[Timing]) -> bool:
    return 4 * sum(timing.is_steady for timing in timings) >= 3 * len(timings)


def _blameless(function: Callable[..., Any], *arguments: object) -> Any:
    try:
        return function(*arguments)
    except ClinferError as error:
        raise NoBaseline(str(error)) from None


def _families(device: Device) -> list[str]:
    record = device.capabilities
    offered = [family for family, needs in TILE_FAMILIES.items() if not needs or getattr(record, needs)]
    return [family for family in offered if family not in record.avoided_variants]


def _forcing(device: Device, family: str) -> Device:
    avoided = tuple(sorted({*device.capabilities.avoided_variants, *TILE_FAMILIES.keys() - {family}}))
    return replace(device, capabilities=replace(device.capabilities, avoided_variants=avoided))


def _in_child(function: str, in_background: bool, *arguments: object) -> Any:
    if in_background:
        os.nice(max(_NICENESS - os.nice(0), 0))
    from clinfer.engine.trial import bench

    return getattr(bench, function)(*arguments)
