"""A model on a device: finds the plan that serves some inputs, loads it, and runs it."""

import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from clinfer.device.api import OutOfMemory
from clinfer.device.array import DeviceArray
from clinfer.device.context import open_context
from clinfer.device.discovery import Device
from clinfer.device.loading import keep_in_forks
from clinfer.device.memory import Allocation, Memory
from clinfer.device.programs import Source, build_programs
from clinfer.device.transfer import Link
from clinfer.errors import ClinferError, ClinferWarning
from clinfer.plans import Plans
from clinfer.progress import build_progress
from clinfer.runtime import signature as signatures
from clinfer.runtime.description import Port
from clinfer.runtime.executor import Executor, Shared, WorkGroupTooLarge, WrongSizes
from clinfer.runtime.faults import Faults
from clinfer.runtime.plan import Compiled, KernelSource, Needs
from clinfer.runtime.signature import Signature
from clinfer.storage.sources import ModelChanged

_MOST_PLANS = 16  # that are loaded at once; the rest wait in the disk cache


@dataclass(frozen=True)
class Loaded:
    executor: Executor
    shared: Shared
    sources: tuple[KernelSource, ...]
    nodes: tuple[str, ...]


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
        self.capabilities = device.capabilities
        self.link = Link(Memory(open_context(device), self.capabilities, memory_limit), sleeps=sleeps)
        self.faults = Faults(self.link)
        keep_in_forks(self)
        self.kernels_built = self.launches = 0
        self.fallback_nodes: dict[str, None] = {}
        self._warn = warn
        self._loaded: dict[Signature, Loaded | Needs] = {}
        self._constants: weakref.WeakValueDictionary[str, Allocation] = weakref.WeakValueDictionary()
        self._compiling = threading.RLock()
        ranks_known = all(port.shape is not None or port.dtype == "object" for port in ports)
        self._general = signatures.general(ports) if ranks_known else None
        first = None if self._general is None else self._obtain(self._general)
        self._usual = first if isinstance(first, Loaded) else None
        if self._usual:
            plans.forget_model()

    def run(
        self, inputs: list[Any], held: list[np.ndarray] | None
    ) -> tuple[list[Any], Callable[[], None] | None]:
        """Enqueue a run. Returns its outputs, and a function that raises if it met a bad index."""
        self.link.context.check_process()
        self.link.memory.check_wrapped()
        arrays = [
            self.link.upload(item, held) if isinstance(item, np.ndarray) and port.dtype != "object" else item
            for port, item in zip(self.ports, inputs, strict=True)
        ]
        signature = self._general if self._general is not None else signatures.general(self.ports, inputs)
        try:
            return self._launch(self._usual or self.resolve(signature, inputs), arrays)
        except WrongSizes as wrong:
            complaint = wrong
        # Either the inputs are wrong, or the plan assumed too much of them: say, that nothing broadcasts.
        loose, exact = signatures.loosened(signature, inputs), signatures.exact(signature, inputs)
        try:
            if exact == signature:
                raise complaint
            if loose not in self._loaded and exact not in self._loaded:
                self.plans.check(exact)
            try:
                return self._launch(self.resolve(exact if exact in self._loaded else loose, inputs), arrays)
            except WrongSizes:
                return self._launch(self.resolve(exact, inputs), arrays)
        except (OutOfMemory, ModelChanged):
            raise
        except ClinferError as error:
            shapes = {
                port.name: list(item.shape)
                for port, item in zip(self.ports, inputs, strict=True)
                if port.dtype != "object"
            }
            cause = error if "ode " in str(error) else f"{complaint} {error}"
            raise ClinferError(f"The model can't take inputs of the shapes {shapes}. {cause}") from None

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

    def _launch(self, loaded: Loaded, arrays: list[Any]) -> tuple[list[Any], Callable[[], None] | None]:
        shared, verify = loaded.shared, None
        with self.link.context.lock:
            if loaded.nodes:
                shared.word.value, verify = self.faults.begin(loaded.nodes)
            try:
                outputs = loaded.executor(arrays)
            except OutOfMemory:
                for other in self.loaded():
                    other.executor.release_scratch()
                raise
            finally:
                self.launches += shared.launches
                shared.launches = 0
        if verify:
            given = set(map(id, arrays))
            for output in outputs:
                if isinstance(output, DeviceArray) and id(output) not in given:
                    output._verify = verify
        return outputs, verify

    def _obtain(self, signature: Signature) -> Loaded | Needs:
        with self._compiling:
            found = self._loaded.pop(signature, None)
            while found is None:
                compiled = self.plans.get(signature, self.capabilities)
                try:
                    found = compiled if isinstance(compiled, Needs) else self._load(compiled)
                except WorkGroupTooLarge as error:  # a kernel with many registers has a lower limit
                    self.capabilities = replace(self.capabilities, max_work_group=error.limit)
            self._loaded[signature] = found
            if len(self._loaded) > _MOST_PLANS:
                del self._loaded[next(key for key in self._loaded if key != self._general)]
            return found

    def _load(self, compiled: Compiled) -> Loaded:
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
        shared = Shared(self.link, self.faults, programs, constants)
        return Loaded(Executor(compiled.plan, shared), shared, compiled.sources, compiled.nodes)

    def _announce(self, fallbacks: Sequence[tuple[str, str]]) -> None:
        new = {node: reason for node, reason in fallbacks if node not in self.fallback_nodes}
        self.fallback_nodes.update(dict.fromkeys(new))
        if new and self._warn:
            named = ", ".join(map(repr, list(new)[:8])) + f" and {len(new) - 8} more" * (len(new) > 8)
            reasons = "; ".join(dict.fromkeys(new.values()))
            warnings.warn(
                f"These nodes run on the host, not on {self.device.name}: {named}. Why: {reasons}",
                ClinferWarning,
                stacklevel=6,
            )
