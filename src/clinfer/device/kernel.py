"""A kernel outside any plan, such as a frame's preprocessing, on a model's queue."""

import ctypes
import struct
from typing import Any

import numpy as np
import pyopencl as cl

from clinfer.device import api
from clinfer.device.array import DeviceArray
from clinfer.device.memory import Allocation
from clinfer.device.programs import build_programs
from clinfer.device.sources import Program, Source
from clinfer.device.transfer import Link
from clinfer.errors import ClinferError

_POINTER = ctypes.sizeof(ctypes.c_void_p)
_GROUP = 128

Argument = DeviceArray | Allocation | bytes  # the last holds a value


def ints(*values: int) -> bytes:
    return struct.pack(f"{len(values)}i", *values)


def floats(*values: float) -> bytes:
    return struct.pack(f"{len(values)}f", *values)


def upload_table(link: Link, table: np.ndarray) -> Allocation:
    link.bytes_to_device += table.nbytes
    return link.memory.allocate(table.nbytes, "A table for frames", np.ascontiguousarray(table))


class Kernel:
    """The session's stats count its work. No ledger slot does: verify the runs that made its inputs."""

    def __init__(self, link: Link, source: str | Program, name: str) -> None:
        self._link, self._context = link, link.context
        if isinstance(source, str):
            (source,), built = build_programs(self._context, [Source(source)])
            link.kernels_built += built
        self._program = source
        try:
            self._kernel = self._program.kernel(name)
        except cl.Error:
            raise ClinferError(f"The OpenCL source has no kernel named {name!r}.") from None
        self._name, self._handle = name, self._kernel.int_ptr
        self._handles = ctypes.c_void_p(self._context.queue.int_ptr), ctypes.c_void_p(self._handle)
        self.parameters: int = self._kernel.num_args
        self._bound: list[object] = [None] * self.parameters
        self.largest_group: int = min(
            self._kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self._context.handle),
            link.memory.capabilities.max_work_group,
        )

    def launch(self, items: int, *arguments: Argument, group: int | None = None) -> None:
        """The kernel must ignore the work-items that fill up the last group."""
        group = group or min(_GROUP, self.largest_group)
        grid, local = ctypes.c_size_t(-(-items // group) * group), ctypes.c_size_t(group)
        self._enqueue(arguments, 1, ctypes.byref(grid), ctypes.byref(local))

    def launch_exactly(self, grid: tuple[int, int, int], *arguments: Argument) -> None:
        self._enqueue(arguments, 3, (ctypes.c_size_t * 3)(*grid), None)

    def _enqueue(self, arguments: tuple[Argument, ...], rank: int, grid: Any, group: Any) -> None:
        self._context.check_process()
        with self._context.lock:
            for position, argument in enumerate(arguments):
                value: Any = argument._allocation if type(argument) is DeviceArray else argument
                if type(value) is Allocation:
                    value = value.argument
                if value == self._bound[position]:  # most stay the same from frame to frame
                    continue
                size = len(value) if isinstance(value, bytes) else _POINTER
                if status := api.set_argument(self._handle, position, size, value):
                    api.check(status, f"setting argument {position} of the kernel {self._name!r}")
                self._bound[position] = value
            if status := api.enqueue_lone_kernel(*self._handles, rank, None, grid, group, 0, None, None):
                api.check(status, f"launching the kernel {self._name!r}")
            self._link.launches += 1
