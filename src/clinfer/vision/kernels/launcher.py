"""Builds this package's kernels, and launches them on a model's queue."""

import ctypes
import struct
from collections.abc import Mapping
from importlib import resources
from typing import Any

import numpy as np
import pyopencl as cl

from clinfer.device import api
from clinfer.device.memory import Allocation
from clinfer.device.programs import Source, build_programs
from clinfer.device.transfer import Link
from clinfer.engine.session import InferenceSession
from clinfer.errors import ClinferError

_POINTER = ctypes.sizeof(ctypes.c_void_p)
_GROUP = 128
C_TYPES = {
    "float32": "float",
    "float16": "half",
    "uint8": "uchar",
    "int8": "char",
    "uint16": "ushort",
    "int16": "short",
}


def ints(*values: int) -> bytes:
    return struct.pack(f"{len(values)}i", *values)


def floats(*values: float) -> bytes:
    return struct.pack(f"{len(values)}f", *values)


def link_of(session: Any) -> Link:
    if not isinstance(session, InferenceSession):
        raise ClinferError(f"Give a clinfer.InferenceSession, not a {type(session).__name__}.")
    return session._link


def upload_table(link: Link, table: np.ndarray) -> Allocation:
    link.bytes_to_device += table.nbytes
    return link.memory.allocate(table.nbytes, "A table for frames", np.ascontiguousarray(table))


def typed(name: str, dtype: np.dtype) -> dict[str, object]:
    """Definitions that give a kernel an element type, and let it ask which."""
    return {name: C_TYPES[dtype.name], f"{name}_IS_{C_TYPES[dtype.name]}": 1}


def kernel_source(*files: str, definitions: Mapping[str, object] | None = None) -> str:
    lines = [f"#define {name} {value}" for name, value in (definitions or {}).items()]
    texts = [resources.files(__package__).joinpath(file).read_text("utf-8") for file in files]
    # In C99 a plain inline function has no definition to link to, should the compiler not inline it.
    return "\n".join([*lines, *texts]).replace("\ninline ", "\nstatic inline ")


class Kernel:
    """Arguments are device allocations, or the bytes of a value. The session's stats count its work."""

    def __init__(self, session: InferenceSession, source: str, name: str) -> None:
        self._engine, self._context = session._engine, session._link.context
        (self._program,), built = build_programs(self._context, [Source(source)])
        self._engine.loader.kernels_built += built
        try:
            self._kernel = cl.Kernel(self._program, name)
        except cl.Error:
            raise ClinferError(f"The OpenCL source has no kernel named {name!r}.") from None
        self._name, self._handle = name, self._kernel.int_ptr
        self._handles = ctypes.c_void_p(self._context.queue.int_ptr), ctypes.c_void_p(self._handle)
        self.parameters: int = self._kernel.num_args
        self._bound: list[object] = [None] * self.parameters
        self.largest_group: int = min(
            self._kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self._context.handle),
            session._link.memory.capabilities.max_work_group,
        )

    def launch(self, items: int, *arguments: Allocation | bytes, group: int | None = None) -> None:
        """The kernel must ignore the work-items that fill up the last group."""
        group = group or min(_GROUP, self.largest_group)
        grid, local = ctypes.c_size_t(-(-items // group) * group), ctypes.c_size_t(group)
        self._enqueue(arguments, 1, ctypes.byref(grid), ctypes.byref(local))

    def launch_exactly(self, grid: tuple[int, int, int], *arguments: Allocation | bytes) -> None:
        self._enqueue(arguments, 3, (ctypes.c_size_t * 3)(*grid), None)

    def _enqueue(self, arguments: tuple[Allocation | bytes, ...], rank: int, grid: Any, group: Any) -> None:
        self._context.check_process()
        with self._context.lock:
            for position, argument in enumerate(arguments):
                # Most stay the same from frame to frame.
                value = argument if isinstance(argument, bytes) else argument.argument
                if value == self._bound[position]:
                    continue
                size = len(value) if isinstance(value, bytes) else _POINTER
                if status := api.set_argument(self._handle, position, size, value):
                    api.check(status, f"setting argument {position} of the kernel {self._name!r}")
                self._bound[position] = value
            if status := api.enqueue_lone_kernel(*self._handles, rank, None, grid, group, 0, None, None):
                api.check(status, f"launching the kernel {self._name!r}")
            self._engine.launches += 1
