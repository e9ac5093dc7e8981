"""A model's plans, from the disk cache or else from the compiler, which only a miss imports."""

import functools
import json
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from clinfer import host
from clinfer.compiler import user_kernels
from clinfer.compiler.tuning import results
from clinfer.device import cache
from clinfer.device.cache import compiler_digest
from clinfer.device.capabilities import Capabilities
from clinfer.device.discovery import Device
from clinfer.device.early import EarlyBuilds
from clinfer.engine import chores
from clinfer.engine.bundle_plans import BundledPlans
from clinfer.engine.packs import Packs, read_entry, write_entry
from clinfer.engine.reading import Reading
from clinfer.models.bundle_file import is_bundle
from clinfer.models.sources import ModelSource
from clinfer.runtime.decoding import Step
from clinfer.runtime.description import Precision
from clinfer.runtime.plan import Compiled, Needs, Onlooker
from clinfer.runtime.precautions import NONE, Precautions
from clinfer.runtime.signature import Signature
from clinfer.runtime.sources import sources_of

if TYPE_CHECKING:
    from clinfer.compiler.graph import linked
    from clinfer.compiler.planner import Planned


@dataclass(frozen=True)
class Recipe:
    precision: Precision | None  # None for a bundle's own precision, and otherwise fp32
    fallback: bool
    fuse: bool = True
    outputs: tuple[str, ...] | None = None  # other values of the graph to compute, for `verify`


class Plans:
    def __init__(
        self,
        model: ModelSource | Reading,
        device: Device,
        recipe: Recipe,
        tuned: results.Results | None = None,
    ) -> None:
        """`tuned` stands in for the device's stored tuning results."""
        self._reading = model if isinstance(model, Reading) else Reading(model)
        self.source = source = self._reading.source
        self.spare, self.preloading = self._reading.spare, self._reading.preloading
        self._learning = threading.Lock()
        self._is_experiment = tuned is not None or not recipe.fuse or recipe.outputs is not None
        self.tuned = results.load(device) if tuned is None else tuned
        bundle = BundledPlans(source, device, compiler_digest()) if is_bundle(source) else None
        self.device = bundle.device if bundle else device  # a bundle brings its own trial's verdict
        self.shapes = bundle.shapes if bundle else {}
        self.precision = recipe.precision or (bundle.precision if bundle else "fp32")
        if bundle and tuned is None:
            self.tuned = bundle.tuned | self.tuned
        self._recipe = replace(recipe, precision=self.precision)
        self._bundle = None if self._is_experiment else bundle
        self.description = (bundle and bundle.description()) or self._reading.description

    @functools.cached_property
    def _digest(self) -> str:
        return self.source.digest()

    @functools.cached_property
    def precautions(self) -> Precautions:
        """What this model's runs on this device have taught, in this process and in earlier ones."""
        bundled = self._bundle and self._bundle.precautions(self.precision)
        return (bundled or NONE) | (read_entry(self._precautions_key()) or NONE)

    def learn(self, remedy: Precautions) -> Precautions:
        with self._learning:
            if not self.precautions.cover(remedy):
                self.precautions |= remedy
                if not self._is_experiment:
                    write_entry(self._precautions_key(), self.precautions)
            return self.precautions

    def _precautions_key(self) -> str:
        model = self._bundle.identity if self._bundle else self._digest  # a bundle is never hashed whole
        return cache.cache_key(compiler_digest(), model, self.device.identity, self.precision, "precautions")

    def capabilities(self, taken: Precautions) -> Capabilities:
        found = self.device.capabilities
        return replace(
            found,
            max_work_group=min(found.max_work_group, taken.max_work_group),
            avoided_variants=tuple(sorted({*found.avoided_variants, *taken.avoided})),
        )

    def get(
        self,
        signature: Signature | Step,
        taken: Precautions,
        onlooker: EarlyBuilds | None = None,
        meanwhile: Callable[[], object] = lambda: None,
        *,
        forgets_model: bool = False,
    ) -> Compiled | Needs:
        """`meanwhile` is called if there are weights to wait for, and may get another plan.

        If it `forgets_model`, each of a large one's weights is let go once it is packed.
        """
        bundled = self._bundle and self._bundle.get(signature, self.precision, taken)
        if bundled and (self._recipe.fallback or isinstance(bundled, Needs) or not bundled.fallbacks):
            return bundled
        key, packs = self.key(signature, taken), self._packs
        cached = not user_kernels.REGISTERED  # their shape functions can't be part of a key
        found = read_entry(key) if cached else None
        if isinstance(found, Compiled):
            if onlooker:
                onlooker.expect_kept(sources_of(found))
            found = found.with_weights(packs.find)
        if found is None:
            try:
                planned = self._plan(signature, taken, onlooker)
                found = (
                    planned if isinstance(planned, Needs) else self._pack(planned, meanwhile, forgets_model)
                )
            finally:
                packs.promised.clear()
            host.release_free_memory()
            if (
                cached and self._recipe.outputs is None
            ):  # probes, with all the weights, would crowd out real plans
                packs.add(found.constants if isinstance(found, Compiled) else ())
                write_entry(key, found.without_weights() if isinstance(found, Compiled) else found)
        return found

    def _pack(self, planned: "Planned", meanwhile: Callable[[], object], forgets_model: bool) -> Compiled:
        def while_packing(packing: Mapping[str, Future[np.ndarray]]) -> None:
            self._packs.promised.update(packing)
            meanwhile()

        if forgets_model and planned.weight_bytes >= chores.LARGE:
            self._reading.forget_model(at_once=True)
        return planned.packed(self._packs.find, while_packing)

    def _plan(
        self, signature: Signature | Step, taken: Precautions, onlooker: Onlooker | None
    ) -> "Planned | Needs":
        from clinfer.compiler.pipeline import plan_model, plan_step
        from clinfer.compiler.planner import Options

        recipe = self._recipe
        if onlooker:
            onlooker.expect(len(self.model().graph.nodes))
        options = Options(
            self.capabilities(taken), self.precision, recipe.fuse, self.tuned, taken, onlooker=onlooker
        )
        if isinstance(signature, Step):
            return plan_step(self.model(), signature, options)
        return plan_model(
            self.model(),
            signature,
            options,
            fallback=recipe.fallback,
            outputs=recipe.outputs,
            ahead=self._reading.take_lowered(),
        )

    @functools.cached_property
    def _packs(self) -> Packs:
        files = json.dumps(self.description.external_weights, sort_keys=True)
        return Packs(cache.cache_key(compiler_digest(), self._digest, files, "weights"))

    def key(self, signature: Signature | Step, taken: Precautions) -> str:
        parts = (self.description.external_weights, self.tuned)
        return cache.cache_key(
            compiler_digest(),
            self._digest,
            repr((signature, self.capabilities(taken), self._recipe, taken)),
            *(json.dumps(part, sort_keys=True) for part in parts),
        )

    def check(self, signature: Signature) -> None:
        """Raise the model's own complaint about these sizes, if it has one. Nothing is built."""
        from clinfer.compiler.pipeline import check_sizes

        check_sizes(self.model(), signature, fallback=self._recipe.fallback)

    def model(self) -> "linked.Model":
        return self._reading.model()

    def forget_model(self) -> None:
        """Its weights are as large as the packed ones, and are read again if another plan is ever needed."""
        self._reading.forget_model()
        vars(self).pop("_packs", None)
