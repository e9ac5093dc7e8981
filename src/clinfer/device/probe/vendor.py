"""Call one vendor's library directly, through the dispatch table that starts each of its objects.

A loader would load every driver at once, and pyopencl takes longer to import than a probe takes to run.
"""

import ctypes
import re
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

# Positions in cl_icd_dispatch, which cl_khr_icd fixes for good.
_SLOTS = {
    "clGetPlatformInfo": 1,
    "clGetDeviceIDs": 2,
    "clGetDeviceInfo": 3,
    "clCreateContext": 4,
    "clCreateCommandQueue": 9,
    "clCreateBuffer": 14,
    "clCreateProgramWithSource": 26,
    "clCreateProgramWithBinary": 27,
    "clReleaseProgram": 29,
    "clBuildProgram": 30,
    "clGetProgramInfo": 32,
    "clGetProgramBuildInfo": 33,
    "clCreateKernel": 34,
    "clCreateKernelsInProgram": 35,
    "clReleaseKernel": 37,
    "clSetKernelArg": 38,
    "clEnqueueReadBuffer": 48,
    "clEnqueueNDRangeKernel": 59,
}
_ALL_DEVICES = 0xFFFFFFFF
_READ_WRITE_COPIED = 0x21
_BINARY_SIZES, _BINARIES, _BUILD_LOG = 0x1165, 0x1166, 0x1183
_MAX_OBJECTS = 64
_ICD2_TAG = int.from_bytes(b"OPENCL31" if ctypes.sizeof(c_void_p) == 8 else b"CL31", "big")


class DriverError(Exception):
    """The driver refused a call."""


def build_options(language: str) -> str:
    """From OpenCL C 2.0 on, a compiler would allow for a ragged last work-group, which no launch has."""
    uniform = "" if language == "CL1.2" else " -cl-uniform-work-group-size"
    return f"-cl-std={language}{uniform} -w"


def for_exact_architecture(ptx: bytes) -> bytes:
    """Uncomment the instructions that NVIDIA's OpenCL compiler refuses, and name the target that has them."""
    for directive in re.findall(rb"//HEAD (.*)", ptx):
        ptx = re.sub(rb"\.entry[^{]*", rb"\g<0>" + directive + b"\n", ptx)
    return re.sub(rb"(\.target\s+sm_\d+)\w*", rb"\1a", ptx.replace(b"//LATE ", b""), count=1)


def is_ptx(binary: bytes) -> bool:
    return binary.startswith(b"//") and b"\n.target" in binary[:2048]


def load_platforms(library: str) -> list[int]:
    """Load a driver (or a loader) and return its platforms. Raises OSError if it won't load."""
    loaded = ctypes.CDLL(library)
    listing = _function(loaded, "clIcdGetPlatformIDsKHR") or getattr(loaded, "clGetPlatformIDs", None)
    if listing is None:
        raise OSError(f"{library} is not an OpenCL driver: it has no clIcdGetPlatformIDsKHR")
    count = c_uint32()
    if listing(c_uint32(0), None, byref(count)) or not count.value:
        return []
    platforms = (c_void_p * count.value)()
    return [] if listing(count, platforms, None) else [platform for platform in platforms if platform]


def _function(library: ctypes.CDLL, name: str) -> Any:
    if lookup := getattr(library, "clGetExtensionFunctionAddress", None):
        lookup.restype = c_void_p
        if address := lookup(name.encode()):
            return ctypes.CFUNCTYPE(c_int32)(address)
    return getattr(library, name, None)


class Platform:
    def __init__(self, address: int) -> None:
        self.handle = c_void_p(address)
        self._table = ctypes.cast(address, ctypes.POINTER(ctypes.POINTER(c_void_p)))[0]

    def join_loader(self, library: str) -> None:
        """Under cl_khr_icd 2.0 a loader calls through a second table. Fill it in if no loader has."""
        tables = ctypes.cast(self.handle, ctypes.POINTER(c_void_p))
        if self._table[0] == _ICD2_TAG and not tables[1]:
            _function(ctypes.CDLL(library), "clIcdSetPlatformDispatchDataKHR")(self.handle, self._table)

    def call(self, name: str, *arguments: Any) -> None:
        if status := ctypes.CFUNCTYPE(c_int32)(self._table[_SLOTS[name]])(*arguments):
            raise DriverError(f"{name} failed with error {status}")

    def create(self, name: str, *arguments: Any) -> c_void_p:
        status = c_int32()
        created = ctypes.CFUNCTYPE(c_void_p)(self._table[_SLOTS[name]])(*arguments, byref(status))
        if status.value or not created:
            raise DriverError(f"{name} failed with error {status.value}")
        return c_void_p(created)

    def query(self, name: str, *subject: Any) -> bytes:
        """The answer of a clGet...Info function; empty if the driver doesn't know the question."""
        size = c_size_t()
        try:
            self.call(name, *subject, c_size_t(0), None, byref(size))
            answer = ctypes.create_string_buffer(size.value)
            self.call(name, *subject, size, answer, None)
        except DriverError:
            return b""
        return answer.raw

    def devices(self) -> list[c_void_p]:
        count, found = c_uint32(), (c_void_p * _MAX_OBJECTS)()
        try:
            self.call("clGetDeviceIDs", self.handle, c_uint64(_ALL_DEVICES), len(found), found, byref(count))
        except DriverError:
            return []
        return [c_void_p(device) for device in found[: count.value]]


class Workbench:
    """A context that builds and runs small kernels. The end of the process releases it."""

    def __init__(self, platform: Platform, device: c_void_p) -> None:
        self._platform, self._device, self.options = platform, device, build_options("CL1.2")
        self.context = platform.create("clCreateContext", None, 1, byref(device), None, None)
        self._queue = platform.create("clCreateCommandQueue", self.context, device, c_uint64(0))

    def build(self, source: str, *, exact_architecture: bool = False) -> c_void_p:
        """The source's kernel, which must be named `probe`."""
        return self.build_all(source, ["probe"], exact_architecture)[0]

    def build_all(self, source: str, names: Sequence[str], exact_architecture: bool) -> list[c_void_p]:
        if exact_architecture:
            return self._kernels(self.from_binary(for_exact_architecture(self.binary_of(source))), names)
        return self._kernels(self._from_source(source), names)

    def from_binary(self, binary: bytes) -> c_void_p:
        contents = byref(c_size_t(len(binary))), byref(c_char_p(binary))
        program = self._platform.create(
            "clCreateProgramWithBinary", self.context, 1, byref(self._device), *contents, None
        )
        self._compile(program)
        return program

    def finish_building(self, program: c_void_p) -> None:
        """Intel's CPU runtime links a program at its first kernel."""
        call, count = self._platform.call, c_uint32()
        call("clCreateKernelsInProgram", program, 0, None, byref(count))
        call("clCreateKernelsInProgram", program, count, kernels := (c_void_p * count.value)(), None)
        for kernel in kernels:
            call("clReleaseKernel", c_void_p(kernel))

    def release(self, program: c_void_p) -> None:
        self._platform.call("clReleaseProgram", program)

    def binary_of(self, source: str) -> bytes:
        program = self._from_source(source)
        size, word = c_size_t(), c_size_t(ctypes.sizeof(c_void_p))
        self._platform.call("clGetProgramInfo", program, _BINARY_SIZES, word, byref(size), None)
        binary = ctypes.create_string_buffer(size.value)
        destination = c_void_p(ctypes.addressof(binary))
        self._platform.call("clGetProgramInfo", program, _BINARIES, word, byref(destination), None)
        self.release(program)
        return binary.raw

    def run(self, kernel: c_void_p, buffers: Sequence[bytes], items: int, group: int | None) -> bytes:
        """Launch with one buffer for each argument, release the kernel, and return what the last holds."""
        call, create = self._platform.call, self._platform.create
        for position, data in enumerate(buffers):
            size = c_size_t(len(data))
            buffer = create("clCreateBuffer", self.context, c_uint64(_READ_WRITE_COPIED), size, data)
            call("clSetKernelArg", kernel, position, c_size_t(ctypes.sizeof(buffer)), byref(buffer))
        sizes = byref(c_size_t(items)), byref(c_size_t(group)) if group else None
        call("clEnqueueNDRangeKernel", self._queue, kernel, 1, None, *sizes, 0, None, None)
        result = ctypes.create_string_buffer(size.value)
        call("clEnqueueReadBuffer", self._queue, buffer, 1, c_size_t(0), size, result, 0, None, None)
        call("clReleaseKernel", kernel)
        return result.raw

    def _kernels(self, program: c_void_p, names: Sequence[str]) -> list[c_void_p]:
        """The program ends with them: it holds megabytes, and the process may go on as a compiler."""
        kernels = [self._platform.create("clCreateKernel", program, name.encode()) for name in names]
        self.release(program)
        return kernels

    def _compile(self, program: c_void_p) -> None:
        options = self.options.encode()
        try:
            self._platform.call("clBuildProgram", program, 1, byref(self._device), options, None, None)
        except DriverError as error:
            log = self._platform.query("clGetProgramBuildInfo", program, self._device, _BUILD_LOG)
            raise DriverError(f"{error}: {as_text(log) or 'no build log'}") from None

    def _from_source(self, source: str) -> c_void_p:
        text = byref(c_char_p(source.encode()))
        program = self._platform.create("clCreateProgramWithSource", self.context, 1, text, None)
        self._compile(program)
        return program


def as_text(answer: bytes) -> str:
    return answer.partition(b"\0")[0].decode(errors="replace").strip()
