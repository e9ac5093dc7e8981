"""From a lowered program to a plan: schedule it, write its kernels, and give each buffer a place."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from clinfer.compiler.constants import Constants, Packed, Unpacked, WhilePacking, pack
from clinfer.compiler.formulas import Formulas
from clinfer.compiler.halving import halved_inputs
from clinfer.compiler.heads import head_of
from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.notes import Notes
from clinfer.compiler.ir.sizes import Atom, Size
from clinfer.compiler.ir.tensor import Attention, Input, Program, Tensor
from clinfer.compiler.kernels.choice import Choice
from clinfer.compiler.kernels.families import DeviceTarget
from clinfer.compiler.kernels.workload import bytes_of, flops_of, tables_of
from clinfer.compiler.kernels.writer import Tables, function_text
from clinfer.compiler.launches import RunWriter, Use, Written
from clinfer.compiler.schedule.groups import (
    Buffer,
    Group,
    Product,
    ReadSizes,
    Routine,
    Schedule,
    buffers_of,
    count,
)
from clinfer.compiler.schedule.reuse import assign_slots
from clinfer.compiler.schedule.scheduler import schedule
from clinfer.compiler.subnormals import weights_and_biases
from clinfer.compiler.tuning import Results
from clinfer.device.capabilities import Capabilities
from clinfer.runtime import plan
from clinfer.runtime.description import Precision
from clinfer.runtime.precautions import NONE, Precautions

_REUSED: tuple[Literal["scratch", "counters"], ...] = ("scratch", "counters")


@dataclass(frozen=True)
class Options:
    capabilities: Capabilities
    precision: Precision = "fp32"
    fuse: bool = True
    tuned: Results = field(default_factory=dict)
    precautions: Precautions = NONE
    # With None, a plan is quick to make and can be read, but not run.
    packed: Packed | None = dict[str, np.ndarray]().get
    onlooker: plan.Onlooker | None = None


@dataclass(frozen=True)
class Planned:
    """A plan whose weights are yet to be packed. It holds nothing else of the model."""

    _compiled: plan.Compiled
    _unpacked: dict[str, Unpacked]

    @property
    def weight_bytes(self) -> int:
        return sum(item.nbytes for item in self._unpacked.values())

    def packed(self, packed: Packed | None, meanwhile: WhilePacking = lambda _: None) -> plan.Compiled:
        """Call it once."""
        return replace(self._compiled, constants=pack(self._unpacked, packed, meanwhile))


@dataclass
class _Pool:
    """What nested plans share."""

    constants: Constants
    sources: dict[plan.KernelSource, int] = field(default_factory=dict)
    fallbacks: dict[str, str] = field(default_factory=dict)


def make_plan(program: Program, options: Options, why_rows_mix: str | None) -> Planned:
    pool = _Pool(Constants(options.capabilities))
    when_written = options.onlooker.expect_no_more if options.onlooker else lambda: None
    planner = _Planner(program, _scheduled(program, options), options, pool)
    whole, halving = planner.make(when_written), planner.halving()
    whole = replace(whole, head=planner.head(halving.inputs if halving else ()))
    when_written()  # with the nested plans
    compiled = plan.Compiled(
        whole, tuple(pool.sources), (), tuple(pool.fallbacks.items()), why_rows_mix, halving
    )
    return Planned(compiled, pool.constants.unpacked())


def _kind_and_rows(groups: Sequence[Group], slot: Callable[[Size], int]) -> tuple[str, int | None]:
    match [group.core for group in groups]:
        case [Product() as product]:
            return "product", slot(count(product.rows))
        case [Attention() as attention]:
            return "attention", slot(attention.axes[-2].extent)
    return "other", None


def _scheduled(program: Program, options: Options) -> Schedule:
    taken, target = options.precautions, DeviceTarget(options.capabilities)
    precision: Precision = "fp32" if taken.no_half else options.precision
    return schedule(program, target, precision=precision, fuse=options.fuse, overflowed=taken.wide)


class _Planner:
    def __init__(self, program: Program, scheduled: Schedule, options: Options, pool: _Pool) -> None:
        self._program, self._schedule, self._options, self._pool = program, scheduled, options, pool
        self._runs: list[RunWriter] = []
        self._formulas, self._tables = Formulas(), Tables()
        self._places: dict[Buffer, plan.Place] = {}
        self._guards = list(program.notes.guards.values())
        self._known: set[Atom] = set()
        self._created = set(self._schedule.inputs)
        self._kernel_sizes: list[int] = []
        self._figures: dict[tuple[int, ...], tuple[Any, ...]] = {}  # by the identities of a launch's models

    def make(
        self, when_written: Callable[[], None] = lambda: None, choices: Mapping[Group, Choice] | None = None
    ) -> plan.Plan:
        stretches: list[list[Group]] = [[]]
        breaks: list[Group | ReadSizes] = []
        for step in self._schedule.steps:
            if isinstance(step, ReadSizes) or (isinstance(step.core, Routine) and step.core.call.on_host):
                breaks.append(step)
                stretches.append([])
            else:
                stretches[-1].append(step)
        if DeviceTarget(self._options.capabilities).traits.zeroes_subnormals:
            every = [step for step in self._schedule.steps if isinstance(step, Group)]
            self._pool.constants.without_subnormals |= weights_and_biases(every)
        options, runs, sizes_known = self._options, self._runs, []
        for groups in stretches:
            self._pool.constants.tables.update(*map(tables_of, groups))
            runs.append(
                RunWriter(
                    groups, options.capabilities, options.tuned, self._tables, options.onlooker, choices
                )
            )
            sizes_known.append(len(self._tables.sizes))
        uses = [(number, use.buffers) for number, run in enumerate(runs) for use in run.uses]
        for role in _REUSED:
            slots = assign_slots([buffers for _, buffers in uses], [number for number, _ in uses], role)
            self._places = {buffer: plan.Place(role, slot) for buffer, slot in slots.items()} | self._places
        written = [run.finish(self._place) for run in runs]
        when_written()

        inputs = self._arrays(self._schedule.inputs, self._program.inputs)
        self._known.update(*(tensor.symbols for tensor in self._program.inputs))
        segments, between = [], []
        for number, run in enumerate(runs):
            following = breaks[number] if number < len(breaks) else None
            segments.append(self._segment(run.uses, written[number], sizes_known[number], following))
            between += [self._break(following)] if following else []
        outputs = self._arrays(self._schedule.outputs, self._program.outputs)
        return plan.Plan(
            inputs,
            outputs,
            tuple(self._formulas.formulas),
            tuple(self._kernel_sizes),
            tuple(segments),
            tuple(between),
        )

    def halving(self) -> plan.Halving | None:
        if self._options.capabilities.shares_host_memory or not (inputs := halved_inputs(self._schedule)):
            return None
        source, sources = plan.KernelSource(function_text("gpu/widening.cl"), False), self._pool.sources
        return plan.Halving(inputs, sources.setdefault(source, len(sources)))

    def head(self, halved: Sequence[int]) -> plan.Head | None:
        """Once the plan is made."""
        head = head_of(self._schedule, self._runs[0].first_choices(), halved, self._options.capabilities)
        if head is None:
            return None
        parts = tuple(head.parts.values())
        program = Program(tuple(Tensor([part.size], part.dtype, Input("")) for part in parts), (), Notes())
        piece = _Planner(program, Schedule(tuple(head.choices), parts, ()), self._options, self._pool)
        piece._places = {part: plan.Place("shared", number) for number, part in enumerate(parts)}
        results = tuple(map(self._place, [*head.parts][1:]))
        number = self._schedule.inputs.index(head.source)
        return plan.Head(number, head.pieces, piece.make(choices=head.choices), results)

    def _place(self, buffer: Buffer) -> plan.Place:
        assert buffer.role != "local"
        if buffer not in self._places:
            number = self._pool.constants.number(buffer) if buffer.role == "constant" else len(self._places)
            self._places[buffer] = plan.Place(buffer.role, number)
        return self._places[buffer]

    def _arrays(self, buffers: Sequence[Buffer], tensors: Sequence[Tensor]) -> tuple[plan.Array, ...]:
        return tuple(
            plan.Array(self._place(buffer), buffer.dtype.name, tuple(map(self._formulas.slot, tensor.shape)))
            for buffer, tensor in zip(buffers, tensors, strict=True)
        )

    def _segment(
        self,
        uses: Sequence[Use],
        written: Sequence[Written],
        kernel_sizes_end: int,
        following: Group | ReadSizes | None,
    ) -> plan.Segment:
        slot = self._formulas.slot
        due = [guard for guard in self._guards if sizes.symbols_of(guard.margin) <= self._known]
        self._guards = [guard for guard in self._guards if not sizes.symbols_of(guard.margin) <= self._known]
        guards = tuple(
            plan.Guard(
                slot(guard.margin), guard.exact, guard.message, self._shown(guard.shown), guard.assumption
            )
            for guard in due
        )
        needs: dict[plan.Need, None] = {}
        for item in uses:
            own = set(item.alike.buffers.values() or buffers_of(item.alike.group))
            for buffer in item.buffers:
                if buffer.role != "constant":
                    size = buffer.size if buffer in own else buffer.size * item.chosen
                    early = buffer.size if buffer in own or item.is_general else 0
                    need = plan.Need(self._place(buffer), slot(size), slot(early), buffer.dtype.itemsize)
                    needs[need] = None
        # An empty array has no kernel, yet must exist by the time that it is handed over.
        wanted = [*(buffer for item in uses for buffer in item.buffers), *self._handed_over(following)]
        new = [
            buffer
            for buffer in dict.fromkeys(wanted)
            if buffer.role == "shared" and buffer not in self._created
        ]
        self._created.update(new)
        created = self._arrays(new, [buffer.contents for buffer in new if buffer.contents is not None])
        launches = tuple(map(self._launch, written))
        self._kernel_sizes += map(slot, list(self._tables.sizes)[len(self._kernel_sizes) : kernel_sizes_end])
        if isinstance(following, Group) and isinstance(
            following.core, Routine
        ):  # the sizes that its results must have
            for size in (size for result in following.core.call.results for size in result.shape):
                if sizes.symbols_of(size) <= self._known:
                    slot(size)
        return plan.Segment(
            len(self._formulas.formulas), kernel_sizes_end, guards, tuple(needs), created, launches
        )

    def _shown(self, item: Any) -> Any:
        if isinstance(item, Sequence):
            return tuple(map(self._shown, item))
        return self._formulas.slot(item) if sizes.symbols_of(item) <= self._known else None

    def _handed_over(self, following: Group | ReadSizes | None) -> Sequence[Buffer]:
        if isinstance(following, Group) and isinstance(following.core, Routine):
            return following.core.inputs
        return () if following else self._schedule.outputs

    def _launch(self, item: Written) -> plan.Launch:
        kernel, sources, slot = item.kernel, self._pool.sources, self._formulas.slot
        nodes = tuple(node for alike in item.groups for node in alike.group.nodes)
        models = [alike.model for alike in item.groups]
        if (key := tuple(map(id, models))) not in self._figures:
            totals = (slot(sizes.total(map(figure, models))) for figure in (flops_of, bytes_of))
            notes = (model.core.quantisation for model in models if isinstance(model.core, Product))
            self._figures[key] = (*totals, *_kind_and_rows(models, slot), tuple(filter(None, notes)))
        return plan.Launch(
            sources.setdefault(plan.KernelSource(kernel.source, kernel.exact_architecture), len(sources)),
            kernel.name,
            tuple(
                replace(self._place(buffer), kind="image") if buffer in kernel.images else self._place(buffer)
                for buffer in kernel.buffers
            ),
            tuple(self._place(buffer).number for buffer in kernel.listed),
            kernel.reads_sizes,
            tuple(start for _, start in kernel.starts),
            kernel.reports,
            slot(kernel.work_groups * kernel.work_group_size * item.chosen),
            slot(kernel.work_groups * kernel.work_group_size) if item.is_general else None,
            kernel.work_group_size,
            None if kernel.turn is None else slot(kernel.turn * kernel.work_group_size),
            nodes,
            item.choice,
            kernel.local_memory,
            *self._figures[key],
        )

    def _break(self, step: Group | ReadSizes) -> plan.Read | plan.HostStep:
        if isinstance(step, ReadSizes):
            self._known.update(*map(sizes.symbols_of, step.symbols))
            array = plan.Array(self._place(step.buffer), step.buffer.dtype.name, ())
            least = int(sizes.bounds(step.symbols[0])[0])
            return plan.Read(array, tuple(map(self._formulas.slot, step.symbols)), least, step.node)
        assert isinstance(step.core, Routine)
        call = step.core.call
        self._known.update(*(result.symbols for result in call.results))
        self._created.update(step.core.results)
        if call.kind == "fallback":
            self._pool.fallbacks.update(dict.fromkeys(call.options["nodes"], call.options["reason"]))
        options = {name: self._option(option) for name, option in call.options.items()}
        inputs, results = (
            self._arrays(step.core.inputs, call.inputs),
            self._arrays(step.core.results, call.results),
        )
        return plan.HostStep(call.kind, options, inputs, results, step.nodes)

    def _option(self, option: Any) -> Any:
        if isinstance(option, list | tuple):
            return [*map(self._option, option)]
        if not isinstance(option, Program):
            return option
        return _Planner(option, _scheduled(option, self._options), self._options, self._pool).make()
