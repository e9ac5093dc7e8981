"""Runs one group alone, on made-up data, under different choices."""

import statistics
from collections.abc import Sequence

import numpy as np
import pyopencl as cl

from clinfer.device.context import open_context
from clinfer.device.discovery import Device
from clinfer.device.programs import Source, build_programs
from clinfer.ir.dtypes import FLOAT16, is_float
from clinfer.ir.evaluate import evaluate
from clinfer.kernels.choice import Choice
from clinfer.kernels.workload import buffers_of
from clinfer.kernels.writer import Kernel, KernelWriter, Tables
from clinfer.schedule.groups import Buffer, Group

_PATTERN = 1_000_003  # random numbers before the data repeat: a prime, so that no stride meets it


class Trial:
    """The group's sizes must all be known."""

    def __init__(self, device: Device, group: Group) -> None:
        self._device, self._group = device, group
        self._context = open_context(device)
        self._queue = cl.CommandQueue(
            self._context.cl, properties=cl.command_queue_properties.PROFILING_ENABLE
        )
        self._buffers: dict[Buffer, cl.Buffer] = {}
        self._results = list(dict.fromkeys(store.buffer for store in group.stores))
        self._random = np.random.default_rng(0)

    def write(self, choice: Choice) -> Kernel:
        return choice.write(
            KernelWriter(self._device.capabilities, Tables(), buffers_of(self._group)), self._group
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
        outputs = [np.empty(int(buffer.size), buffer.dtype) for buffer in self._results]
        for buffer, output in zip(self._results, outputs, strict=True):
            cl.enqueue_copy(self._queue, output.view(np.uint8), self._buffer(buffer))
        return outputs

    def seconds(self, kernel: Kernel, program: cl.Program, repeats: int = 9) -> float:
        events = self._launch(kernel, program, repeats)
        return statistics.median(event.profile.end - event.profile.start for event in events) / 1e9

    def _launch(self, kernel: Kernel, program: cl.Program, repeats: int) -> list[cl.Event]:
        handle = cl.Kernel(program, kernel.name)
        arguments: list = [self._buffer(buffer) for buffer in kernel.buffers]
        arguments += (
            [cl.Buffer(self._context.cl, cl.mem_flags.READ_WRITE, 4), np.int32(0)] if kernel.reports else []
        )
        for position, argument in enumerate(arguments):
            handle.set_arg(position, argument)
        grid = (int(kernel.work_groups) * kernel.work_group_size,), (kernel.work_group_size,)
        events = [cl.enqueue_nd_range_kernel(self._queue, handle, *grid) for _ in range(repeats)]
        self._queue.finish()
        for buffer in set(kernel.buffers).difference(buffers_of(self._group)):
            del self._buffers[buffer]
        return events

    def _buffer(self, buffer: Buffer) -> cl.Buffer:
        if buffer not in self._buffers:
            contents = np.ascontiguousarray(self._contents(buffer)).reshape(-1).view(np.uint8)
            self._buffers[buffer] = cl.Buffer(self._context.cl, cl.mem_flags.COPY_HOST_PTR, hostbuf=contents)
        return self._buffers[buffer]

    def _contents(self, buffer: Buffer) -> np.ndarray:
        """Weights are made up too, as packing real ones takes long. Tables of integers and zeros are real."""
        size, own = max(int(buffer.size), 1), buffer in buffers_of(self._group)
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
