"""The plans that a model has on its device: built, loaded, and dropped once a run has outdated them."""

import functools
import logging
import threading
import warnings
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from clinfer.device.background import Upgrade
from clinfer.device.binaries import BuildError
from clinfer.device.early import EarlyBuilds
from clinfer.device.sources import Program, Source
from clinfer.device.transfer import Link
from clinfer.engine import chores
from clinfer.engine.loaded import Loaded
from clinfer.engine.plans import Plans
from clinfer.errors import ClinferError, ClinferWarning
from clinfer.progress import build_progress, explained_wait
from clinfer.runtime import signature as signatures
from clinfer.runtime.arenas import Residents
from clinfer.runtime.decoding import Step
from clinfer.runtime.executor import Executor, Shared, WorkGroupTooLarge
from clinfer.runtime.faults import Faults, PlanReplaced
from clinfer.runtime.halves import Halver
from clinfer.runtime.heads import Head
from clinfer.runtime.in_place import InPlace, can_run_in_place
from clinfer.runtime.plan import Compiled, Needs, launches_in
from clinfer.runtime.precautions import CHAIN, Precautions
from clinfer.runtime.signature import Signature
from clinfer.runtime.sources import sources_of

_log = logging.getLogger("clinfer.engine")
_MOST_PLANS = 16  # that are loaded at once; the rest wait in the disk cache
_CHOICES_TRIED = 3  # for a group whose kernel doesn't build, before its whole variant is given up


@dataclass(frozen=True)
class _Ahead:
    """A plan whose builds have been started."""

    early: EarlyBuilds
    taken: Precautions
    compiled: Compiled | None


class Loader:
    def __init__(
        self,
        plans: Plans,
        link: Link,
        faults: Faults,
        general: Signature | None,
        *,
        warn: bool,
        answers_early: bool,
    ) -> None:
        """The plan for `general`, which serves most runs, is never dropped to make room."""
        self.fallback_nodes: dict[str, None] = {}
        self._plans, self._link, self._faults, self._general, self._warn = plans, link, faults, general, warn
        self._taken = plans.precautions  # by the plans that are loaded
        self._loaded: dict[Signature | Step, Loaded | Needs] = {}
        self._usual: Loaded | None = None
        self._residents = Residents(link)
        self._compiling = threading.RLock()
        self._answers_early = answers_early

    def usual(self) -> Loaded | None:
        """The general plan, while it is loaded and still good."""
        return self._usual if self._taken is self._plans.precautions else None

    def resolve(self, signature: Signature, inputs: Sequence[Any]) -> Loaded:
        if signature is self._general and (usual := self.usual()):
            return usual
        found = self.obtain(signature)
        if isinstance(found, Loaded):
            return found
        try:
            narrower = signatures.satisfying(signature, found, inputs)
        except PlanReplaced as error:  # of the run that made an input: to repeat this one would mend nothing
            raise ClinferError(str(error)) from None
        if narrower == signature:
            raise ClinferError(
                f"The model needs a size that depends on its data ({', '.join(found.sizes)}) "
                "to be known in advance."
            )
        return self.resolve(narrower, inputs)

    def signatures(self) -> list[Signature | Step]:
        return [*self._loaded]

    def loaded(self) -> list[Loaded]:
        return [item for item in self._loaded.values() if isinstance(item, Loaded)]

    def warm_up(self) -> None:
        with self._compiling:
            self._answers_early, plans = False, dict(self._loaded)
        chores.finish()
        for signature, loaded in plans.items():
            if not isinstance(loaded, Loaded) or not (upgrade := loaded.upgrade):
                continue
            with explained_wait(f"building the fastest kernels for {self._link.context.listing.name!r}"):
                upgrade.wait()
            with self._link.context.lock:
                loaded.take_upgrades(upgrade)
            # A GPU may have no room for a child, and an ordinary build steps round what the driver refuses.
            if not loaded.is_fastest and not upgrade.has_crashed:
                with self._compiling:
                    self._usual = None
                    self._loaded.pop(signature, None)
                    self.obtain(signature)

    def obtain_steps(self, steps: Iterable[Step]) -> list[Step]:
        """Those up to the first that the model doesn't suit. All are compiled before a build is awaited."""
        taken, waiting, ahead = self._plans.precautions, deque(steps), dict[Step, _Ahead]()
        order = [*waiting]

        def compile_the_rest() -> None:
            while waiting:
                step = waiting.popleft()
                known = self._loaded.get(step) if self._taken is taken else None
                if isinstance(found := known or self._plans.get(step, taken, early, compile_the_rest), Needs):
                    waiting.clear()
                else:
                    ahead[step] = _Ahead(early, taken, found if isinstance(found, Compiled) else None)

        with self._compiling, self._explained_wait(), self._early_builds() as early:
            compile_the_rest()
            suited = [
                step for step in order if step in ahead and isinstance(self.obtain(step, ahead[step]), Loaded)
            ]
            for child in early.hand_over():  # ending them holds up NVIDIA's driver
                chores.later(child.close)
        return suited

    def obtain(self, signature: Signature | Step, ahead: _Ahead | None = None) -> Loaded | Needs:
        with self._compiling:
            if self._taken is not (taken := self._plans.precautions):
                self._usual, self._loaded, self._taken = None, {}, taken
            if (found := self._loaded.pop(signature, None)) is None:
                with self._explained_wait():
                    found = self._build(
                        signature, taken, ahead=ahead if ahead and ahead.taken is taken else None
                    )
            self._loaded[signature] = found
            if len(self._loaded) > _MOST_PLANS:
                del self._loaded[next(key for key in self._loaded if key != self._general)]
            if signature == self._general and isinstance(found, Loaded):
                self._usual = found
                self._plans.forget_model()
            return found

    def _explained_wait(self) -> AbstractContextManager[None]:
        return explained_wait(f"compiling a model for {self._link.context.listing.name!r}")

    def _early_builds(self) -> EarlyBuilds:
        plans = self._plans
        return EarlyBuilds(self._link.context, plans.device.capabilities, self._answers_early, plans.spare)

    def _build(
        self, signature: Signature | Step, taken: Precautions, failures: int = 0, ahead: _Ahead | None = None
    ) -> Loaded | Needs:
        """What the driver's refusals teach is kept only if it leads to a plan that loads."""
        try:
            with nullcontext(ahead.early) if ahead else self._early_builds() as early:
                compiled = (ahead and ahead.compiled) or self._plans.get(
                    signature, taken, early, forgets_model=signature == self._general
                )
                if isinstance(compiled, Needs):
                    return compiled
                loaded = self._load(compiled, taken, early)
                if signature == self._general:
                    loaded.tell_fastest(self._plans.preloading.remember)
        except WorkGroupTooLarge as error:  # a kernel with many registers has a lower limit
            remedy = Precautions(max_work_group=error.limit)
            if taken.cover(remedy):
                remedy = Precautions(avoided=(error.choice,))
            if taken.cover(remedy):
                raise ClinferError(f"The device can't run the work-groups of {error.choice!r}.") from None
        except BuildError as error:
            assert isinstance(compiled, Compiled)
            remedy = _avoiding(compiled, error.refused, whole_variants=failures >= _CHOICES_TRIED)
            if taken.cover(remedy):
                remedy = _avoiding(compiled, error.refused, whole_variants=True)
            if taken.cover(remedy):
                raise
            found = self._build(signature, taken | remedy, failures + 1)
            _log.warning("%s is given up for a slower choice. %s", ", ".join(remedy.avoided), error)
            return found
        else:
            if failures:
                learnt = self._plans.learn(taken)
                self._usual, self._loaded, self._taken = None, {}, learnt if learnt == taken else taken
            return loaded
        return self._build(signature, taken | remedy, failures + 1)

    def _load(self, compiled: Compiled, taken: Precautions, early: EarlyBuilds) -> Loaded:
        self._residents.require_room(compiled.constants)
        context, sources = self._link.context, sources_of(compiled)
        general = {
            sources[item.source] for item in launches_in(compiled.plan) if item.early_items is not None
        }
        if halving := compiled.halving:
            general.add(sources[halving.source])
        with build_progress() as progress:
            found, built = early.finish(sources, general, progress)
        programs: Sequence[Program | None] = [*map(found.get, sources)]
        self._link.kernels_built += built
        constants = self._residents.place(compiled.constants)
        self._announce(compiled.fallbacks)
        shared = Shared(self._link, programs, constants)
        explain = functools.partial(self._faults.explain, shared.reports, taken)
        executor = Executor(compiled.plan, shared)
        due = [source for source, found in zip(sources, programs, strict=True) if not found or found.is_rough]
        upgrade = Upgrade(context, sources, due, early.hand_over()) if due else None
        halvers = (
            dict.fromkeys(halving.inputs, Halver(self._link, found[sources[halving.source]]))
            if halving
            else {}
        )
        direct: Head | InPlace | None = None
        if head := compiled.plan.head:
            direct = Head(head, executor, shared, halvers)
        elif can_run_in_place(compiled.plan, self._link):
            direct = InPlace(executor, shared)
        return Loaded(executor, shared, sources, explain, compiled.why_rows_mix, upgrade, halvers, direct)

    def _announce(self, fallbacks: Sequence[tuple[str, str]]) -> None:
        new = {node: reason for node, reason in fallbacks if node not in self.fallback_nodes}
        self.fallback_nodes.update(dict.fromkeys(new))
        if new and self._warn:
            named = ", ".join(map(repr, list(new)[:8])) + f" and {len(new) - 8} more" * (len(new) > 8)
            reasons = "; ".join(dict.fromkeys(new.values()))
            device = self._link.context.listing.name
            warnings.warn(
                f"These nodes run on the host, not on {device}: {named}. Why: {reasons}",
                ClinferWarning,
                stacklevel=6,
            )


def _avoiding(compiled: Compiled, refused: Sequence[Source], *, whole_variants: bool) -> Precautions:
    texts = {source.text for source in refused}
    failed = [item for item in launches_in(compiled.plan) if compiled.sources[item.source].text in texts]
    names = {
        CHAIN if item.name == "chain" else item.choice.split()[0] if whole_variants else item.choice
        for item in failed
    }
    return Precautions(avoided=tuple(sorted(names)))
