"""Runs one group alone, on made-up data, under different choices."""

import functools
import statistics
from collections.abc import Mapping, Sequence

import numpy as np
import pyopencl as cl

from clinfer.device.context import open_context
from clinfer.device.discovery import Device
from clinfer.device.programs import Source, build_programs
from clinfer.ir.dtypes import FLOAT16, is_float
from clinfer.ir.evaluate import evaluate
from clinfer.ir.rewriting import substitute
from clinfer.ir.sizes import LARGEST, Atom, Size
from clinfer.kernels.choice import Choice
from clinfer.kernels.workload import buffers_of
from clinfer.kernels.writer import Kernel, KernelWriter, Tables
from clinfer.schedule.groups import Buffer, Group

_PATTERN = 1_000_003  # random numbers before the data repeat: a prime, so that no stride meets it
_TOUCH = """__kernel void touch(volatile __global const int* data) { (void)data[get_global_id(0) * 8]; }"""


@functools.cache
def _cache_filler(device: Device) -> tuple[cl.Kernel, cl.Buffer]:
    context = open_context(device)
    (program,), _ = build_programs(context, [Source(_TOUCH)])
    nbytes = min(device.capabilities.compute_units << 19, device.capabilities.max_allocation // 4)
    return cl.Kernel(program, "touch"), cl.Buffer(context.cl, cl.mem_flags.READ_WRITE, nbytes)


class Trial:
    """`known` gives a value to each of the group's open sizes."""

    def __init__(self, device: Device, group: Group, known: Mapping[Atom, int] | None = None) -> None:
        self._device, self._group, self._known = device, group, known or {}
        self._tables = Tables()
        self._context = open_context(device)
        self._queue = cl.CommandQueue(
            self._context.cl, properties=cl.command_queue_properties.PROFILING_ENABLE
        )
        self._buffers: dict[Buffer, cl.Buffer] = {}
        self._results = list(dict.fromkeys(store.buffer for store in group.stores))
        self._random = np.random.default_rng(0)

    def write(self, choice: Choice) -> Kernel:
        return choice.write(
            KernelWriter(self._device.capabilities, self._tables, buffers_of(self._group)), self._group
        )

    def build(self, kernels: Sequence[Kernel]) -> list[cl.Program]:
        return build_programs(
            self._context, [Source(item.source, item.exact_architecture) for item in kernels]
        )[0]

    def outputs(self, kernel: Kernel, program: cl.Program) -> list[np.ndarray]:
        """An element that the kernel fails to write comes back with all its bits set: NaN, for a float."""
        for buffer in self._results:
            cl.enqueue_fill_buffer(
                self._queue, self._buffer(buffer), np.uint8(255), 0, self._buffer(buffer).size
            )
        self._launch(kernel, program, 1)
        outputs = [np.empty(self._number(buffer.size), buffer.dtype) for buffer in self._results]
        for buffer, output in zip(self._results, outputs, strict=True):
            cl.enqueue_copy(self._queue, output.view(np.uint8), self._buffer(buffer))
        return outputs

    def seconds(self, kernel: Kernel, program: cl.Program, repeats: int = 9) -> float:
        events = self._launch(kernel, program, repeats)
        return statistics.median(event.profile.end - event.profile.start for event in events) / 1e9

    def _launch(self, kernel: Kernel, program: cl.Program, repeats: int) -> list[cl.Event]:
        handle = cl.Kernel(program, kernel.name)
        arguments: list = [self._buffer(buffer) for buffer in kernel.buffers]
        if kernel.reads_sizes:
            numbers = np.clip([*map(self._number, self._tables.sizes)], -LARGEST, LARGEST).astype(np.int32)
            arguments.append(cl.Buffer(self._context.cl, cl.mem_flags.COPY_HOST_PTR, hostbuf=numbers))
        arguments += (
            [cl.Buffer(self._context.cl, cl.mem_flags.READ_WRITE, 4), np.int32(0)] if kernel.reports else []
        )
        for position, argument in enumerate(arguments):
            handle.set_arg(position, argument)
        grid = (self._number(kernel.work_groups) * kernel.work_group_size,), (kernel.work_group_size,)
        events = []
        timed_on_gpu = repeats > 1 and self._device.kind == "gpu"
        for _ in range(3 * repeats * timed_on_gpu):  # a backlog, so that the device never waits for the host
            self._settle_caches(only_evict=True)
        for _ in range(repeats):
            if timed_on_gpu:
                self._settle_caches()
            events.append(cl.enqueue_nd_range_kernel(self._queue, handle, *grid))
        self._queue.finish()
        for buffer in set(kernel.buffers).difference(buffers_of(self._group)):
            del self._buffers[buffer]
        return events

    def _settle_caches(self, *, only_evict: bool = False) -> None:
        """As in a real run: other layers have pushed the weights out, and the last one left the activations in."""
        touch, others = _cache_filler(self._device)
        read = [
            item for item in buffers_of(self._group) if item.role != "constant" and item not in self._results
        ]
        for buffer in (others, *map(self._buffer, [] if only_evict else read)):
            if buffer.size >= 32:
                touch.set_arg(0, buffer)
                cl.enqueue_nd_range_kernel(self._queue, touch, (buffer.size // 2048 * 64 or 1,), None)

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


def agree(outputs: Sequence[np.ndarray], reference: Sequence[np.ndarray], *, half: bool = False) -> bool:
    """Choices differ only in the order of their sums."""
    for output, expected in zip(outputs, reference, strict=True):
        if np.array_equal(output.view(np.uint8), expected.view(np.uint8)):
            continue
        if not is_float(output.dtype):
            return False
        output, expected, coarse = (
            output.astype(np.float32),
            expected.astype(np.float32),
            half or output.dtype == FLOAT16,
        )
        finite = np.isfinite(expected)
        scale = float(np.abs(expected, where=finite, out=np.zeros_like(expected)).max())
        if not np.allclose(output, expected, rtol=0, atol=(4e-3 if coarse else 1e-4) * scale, equal_nan=True):
            return False
    return True
