"""Runs one group alone, on made-up data, under different choices."""

import functools
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import pyopencl as cl

from clinfer.compiler.ir.dtypes import FLOAT16, is_float
from clinfer.compiler.ir.evaluate import evaluate
from clinfer.compiler.ir.rewriting import substitute
from clinfer.compiler.ir.sizes import LARGEST, Atom, Size
from clinfer.compiler.kernels.choice import Choice
from clinfer.compiler.kernels.workload import bytes_of, flops_of
from clinfer.compiler.kernels.writer import Kernel, KernelWriter, Tables
from clinfer.compiler.schedule.groups import Buffer, Group, buffers_of
from clinfer.device.context import open_context
from clinfer.device.discovery import Device
from clinfer.device.launch import LaunchTable, work_of
from clinfer.device.memory import image_over
from clinfer.device.programs import build_programs
from clinfer.device.sources import Program, Source

_PATTERN = 1_000_003  # random numbers before the data repeat: a prime, so that no stride meets it
_WORTH_SETTLING = 5e-4  # seconds; a longer kernel outlives what the cache held
_Launch = tuple[cl.Kernel, int, int, int]  # with its work-items, its work-group and its work
_TOUCH = """__kernel void touch(volatile __global const int* data) { (void)data[get_global_id(0) * 8]; }"""


@functools.cache
def _cache_filler(device: Device) -> tuple[Program, cl.Buffer]:
    context = open_context(device)
    (program,), _ = build_programs(context, [Source(_TOUCH)])
    nbytes = min(device.capabilities.compute_units << 19, device.capabilities.max_allocation // 4)
    return program, cl.Buffer(context.cl, cl.mem_flags.READ_WRITE, nbytes)


class Trial:
    """`known` gives a value to each of the group's open sizes."""

    def __init__(self, device: Device, group: Group, known: Mapping[Atom, int] | None = None) -> None:
        self._device, self._group, self._known = device, group, known or {}
        self._tables = Tables()
        self._context = open_context(device)
        self._queue = self._context.queue
        self._buffers: dict[Buffer, cl.Buffer] = {}
        self._results = list(dict.fromkeys(store.buffer for store in group.stores))
        self._random = np.random.default_rng(0)

    def write(self, choice: Choice) -> Kernel:
        return choice.write(
            KernelWriter(self._device.capabilities, self._tables, buffers_of(self._group)), self._group
        )

    def build(self, kernels: Sequence[Kernel]) -> list[Program]:
        return build_programs(
            self._context, [Source(item.source, item.exact_architecture) for item in kernels]
        )[0]

    def outputs(self, kernel: Kernel, program: Program) -> list[np.ndarray]:
        """An element that the kernel fails to write comes back with all its bits set: NaN, for a float."""
        for buffer in self._results:
            cl.enqueue_fill_buffer(
                self._queue, self._buffer(buffer), np.array([255], np.uint8), 0, self._buffer(buffer).size
            )
        with self._bound(kernel, program) as launch:
            self._table([launch]).replay()
        outputs = [np.empty(self._number(buffer.size), buffer.dtype) for buffer in self._results]
        for buffer, output in zip(self._results, outputs, strict=True):
            cl.enqueue_copy(self._queue, output.view(np.uint8), self._buffer(buffer))
        return outputs

    def seconds(self, kernel: Kernel, program: Program, repeats: int = 9) -> float:
        """By the wall clock: a GPU's events add several microseconds to some kernels and not to others."""
        with self._bound(kernel, program) as launch:
            # As in a real run: other layers push the weights out of the cache, and leave the activations in.
            settling = self._settling if self._device.kind == "gpu" else []
            if settling and self._time([launch], 1) < _WORTH_SETTLING:
                return max(self._time([*settling, launch], repeats) - self._time(settling, repeats), 1e-7)
            return self._time([launch], max(repeats // 3, 1))

    def _table(self, launches: list[_Launch]) -> LaunchTable:
        table = LaunchTable(self._context, self._device.capabilities, len(launches))
        rows = [(handle.int_ptr, items, group) for handle, items, group, _ in launches]
        table.fill(rows, [work for *_, work in launches])
        return table

    def _time(self, launches: list[_Launch], repeats: int) -> float:
        table, times = self._table(launches * repeats), []
        for _ in range(3):
            started = time.perf_counter()
            table.replay()
            self._queue.finish()
            times.append(time.perf_counter() - started)
        return min(times) / repeats

    @contextmanager
    def _bound(self, kernel: Kernel, program: Program) -> Iterator[_Launch]:
        handle = program.kernel(kernel.name)
        arguments: list = [
            image_over(self._context, self._buffer(buffer))
            if buffer in kernel.images
            else self._buffer(buffer)
            for buffer in kernel.buffers
        ]
        if kernel.reads_sizes:
            numbers = np.clip([*map(self._number, self._tables.sizes)], -LARGEST, LARGEST).astype(np.int32)
            arguments.append(cl.Buffer(self._context.cl, cl.mem_flags.COPY_HOST_PTR, hostbuf=numbers))
        arguments += [
            cl.Buffer(self._context.cl, cl.mem_flags.READ_WRITE, 8),
            *[np.int32(0)] * bool(kernel.reports),
        ]
        for position, argument in enumerate(arguments):
            handle.set_arg(position, argument)
        items = self._number(kernel.work_groups) * kernel.work_group_size
        work = work_of(self._number(flops_of(self._group)), self._number(bytes_of(self._group)))
        yield handle, items, kernel.work_group_size, work
        self._queue.finish()
        for buffer in set(kernel.buffers).difference(buffers_of(self._group)):
            del self._buffers[buffer]

    @functools.cached_property
    def _settling(self) -> list[_Launch]:
        program, others = _cache_filler(self._device)
        read = [
            item for item in buffers_of(self._group) if item.role != "constant" and item not in self._results
        ]
        launches = []
        for buffer in (others, *map(self._buffer, read)):
            if buffer.size >= 64 * 32:
                items = buffer.size // (64 * 32) * 64
                launches.append((program.kernel("touch"), items, 64, work_of(0, buffer.size)))
                launches[-1][0].set_arg(0, buffer)
        return launches

    def _number(self, size: Size) -> int:
        return int(substitute(size, self._known))

    def _buffer(self, buffer: Buffer) -> cl.Buffer:
        if buffer not in self._buffers:
            contents = np.ascontiguousarray(self._contents(buffer)).reshape(-1).view(np.uint8)
            self._buffers[buffer] = cl.Buffer(self._context.cl, cl.mem_flags.COPY_HOST_PTR, hostbuf=contents)
        return self._buffers[buffer]

    def _contents(self, buffer: Buffer) -> np.ndarray:
        """Weights are made up too, as packing takes long. Tables of integers and zeros are real."""
        size, own = max(self._number(buffer.size), 1), buffer in buffers_of(self._group)
        if buffer.role == "constant" and buffer.contents is not None and not (own and is_float(buffer.dtype)):
            return evaluate(buffer.contents)
        if not own or buffer in self._results:
            return np.zeros(size, buffer.dtype)
        pattern = min(size, _PATTERN)
        made_up = (
            self._random.standard_normal(pattern, np.float32) / 4
            if is_float(buffer.dtype)
            else self._random.integers(0, 2, pattern)
        )
        return np.resize(made_up.astype(buffer.dtype), size)


def agree(outputs: Sequence[np.ndarray], reference: Sequence[np.ndarray], *, rough: bool = False) -> bool:
    """Choices differ only in the order of their sums."""
    for output, expected in zip(outputs, reference, strict=True):
        if np.array_equal(output.view(np.uint8), expected.view(np.uint8)):
            continue
        if not is_float(output.dtype):
            return False
        output, expected, coarse = (
            output.astype(np.float32),
            expected.astype(np.float32),
            rough or output.dtype == FLOAT16,
        )
        finite = np.isfinite(expected)
        scale = float(np.abs(expected, where=finite, out=np.zeros_like(expected)).max())
        if not np.allclose(output, expected, rtol=0, atol=(4e-3 if coarse else 1e-4) * scale, equal_nan=True):
            return False
    return True
