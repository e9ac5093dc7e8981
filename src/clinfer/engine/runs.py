"""A model on a device: finds the plan that serves some inputs, loads it, and runs it."""

import functools
import itertools
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from clinfer.device.api import DeviceLost, OutOfMemory
from clinfer.device.array import DeviceArray
from clinfer.device.context import open_context
from clinfer.device.discovery import Device
from clinfer.device.loading import keep_in_forks
from clinfer.device.memory import Allocation, Memory
from clinfer.device.programs import BuildError, Source, build_programs
from clinfer.device.status import Outcome
from clinfer.device.transfer import Link
from clinfer.engine.plans import Plans
from clinfer.errors import ClinferError, ClinferWarning
from clinfer.models.sources import ModelChanged
from clinfer.progress import build_progress
from clinfer.runtime import signature as signatures
from clinfer.runtime.description import Port
from clinfer.runtime.executor import Executor, Shared, WorkGroupTooLarge, WrongSizes
from clinfer.runtime.faults import Faults, PlanReplaced
from clinfer.runtime.inputs import InputChecker
from clinfer.runtime.plan import Compiled, KernelSource, Needs, launches_in
from clinfer.runtime.precautions import CHAIN, Precautions
from clinfer.runtime.signature import Signature

_MOST_PLANS = 16  # that are loaded at once; the rest wait in the disk cache
_CHOICES_TRIED = 3  # for a group whose kernel doesn't build, before its whole variant is given up


@dataclass(frozen=True)
class Loaded:
    executor: Executor
    shared: Shared
    sources: tuple[KernelSource, ...]
    explain: Callable[[Outcome, int], ClinferError]
    why_rows_mix: str | None


class Engine:
    def __init__(
        self,
        plans: Plans,
        ports: Sequence[Port],
        device: Device,
        *,
        warn: bool,
        sleeps: bool,
        memory_limit: int | None,
    ) -> None:
        self.plans, self.ports, self.device = plans, ports, device
        self.link = Link(Memory(open_context(device), device.capabilities, memory_limit), sleeps=sleeps)
        self._ledger, self._faults = self.link.context.ledger, Faults(plans.learn)
        self.check_inputs: Callable[[Mapping[str, Any]], tuple[Sequence[Port], list[Any]]] = InputChecker(
            ports, self.link, plans.description.overridable
        )
        self._taken = plans.precautions  # by the plans that are loaded
        keep_in_forks(self)
        self.kernels_built = self.launches = 0
        self.fallback_nodes: dict[str, None] = {}
        self._warn = warn
        self._loaded: dict[Signature, Loaded | Needs] = {}
        self._constants: weakref.WeakValueDictionary[str, Allocation] = weakref.WeakValueDictionary()
        self._compiling = threading.RLock()
        ranks_known = all(port.shape is not None or port.dtype == "object" for port in ports)
        self._general = signatures.general(ports) if ranks_known else None
        self._usual: Loaded | None = None
        first = None if self._general is None else self._obtain(self._general)
        # The verdict of the plan that ran last.
        self.why_rows_mix = first.why_rows_mix if isinstance(first, Loaded) else "no run has shown its plan"

    def run(self, feeds: Mapping[str, Any], wanted: Sequence[int] | None = None) -> list[Any]:
        """The wanted outputs, or all, on the host."""
        while True:
            held: list[np.ndarray] = []
            try:
                try:
                    outputs, outcome = self.start(feeds, held)
                except BaseException:
                    if held:
                        self.link.hold(*held)
                    raise
                if wanted is not None:
                    outputs = [outputs[number] for number in wanted]
                arrays = self.link.download([item for item in outputs if isinstance(item, DeviceArray)], held)
                outcome.verify()
            except PlanReplaced:
                continue
            if len(arrays) == len(outputs):
                return arrays
            return [arrays.pop(0) if isinstance(item, DeviceArray) else item for item in outputs]

    def start(self, feeds: Mapping[str, Any], held: list[np.ndarray] | None) -> tuple[list[Any], Outcome]:
        """Enqueue a run. With `held`, the caller keeps those arrays while it waits for the run."""
        self.link.context.check_process()
        self.link.memory.check_wrapped()
        ports, inputs = self.check_inputs(feeds)
        arrays = [
            self.link.upload(item, held) if isinstance(item, np.ndarray) and port.dtype != "object" else item
            for port, item in zip(ports, inputs, strict=True)
        ]
        signature = (ports is self.ports and self._general) or signatures.general(ports, inputs)
        while True:
            taken = self.plans.precautions
            try:
                return self._start(signature, inputs, arrays, held is not None)
            except PlanReplaced:  # found before the run was all queued, so nobody has its results
                continue
            except WrongSizes as wrong:
                remedy = Precautions(unassumed=(wrong.assumption,))
                if not wrong.assumption or taken.cover(remedy):
                    raise _refusal(signature, inputs, wrong) from None
                self.plans.learn(remedy)

    def synchronize(self) -> None:
        self.link.context.check_process()
        latest = self._ledger.latest()
        self._ledger.request()
        self.link.wait()
        if latest:
            self._ledger.settle(latest)
        if self._ledger.is_lost:
            raise DeviceLost
        self._faults.raise_untold()

    def _start(
        self, signature: Signature, inputs: list[Any], arrays: list[Any], awaited: bool
    ) -> tuple[list[Any], Outcome]:
        is_usual = signature is self._general and self._taken is self.plans.precautions
        try:
            return self._launch(
                (is_usual and self._usual) or self.resolve(signature, inputs), arrays, awaited
            )
        except WrongSizes as wrong:
            if wrong.assumption or signature == (exact := signatures.exact(signature, inputs)):
                raise
        # Either the inputs are wrong, or the plan assumed too much of them: say, that nothing broadcasts.
        loose = signatures.loosened(signature, inputs)
        if loose not in self._loaded and exact not in self._loaded:
            try:
                self.plans.check(exact)
            except ModelChanged:
                raise
            except ClinferError as error:
                raise _refusal(signature, inputs, error) from None
        try:
            return self._launch(
                self.resolve(exact if exact in self._loaded else loose, inputs), arrays, awaited
            )
        except WrongSizes as wrong:
            if wrong.assumption:
                raise
        return self._launch(self.resolve(exact, inputs), arrays, awaited)

    def resolve(self, signature: Signature, inputs: Sequence[Any]) -> Loaded:
        while isinstance(found := self._obtain(signature), Needs):
            narrower = signatures.satisfying(signature, found, inputs)
            if narrower == signature:
                raise ClinferError(
                    f"The model needs a size that depends on its data ({', '.join(found.sizes)}) "
                    "to be known in advance."
                )
            signature = narrower
        return found

    def signatures(self) -> list[Signature]:
        return [*self._loaded]

    def loaded(self) -> list[Loaded]:
        return [item for item in self._loaded.values() if isinstance(item, Loaded)]

    def _launch(self, loaded: Loaded, arrays: list[Any], awaited: bool) -> tuple[list[Any], Outcome]:
        shared, ledger, self.why_rows_mix = loaded.shared, self._ledger, loaded.why_rows_mix
        causes = [
            cause
            for item in arrays
            if type(item) is DeviceArray and (cause := item._outcome) and (cause.explain or cause.error)
        ]
        explain = loaded.explain if shared.reports or causes else None
        with self.link.context.lock:
            shared.slot, shared.launches = ledger.open(), 0
            try:
                outputs = loaded.executor(arrays)
            except OutOfMemory:
                for other in self.loaded():
                    other.executor.release_scratch()
                raise
            except Exception:  # a host step may have stumbled on values that a report explains
                if shared.launches or causes:
                    ledger.record(outcome := Outcome(ledger, shared.slot, shared.launches, causes, explain))
                    ledger.request()
                    self.link.wait()
                    outcome.verify()
                raise
            finally:
                self.launches += shared.launches
            ledger.record(outcome := Outcome(ledger, shared.slot, shared.launches, causes, explain))
            if awaited:
                ledger.request()
                return outputs, outcome
        for output in outputs:
            if type(output) is DeviceArray and not any(output is item for item in arrays):
                output._outcome = outcome
        return outputs, outcome

    def _obtain(self, signature: Signature) -> Loaded | Needs:
        with self._compiling:
            self._drop_outdated()
            found = self._loaded.pop(signature, None) or self._build(signature)
            self._loaded[signature] = found
            if len(self._loaded) > _MOST_PLANS:
                del self._loaded[next(key for key in self._loaded if key != self._general)]
            if signature == self._general and isinstance(found, Loaded):
                self._usual = found
                self.plans.forget_model()
            return found

    def _drop_outdated(self) -> None:
        if self._taken != (taken := self.plans.precautions):
            self._usual, self._loaded = None, {}
        self._taken = taken

    def _build(self, signature: Signature) -> Loaded | Needs:
        taken = self._taken
        for attempt in itertools.count():
            compiled = self.plans.get(signature, taken)
            try:
                found = compiled if isinstance(compiled, Needs) else self._load(compiled, taken)
                break
            except WorkGroupTooLarge as error:  # a kernel with many registers has a lower limit
                taken |= Precautions(max_work_group=error.limit)
            except BuildError as error:
                assert isinstance(compiled, Compiled)
                remedy = _avoiding(compiled, error.refused, whole_variants=attempt >= _CHOICES_TRIED)
                if taken.cover(remedy):
                    remedy = _avoiding(compiled, error.refused, whole_variants=True)
                if taken.cover(remedy):
                    raise
                taken |= remedy
        if taken is not self._taken:
            self.plans.learn(taken)
            self._usual, self._loaded, self._taken = None, {}, taken
        return found

    def _load(self, compiled: Compiled, taken: Precautions) -> Loaded:
        memory = self.link.memory
        missing = [item.data.nbytes for item in compiled.constants if item.digest not in self._constants]
        memory.require(sum(missing), max(missing, default=0), "The model is too large: it")
        sources = [Source(item.text, item.exact_architecture) for item in compiled.sources]
        with build_progress() as progress:
            programs, built = build_programs(self.link.context, sources, progress)
        self.kernels_built += built
        constants = []
        for weights in compiled.constants:
            allocation = self._constants.get(weights.digest)
            if allocation is None:
                allocation = memory.allocate(weights.data.nbytes, "The model", weights.data, wrap=True)
                self._constants[weights.digest] = allocation
                self.link.bytes_to_device += weights.data.nbytes
            constants.append(allocation)
        self._announce(compiled.fallbacks)
        shared = Shared(self.link, programs, constants)
        explain = functools.partial(self._faults.explain, shared.reports, taken)
        return Loaded(
            Executor(compiled.plan, shared), shared, compiled.sources, explain, compiled.why_rows_mix
        )

    def _announce(self, fallbacks: Sequence[tuple[str, str]]) -> None:
        new = {node: reason for node, reason in fallbacks if node not in self.fallback_nodes}
        self.fallback_nodes.update(dict.fromkeys(new))
        if new and self._warn:
            named = ", ".join(map(repr, list(new)[:8])) + f" and {len(new) - 8} more" * (len(new) > 8)
            reasons = "; ".join(dict.fromkeys(new.values()))
            warnings.warn(
                f"These nodes run on the host, not on {self.device.name}: {named}. Why: {reasons}",
                ClinferWarning,
                stacklevel=7,
            )


def _refusal(signature: Signature, inputs: Sequence[Any], cause: Exception) -> ClinferError:
    given = zip(signature, inputs, strict=True)
    shapes = {slot.name: list(item.shape) for slot, item in given if slot.dtype != "object"}
    return ClinferError(f"The model can't take inputs of the shapes {shapes}. {cause}")


def _avoiding(compiled: Compiled, refused: Sequence[Source], *, whole_variants: bool) -> Precautions:
    texts = {source.text for source in refused}
    failed = [item for item in launches_in(compiled.plan) if compiled.sources[item.source].text in texts]
    names = {
        CHAIN if item.name == "chain" else item.choice.split()[0] if whole_variants else item.choice
        for item in failed
    }
    return Precautions(avoided=tuple(sorted(names)))
