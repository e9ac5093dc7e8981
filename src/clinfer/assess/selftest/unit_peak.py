"""The most that a matrix unit can do: its instruction alone, on operands that never leave the registers."""

from clinfer.assess.doctor.meter import Meter
from clinfer.compiler.kernels.matrix.instruction import Instruction
from clinfer.compiler.kernels.matrix.units import HALF_UNITS
from clinfer.compiler.kernels.writer import KernelWriter, Tables
from clinfer.device.discovery import Device

_SUMS = 4  # independent ones, to hide the instruction's latency

# All operands are ones, so each trip adds k to every sum.
_KERNEL = """#pragma OPENCL EXTENSION cl_khr_fp16 : enable
{preamble}
__kernel __attribute__((reqd_work_group_size({threads}, 1, 1)))
void meter(__global const float* numbers, __global float* output, int trips) {{
    {opening}
    const uint ones = numbers[1] > 0 ? 0x3C003C00 : 0;
    {declarations}
    for (int trip = 0; trip < trips; trip++) {{ {updates} }}
    output[get_global_id(0)] = ({total}).s0 / trips;
}}"""


def unit_gflops(device: Device) -> float:
    """For a child process: a builtin that the compiler doesn't have may end it."""
    record = device.capabilities
    unit, threads = HALF_UNITS[record.matrix_unit], 64
    instruction = Instruction(KernelWriter(record, Tables()), unit, threads)
    sums, operands = [f"sums{n}" for n in range(_SUMS)], (f"({instruction.a})ones", f"({instruction.b})ones")
    source = _KERNEL.format(
        preamble=instruction.preamble(),
        threads=threads,
        opening=instruction.opening(),
        declarations=" ".join(
            f"{instruction.sums} {name} = numbers[{2 + n}];" for n, name in enumerate(sums)
        ),
        updates=" ".join(instruction.multiply(name, *operands) for name in sums),
        total=" + ".join(sums),
    )
    flops = _SUMS * 2 * unit.m * unit.n * unit.k // unit.lanes
    return Meter(device).rate(source, flops_a_trip=flops, expected=_SUMS * unit.k, group=threads)
