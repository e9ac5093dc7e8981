"""What a thread is doing, found by holding the GIL for a moment and watching the thread.

A thread that was interpreting, or inside a very short library call, soon stops to wait for the GIL. One that
keeps using the CPU is inside a long native call. One asleep anywhere else is waiting for something.
"""

import ctypes
import os
import struct
import time

PYTHON = "python"  # wants the GIL
HELD = "held"  # has just left a long native call that kept the GIL
NATIVE = "native"  # runs without the GIL
LOCK = "lock"  # asleep on a futex
BLOCKED = "blocked"  # asleep in another system call
ASLEEP = "asleep"  # asleep, on a kernel that doesn't say where
AWAIT = "await"  # a suspended asyncio task

# By the name of each one's Python package.
CUDA_LIBRARIES = {
    "cuda": b"/libcuda.so",
    "cudnn": b"/libcudnn",
    "nccl": b"/libnccl",
    "tensorrt": b"/libnvinfer",
}

LONG_CALL_SECONDS = 30e-6  # going to sleep on the GIL costs a thread up to half of this
LONG_CALL_BESIDE_GPU_SECONDS = 200e-6  # a launch can take this long, and is not a wait
_PATIENCE_SECONDS = 0.01  # on a crowded machine a runnable thread may not get a core
_LONGEST_FOLLOW_SECONDS = 0.02
_FUTEX_WAITS = {0x80, 0x89, 0x109, 0x189}  # WAIT and WAIT_BITSET with the flags that glibc gives them
_RUNTIME_BYTES = 512 * 1024  # the GIL lies within CPython's _PyRuntime, which is smaller than this
_RUNNING = "running"
_PR_SET_TIMERSLACK = 29
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}
_SLICE_NANOSECONDS = 100_000


class Probe:
    def __init__(self) -> None:
        self._libc = ctypes.PyDLL(None)  # calls through a PyDLL keep the GIL
        self.long_call_seconds = LONG_CALL_SECONDS
        self._buffer = ctypes.create_string_buffer(256)
        self._runtime = ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, "_PyRuntime"))

    def states(self, threads: list[int]) -> dict[int, str]:
        """The state of each thread, named by its kernel id. The caller holds the GIL throughout."""
        states = {thread: self._glance(thread) for thread in threads}
        watched = {thread: cpu_seconds(thread) for thread in threads if states[thread] == _RUNNING}
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while watched and time.monotonic() < deadline:
            self._libc.usleep(30)
            for thread, began in list(watched.items()):
                used = cpu_seconds(thread) - began
                states[thread] = self._glance(thread)
                if states[thread] == _RUNNING and used > self.long_call_seconds:
                    states[thread] = NATIVE
                if states[thread] != _RUNNING:
                    del watched[thread]
        return states | dict.fromkeys(watched, PYTHON)

    def rest_of_call(self, thread: int) -> float:
        """Seconds until a thread in a native call comes back for the GIL, up to a limit."""
        began = time.monotonic()
        while (passed := time.monotonic() - began) < _LONGEST_FOLLOW_SECONDS:
            if self._glance(thread) in (PYTHON, ASLEEP):
                break
            self._libc.usleep(30 + int(passed * 1e5))
        return passed

    def _glance(self, thread: int) -> str:
        fields = self._read(b"/proc/self/task/%d/syscall" % thread).split()
        if not fields:
            status = self._read(b"/proc/self/task/%d/stat" % thread).rpartition(b") ")[2]
            return _RUNNING if status.startswith(b"R") else ASLEEP
        if len(fields) < 4:  # "running", or stopped outside a system call by a page fault or a tracer
            return _RUNNING
        if int(fields[2], 16) & 0xFFFFFFFF not in _FUTEX_WAITS or int(fields[1], 16) < 1 << 16:
            return BLOCKED
        return PYTHON if 0 <= int(fields[1], 16) - self._runtime < _RUNTIME_BYTES else LOCK

    def _read(self, path: bytes) -> bytes:
        descriptor = self._libc.open(path, os.O_RDONLY | os.O_CLOEXEC)
        if descriptor < 0:
            return b""
        length = self._libc.read(descriptor, self._buffer, ctypes.c_size_t(len(self._buffer)))
        self._libc.close(descriptor)
        return self._buffer.raw[: max(length, 0)]


def wake_on_time() -> None:
    """For the calling thread alone. Neither request needs a right, and older kernels ignore the second."""
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_TIMERSLACK, *map(ctypes.c_ulong, (1000, 0, 0, 0)))  # or timers may run 50 µs late
    number, policy = _SCHED_SETATTR.get(os.uname().machine), os.sched_getscheduler(0)
    if number and policy == os.SCHED_OTHER:
        # A thread with a short slice needn't wait for another to use up its own, on a busy core.
        wishes = struct.pack("IIQiIQQQ", 48, policy, 0, os.nice(0), 0, _SLICE_NANOSECONDS, 0, 0)
        libc.syscall(ctypes.c_long(number), ctypes.c_long(0), wishes, ctypes.c_long(0))


def kernel_thread_id(python_thread_id: int) -> int:
    """Linux spells a thread's CPU clock with its id, which Python keeps only for threads that it started."""
    return ~(time.pthread_getcpuclockid(python_thread_id) >> 3)


def age_seconds() -> float:
    """Of this process; 0 if the kernel doesn't say."""
    try:
        with open("/proc/self/stat", "rb") as status:
            born = int(status.read().rpartition(b") ")[2].split()[19]) / os.sysconf("SC_CLK_TCK")
    except (OSError, LookupError, ValueError):
        return 0.0
    return max(0.0, time.clock_gettime(time.CLOCK_BOOTTIME) - born)


def cpu_seconds(thread: int) -> float:
    try:
        return time.clock_gettime(~thread << 3 | 6)
    except OSError:
        return 0.0


def has_gpu_open() -> bool:
    try:
        descriptors = os.listdir("/proc/self/fd")[:64]
        files = [os.readlink(path) for name in descriptors if os.path.islink(path := f"/proc/self/fd/{name}")]
    except OSError:
        return False
    return any(file.startswith(("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/mali")) for file in files)


def cuda_libraries(process: int) -> set[str]:
    """Those that are loaded. Without the driver none can be in use, though PyTorch's import loads some."""
    try:
        with open(f"/proc/{process}/maps", "rb") as file:
            mapped = file.read()
    except OSError:
        return set()
    found = {name for name, library in CUDA_LIBRARIES.items() if library in mapped}
    return found if "cuda" in found else set()
