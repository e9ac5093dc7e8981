"""Capability records of other hardware, to compile for and under which any device can be opened."""

from dataclasses import fields, replace
from typing import Any

from clinfer.device.capabilities import Capabilities

_KB, _MB, _GB = 1 << 10, 1 << 20, 1 << 30


def _gpu(
    units: int, memory: int, largest: int, local_memory: int, work_group: int, **rest: Any
) -> Capabilities:
    return Capabilities("gpu", units, memory, largest, local_memory, work_group, **rest)


_HALVES: dict[str, Any] = {"has_half": True, "half_sums": True}
# quirks.py has the reason for each `launch_flops`.
_BOARD = _HALVES | {"shares_host_memory": True, "registers": 64, "launch_flops": 1 << 29}
_AMD = _HALVES | {"has_double": True, "has_subgroups": True, "language": "CL2.0", "slow_stride": 1024}
# Two waves share a SIMD's 256 registers on GCN, and six share 1,024 on RDNA.
_GCN, _RDNA = _AMD | {"registers": 128}, _AMD | {"registers": 160, "half_dot": True}
# A thread's 4 KiB of registers serve 16 work-items.
_INTEL = _HALVES | {
    "has_subgroups": True,
    "subgroup_size": 16,
    "subgroup_blocks": True,
    "registers": 64,
    "flush_every": 64,
}
_INTEGRATED: dict[str, Any] = {"shares_host_memory": True, "wraps_host_pointers": True}
_INTEL_INTEGRATED = _INTEL | _INTEGRATED | {"launch_flops": 1 << 33}

RECORDS: dict[str, Capabilities] = {
    "generic-gpu": _gpu(32, 8 * _GB, 2 * _GB, 48 * _KB, 1024, has_double=True, **_HALVES),
    "amd-vega": _gpu(8, 4 * _GB, 3 * _GB, 64 * _KB, 256, **_GCN, **_INTEGRATED, launch_flops=1 << 34),
    "amd-rdna": _gpu(20, 8 * _GB, 6 * _GB, 64 * _KB, 256, **_RDNA, byte_dot="amd-sdot4"),
    "amd-rdna3": _gpu(
        48, 24 * _GB, 20 * _GB, 64 * _KB, 256, **_RDNA, byte_dot="amd-sudot4", matrix_unit="amd-rdna3"
    ),
    "amd-rdna4": _gpu(
        32, 16 * _GB, 13 * _GB, 64 * _KB, 256, **_RDNA, byte_dot="amd-sudot4", matrix_unit="amd-rdna4"
    ),
    "amd-cdna3": _gpu(
        304,
        192 * _GB,
        160 * _GB,
        64 * _KB,
        256,
        **_GCN,
        half_dot=True,
        byte_dot="amd-sdot4",
        matrix_unit="amd-cdna3",
    ),
    "intel-gen9": _gpu(3, 6 * _GB, 2 * _GB, 64 * _KB, 256, **_INTEL_INTEGRATED, has_double=True),
    "intel-xe": _gpu(6, 12 * _GB, 4 * _GB, 64 * _KB, 512, **_INTEL_INTEGRATED, byte_dot="intel-dp4a"),
    "intel-arc": _gpu(
        32, 16 * _GB, 4 * _GB, 64 * _KB, 1024, **_INTEL, byte_dot="intel-dp4a", matrix_unit="intel-8"
    ),
    "intel-xe2": _gpu(
        20,
        12 * _GB,
        4 * _GB,
        128 * _KB,
        1024,
        **_INTEL | {"registers": 128},
        has_double=True,
        byte_dot="intel-dp4a",
        matrix_unit="intel-16",
    ),
    # Mali says 1,024 work-items, but 64 are all that a kernel with many registers gets.
    "mali-g610": _gpu(
        4,
        4 * _GB,
        1 * _GB,
        32 * _KB,
        64,
        **_BOARD,
        has_subgroups=True,
        language="CL2.0",
        fast_local_memory=False,
        flush_every=24,
        byte_dot="arm",
    ),
    "adreno-6xx": _gpu(
        2,
        3 * _GB,
        896 * _MB,
        32 * _KB,
        256,
        **_BOARD,
        has_subgroups=True,
        language="CL2.0",
        flush_every=16,
        byte_dot="qcom",
        image_texels=1 << 27,
    ),
    "powervr": _gpu(1, 1 * _GB, 256 * _MB, 4 * _KB, 128, **_BOARD, has_int64=False, flush_every=8),
}

_STEERING = (
    "family",
    "fast_local_memory",
    "slow_stride",
    "subgroup_size",
    "registers",
    "tile_costs",
    "image_texels",
    "unrolls_all",
    "slow_unions",
)
_INSTRUCTIONS = ("half_dot", "byte_dot", "matrix_unit", "subgroup_blocks")


def within(real: Capabilities, wanted: Capabilities) -> Capabilities:
    """The wanted record, less whatever the real device lacks. Twins stand in for instructions."""
    # These steer choices and promise nothing, so any device can follow them.
    taken: dict[str, Any] = {name: getattr(wanted, name) for name in (*_STEERING, *_INSTRUCTIONS)}
    if wanted.family != real.family and taken["byte_dot"] == real.byte_dot:  # a CPU's works on vectors
        taken["byte_dot"] = ""
    lacking = any(taken[name] not in (getattr(real, name), False, "") for name in _INSTRUCTIONS)
    for name in ("flush_every", "launch_flops"):
        taken[name] = min(filter(None, (getattr(real, name), getattr(wanted, name))), default=0)
    taken |= {
        "language": real.language,
        "half_sums": wanted.half_sums and wanted.has_half and real.has_half,
        "twins": lacking or real.twins or wanted.twins,
        "avoided_variants": tuple(sorted({*real.avoided_variants, *wanted.avoided_variants})),
    }
    limits = {
        limit.name: min(getattr(real, limit.name), getattr(wanted, limit.name))
        for limit in fields(Capabilities)
        if limit.name not in taken
    }
    return replace(real, **taken, **limits)
