"""A workload: which inputs are sent, and when. It saves to one file."""

import contextlib
import hashlib
import json
import math
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from clinfer.assess.bench import samples as sampling
from clinfer.assess.bench.model import ModelFacts
from clinfer.assess.bench.trace import Arrival, read_trace
from clinfer.errors import ClinferError, ClinferWarning
from clinfer.formats import Format
from clinfer.outputs import Kind, replacing
from clinfer.tools.decoding import DecodingLoop
from clinfer.tools.tensors import Shape, Tensors, TensorSpec, made_up_inputs

MAX_REQUESTS = 5_000_000
MAX_SECONDS = 6 * 3600
MAX_CONCURRENCY = 1024
DEFAULT_SECONDS = 10.0

_DEFAULT_TOKENS, _MAX_TOKENS = 16, 100_000
_FORMAT = Format("clinfer-workload", 1, "a saved workload", "clinfer bench --save-workload")
_MADE_UP_SAMPLES = 4
_REAL_SAMPLES_IN_A_TRACE = 64


@dataclass(frozen=True, eq=False, kw_only=True)
class Workload:
    kind: str  # "poisson", "concurrency" or "trace"
    seconds: float
    concurrency: int | None
    arrivals: np.ndarray  # seconds from the start, sorted; empty under a fixed concurrency
    order: np.ndarray  # the sample of each request, repeated as needed
    samples: Sequence[Tensors]
    real_inputs: bool
    load_was_chosen: bool
    tokens: int | None  # generated for each row of a request

    @property
    def rate(self) -> float | None:
        return None if self.concurrency else len(self.arrivals) / self.seconds

    def settings(self) -> dict[str, Any]:
        names = ("kind", "seconds", "concurrency", "real_inputs", "load_was_chosen", "tokens")
        return {name: getattr(self, name) for name in names}

    def digest(self) -> str:
        digest = hashlib.sha256(json.dumps([self.seconds, self.concurrency, self.tokens]).encode())
        for array in (self.arrivals, self.order, *(array for one in self.samples for array in one.values())):
            digest.update(f"{array.dtype}{array.shape}".encode())
            digest.update(array.tobytes())
        return digest.hexdigest()


def poisson_arrivals(count: int, seconds: float, seed: int) -> np.ndarray:
    """Given their number, Poisson arrivals are uniform. Fixing the number makes the rate exact."""
    return np.sort(np.random.default_rng(seed).uniform(0, seconds, count))


def make_workload(
    model: ModelFacts,
    *,
    rate: float | None = None,
    concurrency: int | None = None,
    trace: str | Path | None = None,
    seconds: float | None = None,
    inputs: Sequence[str | Path] = (),
    shapes: Mapping[str, Shape] | None = None,
    tokens: int | None = None,
    seed: int = 0,
) -> Workload:
    """With `trace`, `rate` speeds it up or slows it down, and `seconds` cuts it short."""
    for name, value, most in (
        ("rate", rate, MAX_REQUESTS),
        ("concurrency", concurrency, MAX_CONCURRENCY),
        ("seconds", seconds, MAX_SECONDS),
    ):
        if value is not None and not 0 < value <= most:
            raise ClinferError(f"--{name} is {value:g}. It must be above 0 and at most {most:,}.")
    if concurrency and (rate or trace):
        raise ClinferError(
            "--concurrency sends a request when one returns, so it takes no --rate or --trace."
        )
    if seed < 0:
        raise ClinferError("--seed can't be negative.")
    tokens = _tokens_to_generate(model, tokens)
    specs = _prompt_inputs(model) if tokens else model.inputs
    real = sampling.read_samples(inputs, specs)
    random = np.random.default_rng(seed)
    if trace:
        requests = read_trace(trace, model.name, specs)
        arrivals, seconds = _replay_times(requests, rate, seconds)
        samples, order = _samples_for_trace(requests[: len(arrivals)], specs, shapes or {}, real, random)
    else:
        seconds = seconds or DEFAULT_SECONDS
        count = max(1, round(rate * seconds)) if rate else 0
        if count > MAX_REQUESTS:
            raise ClinferError(f"That is over {MAX_REQUESTS:,} requests. Lower --rate or --seconds.")
        arrivals = poisson_arrivals(count, seconds, seed)
        samples = _samples(specs, shapes or {}, real, random)
        order = random.permutation(len(samples))
    return Workload(
        kind="trace" if trace else "poisson" if rate else "concurrency",
        seconds=float(seconds),
        concurrency=None if rate or trace else concurrency or 1,
        arrivals=arrivals,
        order=order.astype(np.int64),
        samples=samples,
        real_inputs=bool(real),
        load_was_chosen=bool(rate or trace or concurrency),
        tokens=tokens,
    )


def _samples(
    specs: Sequence[TensorSpec], shapes: Mapping[str, Shape], real: list[Tensors], random: np.random.Generator
) -> list[Tensors]:
    if real:
        wanted = [sampling.resolve_shapes(specs, shapes, {}, _shapes_of(sample)) for sample in real]
        sampling.check_total(sampling.bytes_of(specs, one) for one in wanted)
        return [sampling.resize(sample, one) for sample, one in zip(real, wanted, strict=True)]
    resolved = sampling.resolve_shapes(specs, shapes, {}, sampling.guess_shapes(specs))
    if not shapes and any(not isinstance(size, int) for spec in specs for size in spec.shape[1:]):
        message = f"The model leaves sizes open, so the inputs are {resolved}. --shape or --inputs sets them."
        warnings.warn(message, ClinferWarning, stacklevel=3)
    sampling.check_total([_MADE_UP_SAMPLES * sampling.bytes_of(specs, resolved)])
    return [made_up_inputs(specs, resolved, random) for _ in range(_MADE_UP_SAMPLES)]


def _shapes_of(sample: Tensors) -> dict[str, Shape]:
    return {name: array.shape for name, array in sample.items()}


def _replay_times(
    requests: Sequence[Arrival], rate: float | None, seconds: float | None
) -> tuple[np.ndarray, float]:
    times = np.array([request.seconds for request in requests])
    if times[-1] == 0:
        raise ClinferError(
            "All of the trace's requests come at one moment, so it has no rate. Give finer times."
        )
    length = times[-1] * len(times) / (len(times) - 1)  # the last request is followed by a usual gap
    if rate:
        times, length = times * (len(times) / rate / length), len(times) / rate
    length = min(length, seconds or math.inf)
    if length > MAX_SECONDS:
        raise ClinferError(f"The trace lasts {length / 3600:,.1f} hours. Replay its start with --seconds.")
    return times[times < length][:MAX_REQUESTS], length


def _samples_for_trace(
    requests: Sequence[Arrival],
    specs: Sequence[TensorSpec],
    shapes: Mapping[str, Shape],
    real: list[Tensors],
    random: np.random.Generator,
) -> tuple[list[Tensors], np.ndarray]:
    """Requests of one size share a few samples, so a long trace takes little memory."""
    bases = [_shapes_of(sample) for sample in real] or [sampling.guess_shapes(specs)]
    bases = [sampling.resolve_shapes(specs, shapes, {}, base) for base in bases]
    keys = [(tuple(request.shapes.items()), tuple(request.sizes.items())) for request in requests]
    variety = max(1, min(len(real), _REAL_SAMPLES_IN_A_TRACE // len(set(keys))))
    names = {spec.name for spec in specs}
    numbers: dict[object, int] = {}
    planned: list[tuple[int, dict[str, Shape]]] = []
    order = []
    for index, (request, key) in enumerate(zip(requests, keys, strict=True)):
        if (key, index % variety) not in numbers:
            source = len(planned) % len(bases)
            given = {name: shape for name, shape in request.shapes.items() if name in names} or request.shapes
            try:
                planned.append((source, sampling.resolve_shapes(specs, given, request.sizes, bases[source])))
            except ClinferError as error:
                raise ClinferError(f"The trace, line {request.line}: {error}") from None
            numbers[key, index % variety] = len(planned) - 1
        order.append(numbers[key, index % variety])
    sampling.check_total(sampling.bytes_of(specs, wanted) for _, wanted in planned)
    samples = [
        sampling.resize(real[source], wanted) if real else made_up_inputs(specs, wanted, random)
        for source, wanted in planned
    ]
    return samples, np.array(order)


def _tokens_to_generate(model: ModelFacts, asked: int | None) -> int | None:
    """A decoder with a key/value cache generates unless told 0. Another model does only if asked."""
    if asked is None:
        with contextlib.suppress(ClinferError):
            return (
                _DEFAULT_TOKENS if DecodingLoop(model.inputs, model.outputs, model.heads).presents else None
            )
    elif not 0 <= asked <= _MAX_TOKENS:
        raise ClinferError(f"--tokens is {asked}. It must be from 0 to {_MAX_TOKENS:,}.")
    return asked or None


def _prompt_inputs(model: ModelFacts) -> list[TensorSpec]:
    try:
        DecodingLoop(model.inputs, model.outputs, model.heads)
    except ClinferError as error:
        raise ClinferError(f"--tokens needs a decoder. {error}") from None
    return [spec for spec in model.inputs if spec.name == "input_ids"]


def _is_workload(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive, archive.open("header.npy") as header:
        return _FORMAT.tag in str(np.load(header))


WORKLOAD = Kind(_FORMAT.name, _is_workload)


def save_workload(workload: Workload, path: str | Path) -> None:
    names = list(workload.samples[0])
    header = {**_FORMAT.header, "inputs": names, "samples": len(workload.samples)}
    arrays: dict[str, Any] = {
        f"sample{number}_{place}": sample[name]
        for number, sample in enumerate(workload.samples)
        for place, name in enumerate(names)
    }
    # Given a name, numpy would add a suffix.
    with replacing(Path(path), WORKLOAD) as partial, partial.open("wb") as file:
        text = json.dumps({**header, **workload.settings(), "sha256": workload.digest()})
        np.savez(file, header=np.array(text), arrivals=workload.arrivals, order=workload.order, **arrays)


def load_workload(path: str | Path, model: ModelFacts) -> Workload:
    arrays = sampling.read_arrays(Path(path))
    try:
        header = _FORMAT.parse(arrays["header"].item(), f"'{path}'")
        workload = Workload(
            kind=str(header["kind"]),
            seconds=float(header["seconds"]),
            concurrency=header["concurrency"],
            arrivals=arrays["arrivals"],
            order=arrays["order"],
            samples=[
                {name: arrays[f"sample{number}_{place}"] for place, name in enumerate(header["inputs"])}
                for number in range(min(header["samples"], len(arrays)))
            ],
            real_inputs=bool(header["real_inputs"]),
            load_was_chosen=bool(header["load_was_chosen"]),
            tokens=header["tokens"],
        )
        intact = workload.digest() == header["sha256"]
    except (KeyError, TypeError, ValueError):
        raise ClinferError(f"'{path}' is not a workload. Make one with --save-workload.") from None
    if not intact:
        raise ClinferError(f"The workload '{path}' was changed after it was saved. Copy or save it again.")
    specs = _prompt_inputs(model) if workload.tokens else model.inputs
    try:
        for sample in workload.samples:
            sampling.check_sample(sample, specs)
    except ClinferError as error:
        raise ClinferError(f"The workload '{path}' was made for another model. {error}") from None
    return workload
