"""Turns value and index expressions into statements, at any vector width.

An expression that depends on the emitter's `lane` axis becomes a vector. Everything else stays scalar.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

import numpy as np

from clinfer.compiler.ir import sizes, values
from clinfer.compiler.ir.arithmetic import REDUCTIONS
from clinfer.compiler.ir.dtypes import BOOL, FLOAT16, INT32
from clinfer.compiler.ir.indexing import is_multiple, stride_along
from clinfer.compiler.ir.rewriting import Node, Rewriter, substitute, unrolled, walk
from clinfer.compiler.ir.sizes import Atom, Expr, Size, axes_of
from clinfer.compiler.ir.values import Mask, Value, as_value
from clinfer.compiler.kernels import access, long_integers, operations, shuffles
from clinfer.compiler.kernels.access import Run
from clinfer.compiler.kernels.lookups import vector_lookups
from clinfer.compiler.kernels.writer import KernelWriter
from clinfer.compiler.schedule.groups import Store, count
from clinfer.compiler.schedule.precision import may_overflow
from clinfer.runtime.precautions import Report

LONGEST_UNROLLED = 49  # a 7x7 window
_LIGHT_TERM = 4  # values, such as two loads and their product
_ROUNDING = ("floor", "ceil", "rint", "trunc", "steps", "quantise")


def is_unrolled(reduction: Value) -> bool:
    terms = count(reduction.args[1])
    return isinstance(terms, int) and terms <= LONGEST_UNROLLED


class Emitter:
    def __init__(self, writer: KernelWriter, width: int = 1) -> None:
        self.writer, self.width = writer, width
        self._lane = sizes.new_axis(width)
        self.lane: Size = sizes.position(self._lane)
        self._lines: list[str] = []
        self._names: dict[Any, str] = {}  # of what has been computed in the blocks that are open
        self._precise, self._unrolls = False, True

    def text(self) -> str:
        """The statements since the last call."""
        lines, self._lines = self._lines, []
        return "\n".join(lines)

    def line(self, text: str) -> None:
        self._lines.append(text)

    @contextmanager
    def block(self, header: str = "") -> Iterator[None]:
        outer = dict(self._names)
        self.line(f"{header} {{".lstrip())
        yield
        self.line("}")
        self._names = outer

    @contextmanager
    def without_unrolling(self) -> Iterator[None]:
        self._unrolls = False
        yield
        self._unrolls = True

    def variable(self, name: str, extent: Size) -> Size:
        """An index that a C variable holds, and that is below `extent`."""
        axis = sizes.new_axis(extent)
        self._names[axis] = name
        return sizes.position(axis)

    @contextmanager
    def loop(
        self, prefix: str, extent: Size, start: str = "0", stop: str = "", step: int = 1
    ) -> Iterator[Size]:
        name = self.writer.fresh(prefix)
        advance = f"++{name}" if step == 1 else f"{name} += {step}"
        with self.block(
            f"for ({self.writer.index_type} {name} = {start}; "
            f"{name} < {stop or self.index(extent)}; {advance})"
        ):
            yield self.variable(name, extent)

    def hole(self, name: str, dtype: np.dtype, *, vector: bool) -> Value:
        """The value that a C variable holds."""
        return Value("hole", (name, self.lane) if vector else (name,), dtype)

    def placed(
        self, node: Node, places: Mapping[Atom, Size], known: Mapping[Value, Value] | None = None
    ) -> Node:
        """An expression at some point of its index space. Conditions that all lanes share become scalar."""

        def shared(margin: Size) -> Size:
            if self._lane not in axes_of(margin):
                return margin
            coarse = margin // self.width
            return margin if self._lane in axes_of(coarse) else coarse

        def simplify(value: Value) -> Value:
            if value.op == "holds":
                return values.holds(shared(value.args[0]))
            if value.op == "load" and value.mask:
                return values.load(value.source, value.index, map(shared, value.mask), value.dtype)
            return value

        def write_out(value: Value) -> Value:
            return (
                Rewriter(replace=simplify)(unrolled(value))
                if value.op in REDUCTIONS and self._unrolls and is_unrolled(value)
                else simplify(value)
            )

        return Rewriter(places, write_out, known)(node)

    # Indices

    def index(self, size: Size) -> str:
        if not isinstance(size, Expr) or not (size.axes or size.reads_data):
            return self.writer.size(size)
        terms = []
        # A known offset stays apart from an open one, so that neighbouring accesses share one address.
        offset = sizes.terms_of(size).get((), 0)
        for variable, factor in [*sizes.by_variable(size - offset).items(), *[((), offset)] * bool(offset)]:
            negative = sizes.bounds(factor)[1] <= 0
            factor = -factor if negative else factor
            parts = [
                *sorted(map(self._atom, variable)),
                *[self.writer.size(factor)] * (factor != 1 or not variable),
            ]
            terms.append((not variable, negative, -sizes.estimate(factor), " * ".join(parts)))
        text = " ".join(f"{'-' if negative else '+'} {term}" for _, negative, _, term in sorted(terms))
        return text.removeprefix("+ ")

    def _operand(self, size: Size) -> str:
        text = self.index(size)
        return text if " " not in text and text[0] != "-" else f"({text})"

    def _atom(self, atom: Atom) -> str:
        if atom not in self._names:
            if atom.kind == "lookup":
                text = self.value(atom.args[0])
            elif atom.kind in ("min", "max"):
                cast = "(long)" * (self.writer.index_type == "long")
                text = f"{atom.kind}({', '.join(cast + self._operand(arg) for arg in atom.args)})"
            else:
                text = self._division(atom)
            self._names[atom] = self._declare(self.writer.index_type, text, "i")
        return self._names[atom]

    def _division(self, atom: Atom) -> str:
        dividend, divisor = self._operand(atom.args[0]), self._operand(sizes.maximum(atom.args[1], 1))
        if sizes.never_negative(atom.args[0]):  # unsigned division by a constant is the cheaper
            return f"(u{self.writer.index_type}){dividend} {'/' if atom.kind == 'div' else '%'} {divisor}"
        if atom.kind == "div":
            return f"({dividend} - ({dividend} < 0 ? {divisor} - 1 : 0)) / {divisor}"
        return f"({dividend} % {divisor} + {divisor}) % {divisor}"

    def condition(self, mask: Mask) -> str:
        """Whether a mask holds. Two margins that bound one index from both sides take one comparison."""
        tests, margins = [], list(mask)
        while margins:
            low = margins.pop(0)
            high = next(
                (item for item in margins if not axes_of(low + item) and sizes.never_negative(low + item)),
                None,
            )
            if high is not None and not sizes.reads_data(low + high):
                margins.remove(high)
                tests.append(f"(u{self.writer.index_type}){self._operand(low)} <= {self.index(low + high)}")
            else:
                tests.append(f"{self.index(low)} >= 0")
        return " && ".join(tests)

    # Values

    def is_vector(self, value: Value) -> bool:
        return self._lane in value.axes

    def _width(self, value: Value) -> int:
        return self.width if self.is_vector(value) else 1

    def _declare(self, c_type: str, text: str, prefix: str = "v") -> str:
        if text.isidentifier():
            return text
        name = self.writer.fresh(prefix)
        self.line(f"const {c_type} {name} = {text};")
        return name

    def value(self, value: Value) -> str:
        """The name of a variable that holds the value, or a literal."""
        if value.op == "const":
            return operations.literal(self.writer, value)
        if value not in self._names:
            text = self._compute(value)
            self._names[value] = self._declare(
                self.writer.computed_type(value.dtype, self._width(value)), text
            )
        return self._names[value]

    def widened(self, value: Value, width: int) -> str:
        name = self.value(value)
        if width == self._width(value):
            return name
        return f"({self.writer.computed_type(value.dtype, width)})({'-' * (value.dtype == BOOL)}{name})"

    def _compute(self, value: Value) -> str:
        op, width = value.op, self._width(value)
        if op == "hole":
            name, *lane = value.args
            in_one_lane = lane and isinstance(lane[0], int) and self.width > 1
            return f"{'-' * (value.dtype == BOOL)}{name}.s{lane[0]:x}" if in_one_lane else name
        if op == "load":
            return self._load(value)
        if op in ("index", "holds") or (op == "cast" and value.args[0].op == "index"):
            return self._from_index(value, width)
        if op == "checked":
            return self._checked(value)
        if op in REDUCTIONS:
            return self._reduce_serially(value)
        if op == "where":
            condition, *choices = value.args
            test, (if_true, if_false) = self.value(condition), [self.widened(item, width) for item in choices]
            return operations.choose(
                self.writer, test, if_true, if_false, value.dtype, self._width(condition)
            )
        if (
            self.writer.capabilities.family == "cpu"
            and (inner := operations.within_one_plus_erf(value)) is not None
        ):
            return f"{self.writer.helper('one_plus_erf', 'float', width)}({self.widened(inner, width)})"
        if (
            self.writer.is_rough
            and not self._precise
            and (inner := operations.within_gelu(value)) is not None
        ):
            return f"{self.writer.helper('rough_gelu', 'float', width)}({self.widened(inner, width)})"
        if op == "add" and value.dtype.kind == "f":
            # In one expression the compiler may use a fused multiply-add.
            for product, other in (value.args[::-1], value.args):
                if product.op == "mul" and product not in self._names:
                    addend = self.widened(other, width)
                    return " * ".join(self.widened(item, width) for item in product.args) + f" + {addend}"
        was_precise = self._precise
        self._precise |= op in _ROUNDING or (op == "cast" and value.dtype.kind != "f")
        operands = [self.widened(arg, width) for arg in value.args if isinstance(arg, Value)]
        self._precise = was_precise
        for side, arg in enumerate(value.args if op == "sub" else ()):
            if operations.must_be_rounded(arg, value.args[1 - side]):
                operands[side] = f"({operands[side]} + {self.widened(as_value(0, value.dtype), width)})"
        if long_integers.are_cut(self.writer, value):
            check, text = long_integers.spell(self.writer, value, operands, width)
            self._lines += [check] * bool(check)
            return text
        # Kernels that each work out one number must agree on it.
        return operations.spell(self.writer, value, operands, width, was_precise or not value.axes)

    def _in_lane(self, node: Node, lane: int) -> Node:
        return substitute(node, {self._lane: lane})

    def _from_index(self, value: Value, width: int) -> str:
        size = value.args[0].args[0] if value.op == "cast" else value.args[0]
        if width == 1:
            text = self.index(size)
        elif isinstance(step := stride_along(size, self._lane), int):
            ramp = ", ".join(str(step * lane) for lane in range(width))
            text = f"({self.writer.index_type}{width})({ramp}) + {self._operand(self._in_lane(size, 0))}"
        else:
            lanes = ", ".join(self.index(self._in_lane(size, lane)) for lane in range(width))
            text = f"({self.writer.index_type}{width})({lanes})"
        if value.op == "holds":
            return (
                f"convert_int{width}({text} >= 0L)"
                if width > 1 and self.writer.index_type == "long"
                else f"{text} >= 0"
            )
        return f"convert_{self.writer.computed_type(value.dtype, width)}({text})"

    def _checked(self, value: Value) -> str:
        if self._width(value) > 1:
            lanes = (self.value(self._in_lane(value, lane)) for lane in range(self.width))
            return f"(int{self.width})({', '.join(lanes)})"
        index, extent = self.value(value.args[0]), self.index(value.args[1])
        outside = self._declare("int", f"{index} < 0 || {index} >= {extent}", "bad")
        self.line(
            f"if ({' && '.join(filter(None, [outside, self.condition(value.mask)]))}) "
            f"{self.writer.report(Report('index', value.args[2]))}"
        )
        return f"{outside} ? 0 : (int){index}"

    def _run(self, buffer: Any, address: Size, mask: Mask = ()) -> Run | None:
        """The access as one vector, if the lanes are neighbours in memory and share the mask."""
        if self._lane not in axes_of(address):
            return Run(buffer, self.index(address))
        apart = stride_along(address, self._lane) != 1 or any(
            self._lane in axes_of(margin) for margin in mask
        )
        if apart or access.is_split(self.writer, buffer):
            return None
        start = address - self.lane
        return Run(buffer, self.index(start), self.width, is_multiple(start, self.width))

    def _load(self, load: Value) -> str:
        run = self._run(load.source, load.index[0], load.mask)
        if run is None and self._only_ends_are_masked(load):
            return self._load_across_edges(load)
        if run is None or run.width != self._width(load):
            load = self._with_places_found(load)
            sign = "-" * (load.dtype == BOOL)
            lanes = [sign + self.value(self._in_lane(load, lane)) for lane in range(self.width)]
            return f"({self.writer.computed_type(load.dtype, self.width)})({', '.join(lanes)})"
        c_type, text = access.fetch(self.writer, run)
        if load.mask:
            text = f"{self.condition(load.mask)} ? {text} : ({c_type})(0)"
        if access.decode(self.writer, run, "raw") == "raw":
            return text
        return access.decode(self.writer, run, self._declare(c_type, text, "raw"))

    def _with_places_found(self, load: Value) -> Value:
        """A CPU works out the places that it looks up in vectors, and only reads lane by lane."""
        if self.writer.capabilities.family != "cpu" or self.writer.index_type != "int":
            return load
        strides = vector_lookups(load, {self._lane})
        if not strides:
            return load
        offset = reduce(
            Value.__add__, (atom.args[0] * as_value(step, INT32) for atom, step in strides.items())
        )
        found = values.trusted_lookup(self.hole(self.value(offset), INT32, vector=True), load.source.size)
        rest = load.index[0] - sizes.total(atom.expr * step for atom, step in strides.items())
        return values.load(load.source, [rest + found], load.mask, load.dtype)

    def _only_ends_are_masked(self, load: Value) -> bool:
        """Whether its lanes are neighbours, and only a vector at an edge has some of them masked."""
        steps = [stride_along(size, self._lane) for size in (*load.index, *load.mask)]
        is_plain = load.dtype != BOOL and not access.is_split(self.writer, load.source)
        return self.writer.capabilities.family == "cpu" and is_plain and steps[0] == 1 and None not in steps

    def _load_across_edges(self, load: Value) -> str:
        name, c_type = self.writer.fresh("v"), self.writer.computed_type(load.dtype)
        ends = [self._in_lane(load.mask, lane) for lane in (0, self.width - 1)]
        whole = values.tidy_mask((*ends[0], *ends[1]))
        outside = [values.tidy_mask((-1 - first, -1 - last)) for first, last in zip(*ends, strict=True)]
        test = " || ".join(f"({self.condition(mask) or 1})" for mask in outside if mask != (-1,))
        self.line(f"{c_type}{self.width} {name} = 0;")
        with self.block(f"if ({self.condition(whole) or 1})"):
            self.line(f"{name} = {self.value(values.load(load.source, load.index, (), load.dtype))};")
        with self.block(f"else if (!({test or 0}))"):
            self.line(f"{c_type} lanes[{self.width}];\n#pragma nounroll")
            with self.loop("lane", self.width) as lane:
                self.line(f"lanes[{self.index(lane)}] = {self.value(substitute(load, {self._lane: lane}))};")
            self.line(f"{name} = vload{self.width}(0, lanes);")
        return name

    def accumulator(self, reduction: Value, *, vector: bool) -> Value:
        width = self.width if vector else 1
        name, start = (
            self.writer.fresh(reduction.op),
            self.widened(values.neutral_element(reduction.op, reduction.dtype), width),
        )
        self.line(f"{self.writer.computed_type(reduction.dtype, width)} {name} = {start};")
        return self.hole(name, reduction.dtype, vector=vector)

    def accumulate(self, reduction: str, accumulator: Value, term: Value) -> None:
        total = Value(REDUCTIONS[reduction], (accumulator, term), term.dtype)
        self.line(f"{accumulator.args[0]} = {self._compute(total)};")

    def _reduce_serially(self, reduction: Value) -> str:
        body, axes = reduction.args
        for inner in walk(body):
            if inner.op in REDUCTIONS and inner.axes <= reduction.axes:
                self.value(inner)
        accumulator = self.accumulator(reduction, vector=self.is_vector(reduction))

        device = self.writer.capabilities
        has_spare_registers = device.family == "gpu" and not device.registers

        def nest(remaining: Sequence[Atom], places: dict[Atom, Size]) -> None:
            if not remaining:
                return self.accumulate(reduction.op, accumulator, self.placed(body, places))
            if len(remaining) == 1 and has_spare_registers and len([*walk(body)]) <= _LIGHT_TERM:
                self.line("#pragma unroll 16")  # or few work-items would wait for each load in turn
            with self.loop("term", remaining[0].extent) as place:
                return nest(remaining[1:], places | {remaining[0]: place})

        nest(axes, {})
        return str(accumulator.args[0])

    def across_lanes(self, reduction: str, vector: Value) -> Value:
        parts = [self._in_lane(vector, lane) for lane in range(self._width(vector))]
        while len(parts) > 1:
            parts = [
                Value(REDUCTIONS[reduction], pair, vector.dtype)
                for pair in zip(parts[::2], parts[1::2], strict=True)
            ]
        return parts[0]

    def store(self, stores: Sequence[Store], mask: Mask = (), when: str = "") -> None:
        """All values are computed before the first store, so that their loads are in flight together."""
        stores = self._shuffled(stores)
        names = [
            self.widened(item.value, self.width if self._lane in axes_of(item.address) else 1)
            for item in stores
        ]
        condition = " && ".join(filter(None, [when, self.condition(mask)]))
        if condition:
            with self.block(f"if ({condition})"):
                self._write(stores, names)
        else:
            self._write(stores, names)

    def _shuffled(self, stores: Sequence[Store]) -> Sequence[Store]:
        if self.width == 1 or (step := shuffles.lane_step(stores, self._lane)) is None:
            return stores
        buffer, dtype = stores[0].buffer, stores[0].value.dtype
        c_type, start = self.writer.computed_type(dtype, self.width), self._in_lane(stores[0].address, 0)
        names = [self._declare(c_type, self.widened(item.value, self.width)) for item in stores]
        vectors = shuffles.rearranged(
            names, self.width, step, lambda parts: self._declare(c_type, f"({c_type})({parts})")
        )
        return [
            Store(buffer, start + at + self.lane, self.hole(name, dtype, vector=True)) for at, name in vectors
        ]

    def _write(self, stores: Sequence[Store], names: Sequence[str]) -> None:
        scattered = []
        for item, name in zip(stores, names, strict=True):
            run = self._run(item.buffer, item.address)
            if self._lane in axes_of(item.address):
                name = self._declare(self.writer.computed_type(item.value.dtype, self.width), name)
            width = self.width if self._lane in axes_of(item.address) else 1
            if item.buffer.dtype == FLOAT16 and item.buffer.blamed and may_overflow(item.value):
                self.line(self.writer.narrowing(name, width, item.buffer.blamed))
            elif item.buffer.blamed and access.is_split(self.writer, item.buffer):
                self.line(long_integers.check_stored(self.writer, item, name, width))
            if item.buffer.range_at:
                self.line(self.writer.ranging(name, width, item.buffer.range_at))
            if run is not None:
                self.line(access.write(self.writer, run, name))
            else:
                scattered.append((item, name))
        # Neighbouring stores fill the same cache lines, which far-apart lanes would evict in between.
        for lane, (item, name) in itertools.product(range(self.width), scattered):
            single = Run(item.buffer, self.index(self._in_lane(item.address, lane)))
            self.line(access.write(self.writer, single, f"{name}.s{lane:x}"))

    def placed_stores(
        self, stores: Sequence[Store], places: Mapping[Atom, Size], known: Mapping[Value, Value] | None = None
    ) -> list[Store]:
        moved = self.placed(tuple((item.address, item.value) for item in stores), places, known)
        return [Store(item.buffer, *parts) for item, parts in zip(stores, moved, strict=True)]
