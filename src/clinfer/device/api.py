"""A run's few OpenCL calls, made directly. Through pyopencl each creates an event, at twice the cost."""

import ctypes
from ctypes import c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any, cast

import pyopencl

from clinfer.errors import ClinferError

SHORT_OF_MEMORY = (-4, -6, -61)  # allocation failure, host memory, buffer size
_OUT_OF_MEMORY = (*SHORT_OF_MEMORY, -5)  # "resources", which from a wait means that a kernel crashed
_EXECUTION_STATUS = 0x11D3
_ON_HOST = 1  # CL_MEM_LOCATION_HOST_NV


class OutOfMemory(ClinferError):
    pass


class DeviceLost(ClinferError):
    def __str__(self) -> str:
        return (
            "The device was lost during a run, as when a driver resets its GPU, and what was on it is gone. "
            "Open a new session. If that fails too, restart the program; `clinfer doctor` checks the driver."
        )


def _function(name: str, *arguments: Any, loader: type[ctypes.CDLL] = ctypes.CDLL) -> Any:
    """The function that pyopencl itself calls: a preloaded one (Oclgrind's), or else its loader's."""
    found = getattr(loader(None), name, None) or getattr(loader(pyopencl._cl.__file__), name)
    found.restype, found.argtypes = c_int, arguments or None
    return found


def _brief(name: str, *arguments: Any) -> Any:
    """It keeps Python's lock, since handing that to a waiting thread and back takes longer than the call."""
    return _function(name, *arguments, loader=ctypes.PyDLL)


_TRANSFER = (c_void_p, c_void_p, c_uint, c_size_t, c_size_t, c_void_p, c_uint, c_void_p, c_void_p)
write_buffer = _function("clEnqueueWriteBuffer", *_TRANSFER)
read_buffer = _function("clEnqueueReadBuffer", *_TRANSFER)
copy_buffer = _function("clEnqueueCopyBuffer", *[c_void_p] * 3, *[c_size_t] * 3, c_uint, c_void_p, c_void_p)
set_argument = _brief("clSetKernelArg", c_void_p, c_uint, c_size_t, c_void_p)
flush = _brief("clFlush", c_void_p)
finish = _function("clFinish", c_void_p)
enqueue_kernel = _function("clEnqueueNDRangeKernel")  # takes ctypes objects, which are made once
enqueue_lone_kernel = _brief("clEnqueueNDRangeKernel")  # a model's many may fill the queue, and block
_event_info = _brief("clGetEventInfo", c_void_p, c_uint, c_size_t, c_void_p, c_void_p)
_release_event = _brief("clReleaseEvent", c_void_p)
_create_kernels = _function("clCreateKernelsInProgram", c_void_p, c_uint, c_void_p, c_void_p)
_release_kernel = _brief("clReleaseKernel", c_void_p)
_create_kernel = _brief("clCreateKernel", c_void_p, ctypes.c_char_p, c_void_p)
_create_kernel.restype = c_void_p
_kernel_info = _brief("clGetKernelWorkGroupInfo", c_void_p, c_void_p, c_uint, c_size_t, c_void_p, c_void_p)


class BareKernel:
    """pyopencl's own writes Python for its calls as it is made, and keeps that in a database."""

    int_ptr = 0

    def __init__(self, program: pyopencl.Program, name: str) -> None:
        status = c_int()
        self.int_ptr = _create_kernel(program.int_ptr, name.encode(), ctypes.byref(status)) or 0
        check(status.value, f"making the kernel {name!r}")

    def largest_group(self, device: pyopencl.Device) -> int:
        size, question = c_size_t(), pyopencl.kernel_work_group_info.WORK_GROUP_SIZE
        status = _kernel_info(
            self.int_ptr, device.int_ptr, question, ctypes.sizeof(size), ctypes.byref(size), None
        )
        check(status, "asking about a kernel")
        return size.value

    def __del__(self, release: Any = _release_kernel) -> None:
        if self.int_ptr:
            release(self.int_ptr)


def address_setter() -> Any:
    """Binds an address in place of a buffer. A loader for OpenCL 1.2 has no such function."""
    return _brief("clSetKernelArgSVMPointer", c_void_p, c_uint, c_void_p)


def set_buffer(kernel: int, position: int, argument: object) -> None:
    check(set_argument(kernel, position, ctypes.sizeof(c_void_p), argument), "binding a buffer")


def finish_building(program: pyopencl.Program) -> None:
    """Mali compiles, and Intel's CPU runtime links, at the first kernel. pyopencl would hold the GIL."""
    kernels, count = (c_void_p * program.num_kernels)(), c_uint()
    if not _create_kernels(program.int_ptr, len(kernels), kernels, ctypes.byref(count)):
        for kernel in kernels[: count.value]:
            _release_kernel(kernel)


def host_buffer(context: pyopencl.Context, nbytes: int) -> pyopencl.Buffer | None:
    """One that lies in the host's memory and that kernels use there, by cl_nv_create_buffer."""
    find = _function("clGetExtensionFunctionAddressForPlatform", c_void_p, ctypes.c_char_p)
    find.restype = c_void_p
    address = find(context.devices[0].platform.int_ptr, b"clCreateBufferNV")
    create = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_uint64, c_uint64, c_size_t, c_void_p, c_void_p)
    handle = address and create(address)(
        context.int_ptr, pyopencl.mem_flags.READ_WRITE, _ON_HOST, nbytes, None, None
    )
    return cast(pyopencl.Buffer, pyopencl.Buffer.from_int_ptr(handle, retain=False)) if handle else None


def final_status(event: c_void_p) -> int:
    """0 if the command completed. This releases the event."""
    status = c_int()
    failed = _event_info(event, _EXECUTION_STATUS, 4, ctypes.byref(status), None)
    _release_event(event)
    return int(failed or min(status.value, 0))


def check(status: int, doing: str) -> None:
    if status in _OUT_OF_MEMORY:
        raise OutOfMemory(
            f"The device ran out of memory or resources while {doing} (OpenCL status {status}). "
            "Use smaller inputs, or precision='fp16'."
        )
    if status:
        name = pyopencl.status_code.to_string(status, "status %d")  # type: ignore[operator]
        raise ClinferError(
            f"The OpenCL driver failed while {doing}: {name}. `clinfer doctor` checks the driver."
        )
