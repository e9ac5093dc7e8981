"""A GPU's units, registers and instructions, which OpenCL has no common way to ask for."""

import re
from typing import Any

from clinfer.device.probe.listing import Listing

Fields = dict[str, Any]  # of Capabilities

_SDOT = {"half_dot": True, "byte_dot": "amd-sdot4"}
_SUDOT = {"half_dot": True, "byte_dot": "amd-sudot4"}
# Whole names only: another target's builtin can end the process that builds it.
_AMD_BUILTINS: dict[str, Fields] = {
    "gfx(906|101[12]|103[0-6])": _SDOT,
    "gfx90[8a]": _SDOT | {"matrix_unit": "amd-cdna"},
    "gfx(94[0-2]|950)": _SDOT | {"matrix_unit": "amd-cdna3"},
    "gfx11[05][0-3]": _SUDOT | {"matrix_unit": "amd-rdna3"},
    "gfx120[01]": _SUDOT | {"matrix_unit": "amd-rdna4"},
}
_RDNA = r"gfx1\d{3}|navi\d|vangogh|rembrandt|raphael|phoenix"  # Mesa names most chips, not their targets
_INTEL_DP4A, _INTEL_DPAS = 1, 2
_BYTE_DOTS = {
    "cl_arm_integer_dot_product_accumulate_int8": "arm",
    "cl_khr_integer_dot_product": "khr",
    "cl_qcom_dot_product8": "qcom",
}


def offered_by(gpu: Listing) -> Fields:
    """An instruction here is only on offer: nothing has yet shown that it works, or that it is fast."""
    byte_dot = next((name for extension, name in _BYTE_DOTS.items() if gpu.has(extension)), "")
    common = {"compute_units": gpu.compute_units, "registers": 64, "byte_dot": byte_dot}
    if gpu.vendor.startswith(("Advanced Micro Devices", "AMD")):
        return common | _amd(gpu)
    if gpu.vendor.startswith("Intel"):
        return common | _intel(gpu)
    if gpu.compute_capability or gpu.vendor.startswith("NVIDIA"):
        dp4a = {"byte_dot": "nvidia-dp4a"} if gpu.compute_capability >= 61 else {}
        return common | {"registers": 0} | dp4a
    if re.search(r"Adreno|^FD\d{3}", gpu.name):
        return common | {"image_texels": gpu.image_texels}
    return common


def _amd(gpu: Listing) -> Fields:
    target = re.split("[:+-]", gpu.name)[0]
    has_builtins = "LC)" in gpu.driver  # clang makes the machine code itself, with no SPIR-V between
    rows = (row for targets, row in _AMD_BUILTINS.items() if has_builtins and re.fullmatch(targets, target))
    builtins = next(rows, {})
    if not re.search(_RDNA, gpu.name, re.IGNORECASE):
        return builtins | {"registers": 128}
    if gpu.wave_width == 64:  # a wave takes two registers for one, and our WMMA is for 32 lanes
        return builtins | {"registers": 80, "matrix_unit": ""}
    # A work-group runs on a pair of compute units. AMD's driver counts pairs, and Mesa's doesn't.
    units = gpu.compute_units if gpu.wave_width else -(-gpu.compute_units // 2)
    return builtins | {"registers": 160, "compute_units": units}


def _intel(gpu: Listing) -> Fields:
    # From Xe2 on, a register is twice as wide, and there are no subgroups of 8.
    is_wide = gpu.smallest_subgroup == 16 or re.search(r"\((LNL|BMG|PTL)", gpu.name)
    offered: Fields = {"registers": 128 if is_wide else 64}
    if not gpu.platform.startswith("Intel"):  # Mesa counts sub-slices
        return offered
    has_dp4a = gpu.intel_features & _INTEL_DP4A  # from Xe on
    # The driver's own count of execution units in a sub-slice is for half of one on some chips.
    offered["compute_units"] = -(-gpu.compute_units // (16 if has_dp4a and not is_wide else 8))
    offered["subgroup_blocks"] = bool(gpu.smallest_subgroup) and gpu.has("cl_intel_subgroups_short")
    offered["byte_dot"] = "intel-dp4a" if has_dp4a else ""
    has_dpas = gpu.intel_features & _INTEL_DPAS and gpu.has("cl_intel_subgroup_matrix_multiply_accumulate")
    if has_dpas and gpu.smallest_subgroup in (8, 16):
        offered["matrix_unit"] = f"intel-{gpu.smallest_subgroup}"
    return offered
