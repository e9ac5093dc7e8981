"""Kernels' sources, and several of them as one program, since a driver spends much of a build on starting."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

import pyopencl as cl

# As the compiler writes a kernel. A user's own statements could hold anything.
_OURS = re.compile(r"__kernel .*reqd_work_group_size.*\nvoid (?!user\()")
_FUNCTION = re.compile(
    r"^(?!__kernel|typedef)(?:__attribute__\(\(\w+\)\) )?\w[\w *]*?(\w+)\((?:.*\{\n(?:[ #].*\n|\n)*\}\n)?",
    re.MULTILINE,
)
_TYPE = re.compile(r"^typedef .*?(\w+)(?: __attribute__.*)?;$", re.MULTILINE)
_LONE_ITEM = re.compile(r"__kernel .*reqd_work_group_size\(1, 1, 1\).*\nvoid (\w+)\((.*)\) \{\n")
_SHARED_STATE = "__local", "barrier", "sub_group", "get_global_size", "get_local_size", "image1d"
# What a share of a kernel is told in place of its work-item's own place.
_PLACES = {
    "get_group_id(0)": "share",
    "get_num_groups(0)": "shares",
    "get_local_id(0)": "0",
    "get_global_id(0)": "(first_item + share)",
    "get_global_offset(0)": "first_item",
    "get_global_id(1)": "run_slot",
}
RELAY_BUFFERS = 32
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
    # How often a run passes between its plan's earlier sources and the rest, from this one on.
    crossings: int = field(default=0, compare=False)

    @cached_property
    def can_join(self) -> bool:
        return not self.exact_architecture and bool(_OURS.search(self.text))

    @property
    def can_relay(self) -> bool:
        """Whether its work-groups are plain calls of a function."""
        heading = _LONE_ITEM.search(self.text)
        asks_elsewhere = heading and re.search(r"get_(global|group|num)_", self.text[: heading.start()])
        return bool(heading and not asks_elsewhere and not any(word in self.text for word in _SHARED_STATE))


Batch = tuple[Source, ...]


@dataclass(frozen=True)
class Program:
    """A source, built. It may share the driver's program with others."""

    handle: cl.Program
    key: str  # of its binary, in the cache
    suffix: str = ""
    is_rough: bool = False  # it serves until a faster one is built
    is_relayed: bool = False

    @property
    def number(self) -> int:
        """In its batch."""
        return int(self.suffix.removeprefix("_of"))

    def kernel(self, name: str) -> cl.Kernel:
        return cl.Kernel(self.handle, name + self.suffix)


def suffixes(batch: Batch) -> dict[Source, str]:
    return {source: f"_of{number}" if len(batch) > 1 else "" for number, source in enumerate(batch)}


@cache
def relay_template() -> str:
    """With its parameters, since it is part of each binary's key."""
    buffers = [f"buffer{number}" for number in range(RELAY_BUFFERS)]
    text = Path(__file__).with_name("relay.cl").read_text()
    parameters = ", ".join(f"__global char* {name}" for name in buffers)
    return text.replace("PARAMETERS", parameters).replace("BUFFERS", ", ".join(buffers))


def joined(batch: Batch, *, relayed: bool = False) -> Source:
    """Each source's functions and types get its suffix, and its macros end with it."""
    if len(batch) == 1:
        return batch[0]
    lines, cases, written = [], [], dict[object, str]()
    for number, (source, suffix) in enumerate(suffixes(batch).items()):
        text, names = _without_repeats(source.text, suffix, written)
        if relayed and source.can_relay:
            text, call = _in_shares(text, f"share{suffix}")
            cases.append(f"case {number}: {call}; break;")
        lines += [*(f"#define {name} {own}" for name, own in names.items()), text]
        lines += [f"#undef {name}" for name in (*names, *_MACRO.findall(source.text))]
    if cases:
        lines.append(relay_template().replace("CASES", "\n".join(cases)))
    return Source("\n".join(lines))


def _without_repeats(text: str, suffix: str, written: dict[object, str]) -> tuple[str, dict[str, str]]:
    """Without the functions that an earlier source has `written`, and with its names in the program."""
    names = {name: name + suffix for name in (*_FUNCTION.findall(text), *_TYPE.findall(text))}
    helpers, heading, kernel = text.partition("__kernel ")
    macros = dict.fromkeys(_MACRO.findall(text), suffix)

    def unless_written(function: re.Match[str]) -> str:
        whole, name = function[0], function[1]
        if not whole.endswith("}\n"):
            return whole
        words = {*re.findall(r"\w+", whole)} - {name}
        used = tuple(own for other, own in (names | macros).items() if other in words)
        names[name] = written.setdefault((whole, used), names[name])
        return whole if names[name] == name + suffix else ""

    return _FUNCTION.sub(unless_written, helpers) + heading + kernel, names


def _in_shares(text: str, function: str) -> tuple[str, str]:
    """The source with its kernel's body as a function, and the relay's call of that."""
    heading = _LONE_ITEM.search(text)
    assert heading is not None
    body, parameters = text[heading.end() :], heading[2].split(", ")
    for question, answer in _PLACES.items():
        body = body.replace(question, answer)
    own = ", ".join(parameter.split()[-1] for parameter in parameters)
    relayed = ", ".join(
        f"BUFFER(entry[{number}])" if "*" in parameter else f"entry[{number}]"
        for number, parameter in enumerate(parameters, 1)
    )
    return (
        f"{text[: heading.start()]}__attribute__((noinline)) void {function}({heading[2]}, "
        f"size_t share, size_t shares, size_t first_item, size_t run_slot) {{\n{body}{heading[0]}"
        f"{function}({own}, get_group_id(0), get_num_groups(0), get_global_offset(0), get_global_id(1));\n}}",
        f"{function}({relayed}, share, shares, rows[2], get_global_id(1))",
    )


def in_batches(sources: Sequence[Source], count: int) -> list[Batch]:
    """Those that can join are cut into `count` stretches of like length. The longest batches come first.

    A cut moves by up to half a stretch to where runs cross it least, which is outside a repeated block.
    """
    together = [source for source in sources if source.can_join]
    starts = [0, *itertools.accumulate(len(source.text) for source in together)]
    length = starts[-1] / max(count, 1)

    def cut_near(even: float) -> int:
        def cost(number: int) -> tuple[float, float]:
            distance = abs(starts[number] - even)
            return together[number].crossings if 2 * distance < length else math.inf, distance

        return min(range(1, len(together)), key=cost)

    cuts = range(len(together)) if count >= len(together) else [cut_near(n * length) for n in range(1, count)]
    ends = itertools.pairwise(sorted({0, *cuts, len(together)}))
    batches = [tuple(together[first:end]) for first, end in ends]
    batches += [(source,) for source in sources if not source.can_join]
    return sorted(batches, key=lambda batch: -sum(len(source.text) for source in batch))
