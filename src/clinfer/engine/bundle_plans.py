"""The compiled part of a bundle, which serves only the clinfer and the kind of device that made it."""

import json
import warnings
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from clinfer.compiler.tuning.results import Results
from clinfer.device import cache, fast_paths
from clinfer.device.binaries import Exported, import_binaries
from clinfer.device.capabilities import Capabilities
from clinfer.device.context import open_context
from clinfer.device.discovery import Device
from clinfer.errors import ClinferWarning
from clinfer.models.bundle_file import BundleReader, DamagedBundle, is_bundle
from clinfer.models.sources import ModelSource
from clinfer.runtime import serialisation
from clinfer.runtime.decoding import Step
from clinfer.runtime.description import Description, Precision
from clinfer.runtime.plan import Compiled, KernelSource, Needs
from clinfer.runtime.precautions import Precautions
from clinfer.runtime.signature import Signature
from clinfer.runtime.sources import sources_of

VERSION = 1
DESCRIPTION, PRECAUTIONS = "description", "precautions"
_MALFORMED = (KeyError, TypeError, ValueError, AttributeError)


def likeness(capabilities: Capabilities) -> str:
    """Equal for records under which one plan is right. Memory is checked when the plan is loaded."""
    essentials = replace(capabilities, memory_bytes=0, max_allocation=0)
    if capabilities.family == "cpu":
        essentials = replace(essentials, compute_units=0, cache_bytes=0, local_memory=0)
    return cache.cache_key(repr(essentials))


def plan_name(signature: Signature | Step, precision: Precision, taken: Precautions) -> str:
    return f"plans/{cache.cache_key(repr((signature, precision, taken)))}"


def weights_name(digest: str) -> str:
    return f"packed/{digest}"


def binary_name(digest: str) -> str:
    return f"programs/{digest}"


def kernel_name(source: KernelSource) -> str:
    """That member holds its binary's digest, a space, and its suffix there."""
    return f"kernels/{cache.cache_key(source.text, str(source.exact_architecture))}"


def judged_by_bundle(source: ModelSource, device: Device) -> Device | None:
    """The device under a bundle's verdict, if the model is a bundle whose plans then serve it."""
    if not (device.needs_trial and is_bundle(source)):
        return None
    manifest = BundleReader(source).manifest
    try:
        is_ours = manifest["version"] == VERSION and manifest["compiler"] == cache.compiler_digest()
        return _judged_as_in(manifest, device) if is_ours else None
    except _MALFORMED:  # opening the bundle says so
        return None


def _judged_as_in(manifest: dict[str, Any], device: Device) -> Device | None:
    """Another machine's timings will do, but not against a failure that was seen on this one."""
    if not (device.needs_trial and manifest["device"]["identity"] == device.identity and manifest["trial"]):
        return None
    judged = device.judged(fast_paths.from_json(manifest["trial"]))
    failed = {finding.step for finding in device.verdict if finding.outcome == "failed"}
    is_sound = not any(item.outcome == "faster" and item.step in failed for item in judged.verdict)
    is_alike = manifest["device"]["likeness"] == likeness(judged.capabilities)
    return replace(judged, offered=None) if is_sound and is_alike else None


class BundledPlans:
    def __init__(self, source: ModelSource, device: Device, compiler: str) -> None:
        self._reader, self.device = BundleReader(source), device
        self._held: weakref.WeakValueDictionary[str, np.ndarray] = weakref.WeakValueDictionary()
        manifest = self._reader.manifest
        self.identity = source.label + json.dumps(manifest)
        try:
            self.precision: Precision = "fp16" if manifest["precision"] == "fp16" else "fp32"
            self.shapes = {name: tuple(shape) for name, shape in manifest["shapes"].items()}
            known = manifest["version"] == VERSION
            same_device = known and manifest["device"]["identity"] == device.identity
            self.tuned: Results = dict(manifest["tuning"]) if same_device else {}
            self._usable = False
            if known and manifest["compiler"] == compiler:
                self.device = device = _judged_as_in(manifest, device) or device
            if not known or manifest["compiler"] != compiler:
                self._notify(f"was made by another build of clinfer ({manifest['clinfer']})")
            elif not same_device or manifest["device"]["likeness"] != likeness(device.capabilities):
                self._notify(
                    "was made for another device or driver ({name}, {driver})".format_map(manifest["device"])
                )
            else:
                self._usable = True
        except _MALFORMED as error:
            raise DamagedBundle(source.label, f"its manifest is malformed: {error!r}") from error

    def description(self) -> Description | None:
        return self._decode(DESCRIPTION)

    def precautions(self, precision: Precision) -> Precautions | None:
        return self._decode(PRECAUTIONS) if precision == self.precision else None

    def get(
        self, signature: Signature | Step, precision: Precision, taken: Precautions
    ) -> Compiled | Needs | None:
        """With a plan come its binaries, which `build_programs` then finds."""
        name = plan_name(signature, precision, taken)
        if self._usable and name not in self._reader:
            self._notify("holds no plan for this precision and these sizes")
            return None
        found = self._decode(name)
        if isinstance(found, Compiled) and (found := found.with_weights(self._weights)):
            try:
                exported = self._binaries(found.sources)
            except DamagedBundle:
                self._notify("has a damaged kernel")
            else:
                sources = sources_of(found)
                import_binaries(open_context(self.device), sources, exported)
        return found

    def _binaries(self, sources: Sequence[KernelSource]) -> list[Exported]:
        pointers = self._reader.read_each([*map(kernel_name, sources)])
        places = [bytes(pointer).decode(errors="replace").partition(" ") for pointer in pointers]
        digests = [*dict.fromkeys(digest for digest, *_ in places)]
        binaries = dict(
            zip(digests, map(bytes, self._reader.read_each([*map(binary_name, digests)])), strict=True)
        )
        return [(binaries[digest], suffix) for digest, _, suffix in places]

    def _weights(self, digest: str) -> np.ndarray | None:
        if (data := self._held.get(digest)) is None and (
            data := self._read(weights_name(digest))
        ) is not None:
            self._held[digest] = data
        return data

    def _decode(self, name: str) -> Any:
        data = self._read(name)
        return None if data is None else serialisation.decode(data.data)

    def _read(self, name: str) -> np.ndarray | None:
        if not self._usable or name not in self._reader:
            return None
        # Read, not mapped: a bundle that is overwritten in place would take a mapping with it.
        data, end = serialisation.page_aligned(self._reader.size(name)), 0
        try:
            for chunk in self._reader.chunks(name):
                data.data[end : end + len(chunk)] = chunk
                end += len(chunk)
        except DamagedBundle:
            self._notify("has a damaged plan")
            return None
        return data

    def _notify(self, fault: str) -> None:
        warnings.warn(
            f"The bundle '{self._reader.source.label}' {fault}, so its model is built again for "
            f"{self.device.name}. `clinfer compile` on this machine makes one that starts at once.",
            ClinferWarning,
            stacklevel=5,
        )
