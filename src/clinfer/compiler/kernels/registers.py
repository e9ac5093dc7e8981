"""What fits a work-item's registers. A kernel that needs more keeps them in memory, and crawls."""

import re

from clinfer.device.capabilities import Capabilities

_PLENTY = 255


def for_products(device: Capabilities) -> int:
    return device.registers or _PLENTY


def are_few(device: Capabilities) -> bool:
    return for_products(device) <= 64


def are_tight(device: Capabilities) -> bool:
    """Whether a tile's sums leave its epilogue too little room to be unrolled."""
    return are_few(device) or bool(device.subgroup_size)


def for_others(device: Capabilities) -> int:
    """A compiler that is left the choice halves its subgroups to double their registers, if it can."""
    return for_products(device) * (2 if device.subgroup_size and are_few(device) else 1)


def at_most_full_width(device: Capabilities) -> str:
    """One that has no narrower subgroups would rather spill than give up wider ones."""
    return "" if are_few(device) else at_full_width(device)


def lines_at_once(device: Capabilities, wanted: int) -> int:
    """Given a long unrolled loop, most compilers load all its operands first, and run out of registers."""
    return (4 if device.subgroup_size else 2) if device.registers else wanted


def with_lengths_hidden(body: str) -> str:
    """Each innermost loop gets a factor that is always 1. On outer ones it would cost copies of the sums."""
    return re.sub(
        r"(#pragma unroll 2\s+for \([^;]*; \w+ < )([^;]*);", r"\1(\2) * (int)get_num_groups(1);", body
    )


def at_full_width(device: Capabilities) -> str:
    """What stands just above a kernel whose subgroups must have the record's size."""
    return pinned(device.subgroup_size) if device.subgroup_size else ""


def pinned(lanes: int) -> str:
    return (
        f"#ifdef cl_intel_required_subgroup_size\n__attribute__((intel_reqd_sub_group_size({lanes})))\n#endif"
    )
