"""Compile a model into a bundle: one file that starts without compiling on a like device."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from clinfer.device.cache import cache_key, compiler_digest
from clinfer.device.discovery import Device
from clinfer.device.programs import export_binaries
from clinfer.device.sources import Source
from clinfer.engine import bundle_plans
from clinfer.engine.session import WarmSession, engine_of
from clinfer.engine.trial.run import after_trial
from clinfer.errors import ClinferError, ClinferWarning
from clinfer.models.bundle_file import BUNDLE, BundleReader, Chunks, is_bundle, write_bundle
from clinfer.models.sources import ModelSource, resolve_source, weights_path
from clinfer.outputs import check_output
from clinfer.runtime import serialisation
from clinfer.runtime.plan import Compiled
from clinfer.runtime.sources import sources_of
from clinfer.tools.decoding import loop_of
from clinfer.version import __version__

_MODEL = "model.onnx"


@dataclass(frozen=True)
class BundleSummary:
    path: str
    bytes: int
    device: str
    driver: str
    precision: str
    kernels: int


def compile_bundle(
    model: Any,
    output: str | os.PathLike[str],
    *,
    device: Device | str | int = "auto",
    precision: str | None = None,
    fallback: str = "warn",
    shapes: Mapping[str, Sequence[int]] | None = None,
    examples: Sequence[Mapping[str, Any]] = (),
) -> BundleSummary:
    """Write a file that `InferenceSession` takes in place of the model, which may itself be a bundle.

    examples: inputs to run first, for a model whose plan depends on its inputs' ranks or values.
    """
    path = Path(output).expanduser()
    check_output(path, BUNDLE, [os.path.expanduser(model)] if isinstance(model, str | os.PathLike) else [])
    source = resolve_source(model)
    device = after_trial(device, source)
    session = WarmSession(source, device=device, precision=precision, fallback=fallback, shapes=shapes)
    for feeds in examples:
        session.run(None, feeds)
    engine = engine_of(session)
    with contextlib.suppress(ClinferError):  # it is no decoder, or needs its config to be one
        for step in loop_of(session).steps():
            engine.loader.obtain(step)
    plans, chosen = engine.plans, engine.device
    members, weights = _model_members(plans.source, [*plans.description.external_weights])
    members[bundle_plans.DESCRIPTION] = serialisation.encode(replace(plans.description, external_weights={}))
    kernels, taken = dict[str, Source](), plans.precautions
    members[bundle_plans.PRECAUTIONS] = serialisation.encode(taken)
    for signature in engine.loader.signatures():
        found = plans.get(signature, taken)
        name = bundle_plans.plan_name(signature, plans.precision, taken)
        members[name] = serialisation.encode(
            found.without_weights() if isinstance(found, Compiled) else found
        )
        if isinstance(found, Compiled):
            members |= {bundle_plans.weights_name(item.digest): [item.data.data] for item in found.constants}
            kernels.update(zip(map(bundle_plans.kernel_name, found.sources), sources_of(found), strict=True))
    exported = export_binaries(engine.link.context, [*kernels.values()])
    digests = {binary: cache_key(binary) for binary in {binary for binary, _ in exported}}
    for name, (binary, suffix) in zip(kernels, exported, strict=True):
        members[name] = [f"{digests[binary]} {suffix}".encode()]
        members[bundle_plans.binary_name(digests[binary])] = [binary]
    if not engine.loader.loaded():
        warnings.warn(
            "This model's plan depends on its inputs, so the bundle will compile at its first run. "
            "Fix the sizes with --shape, or give compile_bundle some examples.",
            ClinferWarning,
            stacklevel=2,
        )
    precision = plans.precision
    manifest = {
        "version": bundle_plans.VERSION,
        "clinfer": __version__,
        "model": _MODEL,
        "weights": weights,
        "precision": precision,
        "shapes": {name: [*map(int, shape)] for name, shape in {**plans.shapes, **(shapes or {})}.items()},
        "compiler": compiler_digest(),
        "device": {
            "name": chosen.name,
            "driver": chosen.driver,
            "identity": chosen.identity,
            "likeness": bundle_plans.likeness(chosen.capabilities),
        },
        "tuning": plans.tuned,
        # A detail may be a build's log, with this machine's paths in it.
        "trial": [asdict(replace(finding, detail="", time=0)) for finding in chosen.verdict],
    }
    write_bundle(path, manifest, members)
    return BundleSummary(str(path), path.stat().st_size, chosen.name, chosen.driver, precision, len(kernels))


def _model_members(source: ModelSource, locations: Sequence[str]) -> tuple[dict[str, Chunks], dict[str, str]]:
    """The model and its weight files as members, and which member holds each file."""
    if is_bundle(source):
        reader = BundleReader(source)
        weights = reader.manifest["weights"]
        copied: dict[str, Chunks] = {name: reader.chunks(name) for name in weights.values()}
        return {_MODEL: reader.chunks(reader.manifest["model"]), **copied}, weights
    weights = {location: f"weights/{location}" for location in locations}
    files = {name: _chunks(source, weights_path(source, location)) for location, name in weights.items()}
    return {_MODEL: _chunks(source), **files}, weights


def _chunks(source: ModelSource, weights: Path | None = None) -> Iterator[bytes]:
    with source.reading(weights) as stream:
        yield from iter(lambda: stream.read(1 << 20), b"")
        source.confirm(stream, weights)  # or the bundle's plans and its model would disagree
