"""The measurements themselves. They run in a child process, where a driver's crash is only a result."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyopencl as cl

from clinfer.device.binaries import build_uncached
from clinfer.device.context import open_context
from clinfer.device.discovery import Device, make_device
from clinfer.device.drivers import Driver
from clinfer.device.probe.listing import Listing
from clinfer.device.probe.survey import Survey
from clinfer.errors import ClinferError

_SAMPLE_S = 0.01  # short, so that some samples escape the machine's other work
_WATCH_S = 0.25
_SUMS = 12  # independent sums: enough to hide the latency of two pipelines, and to fit 16 registers
_FRAME_BYTES = 1920 * 1080 * 3

# Each chain halves its value and adds one, and so settles on 2.
_ARITHMETIC = """{prelude}
__kernel {attributes} void meter(__global const float* numbers, __global float* output, int trips) {{
    {vector} scale = ({scalar})numbers[0], step = ({scalar})numbers[1];
    {declarations}
    for (int trip = 0; trip < trips; trip++) {{ {updates} }}
    union {{ {vector} whole; {scalar} lanes[{width}]; }} sum;
    sum.whole = {total};
    float total = 0;
    for (int lane = 0; lane < {width}; lane++) total += (float)sum.lanes[lane];
    output[get_global_id(0)] = total / {width};
}}"""

# All operands are ones, so each trip adds 16 to each of 8 x 4 sums.
_TENSOR_CORES = """
__kernel void meter(__global const float* numbers, __global float* output, int trips) {
    uint ones = numbers[1] > 0 ? 0x3C003C00 : 0;
    float sums[8][4], total = 0;
    #pragma unroll
    for (int index = 0; index < 32; index++) sums[index / 4][index % 4] = numbers[2 + index];
    for (int trip = 0; trip < trips; trip++) {
        #pragma unroll
        for (int tile = 0; tile < 8; tile++)
            asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                         "{%0,%1,%2,%3}, {%4,%4,%4,%4}, {%4,%4}, {%0,%1,%2,%3};"
                         : "+f"(sums[tile][0]), "+f"(sums[tile][1]), "+f"(sums[tile][2]), "+f"(sums[tile][3])
                         : "r"(ones));
    }
    #pragma unroll
    for (int index = 0; index < 32; index++) total += sums[index / 4][index % 4];
    output[get_global_id(0)] = total / trips;
}"""

_COPY = """
__kernel void meter(__global const {vector}* source, __global {vector}* target) {{
    size_t first = get_global_id(0) * {run};
    for (int index = 0; index < {run}; index++) target[first + index] = source[first + index];
}}"""


def measure(library: str, listing: Listing) -> Iterator[dict[str, object]]:
    """Yields each field of Ceilings. They belong to the hardware, whatever record it was opened under."""
    candidate = Driver(library, ""), listing
    device = make_device(*candidate, *Survey().try_devices([candidate]))
    os.environ.update(POCL_KERNEL_CACHE="0", CUDA_CACHE_DISABLE="1", MESA_SHADER_CACHE_DISABLE="true")
    try:
        meter = Meter(device)
        yield meter.launches()
        yield {"fp32_gflops": meter.arithmetic("float")}
        yield {"fp16_gflops": meter.half_arithmetic()}
        yield {"tensor_gflops": meter.tensor_cores() if meter.limits.tensor_cores else None}
        yield {"memory_gbps": meter.memory()}
        yield meter.transfers()
    except (ClinferError, cl.Error) as error:
        yield {"failure": "run", "detail": str(error)}


class Meter:
    def __init__(self, device: Device) -> None:
        self.limits = device.capabilities
        self._on_cpu = self.limits.family == "cpu"
        self._context = open_context(device)
        self._queue = self._context.queue

    def launches(self) -> dict[str, object]:
        counter = self._buffer(np.zeros(1, np.int32))
        builds = []
        for step in (2, 1):  # the first build also starts the compiler
            started = time.perf_counter()
            kernel = self._kernel(
                f"__kernel void meter(__global int* count) {{ *count += {step}; }}", counter
            )
            launch = partial(cl.enqueue_nd_range_kernel, self._queue, kernel, (1,), (1,))
            launch().wait()  # PoCL compiles on the first launch
            builds.append(time.perf_counter() - started)
        round_trip = self._best_time(launch, watch=0.05)
        queued = self._best_time(launch, repeats=max(1, min(200, int(_WATCH_S / 4 / round_trip))))
        return {"build_ms": min(builds) * 1e3, "launch_us": queued * 1e6, "round_trip_us": round_trip * 1e6}

    def arithmetic(self, scalar: str) -> float:
        width = self.limits.vector_width if self._on_cpu else 2 if scalar == "half" else 1
        vector = f"{scalar}{width if width > 1 else ''}"
        chains = range(_SUMS)
        source = _ARITHMETIC.format(
            prelude="#pragma OPENCL EXTENSION cl_khr_fp16 : enable" if scalar == "half" else "",
            # One work-item to a group, or the compiler spreads work-items over the lanes instead.
            attributes=f"__attribute__((vec_type_hint({vector}), reqd_work_group_size(1, 1, 1)))"
            * self._on_cpu,
            scalar=scalar,
            vector=vector,
            width=width,
            declarations=" ".join(
                f"{vector} chain{index} = {_start(scalar, width, index)};" for index in chains
            ),
            updates=" ".join(f"chain{index} = chain{index} * scale + step;" for index in chains) * 8,
            total=" + ".join(f"chain{index}" for index in chains),
        )
        return self.rate(source, flops_a_trip=2 * 8 * _SUMS * width, expected=2 * _SUMS)

    def half_arithmetic(self) -> float | None:
        if self.limits.has_half:
            return self.arithmetic("half")
        with contextlib.suppress(ClinferError):  # NVIDIA's compiler takes it without announcing it
            return self.arithmetic("half") if self.limits.ptx else None
        return None

    def tensor_cores(self) -> float:
        return self.rate(_TENSOR_CORES, flops_a_trip=8 * 2 * 16 * 8 * 16 // 32, expected=32 * 16)

    def memory(self) -> float:
        """A copy that is far larger than any cache."""
        largest = 256 << 20 if self.limits.shares_host_memory else 1 << 30
        size = min(largest, self.limits.max_allocation, self.limits.memory_bytes // 16) >> 20 << 20
        source, target = (cl.Buffer(self._context.cl, cl.mem_flags.READ_WRITE, size) for _ in range(2))
        cl.enqueue_fill_buffer(self._queue, source, np.full(1, 7, np.float32), 0, size)
        width, run = (16, 4096) if self._on_cpu else (4, 1)
        kernel = self._kernel(_COPY.format(vector=f"float{width}", run=run), source, target)
        sizes = (size // (4 * width * run),), (self._group(kernel),)
        copy = partial(cl.enqueue_nd_range_kernel, self._queue, kernel, *sizes)
        seconds = self._best_time(copy, repeats=1 if self.limits.shares_host_memory else 8)
        self._check(target, 7, offset=size - 4)
        return 2 * size / seconds / 1e9

    def transfers(self) -> dict[str, object]:
        """Of one 1080p frame."""
        pageable = np.ones(_FRAME_BYTES, np.uint8)
        buffer = self._buffer(pageable)
        staging = cl.Buffer(self._context.cl, cl.mem_flags.ALLOC_HOST_PTR, _FRAME_BYTES)
        access = cl.map_flags.READ | cl.map_flags.WRITE
        map_buffer: Any = cl.enqueue_map_buffer  # its type stub leaves out the event
        pinned, _ = map_buffer(self._queue, staging, access, 0, (_FRAME_BYTES,), np.uint8)
        pinned[:] = 1
        routes = {
            "upload_gbps": (buffer, pageable),
            "download_gbps": (pageable, buffer),
            "pinned_upload_gbps": (buffer, pinned),
            "pinned_download_gbps": (pinned, buffer),
        }
        return {
            name: _FRAME_BYTES
            / self._best_time(partial(cl.enqueue_copy, self._queue, *route), watch=0.05)
            / 1e9
            for name, route in routes.items()
        }

    def rate(self, source: str, *, flops_a_trip: int, expected: float, group: int = 0) -> float:
        numbers = self._buffer(np.array([0.5, 1] + [0] * 32, np.float32))
        items = self.limits.compute_units * (32 if self._on_cpu else 4096)
        output = self._buffer(np.zeros(items, np.float32))
        kernel = self._kernel(source, numbers, output)
        group = group or self._group(kernel)
        launch = partial(cl.enqueue_nd_range_kernel, self._queue, kernel, (items,), (group,))
        trips = 4
        while True:
            kernel.set_arg(2, np.int32(trips))
            if trips >= 1 << 18 or self._best_time(launch, watch=0) > _SAMPLE_S / 2:
                break
            trips *= 2
        seconds = self._best_time(launch)
        self._check(output, expected, offset=4 * (items - 1))
        return items * trips * flops_a_trip / seconds / 1e9

    def _best_time(self, work: Callable[[], object], *, repeats: int = 1, watch: float = _WATCH_S) -> float:
        samples: list[float] = []
        deadline = time.perf_counter() + watch
        while len(samples) < 3 or time.perf_counter() < deadline:
            started = time.perf_counter()
            for _ in range(repeats):
                work()
            self._queue.finish()
            samples.append(time.perf_counter() - started)
        return min(samples) / repeats

    def _check(self, buffer: cl.Buffer, expected: float, *, offset: int) -> None:
        last = np.zeros(1, np.float32)
        cl.enqueue_copy(self._queue, last, buffer, src_offset=offset)
        if not abs(last[0] - expected) < 0.01 * expected:
            raise ClinferError(f"a measuring kernel gave {last[0]} where {expected} is right")

    def _kernel(self, source: str, *buffers: cl.Buffer) -> cl.Kernel:
        kernel = cl.Kernel(build_uncached(self._context, source), "meter")
        for position, buffer in enumerate(buffers):
            kernel.set_arg(position, buffer)
        return kernel

    def _group(self, kernel: cl.Kernel) -> int:
        limit = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self._context.handle)
        return 1 if self._on_cpu else min(256, 1 << (limit.bit_length() - 1))

    def _buffer(self, array: np.ndarray) -> cl.Buffer:
        return cl.Buffer(self._context.cl, cl.mem_flags.COPY_HOST_PTR, hostbuf=array)


def _start(scalar: str, width: int, first: int) -> str:
    """Values that the compiler can't know to be equal. NVIDIA's has no convert_half."""
    lanes = ", ".join(f"({scalar})numbers[{2 + first + lane}]" for lane in range(width))
    return f"({scalar}{width})({lanes})" if width > 1 else lanes
