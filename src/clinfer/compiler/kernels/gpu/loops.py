"""Elementwise work and reductions on a GPU. A work-item takes a vector; a team of them shares a reduction."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from clinfer.compiler.ir import sizes, values
from clinfer.compiler.ir.arithmetic import REDUCTIONS
from clinfer.compiler.ir.dtypes import FLOAT16, FLOAT32
from clinfer.compiler.ir.indexing import is_multiple
from clinfer.compiler.ir.rewriting import masked
from clinfer.compiler.ir.sizes import Atom, Size, axes_of
from clinfer.compiler.ir.values import Mask, Value
from clinfer.compiler.kernels import registers
from clinfer.compiler.kernels.choice import Choice, Costs, power_of_two_at_least, power_of_two_at_most, ranked
from clinfer.compiler.kernels.emitter import Emitter, is_unrolled
from clinfer.compiler.kernels.gpu.ragged import reduce_ragged
from clinfer.compiler.kernels.nests import MOST_LOOKUPS, Nest, Span, widest_dividing
from clinfer.compiler.kernels.writer import Kernel, KernelWriter
from clinfer.compiler.schedule.groups import Group, Store, count
from clinfer.compiler.schedule.operands import places_of
from clinfer.compiler.schedule.precision import may_overflow
from clinfer.device.capabilities import Capabilities

_WARP = 32
_MOST_IN_REGISTERS = 48  # elements of a row that one work-item keeps from one pass over it to the next
_MOST_LOADS = 72  # of points that are computed together
_SUBGROUPS = "#ifdef cl_khr_subgroups\n#pragma OPENCL EXTENSION cl_khr_subgroups : enable\n#endif"
Places = dict[Atom, Size]


@dataclass(frozen=True)
class Points(Choice):
    """Each work-item computes its results alone."""

    variant = "gpu-points"
    width: int
    unroll: int  # points that are computed together
    group_size: int

    def as_member(self, threads: int) -> Choice:
        return replace(self, group_size=threads)

    def within(self, group: Group, work_groups: int) -> "Points":
        """With more points to each work-item, if that leaves no more than so many work-groups."""
        least = math.ceil(sizes.estimate(count(group.axes)) / (work_groups * self.group_size * self.width))
        if least <= self.unroll or not (span := (nest := Nest(group)).span(group.axes)).outer:
            return self
        most = min(_MOST_LOADS // max(nest.terms * len(nest.loads), 1), 8)
        fitting = (unroll for unroll in range(least, most + 1) if _stepped_axis(nest, span, unroll))
        return replace(self, unroll=next(fitting, self.unroll))

    def write(self, writer: KernelWriter, group: Group) -> Kernel:
        nest, out = Nest(group), Emitter(writer, self.width)
        span = nest.span(group.axes)
        stepped = _stepped_axis(nest, span, self.unroll) if self.unroll > 1 else None
        blocks = sizes.new_axis(sizes.ceil_div(stepped.extent, self.unroll)) if stepped else None
        span = (
            Span(tuple(blocks if axis is stepped else axis for axis in span.outer), span.run)
            if blocks
            else span
        )
        items = count(span.outer) * (span.length // self.width)
        out.line(f"const {writer.index_type} item = get_global_id(0);")
        out.line(f"if (item >= {writer.size(items)}) return;")
        places = span.vector_places(out.variable("item", items), self.width, out.lane)

        def store(steps: list[Places]) -> None:
            points = [places | step for step in steps]
            known = _sum_by_lines(out, nest.reductions * _is_long(nest, writer.capabilities), points)
            for (point, own), item in itertools.product(zip(points, known, strict=True), nest.ragged):
                own[item] = reduce_ragged(out, item, point)
            out.store(
                [
                    item
                    for own in zip(points, known, strict=True)
                    for item in out.placed_stores(group.stores, *own)
                ]
            )

        if stepped is None or blocks is None:
            store([{}])
        elif is_multiple(stepped.extent, self.unroll):
            store([{stepped: places[blocks] * self.unroll + step} for step in range(self.unroll)])
        else:
            out.line(f"const int block = {out.index(places[blocks])};")
            with out.block(f"if (block < {writer.size(stepped.extent // self.unroll)})"):
                first = out.variable("block", stepped.extent // self.unroll) * self.unroll
                store([{stepped: first + step} for step in range(self.unroll)])
            with out.block("else"), out.loop("rest", stepped.extent, f"block * {self.unroll}") as rest:
                store([{stepped: rest}])
        name = "window" if nest.windowed else "reduce" if nest.reductions else "map"
        preamble = registers.at_most_full_width(writer.capabilities) * bool(nest.reductions)
        return writer.finish(
            name, out.text(), sizes.ceil_div(items, self.group_size), self.group_size, preamble=preamble
        )


def _stepped_axis(nest: Nest, span: Span, unroll: int) -> Atom | None:
    """Neighbouring windows share loads. Gathers share their indices, and coalesce if they lie far apart."""
    if nest.windowed:
        return span.outer[-1]
    return next((axis for axis in span.outer if is_multiple(axis.extent, unroll)), None)


def _is_long(nest: Nest, device: Capabilities) -> bool:
    """Whether its windows, written out, would have the compiler load more than the registers hold."""
    return bool(device.registers) and nest.windowed and nest.terms > 16


def _sum_by_lines(out: Emitter, windows: Sequence[Value], points: list[Places]) -> list[dict[Value, Value]]:
    """A loop takes a line of every point's window at a turn, so that neighbours still share their loads."""
    known: list[dict[Value, Value]] = [{} for _ in points]
    for window in windows:
        body, axes = window.args
        length = _line_of(window)
        sums = [out.accumulator(window, vector=out.width > 1) for _ in points]
        out.line("#pragma unroll 1")
        with out.loop("line", count(axes) // length) as line:
            for tap, (point, total, own) in itertools.product(
                range(length), zip(points, sums, known, strict=True)
            ):
                term = out.placed(body, point | places_of(line * length + tap, axes), own)
                out.accumulate(window.op, total, term)
        for own, total in zip(known, sums, strict=True):
            own[window] = total
    return known


def _line_of(window: Value) -> int:
    extent = window.args[1][-1].extent
    return extent if isinstance(extent, int) and extent <= 7 else 1


@dataclass(frozen=True)
class Teams(Choice):
    """A team of work-items shares each row, or each vector of rows."""

    variant = "gpu-teams"
    width: int
    team: int
    group_size: int

    def as_member(self, threads: int) -> Choice | None:
        return Teams(self.width, self.team, threads) if self.team <= threads else None

    def write(self, writer: KernelWriter, group: Group) -> Kernel:
        return _TeamKernel(self, writer, Nest(group)).write()


@dataclass(frozen=True)
class SubgroupTeams(Teams):
    """The team is the whole work-group, and each subgroup of it reduces without local memory."""

    variant = "gpu-subgroups"


class _TeamKernel:
    def __init__(self, choice: Teams, writer: KernelWriter, nest: Nest) -> None:
        self._choice, self._writer, self._nest = choice, writer, nest
        self._out = Emitter(writer, choice.width)
        self._member = self._out.variable("member", choice.team)
        self._teams = choice.group_size // choice.team
        self._known: dict[Value, Value] = {}
        self._shared: list[str] = []

    def write(self) -> Kernel:
        out, nest, choice, index = self._out, self._nest, self._choice, self._writer.index_type
        rows = count(nest.rows) if nest.along_columns else count(nest.rows) // choice.width
        # Neighbouring work-items must read neighbouring memory.
        member, seat = (
            (f"% {choice.team}", f"/ {choice.team}")
            if nest.along_columns
            else (f"/ {self._teams}", f"% {self._teams}")
        )
        out.line(f"const int thread = get_local_id(0), member = thread {member};")
        out.line(f"const {index} wanted = get_group_id(0) * {self._teams} + thread {seat};")
        out.line(
            f"const {index} row = min(wanted, ({index}){self._writer.size(rows - 1)});"
            "  // all must reach the barriers"
        )
        row = out.variable("row", rows)
        places = (
            places_of(row, nest.rows)
            if nest.along_columns
            else nest.span(nest.rows).vector_places(row, choice.width, out.lane)
        )
        if (
            nest.group.columns
            and nest.along_columns
            and sizes.bounds(count(nest.group.columns))[1] <= choice.team * choice.width
        ):
            self._each(nest.group.columns, lambda point, mask: self._preload(places | point, mask))
        out.line(self._writer.await_inputs())
        for reduction in nest.reductions:
            self._known[reduction] = self._reduce(reduction, places)
        stores = nest.group.stores
        if nest.group.columns:

            def store(point: Places, mask: Mask) -> None:
                placed = out.placed_stores(stores, places | point, self._known)
                out.store(
                    [Store(item.buffer, item.address, masked(item.value, mask)) for item in placed],
                    mask,
                    "row == wanted",
                )

            self._each(nest.group.columns, store)
        else:
            out.store(out.placed_stores(stores, places, self._known), when="row == wanted && member == 0")
        body = "\n".join([*self._shared, out.text()])
        groups, self._writer.ends_together = sizes.ceil_div(rows, self._teams), nest.along_columns
        preamble = (
            f"{_SUBGROUPS}\n{registers.at_full_width(self._writer.capabilities)}"
            if isinstance(choice, SubgroupTeams)
            else registers.at_most_full_width(self._writer.capabilities)
        )
        return self._writer.finish("reduce", body, groups, choice.group_size, preamble=preamble)

    def stage(self, rows: int, pitch: int) -> str:
        out, nest, writer = self._out, self._nest, self._writer
        (store,), (column,) = nest.group.stores, nest.group.columns
        is_half, total = store.buffer.dtype == FLOAT16, count(nest.rows)

        def keep(point: Places, mask: Mask) -> None:
            value = out.widened(masked(out.placed(store.value, places | point, self._known), mask), out.width)
            out.line(f"const float{out.width} {(name := writer.fresh('kept'))} = {value};")
            if is_half and store.buffer.blamed and may_overflow(store.value):
                out.line(writer.narrowing(name, out.width, store.buffer.blamed))
            pairs = ", ".join(
                f"{writer.helper('pack_halves')}({name}.s{n}, {name}.s{n + 1})"
                for n in range(0, 8 * is_half, 2)
            )
            place = f"own * {pitch} + {out.index((point[column] - out.lane) // out.width)}"
            words = f"(uint4)({pairs})" if is_half else f"as_uint4({name})"
            out.line(f"if ({out.condition(mask) or 1}) staged[{place}] = {words};")

        out.line("#pragma unroll 1")
        with out.block(
            f"for (int own = 0; own < min({rows}, (int)({writer.size(total)} - first_row)); ++own)"
        ):
            out.line("const int member = thread, row = first_row + own;")
            places = places_of(out.variable("row", total), nest.rows)
            if column.extent <= 2 * self._choice.team * out.width:
                self._each(nest.group.columns, lambda point, mask: self._preload(places | point, mask))
            out.line(f"if (own == 0) {{\n{writer.await_inputs()}\n}}" * writer.chained)
            for reduction in nest.reductions:
                self._known[reduction] = self._reduce(reduction, places)
            self._each(nest.group.columns, keep)
            out.line("barrier(CLK_LOCAL_MEM_FENCE);")
        return "\n".join(
            [writer.local("uint4", "staged", rows * pitch, 16 * rows * pitch), *self._shared, out.text()]
        )

    def _preload(self, places: Places, mask: Mask) -> None:
        """A scale and a bias would otherwise start their way from memory only after the last barrier."""
        for load in self._nest.loads:
            if (
                load.source.role == "constant"
                and load.axes <= places.keys()
                and not any(map(sizes.reads_data, (*load.index, *load.mask)))
            ):
                self._out.value(masked(self._out.placed(load, places), mask))

    def _each(self, axes: tuple[Atom, ...], visit: Callable[[Places, Mask], None]) -> None:
        out, team = self._out, self._choice.team
        width, lane = (out.width, out.lane) if self._nest.along_columns else (1, 0)
        span = self._nest.inner_span(axes)
        vectors = count(span.outer) * (span.length // width)
        if isinstance(vectors, int) and sizes.ceil_div(vectors, team) * out.width <= _MOST_IN_REGISTERS:
            for start in range(0, vectors, team):
                vector = self._member + start
                visit(span.vector_places(vector, width, lane), values.inside([vector], [vectors]))
        else:
            out.line("#pragma unroll 4")
            with out.loop("vector", vectors, "member", step=team) as vector:
                visit(span.vector_places(vector, width, lane), ())

    def _reduce(self, reduction: Value, places: Places) -> Value:
        out = self._out
        body, axes = reduction.args
        partial = out.accumulator(reduction, vector=out.width > 1)

        def add(point: Places, mask: Mask) -> None:
            term = masked(out.placed(body, places | point, self._known), mask)
            out.accumulate(
                reduction.op,
                partial,
                values.holds(*mask).where(term, values.neutral_element(reduction.op, term.dtype)),
            )

        self._each(axes, add)
        total = partial
        if self._nest.along_columns and out.width > 1:
            total = out.accumulator(reduction, vector=False)
            out.accumulate(reduction.op, total, out.across_lanes(reduction.op, partial))
        self._share(reduction, total)
        return total

    def _share(self, reduction: Value, total: Value) -> None:
        """Leave the whole team's result with each member."""
        out, writer, team, name = self._out, self._writer, self._choice.team, total.args[0]
        vector = out.is_vector(total)
        c_type = writer.computed_type(total.dtype, out.width if vector else 1)

        def add(text: str) -> None:
            other = writer.fresh("other")
            out.line(f"const {c_type} {other} = {text};")
            out.accumulate(reduction.op, total, out.hole(other, total.dtype, vector=vector))

        if isinstance(self._choice, SubgroupTeams):
            shared, function = self._local(c_type, 4), REDUCTIONS[reduction.op]
            out.line(f"{name} = sub_group_reduce_{function}({name});")
            out.line(f"if (get_sub_group_local_id() == 0) {shared}[get_sub_group_id()] = {name};")
            out.line("barrier(CLK_LOCAL_MEM_FENCE);")
            out.line(f"{name} = {shared}[0];")
            with out.block("for (uint subgroup = 1; subgroup < get_num_sub_groups(); ++subgroup)"):
                return add(f"{shared}[subgroup]")
        shuffles = writer.capabilities.ptx and self._nest.along_columns and total.dtype == FLOAT32
        done = min(team, _WARP) if shuffles else 1
        for bit in range(done.bit_length() - 1):
            add(f"{writer.helper('from_lane')}({name}, {1 << bit})")
        spacing = 1 if self._nest.along_columns else self._teams
        while done < team:
            ways = min(team // done, 16)
            shared = self._local(c_type, max(total.dtype.itemsize, 4) * (out.width if vector else 1))
            out.line(f"{shared}[thread] = {name};")
            out.line("barrier(CLK_LOCAL_MEM_FENCE);")
            first = f"thread - member / {done} % {ways} * {done * spacing}"
            out.line(f"{name} = {shared}[{first}];")
            for way in range(1, ways):
                add(f"{shared}[{first} + {way * done * spacing}]")
            done *= ways
        return None

    def _local(self, c_type: str, item_size: int) -> str:
        """An array in local memory, with an element for each work-item."""
        name, length = self._writer.fresh("shared"), self._choice.group_size
        self._shared.append(self._writer.local(c_type, name, length, length * item_size))
        return name


def stage_rows(writer: KernelWriter, prologue: Group, threads: int, rows: int, pitch: int) -> str:
    """Leaves `rows` from `first_row` on in the local array `staged`, `pitch` times 16 bytes apart."""
    width = 16 // prologue.stores[0].buffer.dtype.itemsize
    return _TeamKernel(Teams(width, threads, threads), writer, Nest(prologue)).stage(rows, pitch)


def choices(group: Group, capabilities: Capabilities, work: int) -> Costs:
    """`work` is the number of elements of the group's index space."""
    nest, busy = Nest(group), capabilities.compute_units * 512  # work-items that keep the device busy
    buffers = (*(load.source for load in nest.loads), *(item.buffer for item in group.stores))
    widest = 8 if min(item.dtype.itemsize for item in buffers if item.role != "constant") <= 2 else 4
    if not (capabilities.registers or nest.reductions) and all(
        item.buffer.dtype.itemsize == 1 for item in group.stores
    ):
        widest = 16  # which spreads the work on a dynamic range over more codes
    largest = power_of_two_at_most(min(capabilities.max_work_group, 256))
    short = nest.terms <= 16 or (nest.windowed and work >= busy // 8)
    if not nest.reductions or nest.ragged or (short and not group.columns and not nest.along_columns):
        return ranked(_points(nest, work / busy, widest, largest, capabilities))
    rows = max(work // max(sizes.estimate(count(group.columns)), 1), 1)
    # Each reduction passes its partial results through local memory, in up to two rounds.
    room = capabilities.local_memory / (
        16 * len(nest.reductions) * (1 if nest.along_columns else widest // 2)
    )
    return ranked(_teams(nest, rows / busy, widest, min(largest, power_of_two_at_most(room)), capabilities))


def _points(nest: Nest, load: float, widest: int, largest: int, device: Capabilities) -> list[Choice]:
    """`load` is how many elements there are for each work-item that the device can keep busy."""
    span = nest.span(nest.group.axes)
    lanes_end_apart = any(not axes_of(length).isdisjoint(span.run) for length in nest.ragged.values())
    if lanes_end_apart or nest.lookups_along(span) > MOST_LOOKUPS:
        return [Points(1, 1, min(largest, threads)) for threads in (128, 256)]
    width = widest_dividing(span.length, widest)
    fitting = min(width, max(2, power_of_two_at_most(4 * load)), 4 if nest.windowed else width)
    unrolls = [1]
    if nest.windowed and span.outer and all(map(is_unrolled, nest.reductions)):
        stepped = span.outer[-1].extent
        even = [size for size in (4, 7, 2) if is_multiple(stepped, size) and size * nest.terms <= 200]
        shared = even or [size for size in (4, 2) if size * nest.terms <= 100]
        if _is_long(nest, device):
            line = max(map(_line_of, nest.reductions))
            shared = [size for size in shared if 6 * (3 * size + 2 * line) <= registers.for_others(device)]
        unrolls = [*(size for size in shared if 2 * load >= size * fitting), 1, *shared]
    elif not nest.reductions and nest.gathers(span) and _stepped_axis(nest, span, 4):
        unrolls = [4, 1] if load > 4 * fitting and not device.registers else [1]
    options = itertools.product(
        (fitting, width, max(width // 2, 1)), unrolls, (256, 128) if load > 8 else (128, 256)
    )
    return [Points(size, unroll, min(largest, threads)) for size, unroll, threads in options]


def _teams(nest: Nest, load: float, widest: int, largest: int, capabilities: Capabilities) -> list[Choice]:
    """`load` is how many rows there are for each work-item that the device can keep busy."""
    if nest.along_columns:
        swept = (nest.group.columns, *(item.args[1] for item in nest.reductions))
        width = min(widest_dividing(nest.inner_span(axes).length, widest) for axes in swept if axes)
        vectors = math.ceil(nest.terms / width)
        team = power_of_two_at_least(vectors / (4 if load * vectors >= 4 else 1))
    else:
        # Few results are spread thin, since each is a long wait.
        width = widest_dividing(nest.span(nest.rows).length, min(widest, max(2, int(load * nest.terms))))
        team = power_of_two_at_most(min(width / load, nest.terms / 4))
    most = largest if nest.along_columns else max(largest // 4, 1)
    teams = [min(max(int(team * factor), 1), most) for factor in (1, 2, 0.5, 4, 0.25)]
    teams.append(min(teams[-1], 128))  # which every chain can take
    options: list[Choice] = [
        Teams(width, size, min(max(size, 128), largest) if nest.along_columns else largest) for size in teams
    ]
    if (
        capabilities.has_subgroups
        and nest.along_columns
        and all(item.op != "product" and item.dtype == FLOAT32 for item in nest.reductions)
    ):
        whole = [SubgroupTeams(width, size, size) for size in teams if size >= 16]
        options = [*whole, *options] if teams[0] >= 64 else [*options, *whole]
    return options
