"""Facts about this machine that OpenCL doesn't report, or reports wrongly."""

import ctypes
import functools
import os
import re
from pathlib import Path

_M_MMAP_THRESHOLD = -3


def read_text(path: str | Path) -> str:
    """A small system file's text, or nothing if it can't be read."""
    try:
        with open(path, errors="replace") as file:
            return file.read(1 << 16).strip()
    except OSError:
        return ""


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *cpu_quotas()])


@functools.cache
def cpu_quotas(root: Path = Path("/")) -> list[int]:
    """Those of our control group and the ones above it, in cores, rounded up."""
    groups = root / "sys/fs/cgroup"
    own = re.search(r"^0::/(.*)$", read_text(root / "proc/self/cgroup"), re.MULTILINE)
    path = Path(own[1] if own else "")
    limits = [read_text(groups / folder / "cpu.max").split() for folder in (path, *path.parents)]
    limits.append([read_text(groups / f"cpu/cpu.cfs_{name}_us") for name in ("quota", "period")])  # version 1
    return [
        -(-int(limit[0]) // int(limit[1]))
        for limit in limits
        if len(limit) == 2 and all(map(str.isdigit, limit))
    ]


def core_seconds(statistics_file: str | Path = "/proc/stat") -> tuple[float, float]:
    """All time and idle time so far, on the cores that we may use; 0 where the system doesn't tell."""
    rows = {name: counts[:8] for name, *counts in map(str.split, read_text(statistics_file).splitlines())}
    cores = os.sched_getaffinity(0) if rows else ()
    # A container may number the cores in that file afresh.
    ours = [rows[name] for core in cores if (name := f"cpu{core}") in rows] or [rows.get("cpu", [])]
    seconds = [sum(map(int, column)) / os.sysconf("SC_CLK_TCK") for column in zip(*ours, strict=True)]
    return sum(seconds), sum(seconds[3:5])


@functools.cache
def instruction_sets() -> tuple[str, ...]:
    """The CPU's features that change generated code. Virtual machines give unlike CPUs one name."""
    match = re.search(r"^(?:flags|Features)\s*:(.*)$", read_text("/proc/cpuinfo"), re.MULTILINE)
    wanted = ("sse", "ssse", "avx", "amx", "fma", "f16c", "bmi", "asimd", "neon", "sve", "fphp", "bf16")
    return tuple(sorted(flag for flag in match[1].split() if flag.startswith(wanted))) if match else ()


def vector_width() -> int:
    """Floats in the CPU's widest register."""
    features = instruction_sets()
    return 16 if "avx512f" in features else 8 if "avx" in features else 4


def vector_registers(width: int) -> int:
    return 32 if width == 16 or os.uname().machine in ("aarch64", "arm64") else 16


def core_cache_bytes() -> int | None:
    """The size of the second-level cache."""
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        size = re.fullmatch(r"(\d+)([KM])", read_text(cache / "size"))
        if size and read_text(cache / "level") == "2":
            return int(size[1]) << (10 if size[2] == "K" else 20)
    return None


def memory_bytes() -> int:
    """The memory of the machine, or of the container if that is less."""
    limits = map(read_text, ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"))
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


def release_free_memory() -> None:
    """glibc keeps what each thread has freed, which after a compile is as much as a model's weights."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def map_large_blocks() -> None:
    """For a process of our own. glibc would learn to keep them in its heap, where they leave holes."""
    if tune := getattr(ctypes.CDLL(None), "mallopt", None):
        tune(_M_MMAP_THRESHOLD, 64 << 10)


def byte_dot() -> str:
    """The name of the CPU's dot product of bytes, if it has one."""
    names = {"avx512_vnni": "x86-vnni", "avx_vnni": "x86-vnni", "asimddp": "arm-sdot"}
    return next((name for flag, name in names.items() if flag in instruction_sets()), "")
