"""Kernels' sources, and several of them as one program, since a driver spends much of a build on starting."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import pyopencl as cl

# As the compiler writes a kernel. A user's own statements could hold anything.
_OURS = re.compile(r"^__kernel .*reqd_work_group_size.*\nvoid (?!user\()", re.MULTILINE)
_FUNCTION = re.compile(r"^(?!__kernel|typedef)\w[\w *]*?(\w+)\(", re.MULTILINE)
_TYPE = re.compile(r"^typedef .*?(\w+)(?: __attribute__.*)?;$", re.MULTILINE)
_MACRO = re.compile(r"^ *#define (\w+)", re.MULTILINE)


@dataclass(frozen=True)
class Source:
    """OpenCL C that holds one kernel.

    With `exact_architecture`, inline PTX that starts with `//LATE ` is uncommented after compiling, and the
    PTX is loaded again for the GPU's exact architecture (sm_90a), which source can't ask for. What
    follows `//HEAD ` becomes a directive of the kernel.
    """

    text: str
    exact_architecture: bool = False

    @property
    def can_join(self) -> bool:
        return not self.exact_architecture and bool(_OURS.search(self.text))


Batch = tuple[Source, ...]


@dataclass(frozen=True)
class Program:
    """A source, built. It may share the driver's program with others."""

    handle: cl.Program
    suffix: str = ""
    is_rough: bool = False  # not optimised

    def kernel(self, name: str) -> cl.Kernel:
        return cl.Kernel(self.handle, name + self.suffix)


def suffixes(batch: Batch) -> dict[Source, str]:
    return {source: f"_of{number}" if len(batch) > 1 else "" for number, source in enumerate(batch)}


def joined(batch: Batch) -> Source:
    """Each source's functions and types get its suffix, and its macros end with it."""
    if len(batch) == 1:
        return batch[0]
    lines = []
    for source, suffix in suffixes(batch).items():
        names = sorted({*_FUNCTION.findall(source.text), *_TYPE.findall(source.text)})
        lines += [*(f"#define {name} {name}{suffix}" for name in names), source.text]
        lines += [f"#undef {name}" for name in (*names, *_MACRO.findall(source.text))]
    return Source("\n".join(lines))


def in_batches(sources: Sequence[Source], count: int) -> list[Batch]:
    """Those that can join are dealt into `count` batches of like length. The longest batches come first."""
    together = sorted((source for source in sources if source.can_join), key=lambda source: -len(source.text))
    batches = [tuple(together[first::count]) for first in range(min(count, len(together)))]
    batches += [(source,) for source in sources if not source.can_join]
    return sorted(batches, key=lambda batch: -sum(len(source.text) for source in batch))
