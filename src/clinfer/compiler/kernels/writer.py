"""Gathers what a kernel uses while its body is written, then puts the signature and helpers around it."""

import itertools
import re
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.dtypes import BOOL, is_raw
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.kernels import registers
from clinfer.compiler.schedule.groups import Buffer
from clinfer.device.capabilities import Capabilities
from clinfer.errors import UnsupportedError
from clinfer.runtime.precautions import Precautions, Report

_C_TYPES = {
    "float32": "float", "float64": "double", "float16": "half", "bfloat16": "ushort", "bool": "uchar",
    "int8": "char", "int16": "short", "int32": "int", "int64": "long",
    "uint8": "uchar", "uint16": "ushort", "uint32": "uint", "uint64": "ulong",
}  # fmt: skip
_COUNTING = "if (get_global_id(0) == {}) atomic_inc(status + 2 * get_global_id(1));"
_ROUNDS_TO_INFINITY = 2 * int(np.float32(65520).view(np.uint32)) + (1 << 24)  # in the form of `finite_peak`


@dataclass
class Tables:
    """What the kernels of one plan share: the slots of the sizes buffer."""

    sizes: dict[Size, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Kernel:
    """It takes its buffers, the sizes, the status words, its starts, and its first report's number."""

    name: str
    source: str
    buffers: tuple[Buffer, ...]
    reads_sizes: bool
    reports: tuple[Report, ...]
    work_groups: Size
    work_group_size: int
    local_memory: int = 0
    exact_architecture: bool = False
    images: frozenset[Buffer] = frozenset()  # the buffers that it takes as images
    written: frozenset[Buffer] = frozenset()
    starts: tuple[tuple[int, int], ...] = ()  # a buffer's number, and the element at which it begins
    listed: tuple[Buffer, ...] = ()  # constants that it finds through a table, which follows its buffers
    turn: Size | None = None  # so many work-groups at a time are a launch of their own


@cache
def _c_type(dtype: np.dtype) -> str | None:
    return "uchar" if is_raw(dtype) else _C_TYPES.get(dtype.name)


@cache
def _templates() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
        optimized=False,  # it would take a sixth of the time to compile them, and finds little
    )


@lru_cache(256)
def function_text(template: str, **names: Hashable) -> str:
    """Of functions that many kernels have word for word, so that a program of several compiles them once."""
    return _templates().get_template(template).render(names)


@cache
def _helper_macros() -> dict[str, str]:
    text = Path(__file__).with_name("helpers.cl").read_text()
    return {found[1]: found[0] for found in re.finditer(r"(?s)\{% macro (\w+).*?endmacro %\}", text)}


@cache
def _helper_macro(function: str) -> Any:
    """Compiled with those that it calls, since all of them together take as long as a small model."""
    macros, needed = _helper_macros(), [function]
    for name in needed:
        needed += [other for other in macros if f"{other}(" in macros[name] and other not in needed]
    return getattr(_templates().from_string("".join(map(macros.__getitem__, needed))).module, function)


def load_usual_templates() -> Iterator[object]:
    """One at each step, for a caller with time to spare and no device yet."""
    names = "cpu/product", "cpu/steps", "cpu/tiles", "cpu/finish_row", "cpu/winograd", "cpu/winograd_parts"
    return (_templates().get_template(f"{name}.cl") for name in names)


def indented(text: str) -> str:
    lines: list[str] = []
    depth = 0
    for line in (line.strip() for line in text.splitlines()):
        code = line.split("//")[0] if '"' not in line else ""
        if line or (lines and lines[-1] and not lines[-1].endswith("{")):
            lines.append("    " * (depth - code.startswith("}")) * bool(line) + line)
        depth += code.count("{") - code.count("}")
    return "\n".join(lines).rstrip() + "\n"


def _shared_out(body: str, work_groups: str, size: int, first_item: str) -> str:
    """However few work-groups are launched, they do the work of all, so a session can use fewer cores."""
    lines = body.strip().splitlines()
    outside = [*itertools.takewhile(lambda line: line.startswith("//"), lines)]
    outside += [line for line in lines if re.match(r"(volatile )?__local [^=;]*;", line)]
    inside = "\n".join(line for line in lines if line not in outside)
    inside = inside.replace("get_global_id(0)", f"(own_group * {size} + get_local_id(0))")
    inside = re.sub(r"\breturn;", "goto next_group;", inside.replace("get_group_id(0)", "own_group"))
    start = f"{first_item} / {size} + " * (first_item != "0")
    first, end = (
        f"{start}(ulong){work_groups} * (get_group_id(0){more}) / get_num_groups(0)" for more in ("", " + 1")
    )
    loop = f"for (size_t own_group = {first}, end_group = {end}; own_group < end_group; ++own_group) {{"
    return "\n".join([*outside, "#pragma nounroll", loop, "{", inside, "}", "next_group:;", "}"])


class KernelWriter:
    chained = False  # the kernel is a member of a chain
    cleared = ""  # follows the declaration of an array that some paths leave unset

    def __init__(
        self,
        capabilities: Capabilities,
        tables: Tables,
        buffers: Iterable[Buffer] = (),
        moving: Collection[Buffer] = (),
    ) -> None:
        """`buffers` decide the width of indices. Each launch says where the `moving` ones start."""
        self._moving = moving
        self.capabilities = capabilities
        huge = any(isinstance(item.size, int) and item.size > sizes.LARGEST - (1 << 20) for item in buffers)
        if huge and not capabilities.has_int64:
            raise UnsupportedError("A tensor has over 2^31 elements, and this device has no 64-bit integers.")
        self.index_type = "long" if huge else "int"
        self.is_rough = False  # the operands are halves, so erf and exp may be cheaper
        self.ends_together = False  # no work-item returns early, and local memory has a few words to spare
        self.streamed: set[Buffer] = set()  # weights that are read from their start to their end
        self._tables = tables
        self._buffers: dict[Buffer, str] = {}
        self._written: set[Buffer] = set()
        self._images: set[Buffer] = set()
        self._sizes: dict[Size, str] = {}
        self._helpers: dict[str, str] = {}
        self._reads_sizes = False
        self._reports: list[Report] = []
        self._narrowed: dict[str, None] = {}  # the nodes whose values may be too large for their halves
        self._extremes: dict[tuple[tuple[Buffer, int], int], str] = {}  # by where they go, and their width
        self._local_bytes = 0
        self._extensions: set[str] = set()
        self._names = 0

    def fresh(self, prefix: str) -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def stored_type(self, dtype: np.dtype) -> str:
        name = _c_type(dtype)
        if not name or (name == "double" and not self.capabilities.has_double):
            raise UnsupportedError(f"This device can't compute in {dtype}. Export the model in float32.")
        if name == "double":
            self._extensions.add("cl_khr_fp64")
        return name if self.capabilities.has_int64 else name.replace("long", "int")

    def computed_type(self, dtype: np.dtype, width: int = 1) -> str:
        """A condition is an int: 0 or 1 alone, and 0 or -1 in a vector."""
        return ("int" if dtype == BOOL else self.stored_type(dtype)) + (str(width) if width > 1 else "")

    def buffer(self, buffer: Buffer, *, written: bool = False) -> str:
        if buffer.role == "local":
            return "patch"
        if written:
            self._written.add(buffer)
        if buffer not in self._buffers:
            kind = "out" if written else "weights" if buffer.role == "constant" else "in"
            self._buffers[buffer] = f"{kind}{len(self._buffers)}"
        return self._buffers[buffer]

    def reads_as_image(self, buffer: Buffer) -> bool:
        """If so, its parameter is an image whose texels are four words."""
        is_constant = buffer.role == "constant" and not self.chained
        if (
            is_constant
            and 0 < int(buffer.size) * buffer.dtype.itemsize <= 16 * self.capabilities.image_texels
        ):
            self._images.add(buffer)
        return buffer in self._images

    def enable_halves(self) -> str:
        self._extensions.add("cl_khr_fp16")
        return ""

    def size(self, size: Size) -> str:
        """A size that no loop variable enters. The host works out those that are open."""
        if isinstance(size, int):
            return str(size)
        self._reads_sizes = True
        return self._sizes.setdefault(size, f"size{len(self._sizes)}")

    def word_of(self, report: Report) -> str:
        if report not in self._reports:
            self._reports.append(report)
        return f"{report.word(self._reports.index(report))} - first_report"

    def report(self, report: Report) -> str:
        """The statement that fails the run."""
        return f"atomic_max(status + 2 * get_global_id(1) + 1, {self.word_of(report)});"

    def narrowing(self, value: str, width: int, nodes: Sequence[str]) -> str:
        """The statement that watches a value on its way into halves. The kernel reports as it ends."""
        self._narrowed.update(dict.fromkeys(nodes))
        return f"peak = {self.helper('finite_peak', 'float', width)}(peak, {value});"

    def ranging(self, value: str, width: int, range_at: tuple[Buffer, int]) -> str:
        """The statement that keeps a stored value's extremes. The kernel hands them over as it ends."""
        name = self._extremes.setdefault((range_at, width), f"extremes{len(self._extremes)}")
        return f"{self.helper('widen_range', 'float', width)}({name}, {value});"

    def helper(self, function: str, scalar: str = "float", width: int = 1) -> str:
        """Include a function of helpers.cl for one type, and give its name."""
        vector = str(width) if width > 1 else ""
        name = f"{function}_{scalar}{vector}"
        if name not in self._helpers:
            self._helpers[name] = str(_helper_macro(function)(name, scalar, vector, self))
        return name

    def define(self, name: str, text: str) -> str:
        self._helpers[name] = text
        return name

    def render(self, template: str, **names: Any) -> str:
        given = {
            "size": self.size,
            "helper": self.helper,
            "local": self.local,
            "await_inputs": self.await_inputs,
            "cleared": self.cleared,
            "index": self.index_type,
            "device": self.capabilities,
            "few_registers": registers.are_tight(self.capabilities),
        }
        return _templates().get_template(template).render(given | names)

    def local(self, c_type: str, name: str, length: int, nbytes: int, alignment: int = 0) -> str:
        """The declaration of an array in local memory."""
        self._local_bytes += nbytes
        aligned = f" __attribute__((aligned({alignment})))" * bool(alignment)
        return f"__local {c_type} {name}[{length}]{aligned};"

    def await_inputs(self) -> str:
        """A statement before which only constants may be read. A launch of its own need not wait."""
        return ""

    def finish(
        self,
        name: str,
        body: str,
        work_groups: Size,
        work_group_size: int,
        *,
        preamble: str = "",
        exact_architecture: bool = False,
        turn: Size | None = None,
    ) -> Kernel:
        # Without the hint, Intel's CPU compiler also vectorises across work-items, slowly and to no gain.
        hint = "__attribute__((vec_type_hint(float16))) " * (self.capabilities.family == "cpu")
        heading = f"__kernel {hint}__attribute__((reqd_work_group_size({work_group_size}, 1, 1)))"
        body = self._with_closing(body)
        body = registers.with_lengths_hidden(body) if self.capabilities.unrolls_all else body
        is_cut = self.capabilities.launch_flops or turn is not None  # each piece counts as a launch
        first_item = "get_global_offset(0)" if is_cut else "0"
        if self.capabilities.family == "cpu" and not self.capabilities.launch_flops and work_groups != 1:
            body = _shared_out(
                body, self.size(work_groups if turn is None else turn), work_group_size, first_item
            )
        elif is_cut:
            body = body.replace("get_group_id(0)", f"(get_group_id(0) + {first_item} / {work_group_size})")
        function = self._function(
            f"{heading}\nvoid {name}({', '.join(self._parameters())})",
            body,
            [_COUNTING.format(first_item), *(f"{label} += {label}_start;" for label in self._moved())],
        )
        return Kernel(
            name,
            indented("\n".join([*self._definitions(), preamble, function])),
            tuple(self._buffers),
            self._reads_sizes,
            tuple(self._reports),
            work_groups,
            work_group_size,
            self._local_bytes,
            exact_architecture,
            frozenset(self._images),
            frozenset(self._written),
            turn=turn,
        )

    def _with_closing(self, body: str) -> str:
        """With what a work-item does last, wherever it ends."""
        lines = []
        for ((words, first), width), name in self._extremes.items():
            ends = (f"{self.helper('farthest', 'float', width)}({name}[{end}])" for end in range(2))
            arguments = ", ".join([f"{self.buffer(words, written=True)} + {first}", *ends])
            if self.ends_together:
                lines.append(self.local("uint", f"own_{name}", 2, 8))
                lines.append(f"{self.helper('merge_ranges', 'uint')}({arguments}, own_{name});")
            else:
                lines.append(f"{self.helper('merge_range', 'uint')}({arguments});")
        if nodes := tuple(self._narrowed):
            report = self.report(Report("overflow", nodes[0], Precautions(wide=tuple(sorted(nodes)))))
            lines.append(f"if (peak >= {_ROUNDS_TO_INFINITY:#x}u) {report}")
        closing = "\n".join(lines)
        return (
            re.sub(r"\breturn;", f"{{\n{closing}\nreturn;\n}}", body.rstrip()) + f"\n{closing}"
            if lines
            else body
        )

    def _definitions(self) -> list[str]:
        enabled = [f"#pragma OPENCL EXTENSION {name} : enable" for name in sorted(self._extensions)]
        return [*enabled, *self._helpers.values()]

    def _is_unaliased(self, buffer: Buffer) -> bool:
        return True

    def _parameters(self) -> list[str]:
        buffers = [
            f"__read_only image1d_buffer_t {label}"
            if buffer in self._images
            else f"__global {'' if buffer in self._written else 'const '}{self.stored_type(buffer.dtype)}*"
            f"{' restrict' * self._is_unaliased(buffer)} {label}"
            for buffer, label in self._buffers.items()
        ]
        sizes = ["__global const int* restrict sizes"] * self._reads_sizes
        starts = self._start_parameters()
        return [
            *buffers,
            *self._table_parameters(),
            *sizes,
            "__global int* status",
            *starts,
            *["int first_report"] * bool(self._reports),
        ]

    def _table_parameters(self) -> list[str]:
        return []

    def _start_parameters(self) -> list[str]:
        return [f"int {label}_start" for label in self._moved()]

    def _moved(self) -> list[str]:
        return [label for buffer, label in self._buffers.items() if buffer in self._moving]

    def _function(self, heading: str, body: str, opening: Sequence[str] = ()) -> str:
        """A comment that opens the body goes above the function."""
        lines, slots = body.strip().splitlines(), self._tables.sizes
        summary = next((number for number, line in enumerate(lines) if not line.startswith("//")), 0)
        reads = [
            f"const int {label} = sizes[{slots.setdefault(size, len(slots))}];"
            for size, label in self._sizes.items()
        ]
        reads += ["uint peak = 0;"] * bool(self._narrowed)
        reads += [
            f"float{width if width > 1 else ''} {name}[2] = {{0.0f, 0.0f}};"
            for (_, width), name in self._extremes.items()
        ]
        return "\n".join([*lines[:summary], f"{heading} {{", *reads, *opening, *lines[summary:], "}"])
