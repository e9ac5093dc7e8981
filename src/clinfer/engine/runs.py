"""A model on a device: takes a run from its inputs to the plan that serves them, and to its outcome."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from clinfer.device.api import DeviceLost, OutOfMemory
from clinfer.device.array import DeviceArray
from clinfer.device.context import open_context
from clinfer.device.discovery import Device
from clinfer.device.landings import Landings
from clinfer.device.loading import keep_in_forks
from clinfer.device.memory import Memory
from clinfer.device.status import Outcome
from clinfer.device.transfer import Link
from clinfer.engine import chores
from clinfer.engine.loaded import Loaded
from clinfer.engine.loading import Loader
from clinfer.engine.plans import Plans
from clinfer.errors import ClinferError
from clinfer.runtime import signature as signatures
from clinfer.runtime.description import Port
from clinfer.runtime.executor import WrongSizes
from clinfer.runtime.faults import Faults, PlanReplaced, retrying
from clinfer.runtime.heads import Declined
from clinfer.runtime.inputs import InputChecker
from clinfer.runtime.precautions import Precautions
from clinfer.runtime.signature import Signature


class Engine:
    """What applications may use of a session beyond its public face, which `engine_of` gives them.

    plans, ports: the model, its precision and its inputs. loader: the plans that are on the device.
    link: its memory, queue and copies; `device.kernel` and `device.planes` build on it.
    check_inputs: may be wrapped, to refuse more. why_rows_mix: None if requests can share a batch.
    """

    def __init__(
        self,
        plans: Plans,
        ports: Sequence[Port],
        device: Device,
        *,
        warn: bool,
        sleeps: bool,
        memory_limit: int | None,
        builds: bool = True,
        threads: int | None = None,
        answers_early: bool = False,
    ) -> None:
        """Unless it `builds`, the general plan waits for a run that needs it."""
        self.plans, self.ports, self.device = plans, ports, device
        self.link = Link(
            Memory(open_context(device), device.capabilities, memory_limit), sleeps=sleeps, threads=threads
        )
        self._landings = Landings(self.link)
        self._ledger, self._faults = self.link.context.ledger, Faults(plans.learn)
        self.check_inputs: Callable[[Mapping[str, Any]], tuple[Sequence[Port], list[Any]]] = InputChecker(
            ports, self.link, plans.description.overridable
        )
        self.after_first_run: Callable[[], None] | None = None
        keep_in_forks(self)
        self._general = signatures.general(ports) if signatures.has_known_ranks(ports) else None
        self.loader = Loader(
            plans, self.link, self._faults, self._general, warn=warn, answers_early=answers_early
        )
        first = self.loader.obtain(self._general) if builds and self._general is not None else None
        if builds and not answers_early:
            chores.finish()
        # The verdict of the plan that ran last.
        self.why_rows_mix = first.why_rows_mix if isinstance(first, Loaded) else "no run has shown its plan"

    def run(self, feeds: Mapping[str, Any], wanted: Sequence[int] | None = None) -> list[Any]:
        """The wanted outputs, or all, on the host."""
        outputs = retrying(self._run, feeds, wanted)
        return self._first(outputs) if self.after_first_run else outputs

    def start(self, feeds: Mapping[str, Any]) -> list[Any]:
        """Enqueue a run. A plan that is replaced before all of it is queued has given nobody its results."""
        outputs, _ = retrying(self._start, feeds, None)
        return self._first(outputs) if self.after_first_run else outputs

    def complete(self, feeds: Mapping[str, Any]) -> list[Any]:
        """Like `run`, but the outputs stay on the device."""

        def attempt() -> list[Any]:
            outputs, outcome = self._start(feeds, None)
            outcome.wait_and_verify(self.link.wait)
            return outputs

        return self._first(retrying(attempt))

    def start_step(self, loaded: Loaded, arrays: list[Any]) -> list[Any]:
        """Enqueue a run of one of a decoder's step plans."""
        self.link.memory.check_usable()
        try:
            return self._first(self._launch(loaded, arrays, awaited=False)[0])
        except WrongSizes as wrong:
            self._learn_from(wrong, self.plans.precautions)
            raise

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

    def _first(self, outputs: list[Any]) -> list[Any]:
        action, self.after_first_run = self.after_first_run, None
        if action:
            action()
        return outputs

    def _run(self, feeds: Mapping[str, Any], wanted: Sequence[int] | None) -> list[Any]:
        held: list[np.ndarray] = []
        try:
            outputs, outcome = self._start(feeds, held)
            if wanted is not None:
                outputs = [outputs[number] for number in wanted]
            on_device = [item for item in outputs if type(item) is DeviceArray]
            if not on_device and self.link.reads_any_memory:
                self.link.finish()
                outcome.verify()
                return outputs
            arrays = self.link.download(on_device, held)
        except BaseException:  # wherever Ctrl-C lands, queued kernels may go on using these
            if held:
                self.link.hold(*held)
            raise
        self._landings.take_back(held)
        outcome.verify()
        if len(arrays) == len(outputs):
            return arrays
        return [arrays.pop(0) if type(item) is DeviceArray else item for item in outputs]

    def _start(self, feeds: Mapping[str, Any], held: list[np.ndarray] | None) -> tuple[list[Any], Outcome]:
        """With `held`, the caller keeps those arrays while it waits for the run."""
        self.link.memory.check_usable()
        ports, inputs = self.check_inputs(feeds)
        usual = self.loader.usual() if ports is self.ports else None
        if usual and (direct := usual.direct) and held is not None and not usual.shared.watcher:
            with self.link.context.lock:
                try:
                    if direct.takes(inputs):
                        return self._launch(usual, inputs, True, held)
                except (Declined, WrongSizes):
                    pass
        arrays, halvers = inputs.copy(), usual.halvers if usual else {}
        for number, item in enumerate(inputs):
            if type(item) is np.ndarray and ports[number].dtype != "object":
                arrays[number] = halvers.get(number, self._landings).upload(item, held)
        signature = (ports is self.ports and self._general) or signatures.general(ports, inputs)
        taken, attempt, others = self.plans.precautions, signature, None
        while True:
            try:
                loaded = self.loader.resolve(attempt, inputs)
                for number in halvers:  # this plan may want all the digits
                    if number not in loaded.halvers and type(inputs[number]) is np.ndarray:
                        arrays[number] = self.link.upload(inputs[number], held)
                return self._launch(loaded, arrays, held is not None)
            except WrongSizes as wrong:
                self._learn_from(wrong, taken)
                complaint = str(wrong)
            others = others or self._other_signatures(signature, inputs)
            if (following := next(others, None)) is None:
                raise _refusal(signature, inputs, complaint)
            attempt = following

    def _learn_from(self, wrong: WrongSizes, taken: Precautions) -> None:
        if wrong.assumption and not taken.cover(remedy := Precautions(unassumed=(wrong.assumption,))):
            self.plans.learn(remedy)
            raise PlanReplaced(str(wrong)) from None

    def _other_signatures(self, signature: Signature, inputs: Sequence[Any]) -> Iterator[Signature]:
        """Sizes that a plan refuses are wrong, or it assumed too much: say, that nothing broadcasts."""
        loose, exact = signatures.loosened(signature, inputs), signatures.exact(signature, inputs)
        if exact == signature:
            return
        if exact not in self.loader.signatures():
            if loose not in self.loader.signatures():
                self.plans.model()  # if its file has gone or changed, the sizes are not to blame
                try:
                    self.plans.check(exact)
                except ClinferError as error:
                    raise _refusal(signature, inputs, str(error)) from None
            yield loose
        yield exact

    def _launch(
        self, loaded: Loaded, arrays: list[Any], awaited: bool, held: list[Any] | None = None
    ) -> tuple[list[Any], Outcome]:
        """With `held`, the plan takes the inputs from the host itself."""
        shared, ledger = loaded.shared, self._ledger
        with self.link.context.lock:
            if (upgrade := loaded.upgrade) and not upgrade.is_over:
                loaded.take_upgrades(upgrade)
            shared.slot, shared.launches = ledger.open(), 0
            try:
                outputs = (
                    loaded.direct(arrays, held)
                    if loaded.direct and held is not None
                    else loaded.executor(arrays)
                )
            except OutOfMemory:
                for other in self.loader.loaded():
                    other.release_scratch()
                raise
            except Exception:  # a host step may have stumbled on values that a report explains
                if (outcome := self._close(loaded, arrays)).launches or outcome.causes:
                    outcome.wait_and_verify(self.link.wait)
                raise
            finally:
                self.link.launches += shared.launches
                self.why_rows_mix = loaded.why_rows_mix
            outcome = self._close(loaded, arrays)
            if awaited:
                ledger.request()
                return outputs, outcome
        for output in outputs:
            if type(output) is not DeviceArray:  # it is on the host already, and can't raise later
                outcome.wait_and_verify(self.link.wait)
            elif not any(output is item for item in arrays):
                output._outcome = outcome
        return outputs, outcome

    def _close(self, loaded: Loaded, arrays: list[Any]) -> Outcome:
        """All that can wait until the device is at work is done here."""
        causes = [
            cause
            for item in arrays
            if type(item) is DeviceArray and (cause := item._outcome) and (cause.explain or cause.error)
        ]
        shared, ledger = loaded.shared, self._ledger
        explain = loaded.explain if shared.reports or causes else None
        ledger.close(outcome := Outcome(ledger, shared.slot, shared.launches, causes, explain))
        return outcome


def _refusal(signature: Signature, inputs: Sequence[Any], cause: str) -> ClinferError:
    given = zip(signature, inputs, strict=True)
    shapes = {slot.name: list(item.shape) for slot, item in given if slot.dtype != "object"}
    return ClinferError(f"The model can't take inputs of the shapes {shapes}. {cause}")
