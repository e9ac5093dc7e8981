"""What the templates of products and attention leave open: operand addresses, scores and the epilogue."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import nullcontext

import numpy as np

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.dtypes import FLOAT16, FLOAT32, is_float
from clinfer.compiler.ir.indexing import flat_place, is_multiple, separate, stride_along
from clinfer.compiler.ir.rewriting import substitute, walk
from clinfer.compiler.ir.sizes import Atom, Size, axes_of
from clinfer.compiler.ir.tensor import Attention
from clinfer.compiler.ir.values import Mask, Value, loads_in, tidy_mask
from clinfer.compiler.kernels.emitter import Emitter
from clinfer.compiler.kernels.nests import widest_dividing
from clinfer.compiler.kernels.operations import literal
from clinfer.compiler.kernels.writer import KernelWriter
from clinfer.compiler.schedule.groups import DOT, LOG_TOTAL, PAIR, RESULT, Group, Product, Store, count
from clinfer.compiler.schedule.operands import places_of

_MOST_EARLY_LOADS = 3


class _Epilogue:
    """The C variables `batch` and `row` say where a result lies."""

    def __init__(
        self,
        writer: KernelWriter,
        group: Group,
        batch: tuple[Atom, ...],
        rows: tuple[Atom, ...],
        columns: tuple[Atom, ...],
    ) -> None:
        self._writer, self._stores = writer, group.stores
        self._result = group.core.result if isinstance(group.core, Product) else RESULT
        self._paired = isinstance(group.core, Product) and group.core.paired
        self.sum_type = writer.computed_type(self._result.dtype)
        self._batch, self._rows, self._columns = batch, rows, columns
        self.batches, self.rows, self.columns = count(batch), count(rows), count(columns)
        self._early: dict[tuple[str, Hashable], dict[Value, str]] = {}  # loads that have been made already
        self._tables: dict[Value, str] = {}  # those whose values lie in local memory, by column

    def _at_row(self, out: Emitter, row: str) -> dict[Atom, Size]:
        places = places_of(out.variable("batch", self.batches), self._batch)
        return places | places_of(out.variable(row, self.rows), self._rows)

    def widest(self, limit: int) -> int:
        return widest_dividing(self.columns, limit)

    def fetch_early(
        self, placing: str, row: str, column: str, length: int, result: str, slot: Hashable
    ) -> str:
        """Statements that read what `finish` needs for this result and slot. `placing` says where it lies."""
        if self._paired or any(store.mask for store in self._stores):
            return ""
        parts = self._parts_of(result, length)
        return "".join(
            self._fetch_early(placing, row, f"({column} + {start})", self.widest(length), part, slot)
            for start, part in parts
        )

    def take_tables(self, places: Sequence[str]) -> list[str]:
        """Where some of the epilogue's rows of floats, one for each column, start in global memory.

        The caller copies each to local memory, where the column's number added to its place finds a value.
        """
        starts: list[str] = []
        whole = [store.value for store in self._stores if not store.mask]  # a part's row may end early
        for load in loads_in(*whole) if self.widest(4) == 4 and not self._paired else ():
            start = load.index[0] - flat_place(self._columns)
            is_row = load.source.dtype == FLOAT32 and not load.mask and isinstance(start, int)
            if is_row and start % 4 == 0 and len(starts) < len(places):
                self._tables[load] = places[len(starts)]
                starts.append(f"{self._writer.buffer(load.source)} + {start}")
        return starts

    def _parts_of(self, run: str, length: int) -> list[tuple[int, str]]:
        """The vectors in which a run of results is stored, each with its first column."""
        width = self.widest(length)
        lanes = ("".join(f"{start + lane:x}" for lane in range(width)) for start in range(0, length, width))
        return [
            (number * width, f"{run}.s{own}" if width < length else run) for number, own in enumerate(lanes)
        ]

    def _fetch_early(
        self, placing: str, row: str, column: str, width: int, result: str, slot: Hashable
    ) -> str:
        out, loads = Emitter(self._writer, width), loads_in(*(store.value for store in self._stores))
        names = self._early[result, slot] = {
            load: self._writer.fresh("early")
            for load in loads[:_MOST_EARLY_LOADS]
            if load.dtype == FLOAT32
            and {*self._columns} <= load.axes <= {*self._columns, *self._rows, *self._batch}
            and not sizes.reads_data(load.index[0])
        }
        for name in names.values():
            out.line(f"{self._writer.computed_type(FLOAT32, width)} {name};")
        with out.block():
            out.line(placing)
            out.line(f"const int own_row = min((int){row}, {self._writer.size(self.rows - 1)});")
            out.line(
                f"const int vector = min({column} / {width}, {self._writer.size(self.columns // width - 1)});"
            )
            first = out.variable("vector", self.columns // width) * width
            places = self._at_row(out, "own_row") | places_of(first + out.lane, self._columns)
            for load, name in names.items():
                out.line(f"{name} = {out.widened(out.placed(load, places), width)};")
        return out.text() * bool(names)

    def finish(
        self, row: str, vector: str, width: int, results: Sequence[str], step: int = 1, slot: Hashable = None
    ) -> str:
        """Store whole vectors, all inside the matrix: the `vector`th of its row, and each `step` on."""
        dtype, lines, names = self._result.dtype, [], []
        for result in results:
            names.append(name := result if result.isidentifier() else self._writer.fresh("result"))
            lines += [f"const {self._writer.computed_type(dtype, width)} {name} = {result};"] * (
                name != result
            )
            self._early[name, slot] = self._early.get((result, slot), {})
        parts: dict[tuple[Mask, bool], list[Store]] = defaultdict(list)
        for store in self._stores:
            parts[store.mask, self._goes_by_pairs(store)].append(store)
        for (mask, by_pairs), stores in parts.items():
            out = Emitter(self._writer, width // (1 + by_pairs))
            first = out.variable(vector, sizes.maximum(self.columns // width - step * (len(results) - 1), 1))
            vectors = [((first + number * step) * width, name) for number, name in enumerate(names)]
            places = self._at_row(out, row)
            with out.block():
                for together in [[item] for item in vectors] if mask else [vectors]:
                    self._store(out, stores, places, together, by_pairs, slot)
            lines.append(out.text())
        return "\n".join(["{", *lines, "}"]) if len(lines) > 1 else lines[0]

    def _goes_by_pairs(self, store: Store) -> bool:
        """Even columns are then one vector, and odd ones another."""
        return self._paired and (
            stride_along(store.address, self._columns[0]) != 1
            or any(part in PAIR for part in walk(store.value))
        )

    def _store(
        self,
        out: Emitter,
        stores: Sequence[Store],
        row: dict[Atom, Size],
        vectors: Sequence[tuple[Size, str]],
        by_pairs: bool,
        slot: Hashable,
    ) -> None:
        """Each vector is its first column, and the variable that holds it."""
        placed: list[Store] = []
        mask: Mask = ()
        for start, name in vectors:
            whole = out.hole(name, self._result.dtype, vector=out.width > 1)
            halves = [out.hole(f"{name}.{part}", FLOAT32, vector=out.width > 1) for part in ("even", "odd")]
            for odd in range(1 + by_pairs):
                margins = tidy_mask(substitute(stores[0].mask, places_of(start + odd, self._columns)))
                if margins == (-1,):
                    continue
                known = {
                    self._result: halves[odd] if by_pairs else whole,
                    **dict(zip(PAIR, halves, strict=True)),
                }
                known[LOG_TOTAL] = out.hole("log_total", FLOAT32, vector=False)
                for load, early in self._early.get((name, slot), {}).items():
                    known[load] = out.hole(early, FLOAT32, vector=out.width > 1)
                for load, table in self._tables.items():
                    address = f"(__local const float{out.width}*)({table} + ({out.index(start)}))"
                    known[load] = out.hole(f"(*{address})", FLOAT32, vector=True)
                column = places_of(start + odd + out.lane * (1 + by_pairs), self._columns)
                placed += out.placed_stores(stores, row | column, known)
                mask = margins
        with out.block(f"if ({out.condition(mask)})") if mask else nullcontext():
            out.store(placed)

    def prefetch(self, row: str, run: str, length: int) -> str:
        """Statements that fetch what `finish` will read and write for a row's `run`th `length` columns."""
        out, writer = Emitter(self._writer), self._writer
        first = out.variable(run, sizes.ceil_div(self.columns, length)) * length
        places = self._at_row(out, row) | places_of(first, self._columns)
        loads = loads_in(*(store.value for store in self._stores))
        touched = [(store.buffer, store.address, True) for store in self._stores]
        touched += [(load.source, load.index[0], False) for load in loads if load.source.role != "constant"]
        for buffer, address, written in touched if self._columns else ():
            if stride_along(address, self._columns[-1]) == 1 and not sizes.reads_data(address):
                start = (
                    f"{writer.buffer(buffer, written=written)} + ({out.index(substitute(address, places))})"
                )
                for line in range(0, length, 64 // buffer.dtype.itemsize):
                    out.line(f"__builtin_prefetch({start} + {line});")
        return out.text()

    def finish_runs(
        self,
        row: str,
        column: str,
        runs: Sequence[str],
        length: int,
        spacing: int,
        tile: int,
        slot: Hashable = None,
    ) -> str:
        """Store vectors of `length` results from `column` on, `spacing` apart, in a tile `tile` wide."""
        width, first = self.widest(length), self._writer.fresh("vector")
        lines = [f"const int {first} = {column} / {width};"]
        if is_multiple(self.columns, tile) and width == length:
            return "\n".join([*lines, self.finish(row, first, width, runs, spacing // width, slot)])
        for number, run in enumerate(runs):
            for start, part in self._parts_of(run, length):
                lines += [
                    f"if ({column} + {number * spacing + start} < {self._writer.size(self.columns)}) {{",
                    f"const int vector = {first} + {(number * spacing + start) // width};",
                    self.finish(row, "vector", width, [part], slot=slot),
                    "}",
                ]
        return "\n".join(lines)


class ProductHoles(_Epilogue):
    """The left operand's address is a row's offset plus a depth's. So is each index that padding bounds."""

    def __init__(self, writer: KernelWriter, group: Group) -> None:
        assert isinstance(group.core, Product)
        self.product = product = group.core
        super().__init__(writer, group, product.batch, product.rows, product.columns)
        self.depth, self.channels = count(product.inner), product.inner[-1].extent
        self.left = "staged" if product.prologue else writer.buffer(product.left.source)
        self.packed = writer.buffer(product.packed.source)
        bounded, self._limits = _pair_up(product.left.mask)
        self.bounds = len(bounded)
        parts = [separate(size, frozenset(product.inner)) for size in (product.left.index[0], *bounded)]
        self._depth_parts, self._row_parts = zip(*(part for part in parts if part is not None), strict=True)

    def _assign(self, out: Emitter, parts: Sequence[Size], offset: str, bound: str) -> str:
        for number, part in enumerate(parts):
            out.line(f"{bound.format(number - 1) if number else offset} = {out.index(part)};")
        return out.text()

    def locate_row(self, row: str, offset: str, bound: str) -> str:
        """Statements that set `offset`, and `bound` with each bound's number in its braces."""
        out = Emitter(self._writer)
        return self._assign(out, substitute(self._row_parts, self._at_row(out, row)), offset, bound)

    def locate_tile_row(self, first: str, row: str, height: int, offset: str, bound: str) -> str:
        """The same for a row of the tile that starts at `first`. One past the end stands for the last."""
        out, index = Emitter(self._writer), self._writer.index_type
        if is_multiple(self.rows, height):
            out.line(f"const {index} row_tile = (u{index}){first} / {height}, own_row = {row};")
            flat = out.variable("row_tile", self.rows // height) * height + out.variable("own_row", height)
        else:
            out.line(
                f"const {index} row = min({first} + {row}, ({index}){self._writer.size(self.rows - 1)});"
            )
            flat = out.variable("row", self.rows)
        places = places_of(out.variable("batch", self.batches), self._batch) | places_of(flat, self._rows)
        return self._assign(out, substitute(self._row_parts, places), offset, bound)

    def locate_depth(self, chunk: str, chunk_size: Size, offset: str, bound: str) -> str:
        """The same for the start of a chunk of the depth. `chunk_size` divides the channels."""
        out = Emitter(self._writer)
        *taps, channel = self.product.inner
        per_tap = self.channels // chunk_size
        number = out.variable(chunk, count(taps) * per_tap)
        places = places_of(number // per_tap, taps) | {
            channel: (number % per_tap if taps else number) * chunk_size
        }
        return self._assign(out, substitute(self._depth_parts, places), offset, bound)

    def factors(self, block: str, vector: str, width: int, scale: str, zero: str) -> str:
        """Statements that set the scales and zero points of a block, for the `vector`th `width` columns."""
        factors, out = self.product.factors, Emitter(self._writer, width)
        assert factors is not None
        vectors, blocks = factors.column.extent // width, factors.block.extent
        with out.block():
            out.line(f"const int own_block = min((int)({block}), {blocks - 1});")
            out.line(f"const int own_vector = min((int)({vector}), {vectors - 1});")
            places = {
                factors.block: out.variable("own_block", blocks),
                factors.column: out.variable("own_vector", vectors) * width + out.lane,
            }
            for name, value in ((scale, factors.scale), (zero, factors.zero)):
                out.line(f"{name} = {out.widened(out.placed(value, places), width)};")
        return out.text()

    def prefetch_factors(self, block: str, column: str, ahead: int) -> str:
        """Statements that fetch what lies so many elements after a block's scale and zero point."""
        factors, out = self.product.factors, Emitter(self._writer)
        assert factors is not None
        places = {
            axis: out.variable(f"({name})", axis.extent)
            for axis, name in ((factors.block, block), (factors.column, column))
        }
        for load in loads_in(factors.scale, factors.zero):
            address = out.index(substitute(load.index[0], places) + ahead)
            out.line(f"__builtin_prefetch({self._writer.buffer(load.source)} + ({address}), 0, 2);")
        return out.text()

    def fetch_factor(self, name: str, block: str, column: str, target: str) -> str:
        """Statements that give a word a scale's or a zero point's bits. To convert them would be to wait."""
        factors, out = self.product.factors, Emitter(self._writer)
        assert factors is not None
        with out.block():
            out.line(f"const int own_block = min((int)({block}), {factors.block.extent - 1});")
            out.line(f"const int own_column = min((int)({column}), {factors.column.extent - 1});")
            places = {
                factors.block: out.variable("own_block", factors.block.extent),
                factors.column: out.variable("own_column", factors.column.extent),
            }
            loads = loads_in(getattr(factors, name))
            for load in loads:
                bits = self._writer.stored_type(np.dtype(f"u{load.source.dtype.itemsize}"))
                address = out.index(substitute(load.index[0], places))
                out.line(
                    f"{target} = ((__global const {bits}*){self._writer.buffer(load.source)})[{address}];"
                )
        return out.text() * bool(loads)

    def factor(self, name: str, bits: str) -> str:
        """The float that such a word stands for."""
        value = getattr(self.product.factors, name)
        if value.op == "const":
            return literal(self._writer, value)
        dtype = loads_in(value)[0].source.dtype
        if dtype == FLOAT16:
            return f"{self._writer.helper('unpack_halves')}({bits}).x"
        return f"as_float({bits} << {32 - 8 * dtype.itemsize})" if is_float(dtype) else f"(float){bits}"

    def inside(self, row_bound: str, depth_bound: str) -> str:
        tests = [
            f"(uint)({row_bound.format(number)} + {depth_bound.format(number)}) < {self._writer.size(limit)}"
            for number, limit in enumerate(self._limits)
        ]
        return " && ".join(tests) or "1"


def _pair_up(mask: Sequence[Size]) -> tuple[list[Size], list[Size]]:
    """Margins as indices that must lie from 0 up to a limit."""
    indices, limits, margins = [], [], list(mask)
    while margins:
        low = margins.pop(0)
        high = next((item for item in margins if not axes_of(low + item)), None)
        if high is not None:
            margins.remove(high)
        indices.append(low)
        limits.append(sizes.LARGEST if high is None else sizes.maximum(low + high + 1, 0))
    return indices, limits


def alignment_of(load: Value, along: Atom) -> int:
    """How many neighbours along this axis can be read at once."""
    start = substitute(load.index[0], {along: 0})
    return min(widest_dividing(size, 8) for size in (start, along.extent))


class AttentionHoles(_Epilogue):
    """Rows are queries, and columns the features of a value."""

    def __init__(self, writer: KernelWriter, group: Group, *, marks_each_score: bool = True) -> None:
        assert isinstance(group.core, Attention)
        self._marks_each_score = marks_each_score
        self.attention = attention = group.core
        *batch, row, feature = attention.axes
        super().__init__(writer, group, tuple(batch), (row,), (feature,))
        self.keys, self.depth = attention.keys.extent, int(attention.depth.extent)

    def scale(self, c_type: str, total: str, greatest: str) -> str:
        """The factor for a row's sums. Its total weight is 0 without keys, or if all scores are -inf."""
        keys, zeroes = self._writer.size(self.keys), self.attention.zeroes
        empty = f"{keys} ? NAN : 0.0f" if zeroes == "none" else "0.0f"
        spoilt = f" || {greatest} == MAXFLOAT" * (zeroes == "nan")
        return f"{total} == 0.0f{spoilt} ? ({c_type})({empty}) : 1.0f / {total}"

    def log_total(self, total: str, greatest: str) -> str:
        """Declares it for a row's epilogue, if that has a use for it."""
        is_used = LOG_TOTAL in walk(*(store.value for store in self._stores))
        return f"const float log_total = {greatest} + log({total});" * is_used

    def _operand(self, name: str) -> tuple[Value, Atom, Atom]:
        attention = self.attention
        return {
            "query": (attention.query, self._rows[0], attention.depth),
            "key": (attention.key, attention.keys, attention.depth),
            "value": (attention.value, attention.keys, self._columns[0]),
        }[name]

    def _at(self, out: Emitter, axis: Atom, position: str) -> dict[Atom, Size]:
        return places_of(out.variable("batch", self.batches), self._batch) | {
            axis: out.variable(position, axis.extent)
        }

    def alignment(self, name: str) -> int:
        """How many features of a query, key or value can be read at once."""
        load, _, along = self._operand(name)
        return alignment_of(load, along)

    def point(self, name: str, position: str, target: str) -> str:
        """Statements that point `target` at one query, key or value, whose features are neighbours."""
        load, axis, along = self._operand(name)
        out = Emitter(self._writer)
        address = out.index(substitute(load.index[0], self._at(out, axis, position) | {along: 0}))
        out.line(f"{target} = {self._writer.buffer(load.source)} + ({address});")
        return out.text()

    def read(self, name: str, position: str, vector: str, width: int, target: str) -> str:
        """Statements that give `target` the `vector`th `width` features of one query, key or value."""
        load, axis, along = self._operand(name)
        out = Emitter(self._writer, width)
        with out.block():
            feature = out.variable(vector, along.extent // width) * width + out.lane
            out.line(
                f"{target} = "
                f"{out.widened(out.placed(load, self._at(out, axis, position) | {along: feature}), width)};"
            )
        return out.text()

    @staticmethod
    def has_few_queries(attention: Attention) -> bool:
        """As a page of a decoder's cache has, with few keys too."""
        rows, keys = attention.axes[-2].extent, attention.keys.extent
        return isinstance(rows, int) and isinstance(keys, int) and rows <= 16 and keys in (16, 32, 64)

    def widest_keys(self, limit: int) -> int:
        return widest_dividing(self.keys, limit)

    def score_keys(self, row: str, vector: str, width: int, dot: str) -> str:
        """As `score`, for one query and the `vector`th `width` keys."""
        out = Emitter(self._writer, width)
        with out.block():
            key = out.variable(vector, self.keys // width) * width + out.lane
            self._score(out, self._at(out, self._rows[0], row) | {self.attention.keys: key}, dot)
        return out.text()

    def score_last_keys(self, row: str, first: str, width: int, dot: str) -> str:
        """As `score_keys`, from any first key. Lanes past the last key repeat it."""
        out = Emitter(self._writer, width)
        key = out.variable(first, sizes.maximum(self.keys, 2)) + out.lane
        whole = f"if ({first} + {width} <= {self._writer.size(self.keys)})"
        for header, place in ((whole, key), ("else", sizes.minimum(key, self.keys - 1))):
            with out.block(header):
                self._score(out, self._at(out, self._rows[0], row) | {self.attention.keys: place}, dot)
        return out.text()

    def score(self, first_row: str, key: str, width: int, dot: str) -> str:
        """Statements that turn the variable `dot`, for `width` queries from `first_row` on, into scores."""
        out = Emitter(self._writer, width)
        with out.block():
            row = out.variable(first_row, sizes.maximum(self.rows, 2)) + out.lane
            places = self._at(out, self.attention.keys, key) | {
                self._rows[0]: sizes.minimum(row, self.rows - 1)
            }
            self._score(out, places, dot)
        return out.text()

    def _score(self, out: Emitter, places: dict[Atom, Size], dot: str) -> None:
        score = out.placed(self.attention.score, places, {DOT: out.hole(dot, FLOAT32, vector=out.width > 1)})
        # Left as a product, it could be fused with the subtraction of the greatest score.
        out.line(f"{dot} = {out.widened(score, out.width)}{' + 0.0f' * (score.op == 'mul')};")
        if self._marks_each_score and (marking := self.mark_nan(dot)):
            out.line(marking)

    def mark_nan(self, score: str) -> str:
        """Where NaN and infinity are to zero their row, they mark it, and leave its sums finite."""
        return f"{score} = {score} < MAXFLOAT ? {score} : MAXFLOAT;" * (self.attention.zeroes == "nan")
