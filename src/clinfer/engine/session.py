"""The public face of the engine."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Literal

from clinfer.device.discovery import Device, select_device
from clinfer.engine.reading import Reading
from clinfer.errors import ClinferError
from clinfer.models.sources import resolve_source
from clinfer.runtime.description import ModelMetadata, NodeArg, as_precision, node_arg
from clinfer.runtime.signature import with_shapes

if TYPE_CHECKING:  # importing pyopencl is left until the drivers are being probed and the model hashed
    from clinfer.device.array import DeviceArray
    from clinfer.engine.runs import Engine


@dataclass(frozen=True)
class Stats:
    # Since opening:
    kernels_built: int
    launches: int
    bytes_to_device: int
    bytes_from_device: int
    # Now:
    device_bytes: int
    fallback_nodes: tuple[str, ...]


class InferenceSession:
    """An ONNX model, ready to run on an OpenCL device. Any number of threads may use it at once."""

    _builds = _answers_early = True

    def __init__(
        self,
        model: Any,
        *,
        device: Any = "auto",
        precision: Literal["fp32", "fp16"] | str | None = None,
        fallback: Literal["warn", "error", "allow"] | str = "warn",
        shapes: Mapping[str, Sequence[int]] | None = None,
        memory_limit: float | None = None,
        wait: Literal["spin", "sleep"] | str = "spin",
        threads: int | None = None,
    ) -> None:
        """
        model: a path, bytes, a ModelProto, "hf://owner/repo/path/model.onnx", or a bundle.
        device: "auto", "gpu", "cpu", an index, a Device, part of a name, or a pyopencl queue.
        precision: "fp16" permits half storage and products. Inputs and outputs keep their types.
            The default is a bundle's own, and otherwise "fp32".
        fallback: what to do about nodes that can't run on the device.
        shapes: fixes sizes that the model leaves open.
        memory_limit: the most bytes of device memory to use.
        wait: "sleep" frees the CPU while the device works, for a little latency.
        threads: the most cores that a CPU device may use.
        """
        permitted = as_precision(precision)
        _check_option("fallback", fallback, ("warn", "error", "allow"))
        _check_option("wait", wait, ("spin", "sleep"))
        limit = None if memory_limit is None else _as_bytes(memory_limit)
        if shapes is not None and not isinstance(shapes, Mapping):
            raise ClinferError(f"shapes is {shapes!r}. Give a dict, such as {{'x': (1, 3, 224, 224)}}.")
        if threads is not None and (
            isinstance(threads, bool) or not isinstance(threads, Integral) or threads < 1
        ):
            raise ClinferError(
                f"threads is {threads!r}. Give a whole number from 1 up, or None for all cores."
            )
        reading = model if isinstance(model, Reading) else Reading(resolve_source(model))
        ahead = reading.ahead((shapes or {}) if self._builds else None, fallback=fallback != "error")
        with reading.spare:
            spare = reading.spare if self._answers_early else None
            chosen = select_device(device, ahead, spare, reading.preloading.start).up_to_date()
            from clinfer.engine.plans import Plans, Recipe
            from clinfer.engine.runs import Engine

            plans = Plans(reading, chosen, Recipe(permitted, fallback=fallback != "error"))
            ports = with_shapes(plans.description.inputs, {**plans.shapes, **(shapes or {})})
            self._engine = Engine(
                plans,
                ports,
                plans.device,
                warn=fallback == "warn",
                sleeps=wait == "sleep",
                memory_limit=limit,
                builds=self._builds,
                answers_early=self._answers_early,
                threads=threads and int(threads),
            )
        if plans.device.steps_due:
            self._engine.after_first_run = functools.partial(_start_trial, plans.device)
        self._link = self._engine.link
        self._output_numbers = {port.name: number for number, port in enumerate(plans.description.outputs)}

    @property
    def device(self) -> Device:
        return self._engine.device

    @property
    def stats(self) -> Stats:
        link, on_host = self._link, tuple(self._engine.loader.fallback_nodes)
        moved = link.bytes_to_device, link.bytes_from_device
        return Stats(link.kernels_built, link.launches, *moved, link.memory.used, on_host)

    def get_inputs(self) -> list[NodeArg]:
        return [*map(node_arg, self._engine.ports)]

    def get_outputs(self) -> list[NodeArg]:
        return [*map(node_arg, self._engine.plans.description.outputs)]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Weights that a run may feed. Each is a constant of the plan for runs that don't."""
        return [*map(node_arg, self._engine.plans.description.overridable)]

    def get_modelmeta(self) -> ModelMetadata:
        metadata = self._engine.plans.description.metadata
        return replace(metadata, custom_metadata_map=dict(metadata.custom_metadata_map))

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """The named outputs, or all of them, as numpy arrays. ONNX Runtime's `run_options` is ignored."""
        return self._engine.run(input_feed, self._numbers(output_names))

    def run_on_device(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """Like `run`, but gives DeviceArrays, and waits only where a size depends on data."""
        numbers = self._numbers(output_names)
        outputs = self._engine.start(input_feed)
        self._link.flush()
        return outputs if numbers is None else [outputs[number] for number in numbers]

    def to_device(self, array: Any) -> DeviceArray:
        """A copy on the device. A pyopencl array of the same context is taken as it is."""
        from clinfer.device.array import DeviceArray
        from clinfer.runtime.inputs import as_array

        found = as_array(array, "The array", self._link)
        return found if isinstance(found, DeviceArray) else self._link.upload(found)

    def synchronize(self) -> None:
        """Wait for all runs so far, and raise if one failed and nobody has been told."""
        self._engine.synchronize()

    def warm_up(self) -> None:
        """Wait until the fastest kernels are in place. From then on, answers repeat bit for bit."""
        self._link.context.check_process()
        self._engine.loader.warm_up()

    def _numbers(self, output_names: Sequence[str] | None) -> list[int] | None:
        if output_names is None:
            return None
        known = self._output_numbers
        if not isinstance(output_names, list | tuple):
            raise ClinferError(
                f"Give None or a list of output names, such as {list(known)[:1]}, and then the inputs."
            )
        for name in output_names:
            if not isinstance(name, str) or name not in known:
                raise ClinferError(f"The model has no output named {name!r}. Its outputs are {list(known)}.")
        return [known[name] for name in output_names] or None

    def __reduce__(self) -> Any:
        raise ClinferError("A session can't be copied or pickled. Open the model again in each process.")


class WarmSession(InferenceSession):
    """For those who would call `warm_up` at once, and so have no use for rough kernels."""

    _answers_early = False


class UnbuiltSession(WarmSession):
    """For a decoder, whose chats have plans of their own."""

    _builds = False


def engine_of(session: Any) -> Engine:
    """The one way into a session for clinfer's own applications."""
    if not isinstance(session, InferenceSession):
        raise ClinferError(f"Give a clinfer.InferenceSession, not a {type(session).__name__}.")
    return session._engine


def _start_trial(device: Device) -> None:
    from clinfer.engine.trial.run import start_in_background  # most starts have no use for it

    start_in_background(device)


def _check_option(name: str, given: object, allowed: tuple[str, ...]) -> None:
    if not isinstance(given, str) or given not in allowed:
        raise ClinferError(f"{name} is {given!r}. Use one of {', '.join(map(repr, allowed))}.")


def _as_bytes(limit: Any) -> int:
    is_number = isinstance(limit, Real) and not isinstance(limit, bool)
    if not (is_number and 1 <= limit < math.inf):
        raise ClinferError(f"memory_limit is {limit!r}. Give a number of bytes.")
    return int(limit)
