"""Runs one plan. New sizes cost some arithmetic; a repeat only binds its inputs and outputs, and launches."""

import ctypes
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from clinfer.device import api
from clinfer.device.array import DeviceArray
from clinfer.device.launch import LaunchTable, Turn, work_of
from clinfer.device.memory import Allocation
from clinfer.device.quirks import quirks_of
from clinfer.device.relays import Relays
from clinfer.device.sources import Program
from clinfer.device.transfer import Link
from clinfer.errors import ClinferError
from clinfer.runtime.arenas import table_of
from clinfer.runtime.formulas import Step, evaluate_steps, steps_of
from clinfer.runtime.plan import (
    Array,
    Guard,
    HostStep,
    Launch,
    Place,
    Plan,
    Read,
    Segment,
    dtype_named,
)
from clinfer.runtime.precautions import Report

_LARGEST = 2**31 - 1
_MOST_ELEMENTS = _LARGEST - (1 << 20)  # of a tensor whose size is open: its kernels index in 32 bits
_POINTER = ctypes.sizeof(ctypes.c_void_p)


class WrongSizes(ClinferError):
    """The plan assumed something of the inputs' sizes that doesn't hold. Another plan may serve."""

    def __init__(self, message: str, assumption: str = "") -> None:
        super().__init__(message)
        self.assumption = assumption


class WorkGroupTooLarge(Exception):
    def __init__(self, limit: int, choice: str) -> None:
        self.limit, self.choice = limit, choice


@dataclass
class Shared:
    """What a plan and the plans nested in it have in common."""

    link: Link
    programs: Sequence[Program | None]  # replaced between runs, as faster ones arrive
    constants: Sequence[Allocation]
    spared_cores: int = 0  # that a CPU leaves to the compilers; it changes along with `programs`
    launches: int = 0
    slot: int = 0  # the current run's, in the ledger
    reports: list[Report] = field(default_factory=list)  # by the number that a kernel gives
    watcher: Callable[["Executor", "Bound | HostStep | Read", Callable[[], Any]], Any] | None = None

    def __del__(self) -> None:
        self.link.drain()  # the constants may be host memory, which a queued run doesn't keep alive


@dataclass(eq=False)
class Bound:
    """A segment with its kernels, and the sizes that they are set up for."""

    segment: Segment
    table: LaunchTable
    relays: Relays
    kernels: dict[int, api.BareKernel]  # by the numbers of the launches that are in use
    template: list[tuple[int, int, int]]  # each one's kernel, slot of work-items, and work-group
    shared_arguments: dict[int, list[tuple[int, int]]]  # each shared buffer's kernels and positions
    steps: list[Step]  # of its formulas
    is_cut: bool  # a launch may go in pieces
    whole: set[int] = field(default_factory=set)  # kernels that ask for their place in the grid
    tables: list[Allocation | None] = field(default_factory=list)  # of its chains
    given: list[int] | None = None
    attached: dict[int, object] = field(default_factory=dict)
    created: list[tuple[int, int, tuple[int, ...], np.dtype]] = field(default_factory=list)  # bytes first


class Executor:
    """The caller holds the context's lock."""

    def __init__(self, plan: Plan, shared: Shared) -> None:
        self.plan, self._shared, self._link = plan, shared, shared.link
        self.values = [0] * len(plan.formulas)
        self._given = {slot for slot, formula in enumerate(plan.formulas) if formula[0] == "given"}
        self._sizes = (
            self._link.memory.allocate(4 * len(plan.kernel_sizes), "The sizes") if plan.kernel_sizes else None
        )
        self.scratch: dict[Place, Allocation] = {}
        self._users: dict[Place, list[tuple[int, int]]] = defaultdict(list)
        self._first_report = len(shared.reports)
        shared.reports += (
            report for part in plan.segments for item in part.launches for report in item.reports
        )
        self._take_programs()
        self._steps = {id(step): self._open(step) for step in plan.between if isinstance(step, HostStep)}
        self._last_shapes: list[Any] | None = None
        self._input_sizes: list[int] = []
        self._input_numbers = [array.place.number for array in plan.inputs]
        self._last_steps: dict[
            int, tuple[object, list[int]]
        ] = {}  # what a step last gave, and the sizes then
        self._host = _Host(self._link)
        self._link.memory.expect_arrays(len(plan.inputs) + len(plan.outputs))

    def __call__(self, inputs: Sequence[Any], done: int = 0) -> list[Any]:
        """DeviceArrays in and out, and Python objects for what stays on the host.

        The results of the first `done` launches are in the scratch already.
        """
        plan, shared, watcher = self.plan, self._shared, self._shared.watcher
        self.bind(inputs)
        arrays, given = self.by_place(inputs), self._input_sizes
        for number, bound in enumerate(self.segments):
            if number:
                step, done = plan.between[number - 1], 0
                take_step = functools.partial(self._step, step, arrays, given)
                given = watcher(self, step, take_step) if watcher else take_step()
                if given != bound.given:
                    self._bind(number, given)
            if bound.created or bound.shared_arguments:
                self.attach(bound, arrays)
            if not bound.table.count:
                continue
            if watcher:
                watcher(self, bound, functools.partial(bound.table.replay, shared.slot))
            else:
                bound.table.replay(shared.slot, done)
            shared.launches += bound.table.count - done
        return [arrays[array.place.number] for array in plan.outputs]

    def bind(self, inputs: Sequence[Any]) -> Bound:
        """The first segment, set up for the inputs' sizes."""
        if self._programs is not self._shared.programs:
            self._take_programs()
        shapes = [getattr(item, "shape", None) for item in inputs]
        if shapes != self._last_shapes:
            self._last_shapes = None
            self._input_sizes = self._take_sizes(self.plan.inputs, inputs, [])
            self._last_shapes = shapes
        if self._input_sizes != (first := self.segments[0]).given:
            self._bind(0, self._input_sizes)
        return first

    def by_place(self, inputs: Sequence[Any]) -> dict[int, Any]:
        return dict(zip(self._input_numbers, inputs, strict=True))

    def active(self, bound: Bound) -> list[int]:
        """The launches that serve the present sizes."""
        rows = zip(bound.kernels, bound.template, strict=True)
        return [number for number, (_, slot, _) in rows if self.values[slot] > 0]

    def turn_of(self, launch: Launch) -> Turn | None:
        if launch.turn_items is None:
            return None
        items = self.values[launch.turn_items]
        return items, self._link.work_items(items, launch.work_group, self._shared.spared_cores)

    def _take_programs(self) -> None:
        self._is_early = None in self._shared.programs
        self.scratch.clear()
        self._users.clear()
        segments, first_formula, first_report = [], 0, self._first_report
        for segment in self.plan.segments:
            segments.append(self._load(segment, first_formula, first_report))
            first_formula = segment.formulas_end
            first_report += sum(len(launch.reports) for launch in segment.launches)
        self.segments = segments
        self._programs = self._shared.programs  # last, so that after an interrupt all is done again

    def _load(self, segment: Segment, first_formula: int, first_report: int) -> Bound:
        link, launches = self._link, segment.launches
        table = LaunchTable(link.context, link.memory.capabilities, len(launches))
        steps = steps_of(self.plan.formulas, first_formula, segment.formulas_end)
        is_cut = any(
            link.memory.capabilities.launch_flops or item.turn_items is not None for item in launches
        )
        bound = Bound(segment, table, Relays(link), {}, [], defaultdict(list), steps, is_cut)
        firsts = itertools.accumulate((len(launch.reports) for launch in launches), initial=first_report)
        for own, (launch, first_report) in enumerate(zip(launches, firsts, strict=False)):
            program = self._shared.programs[launch.source]
            items = launch.early_items if self._is_early else launch.work_items
            if program is None or items is None:
                continue
            bound.kernels[own] = kernel_for(launch, program, link)
            bound.template.append((handle := bound.kernels[own].int_ptr, items, launch.work_group))
            if launch.name == "user" or launch.turn_items is not None:
                bound.whole.add(handle)
            listed = [self._shared.constants[number] for number in launch.listed]
            bound.tables += (tables := table_of(listed, link.memory) if listed else [])
            buffers = [*launch.arguments, *tables, *["sizes"] * launch.reads_sizes, "status"]
            numbers = [*launch.starts, *[first_report] * bool(launch.reports)]
            for position, buffer in enumerate(buffers):
                self._connect(bound, handle, position, buffer)
            for position, number in enumerate(map(ctypes.c_int, numbers), len(buffers)):
                api.check(api.set_argument(handle, position, 4, ctypes.byref(number)), "binding a number")
            bound.relays.add(handle, program, [*map(self._address_or_name, buffers)], numbers)
        for relay, position, relayed in bound.relays.close():
            self._connect(bound, relay, position, relayed)
        return bound

    def _address_or_name(self, buffer: Hashable) -> Hashable:
        """A launch costs more for each buffer, so a relay finds weights by address where it can."""
        match buffer:
            case Place("constant", number) if self._link.reads_any_memory:
                return self._shared.constants[number].address or buffer
        return buffer

    def _connect(self, bound: Bound, kernel: int, position: int, buffer: Hashable) -> None:
        """Bind what never changes, and note the rest."""
        match buffer:
            case Place("constant", number):
                api.set_buffer(kernel, position, self._shared.constants[number].argument)
            case Place("image", number):
                image = self._shared.constants[number].as_image(self._link.context)
                api.set_buffer(kernel, position, image.argument)
            case Place("shared", number):
                bound.shared_arguments[number].append((kernel, position))
            case Place():
                self._users[buffer].append((kernel, position))
            case Allocation() | None:
                api.set_buffer(kernel, position, buffer and buffer.argument)
            case "sizes" if self._sizes:
                api.set_buffer(kernel, position, self._sizes.argument)
            case "status":
                words = self._link.context.ledger.argument
                api.check(api.set_argument(kernel, position, _POINTER, words), "binding the status words")

    def _open(self, step: HostStep) -> Callable[[list[Any], Any], list[Any]]:
        from clinfer.runtime.steps import open_step

        def opened(option: Any) -> Any:
            if isinstance(option, list | tuple):
                return [*map(opened, option)]
            return Executor(option, self._shared) if isinstance(option, Plan) else option

        return open_step(step.kind, {name: opened(option) for name, option in step.options.items()})

    def _take_sizes(self, declared: Sequence[Array], arrays: Sequence[Any], given: list[int]) -> list[int]:
        """Add the open sizes of these arrays to `given`, which alternates slots and values."""
        found = dict(zip(given[::2], given[1::2], strict=True))
        for array, item in zip(declared, arrays, strict=True):
            if array.dtype == "object":
                continue
            if len(item.shape) != len(array.shape) or item.dtype != dtype_named(array.dtype):
                raise ClinferError(
                    f"A value of {item.dtype}{list(item.shape)} arrived "
                    f"where the model implies {array.dtype} of rank {len(array.shape)}."
                )
            for slot, size in zip(array.shape, item.shape, strict=True):
                expected = found.setdefault(slot, size) if slot in self._given else self.known(slot)
                if expected != size:
                    raise WrongSizes(
                        f"A value has the shape {list(item.shape)}, "
                        f"with {size} where the model implies {expected}."
                    )
        return [number for pair in found.items() for number in pair]

    def known(self, slot: int) -> int:
        evaluate_steps(steps_of(self.plan.formulas, slot, slot + 1), self.values)
        return self.values[slot]

    def _step(self, step: Read | HostStep, arrays: dict[int, Any], given: list[int]) -> list[int]:
        if isinstance(step, Read):
            numbers = (
                self._link.download([arrays[step.array.place.number]])[0]
                .reshape(-1)
                .clip(-_LARGEST, _LARGEST)
                .tolist()
            )
            if min(numbers) < step.least:
                raise ClinferError(
                    f"Node {step.node!r} gave {numbers} for sizes, which can't be under {step.least}."
                )
            return [*given, *(number for pair in zip(step.slots, numbers, strict=True) for number in pair)]
        inputs = [self._array(array, arrays) for array in step.inputs]
        try:
            results = self._steps[id(step)](inputs, self._host)
            arrived = given, [(item.shape, item.dtype) for item in results if type(item) is DeviceArray]
            if (last := self._last_steps.get(id(step))) is None or last[0] != arrived:
                last = self._last_steps[id(step)] = arrived, self._take_sizes(step.results, results, given)
            given = last[1]
        except WrongSizes as error:
            raise WrongSizes(
                f"In node {', '.join(map(repr, step.nodes))}: {error}", error.assumption
            ) from None
        for array, item in zip(step.results, results, strict=True):
            arrays[array.place.number] = item
        return given

    def _array(self, array: Array, arrays: dict[int, Any]) -> Any:
        if array.place.kind == "shared":
            return arrays[array.place.number]
        shape, constant = tuple(map(self.known, array.shape)), self._shared.constants[array.place.number]
        return DeviceArray(self._link, constant, shape, dtype_named(array.dtype), pooled=False)

    def _bind(self, number: int, given: list[int]) -> None:
        plan, values, bound = self.plan, self.values, self.segments[number]
        segment, earlier = bound.segment, plan.segments[number - 1] if number else None
        for later in self.segments[number:]:
            later.given = None
        for slot, value in zip(given[::2], given[1::2], strict=True):
            values[slot] = value
        evaluate_steps(bound.steps, values)
        for guard in segment.guards:
            if values[guard.margin] < 0 or (guard.exact and values[guard.margin]):
                raise WrongSizes(_complaint(guard, values), guard.assumption)
        self._reserve(segment)
        self._link.expect_new_sizes(math.prod(filter(None, given[1::2])))
        first = earlier.kernel_sizes_end if earlier else 0
        if self._sizes and segment.kernel_sizes_end > first:
            read = [values[slot] for slot in plan.kernel_sizes[first : segment.kernel_sizes_end]]
            if max(read) > _LARGEST or min(read) < -_LARGEST:
                read = [min(max(size, -_LARGEST), _LARGEST) for size in read]
            self._link.write_later(self._sizes, np.array(read, np.int32), 4 * first)
        held, spared = self._link.work_items, self._shared.spared_cores
        rows = [
            (kernel, values[slot] if kernel in bound.whole else held(values[slot], group, spared), group)
            for kernel, slot, group in bound.template
            if values[slot] > 0
        ]
        cut = [segment.launches[number] for number in self.active(bound)] if bound.is_cut else []
        works = [work_of(values[item.flops], values[item.bytes]) for item in cut]
        merge = (
            functools.partial(bound.relays.merge, cores=self._link.cores(spared)) if bound.relays else None
        )
        bound.table.fill(rows, works, [self.turn_of(item) for item in cut], merge)
        created = []
        for item in segment.created:
            shape, dtype = tuple(values[slot] for slot in item.shape), dtype_named(item.dtype)
            created.append((math.prod(shape) * dtype.itemsize, item.place.number, shape, dtype))
        bound.created = sorted(created, reverse=True)  # best for the pool
        bound.given = given

    def _reserve(self, segment: Segment) -> None:
        wanted: dict[Place, int] = {}
        for need in segment.needs:
            slot = need.early_elements if self._is_early else need.elements
            elements = self.values[slot]
            if elements < 0:
                raise WrongSizes(
                    "These inputs are too small for the model: a tensor would have a negative size."
                )
            if elements > _MOST_ELEMENTS and self.plan.formulas[slot] != ["sum", [elements]]:
                raise WrongSizes(
                    f"A tensor would have {elements:,} elements, "
                    f"and one whose size is open may have {_MOST_ELEMENTS:,}."
                )
            if need.place.kind != "shared":
                wanted[need.place] = max(wanted.get(need.place, 0), elements * need.item_size)
        growing = {
            place: size
            for place, size in wanted.items()
            if place not in self.scratch or self.scratch[place].nbytes < size
        }
        if not growing:
            return
        memory = self._link.memory
        self._link.expects_long_wait = True
        for other in self.segments:  # should an allocation fail, each must look at its buffers again
            other.given = (
                other.given
                if other.segment is not segment
                and not growing.keys() & {need.place for need in other.segment.needs}
                else None
            )
        for place in growing:
            self.scratch.pop(place, None)
        memory.require(sum(growing.values()), max(growing.values()), "This run")
        for place, size in growing.items():
            zeros = np.zeros(max(size, 4), np.uint8) if place.kind != "scratch" else None
            allocation = memory.allocate(size if zeros is None else zeros.size, "This run", zeros)
            for handle, position in self._users[place]:
                api.set_buffer(handle, position, allocation.argument)
            self.scratch[place] = allocation  # last, so that after an interrupt it is made and bound again

    def release_scratch(self) -> None:
        for bound in self.segments:
            bound.given = None
        self.scratch.clear()

    def attach(self, bound: Bound, arrays: dict[int, Any]) -> None:
        link, attached = self._link, bound.attached
        for nbytes, number, shape, dtype in bound.created:  # `link.empty` would work out the bytes again
            arrays[number] = DeviceArray(link, link.memory.borrow(nbytes, "An output"), shape, dtype)
        for number, users in bound.shared_arguments.items():
            argument = arrays[number]._allocation.argument
            if attached.get(number) is not argument:  # most come back from run to run
                attached[number] = None
                for handle, position in users:
                    if status := api.set_argument(handle, position, _POINTER, argument):
                        api.check(status, "binding an input or output")
                attached[number] = argument


def kernel_for(launch: Launch, program: Program, link: Link) -> api.BareKernel:
    kernel = api.BareKernel(program.handle, launch.name + program.suffix)
    limit = kernel.largest_group(link.context.handle)
    if limit < launch.work_group and not any(
        quirk.usual_kernel_limit == limit for quirk in quirks_of(link.context.listing)
    ):
        raise WorkGroupTooLarge(limit, launch.choice)
    return kernel


def _complaint(guard: Guard, values: Sequence[int]) -> str:
    def text(item: Any) -> str:
        if isinstance(item, tuple):
            return f"[{', '.join(map(text, item))}]"
        return "?" if item is None else str(values[item])

    return guard.message.format(*map(text, guard.shown))


class _Host:
    """What a host step may do with the device."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self.upload, self.copy = link.upload, link.copy

    def download(self, array: DeviceArray) -> np.ndarray:
        return self._link.download([array])[0]

    def empty(self, shape: Sequence[int], dtype: Any) -> DeviceArray:
        return self._link.empty(shape, np.dtype(dtype))
