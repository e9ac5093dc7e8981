"""From what a driver lists, what its probes showed and the quirk table, to a record and a rank."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from clinfer import host
from clinfer.device.architectures import offered_by
from clinfer.device.capabilities import Capabilities
from clinfer.device.probe.listing import Listing
from clinfer.device.quirks import quirks_of

KINDS = ("gpu", "accelerator", "cpu")  # best first


def kind_of(listing: Listing) -> str:
    return next((quirk.kind for quirk in quirks_of(listing) if quirk.kind), listing.kind)


def rank_of(listing: Listing) -> tuple[int, ...]:
    """Lower is better: by kind, then a GPU with its own memory, the better driver, the more arithmetic."""
    kind = kind_of(listing)
    preference = sum(quirk.preference for quirk in quirks_of(listing))
    integrated = kind == "cpu" or listing.shares_host_memory
    units = listing.compute_units if kind == "cpu" else capabilities_of(listing, {}).compute_units
    return KINDS.index(kind), integrated, -preference, -units * listing.clock_mhz


def capabilities_of(listing: Listing, features: Mapping[str, Any]) -> Capabilities:
    """What the device offers, given the features that passed their trials."""
    on_cpu = kind_of(listing) == "cpu"
    record = Capabilities(
        family="cpu" if on_cpu else "gpu",
        compute_units=listing.compute_units,
        memory_bytes=listing.memory_bytes,
        max_allocation=listing.max_allocation,
        local_memory=listing.local_memory - sum(quirk.reserved_local_memory for quirk in quirks_of(listing)),
        max_work_group=listing.max_work_group,
        shares_host_memory=listing.shares_host_memory,
        wraps_host_pointers=listing.shares_host_memory,
        has_double=listing.has("cl_khr_fp64"),
        has_int64=listing.profile != "EMBEDDED_PROFILE" or listing.has("cles_khr_int64"),
        fast_local_memory=listing.dedicated_local_memory and not on_cpu,
    )
    record = replace(record, **features)
    record = _with_host_cpu(record, listing) if on_cpu else _with_architecture(record, listing)
    for quirk in quirks_of(listing):
        capped: dict[str, Any] = {name: min(getattr(record, name), cap) for name, cap in quirk.caps.items()}
        record = replace(record, **quirk.sets, **capped)
    return record


def _with_architecture(record: Capabilities, listing: Listing) -> Capabilities:
    # Only subgroups need a later language, and only their trial has shown that it works.
    language = listing.subgroup_language if record.has_subgroups else ""
    return replace(record, language=language or "CL1.2", half_sums=record.has_half, **offered_by(listing))


def _with_host_cpu(record: Capabilities, listing: Listing) -> Capabilities:
    width = listing.vector_width
    memory = min(record.memory_bytes, host.memory_bytes())
    return replace(
        record,
        compute_units=min(record.compute_units, host.usable_cores()),
        memory_bytes=memory,
        max_allocation=min(record.max_allocation, memory),
        vector_width=width,
        vector_registers=host.vector_registers(width),
        cache_bytes=host.core_cache_bytes() or record.cache_bytes,
    )
