from dataclasses import replace

import pytest

REGISTERS = {"avx512": (16, 32), "avx2": (8, 16), "neon": (4, 32)}


@pytest.fixture(params=REGISTERS)
def shaped_device(request, cpu_device):
    """With the registers of each instruction set, whatever this machine has."""
    width, registers = REGISTERS[request.param]
    record = replace(cpu_device.capabilities, vector_width=width, vector_registers=registers)
    return replace(cpu_device, capabilities=record)
