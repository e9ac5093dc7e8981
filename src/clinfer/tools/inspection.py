"""Where a run's time goes, kernel by kernel."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import pyopencl as cl

from clinfer.device.launch import pieces_of, work_of
from clinfer.device.transfer import Link
from clinfer.engine.loaded import Loaded
from clinfer.engine.session import InferenceSession, engine_of
from clinfer.runtime.executor import Bound, Executor
from clinfer.runtime.plan import HostStep, Launch, Read


@dataclass(frozen=True)
class KernelReport:
    name: str
    choice: str
    nodes: tuple[str, ...]
    seconds: float
    flops: int
    bytes: int
    work_items: int
    work_group: int
    local_memory: int
    source: str
    quantisation: tuple[str, ...]


@dataclass(frozen=True)
class Crossing:
    """The host steps in: for fallback, control flow, or a size that depends on data."""

    kind: str
    nodes: tuple[str, ...]
    seconds: float  # without the kernels inside it
    bytes: int


@dataclass(frozen=True)
class Inspection:
    kernels: tuple[KernelReport, ...]
    crossings: tuple[Crossing, ...]


def inspect_session(session: InferenceSession, inputs: Mapping[str, Any], *, repeats: int = 5) -> Inspection:
    """Replays each segment of the run on a queue that times its kernels, and takes the medians."""
    session.warm_up()
    session.run(None, inputs)
    engine = engine_of(session)
    recorder = _Recorder(engine.link, repeats)
    with engine.link.context.lock:
        for loaded in engine.loader.loaded():
            loaded.shared.watcher = functools.partial(recorder.watch, loaded)
        try:
            session.run(None, inputs)
        finally:
            for loaded in engine.loader.loaded():
                loaded.shared.watcher = None
    return Inspection(tuple(recorder.kernels), tuple(recorder.crossings))


class _Recorder:
    def __init__(self, link: Link, repeats: int) -> None:
        self.kernels: list[KernelReport] = []
        self.crossings: list[Crossing] = []
        self._link, self._repeats = link, repeats
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        self._queue = cl.CommandQueue(self._link.context.cl, properties=profiling)
        self._accounted = 0.0

    def watch(
        self, loaded: Loaded, executor: Executor, step: Bound | HostStep | Read, run: Callable[[], Any]
    ) -> Any:
        started, accounted, moved = time.perf_counter(), self._accounted, self._bytes_moved()
        result = run()
        self._link.context.queue.finish()
        if isinstance(step, Bound):
            self._time_kernels(loaded, executor, step)
        else:
            kind, nodes = ("size", (step.node,)) if isinstance(step, Read) else (step.kind, step.nodes)
            seconds = time.perf_counter() - started - (self._accounted - accounted)
            self.crossings.append(Crossing(kind, nodes, seconds, self._bytes_moved() - moved))
        self._accounted = accounted + time.perf_counter() - started
        return result

    def _bytes_moved(self) -> int:
        return self._link.bytes_to_device + self._link.bytes_from_device

    def _enqueue(self, kernel: cl.Kernel, launch: Launch, executor: Executor) -> list[cl.Event]:
        values, turn, record = executor.values, executor.turn_of(launch), self._link.memory.capabilities
        events, group, work = [], launch.work_group, work_of(values[launch.flops], values[launch.bytes])
        whole = values[launch.work_items] if turn else self._link.work_items(values[launch.work_items], group)
        for first, items in pieces_of(whole, group, work, turn, record):
            events.append(cl.enqueue_nd_range_kernel(self._queue, kernel, (items,), (group,), (first,)))
            if record.launch_flops:
                self._queue.flush()
        return events

    def _time_kernels(self, loaded: Loaded, executor: Executor, bound: Bound) -> None:
        values, active = executor.values, executor.active(bound)
        launches = [bound.segment.launches[number] for number in active]
        pairs = [
            *zip(
                (cl.Kernel.from_int_ptr(bound.kernels[number].int_ptr) for number in active),
                launches,
                strict=True,
            )
        ]
        replays = [
            [self._enqueue(kernel, launch, executor) for kernel, launch in pairs]
            for _ in range(self._repeats)
        ]
        self._queue.finish()
        for launch, events in zip(launches, zip(*replays, strict=True), strict=True):
            spans = (sum(piece.profile.end - piece.profile.start for piece in pieces) for pieces in events)
            seconds = statistics.median(spans) / 1e9
            figures = values[launch.flops], values[launch.bytes], values[launch.work_items]
            source = loaded.sources[launch.source].text
            self.kernels.append(
                KernelReport(
                    launch.name,
                    launch.choice,
                    launch.nodes,
                    seconds,
                    *figures,
                    launch.work_group,
                    launch.local_memory,
                    source,
                    launch.quantisation,
                )
            )
