"""Turns the agent's logs into spans. A thread's state and its current expression give the kind of time."""

import builtins
import functools
import json
import statistics
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from clinfer.assess.profile import places
from clinfer.assess.profile.agent import probe
from clinfer.assess.profile.source import Arrays, Site, Sources
from clinfer.assess.profile.spans import Activity, Cause, Claim, Frame, Kind, Recording, Span

# A sample that lands on the last microseconds of a long call finds the thread back at the GIL. So a call site
# is judged as a whole: by how often its calls outlast the probe, or failing that by the size of its operands.
_OUTLASTING_SHARE = 0.2
_BLOCKED_SHARE = 0.25
_LARGE_OPERAND_BYTES = 64 * 1024
_TINY_OPERAND_BYTES = 4096
_UNEXPLAINED_SHARE = 0.05
_FEWEST_UNEXPLAINED = 10
_FEWEST_SLOTS = 50

NativeView = Mapping[tuple[str, int], tuple[Kind, str]]  # file and line: what py-spy's native frames show


@dataclass
class _Stack:
    frames: tuple[Frame, ...]
    site: Site
    arrays: Arrays
    states: Counter[str] = field(default_factory=Counter)
    native_samples: int = 0
    call_rests: list[float] = field(default_factory=list)

    @property
    def package(self) -> str:
        return self.site.package or places.package_of(self.frames[-1].file)

    @property
    def is_explained(self) -> bool:
        site = self.site
        is_named = site.callee in places.IO_CALLS | places.UNBOXING_CALLS or site.callee in vars(builtins)
        return not site.callee or self.package in places.KNOWN_PACKAGES or is_named

    @property
    def converts_objects(self) -> bool:
        """Between an array and a list. Copying an array would have let the GIL go."""
        callee = self.site.callee
        from_list = callee in places.BOXING_CALLS and self.states[probe.HELD] > self.states[probe.NATIVE]
        return callee in places.UNBOXING_CALLS or (from_list and not self.site.operand_bytes)

    @property
    def usual_wait(self) -> str:
        return max((probe.BLOCKED, probe.LOCK), key=self.states.__getitem__)

    @property
    def is_known_wait(self) -> bool:
        return self.site.callee in places.IO_CALLS | places.PEER_WAITS and self.states[self.usual_wait] > 0

    @property
    def has_tiny_operands(self) -> bool:
        """A library's wrapper passes its arrays on under other names, as in `bound(*args)`."""
        in_wrapper = not places.is_own(self.frames[-1])
        in_frame = sum(size for _, size, _ in self.arrays.values()) if in_wrapper else 0
        return 0 < (self.site.operand_bytes or in_frame) < _TINY_OPERAND_BYTES

    @property
    def makes_long_calls(self) -> bool:
        outlasting = self.states[probe.NATIVE] + self.states[probe.LOCK]
        if outlasting and outlasting >= _OUTLASTING_SHARE * self.states.total():
            return True
        in_library = self.package in places.NUMERIC_PACKAGES
        # On a busy machine, tiny calls that keep letting the GIL go and taking it back can look like one.
        if in_library and not self.has_tiny_operands and self.states[probe.HELD] >= 0.5 * self.states.total():
            return True
        return (self.site.is_operator or in_library) and self.site.operand_bytes >= _LARGE_OPERAND_BYTES


def read_log(path: Path) -> Iterator[dict[str, Any]]:
    with path.open(encoding="utf-8") as lines:
        for line in lines:
            try:
                yield json.loads(line)
            except json.JSONDecodeError:  # the process died in the middle of a write
                continue


def read_samples(folder: Path, root: int, native: NativeView, *, gpu_models: bool = False) -> Recording:
    sources = Sources()
    spans: list[Span] = []
    samples = slots = 0
    for records in _lives(folder):
        judge = _Judge(sources, native, any(record.get("gpu") for record in records), gpu_models)
        spans += _process_spans(records, root, judge)
        samples += _samples(records)
        slots += sum(record.get("slots", 0) for record in records)
    note = f"Only {samples} of {slots} samples could be taken, so the split is rough. Is the machine busy?"
    notes = (note,) if samples < slots / 2 and slots > _FEWEST_SLOTS else ()
    return Recording(tuple(spans), "in-process + py-spy" if native else "in-process", samples, notes)


def cuda_libraries(folder: Path) -> set[str] | None:
    """None if no process lived to tell."""
    seen = [record["libraries"] for records in _lives(folder) for record in records if "libraries" in record]
    return set().union(*seen) if seen else None


def needs_native_frames(folder: Path, sources: Sources) -> bool:
    """Whether a GPU is open, or much time so far went to native calls that the source doesn't explain."""
    unexplained = ticks = 0
    for records in _lives(folder):
        if any(record.get("gpu") for record in records):
            return True
        ticks = max(ticks, _samples(records))
        # This runs beside the program, so it spares itself the parsing of libraries that are known anyway.
        for stack in _stacks(records, sources, unread=places.KNOWN_PACKAGES).values():
            if not stack.is_explained and not places.is_startup(stack.frames):
                unexplained += stack.native_samples
    return unexplained > max(_FEWEST_UNEXPLAINED, _UNEXPLAINED_SHARE * ticks)


def _samples(records: list[dict[str, Any]]) -> int:
    return sum(record.get("samples", 0) for record in records)


def _lives(folder: Path) -> Iterator[list[dict[str, Any]]]:
    """Each process's records. One that replaces its program with exec numbers its stacks afresh."""
    for path in sorted(folder.glob("*.jsonl")):
        records: list[dict[str, Any]] = []
        is_first = True
        for record in read_log(path):
            if "process" in record and records:
                yield records
                records, is_first = [], False
            if "boot" in record and not is_first:  # it would reach back over the earlier life
                continue
            records.append(record)
        yield records


def _stacks(
    records: list[dict[str, Any]], sources: Sources, unread: Set[str] = frozenset()
) -> dict[int, _Stack]:
    stacks: dict[int, _Stack] = {}
    for record in records:
        if "stack" in record:
            frames = tuple(Frame(*frame) for frame in record["frames"])
            # Start-up passes through hundreds of files, and none of them needs parsing.
            site = (
                Site()
                if places.package_of(frames[-1].file) in unread or places.is_startup(frames)
                else sources.site(frames[-1], record["position"], record["arrays"])
            )
            stacks[record["stack"]] = _Stack(frames, site, record["arrays"])
        if record.get("followed") in stacks:
            stacks[record["followed"]].call_rests.append(record["seconds"])
        for _, number, state in record.get("threads", ()):
            if number in stacks:
                stacks[number].states[state] += 1
                stacks[number].native_samples += record["samples"] * (state in (probe.NATIVE, probe.HELD))
    return stacks


def _process_spans(records: list[dict[str, Any]], root: int, judge: "_Judge") -> list[Span]:
    stacks = _stacks(records, judge.sources)
    ticks = [record for record in records if "threads" in record]
    activity = functools.cache(lambda number, state: judge.activity(stacks[number], state))
    boots = [
        Span(Activity((), Kind.STARTUP), each["seconds"], each["boot"]) for each in records if "boot" in each
    ]
    return boots + [
        Span(activity(number, state), tick["end"] - tick["start"], tick["start"], str(thread), thread == root)
        for tick in ticks
        for thread, number, state in tick["threads"]
        if number in stacks
    ]


@dataclass(frozen=True)
class _Judge:
    sources: Sources
    native: NativeView
    gpu_open: bool
    gpu_models: bool

    def activity(self, stack: _Stack, state: str) -> Activity:
        frames = tuple(frame for frame in stack.frames if not places.is_profiler(frame)) or stack.frames
        site, package = stack.site, stack.package
        if state == probe.ASLEEP:
            waits = site.callee in places.IO_CALLS | places.PEER_WAITS
            state = (
                (probe.LOCK if site.callee in places.PEER_WAITS else probe.BLOCKED) if waits else probe.PYTHON
            )
        if state == probe.AWAIT:
            on_peers = places.short_name(frames[-1]) in places.PEER_WAITS | {"serve_forever", "_wait"}
            return Activity(frames, Kind.IO, Claim.WAITING_FOR_PEERS if on_peers else Claim.WAITING_FOR_IO)
        if places.is_startup(stack.frames):
            return Activity(frames, Kind.STARTUP)
        seen_kind, seen_library = self.native.get((frames[-1].file, frames[-1].line), (None, ""))
        long_call = state != probe.PYTHON or stack.makes_long_calls
        if long_call and (seen_kind is Kind.GPU or self._waits_for_gpu(stack)):
            return Activity(frames, Kind.GPU)
        pool_wait = state == probe.LOCK and self._waits_for_native_threads(stack)
        if state in (probe.BLOCKED, probe.LOCK) and not pool_wait:
            on_peers = state == probe.LOCK or site.callee in places.PEER_WAITS or package == "selectors"
            return Activity(frames, Kind.IO, Claim.WAITING_FOR_PEERS if on_peers else Claim.WAITING_FOR_IO)
        if state == probe.PYTHON and stack.is_known_wait and package not in places.NUMERIC_PACKAGES:
            # It has woken and wants the GIL. A heartbeat thread must not take time from the one that has it.
            return self.activity(stack, stack.usual_wait)
        known = package in places.NUMERIC_PACKAGES | places.HOST_ONLY_PACKAGES
        if site.callee in places.IO_CALLS and not (known and site.callee in ("select", "poll")):
            return Activity(frames, Kind.IO)
        if stack.converts_objects:
            return Activity(frames, Kind.INTERPRETER, cause=Cause.OTHERS)
        native = stack.makes_long_calls  # a lone sighting among many short calls is a page fault or a mistake
        often_blocked = stack.states[probe.BLOCKED] > _BLOCKED_SHARE * stack.states.total()
        if often_blocked and not known and state in (probe.NATIVE, probe.HELD):
            return Activity(frames, Kind.IO)  # the kernel's and a client library's work around a wait
        asleep = stack.states[probe.BLOCKED] + stack.states[probe.LOCK]
        if asleep > stack.states.total() / 2 and not self._waits_for_native_threads(stack):
            # On its way into or out of a wait.
            return self.activity(stack, stack.usual_wait)
        if native and (package in places.IO_PACKAGES or (seen_kind is Kind.IO and not known)):
            return Activity(frames, Kind.IO)
        if native and (site.is_statement or package == "asyncio") and seen_kind is not Kind.NUMERIC:
            # Without an expression to blame, this is a `for` reading a file, or an event loop written in C.
            return Activity(frames, Kind.IO)
        if native or (state == probe.HELD and seen_kind is Kind.NUMERIC):
            return Activity(
                frames,
                Kind.NUMERIC,
                library=package if known else seen_library or package,
                # A random moment lies, on average, in the middle of a call.
                call_seconds=2 * statistics.fmean(stack.call_rests) if stack.call_rests else None,
                operand_bytes=site.operand_bytes or None,
            )
        return Activity(frames, Kind.INTERPRETER, cause=self._cause(stack, state, frames[-1]))

    def _waits_for_gpu(self, stack: _Stack) -> bool:
        if self.gpu_models and stack.package == "onnxruntime":
            return True
        if stack.site.on_gpu and stack.makes_long_calls and stack.site.callee not in ("save", "write"):
            return True  # such as float(x), or any launch once the queue is full
        may_be_device_call = places.is_own(stack.frames[-1]) or stack.package in places.NUMERIC_PACKAGES
        callee = stack.site.callee
        on_host = stack.converts_objects and stack.site.operand_bytes > 0
        named = (callee in places.GPU_WAITS and not on_host) or "synchronize" in callee.lower()
        return (
            self.gpu_open
            and may_be_device_call
            and named
            and not (callee == "get" and stack.states[probe.LOCK])
        )

    def _waits_for_native_threads(self, stack: _Stack) -> bool:
        """A library's caller sleeps on a futex while the library's own threads finish the work."""
        site = stack.site
        if site.is_statement or site.callee in places.PEER_WAITS or stack.package in sys.stdlib_module_names:
            return False
        return (
            site.is_operator or stack.package in places.NUMERIC_PACKAGES or bool(stack.states[probe.NATIVE])
        )

    def _cause(self, stack: _Stack, state: str, leaf: Frame) -> Cause:
        if stack.package in places.NUMERIC_PACKAGES or stack.site.on_gpu:
            return Cause.TINY_CALLS
        in_standard_call = stack.site.package in sys.stdlib_module_names - {"math"}
        if not places.is_own(leaf) or in_standard_call or (state == probe.HELD and stack.site.callee):
            return Cause.OTHERS
        return self.sources.cause(leaf, stack.arrays)
