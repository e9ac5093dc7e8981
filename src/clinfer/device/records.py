"""Capability records modelled on other hardware, under which any device can be opened."""

from dataclasses import fields, replace
from typing import Any

from clinfer.device.capabilities import Capabilities

_KB, _MB, _GB = 1 << 10, 1 << 20, 1 << 30

RECORDS: dict[str, Capabilities] = {
    "generic-gpu": Capabilities(
        family="gpu",
        compute_units=32,
        memory_bytes=8 * _GB,
        max_allocation=2 * _GB,
        local_memory=48 * _KB,
        max_work_group=1024,
        has_double=True,
    ),
    "mali-g610": Capabilities(
        family="gpu",
        compute_units=4,
        memory_bytes=4 * _GB,
        max_allocation=1 * _GB,
        local_memory=32 * _KB,
        max_work_group=64,  # the device says 1,024, but this is all that a kernel with many registers gets
        shares_host_memory=True,
        has_half=True,
        has_subgroups=True,
        fast_local_memory=False,
        flush_every=24,
    ),
    "adreno-6xx": Capabilities(
        family="gpu",
        compute_units=2,
        memory_bytes=3 * _GB,
        max_allocation=896 * _MB,
        local_memory=32 * _KB,
        max_work_group=256,
        shares_host_memory=True,
        has_half=True,
        has_subgroups=True,
        flush_every=16,
    ),
    "powervr": Capabilities(
        family="gpu",
        compute_units=1,
        memory_bytes=1 * _GB,
        max_allocation=256 * _MB,
        local_memory=4 * _KB,
        max_work_group=128,
        shares_host_memory=True,
        has_half=True,
        has_int64=False,
        flush_every=8,
    ),
    "intel-gen9": Capabilities(
        family="gpu",
        compute_units=24,
        memory_bytes=6 * _GB,
        max_allocation=2 * _GB,
        local_memory=64 * _KB,
        max_work_group=256,
        shares_host_memory=True,
        wraps_host_pointers=True,
        has_half=True,
        has_double=True,
        has_subgroups=True,
        subgroup_size=16,
        flush_every=64,
    ),
    "amd-rdna": Capabilities(
        family="gpu",
        compute_units=20,
        memory_bytes=8 * _GB,
        max_allocation=6 * _GB,
        local_memory=64 * _KB,
        max_work_group=256,
        has_half=True,
        has_double=True,
        has_subgroups=True,
        slow_stride=1024,
    ),
}


def within(real: Capabilities, wanted: Capabilities) -> Capabilities:
    """The wanted record, less whatever the real device lacks."""
    # These steer choices and promise nothing, so any device can follow them.
    steering: dict[str, Any] = {
        "family": wanted.family,
        "fast_local_memory": wanted.fast_local_memory,
        "slow_stride": wanted.slow_stride,
        "subgroup_size": wanted.subgroup_size,
        "flush_every": min(filter(None, (real.flush_every, wanted.flush_every)), default=0),
        "avoided_variants": tuple(sorted({*real.avoided_variants, *wanted.avoided_variants})),
    }
    limits = {
        limit.name: min(getattr(real, limit.name), getattr(wanted, limit.name))
        for limit in fields(Capabilities)
        if limit.name not in steering
    }
    return replace(real, **steering, **limits)
