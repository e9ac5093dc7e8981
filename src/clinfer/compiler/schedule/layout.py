"""The order of each stored tensor's axes in memory, and the type that it is stored in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.dtypes import FLOAT16, FLOAT32
from clinfer.compiler.ir.indexing import offset_of, stride_along
from clinfer.compiler.ir.rewriting import replace_loads, substitute, walk
from clinfer.compiler.ir.sizes import Atom, Size, axes_of
from clinfer.compiler.ir.tensor import Attention, Call, Input, Tensor, compute
from clinfer.compiler.ir.values import Value, loads_in
from clinfer.compiler.schedule.drafts import Draft
from clinfer.compiler.schedule.formats import Format
from clinfer.compiler.schedule.groups import Product
from clinfer.compiler.schedule.precision import is_statistic
from clinfer.compiler.schedule.recurrences import halved_input
from clinfer.compiler.schedule.samples import Sampling, sampling_in
from clinfer.compiler.schedule.target import Target
from clinfer.compiler.schedule.views import dimension_along
from clinfer.runtime.description import Precision

Formats = Mapping[Tensor, Format]
_RUN = 8


@dataclass(frozen=True)
class Layout:
    order: tuple[int, ...]  # outermost first; an axis along which nothing varies is left out
    dtype: np.dtype

    def strides(self, tensor: Tensor) -> tuple[Size, ...]:
        inner = {axis: self.order[place + 1 :] for place, axis in enumerate(self.order)}
        return tuple(
            sizes.product(tensor.shape[other] for other in inner[axis]) if axis in inner else 0
            for axis in range(tensor.rank)
        )

    def with_innermost(self, axis: int | None) -> "Layout":
        if axis is None:
            return self
        return replace(self, order=(*(other for other in self.order if other != axis), axis))


def row_major(tensor: Tensor) -> Layout:
    return Layout(tuple(axis for axis, size in enumerate(tensor.shape) if size != 1), tensor.dtype)


@dataclass(frozen=True)
class _Need:
    """What a kernel asks of one operand."""

    field: str
    innermost: int | None
    dtype: np.dtype | None
    strict: bool  # otherwise any order will do, though this one is fastest


def _needs(draft: Draft, target: Target, formats: Formats) -> list[_Need]:
    core = draft.core
    if isinstance(core, Product):
        rules = target.operand_rules(core.format)
        strict = rules.alignment > 0 or core.winograd or bool(core.left.mask)
        return [_Need("left", dimension_along(core.left, core.inner[-1]), rules.dtype, strict)]
    if not isinstance(core, Attention):
        return []
    dtype = target.operand_rules(formats[draft.writes[0]]).dtype
    along = {"query": core.depth, "key": core.depth, "value": core.axes[-1]}
    return [
        _Need(name, dimension_along(getattr(core, name), axis), dtype, True) for name, axis in along.items()
    ]


class _Planner:
    def __init__(
        self, target: Target, pinned: set[Tensor], wide: set[Tensor], formats: Formats, precision: Precision
    ):
        self.layouts: dict[Tensor, Layout] = {tensor: row_major(tensor) for tensor in pinned}
        self.drafts: list[Draft] = []
        self._target, self._wide, self._formats = target, wide, formats
        self._half_activations = precision == "fp16" and target.traits.half_activations
        self._wanted: dict[Tensor, _Need] = {}
        self._copies: dict[tuple[Tensor, Layout], Tensor] = {}

    def plan(self, drafts: Sequence[Draft]) -> None:
        samplings = {draft: sampling_in(draft) for draft in drafts}
        for draft in reversed(drafts):
            if (sampling := samplings.get(draft)) and sampling.repays_copy:
                self._wanted.setdefault(sampling.image, _Need("", sampling.dimension, None, False))
            for need in _needs(draft, self._target, self._formats):
                self._wanted[getattr(draft.core, need.field).source] = need
            if isinstance(draft.core, Call) and (driven := halved_input(draft.core, self._wide)) is not None:
                self.layouts[driven] = replace(self.layouts[driven], dtype=FLOAT16)
        for draft in drafts:
            for need in _needs(draft, self._target, self._formats):
                self._satisfy(draft, need)
            if (sampling := samplings.get(draft)) and sampling.repays_copy:
                self._turn_image(draft, sampling)
            if not isinstance(draft.core, Call):
                self._place(draft, sampling.channel if sampling else None)
            self.drafts.append(draft)

    def _satisfy(self, draft: Draft, need: _Need) -> None:
        assert isinstance(draft.core, Product | Attention)
        load = getattr(draft.core, need.field)
        source = load.source
        present = self.layouts.setdefault(source, row_major(source))
        if isinstance(source.definition, Input) and source.definition.in_place:
            return
        wanted = Layout(present.with_innermost(need.innermost).order, need.dtype or present.dtype)
        if wanted == present or (wanted.dtype == present.dtype and not need.strict):
            return
        operand: dict[str, Any] = {need.field: self._copy(source, wanted).load(load.index, load.mask)}
        draft.core = replace(draft.core, **operand)

    def _turn_image(self, draft: Draft, sampling: Sampling) -> None:
        present = self.layouts.get(sampling.image)  # a constant has none yet, and gets the one that suits
        if present and sampling.dimension in present.order[:-1]:
            copy = self._copy(sampling.image, present.with_innermost(sampling.dimension))

            def from_copy(load: Value) -> Value:
                return copy.load(load.index, load.mask) if load.source is sampling.image else load

            draft.rewrite(lambda value: replace_loads(value, from_copy))

    def _copy(self, source: Tensor, wanted: Layout) -> Tensor:
        if (source, wanted) not in self._copies:
            copy = self._copies[source, wanted] = compute(
                source.shape, lambda *at: source.load(at), source.dtype
            )
            self.layouts[copy] = wanted
            if not source.is_constant:
                axes = copy.definition.axes  # type: ignore[union-attr]
                index = tuple(axes[axis].expr if axis in wanted.order else 0 for axis in range(source.rank))
                order = tuple(axes[axis] for axis in wanted.order)
                self.drafts.append(Draft(order, {copy: (index, source.load(index))}))
        return self._copies[source, wanted]

    def _place(self, draft: Draft, innermost: Atom | None) -> None:
        ((tensor, (index, value)),) = draft.stores.items()
        dimension = {place.atom: axis for axis, place in enumerate(index) if not isinstance(place, int)}
        core = draft.core
        if isinstance(core, Product):
            grouped = core.packed.source.is_constant
            order = (*((*core.rows, *core.batch) if grouped else (*core.batch, *core.rows)), *core.columns)
        else:
            order = draft.axes if core else self._order_of_reads(draft, value)
            order = tuple(sorted(order, key=lambda axis: axis is innermost))
        if tensor not in self.layouts:
            need = self._wanted.get(tensor)
            layout = Layout(tuple(dimension[axis] for axis in order), self._storage(tensor, draft, value))
            if need and (core is None or (core and layout.order[-1:] == (need.innermost,))):
                layout = Layout(layout.with_innermost(need.innermost).order, need.dtype or layout.dtype)
                keeps_range = tensor in self._wide and tensor.dtype == FLOAT32
                layout = replace(layout, dtype=FLOAT32) if keeps_range else layout
            self.layouts[tensor] = layout
        if core is None and draft.columns is None:
            order = tuple(sorted(order, key=lambda axis: self.layouts[tensor].order.index(dimension[axis])))
        draft.axes = order = tuple(sorted(order, key=lambda axis: axis is innermost))
        for load in loads_in(*draft.expressions):
            if load.source not in self.layouts:
                self.layouts[load.source] = _constant_layout(load, order[-1] if order else None)

    def _order_of_reads(self, draft: Draft, value: Value) -> tuple[Atom, ...]:
        """Follow the largest operand, so that an elementwise step keeps the layout that it is given."""
        loads = [
            load for load in loads_in(value) if load.source in self.layouts and not load.source.is_constant
        ]
        if not loads:
            return draft.axes
        main = max(loads, key=lambda load: (len(load.axes.intersection(draft.axes)), load.source.serial))
        address = offset_of(
            [*map(_without_lookups, main.index)], self.layouts[main.source].strides(main.source)
        )
        steps = {axis: _least_step(address, axis) for axis in draft.axes}
        if (
            0 in steps.values()
            and steps[draft.axes[-1]] == 0
            and self.layouts[main.source] == row_major(main.source)
        ):
            return draft.axes
        return tuple(sorted(draft.axes, key=lambda axis: -(steps[axis] or np.inf)))

    def _storage(self, tensor: Tensor, draft: Draft, value: Value) -> np.dtype:
        if tensor.dtype == FLOAT16:
            keeps_half = self._target.traits.half_activations and not _holds_statistics(draft, value)
            return FLOAT16 if keeps_half else FLOAT32
        if tensor.dtype != FLOAT32 or not self._half_activations or tensor in self._wide:
            return tensor.dtype
        if draft.core is not None:
            return FLOAT32 if self._formats[tensor].left == FLOAT32 else FLOAT16
        between_products = any(
            self.layouts[item].dtype == FLOAT16 for item in draft.reads if item in self.layouts
        )
        return FLOAT16 if between_products and not _holds_statistics(draft, value) else FLOAT32


def _without_lookups(place: Size) -> Size:
    """A looked-up index is taken to step along with the axes that it depends on."""

    def stand_in(atom: Atom) -> Size:
        return sizes.total(axis.expr for axis in atom.axes) if atom.reads_data else atom.expr

    terms = sizes.terms_of(place).items()
    return sizes.total(factor * sizes.product(map(stand_in, atoms)) for atoms, factor in terms)


def _holds_statistics(draft: Draft, value: Value) -> bool:
    return not draft.columns and any(map(is_statistic, walk(value)))


def _least_step(address: Size, axis: Atom) -> float:
    """An axis that joins heads has long runs of short steps, however far apart the heads lie."""
    whole = average_step(address, axis)
    if sizes.estimate(axis.extent) <= _RUN:
        return whole
    first = sizes.new_axis(_RUN)
    step = stride_along(substitute(address, {axis: first.expr}), first)
    return min(whole, abs(step)) if isinstance(step, int) and step else whole


def average_step(address: Size, axis: Atom) -> float:
    if axis not in axes_of(address) or sizes.estimate(axis.extent) < 2:
        return 0
    origin: dict[Atom, Size] = dict.fromkeys(axes_of(address), 0)
    span = substitute(address, origin | {axis: axis.extent - 1}) - substitute(address, origin)
    return abs(sizes.estimate(span)) / (sizes.estimate(axis.extent) - 1)


def _constant_layout(load: Value, innermost: Atom | None) -> Layout:
    source = load.source
    layout = Layout(tuple(axis for axis, varies in enumerate(source.varies) if varies), source.dtype)
    along = dimension_along(load, innermost) if innermost else None
    return layout.with_innermost(along if along in layout.order else None)


def choose_layouts(
    drafts: Sequence[Draft],
    target: Target,
    pinned: set[Tensor],
    wide: set[Tensor],
    formats: Formats,
    precision: Precision,
) -> tuple[list[Draft], dict[Tensor, Layout]]:
    """Also adds a copy where an operand can't be stored as its kernel needs. Most fuse into the producer."""
    planner = _Planner(target, pinned, wide, formats, precision)
    planner.plan(drafts)
    return planner.drafts, planner.layouts
