"""Real broken drivers, and fresh processes to meet them in."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

from clinfer.device.probe.listing import Listing

ROOT = Path(__file__).parents[2]


def compile_driver(path, fault="WRONG_ANSWER", *flags):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    source = Path(__file__).with_name("fake_driver.c")
    subprocess.run(["gcc", "-shared", "-fPIC", f"-DFAULT={fault}", source, "-o", path, *flags], check=True)
    return str(path)


def forwarding_library(path, device):
    return compile_driver(path, "WRONG_ANSWER", f'-DFORWARD_TO="{device.library}"', "-ldl")


def environment(**variables):
    search = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    inherited = {name: value for name, value in os.environ.items() if name != "CLINFER_DEVICE"}
    return inherited | {"PYTHONPATH": search} | {name: str(value) for name, value in variables.items()}


def start_python(code, *, under=(), **variables):
    command = [*under, sys.executable, "-c", textwrap.dedent(code)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=environment(**variables), text=True, **pipes)


def output_of(process):
    try:
        printed, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return printed.strip()


def run_python(code, **options):
    return output_of(start_python(code, **options))


def adding(number):
    from clinfer.device.sources import Source

    return Source(f"__kernel void add(__global int* values) {{ values[get_global_id(0)] += {number}; }}")


def result_of(context, program):
    """What the program's kernel makes of a 1."""
    import pyopencl as cl

    values = np.ones(1, np.int32)
    buffer = cl.Buffer(context.cl, cl.mem_flags.COPY_HOST_PTR, hostbuf=values)
    (kernel,) = [program.kernel("test")] if program.suffix else program.handle.all_kernels()
    kernel.set_arg(0, buffer)
    cl.enqueue_nd_range_kernel(context.queue, kernel, (1,), (1,))
    cl.enqueue_copy(context.queue, values, buffer)
    return int(values[0])


def add_on(spec, number=41):
    """Choose a device, and build and run a kernel there."""
    from clinfer.device.context import open_context
    from clinfer.device.discovery import select_device
    from clinfer.device.programs import build_programs

    context = open_context(select_device(spec))
    (program,), _ = build_programs(context, [adding(number)])
    return result_of(context, program)


def listing(name, platform="Vendor", **changes):
    """What a driver might say of a GPU."""
    names = {"name": name, "platform": platform, "vendor": "", "driver": "1.0", "kind": "gpu", "uuid": ""}
    about = {"platform_version": "OpenCL 3.0", "profile": "FULL_PROFILE", "extensions": ""}
    place = {"platform_index": 0, "device_index": 0, "compute_capability": 0, "native_float_width": 1}
    sizes = {"memory_bytes": 8 << 30, "max_allocation": 2 << 30, "local_memory": 32 << 10}
    units = {"compute_units": 16, "clock_mhz": 1000, "max_work_group": 256}
    memory = {"dedicated_local_memory": True, "shares_host_memory": False}
    return Listing(**(names | about | place | sizes | units | memory | changes))
