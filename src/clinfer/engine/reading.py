"""The part of opening a model that needs no device, and so is done while the drivers are probed."""

import functools
import gc
import importlib
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from clinfer.collection import collection_paused
from clinfer.device import cache
from clinfer.device.cache import compiler_digest
from clinfer.device.preloading import Preloading
from clinfer.device.spare import Spare
from clinfer.engine import chores
from clinfer.models.bundle_file import is_bundle
from clinfer.models.sources import ModelSource, weights_match
from clinfer.runtime.description import Description
from clinfer.runtime.signature import general, has_known_ranks, with_shapes
from clinfer.threads import Threads

if TYPE_CHECKING:
    from clinfer.compiler.graph import linked
    from clinfer.compiler.pipeline import Lowered

_WORTH_COLLECTING = 2 << 20  # bytes of weights


class Reading:
    def __init__(self, source: ModelSource) -> None:
        self.source, self.spare = source, Spare()
        self.preloading = Preloading(str(source.path or len(source.data)))
        self._lowered: Lowered | None = None
        self._model: linked.Model | None = None

    def ahead(self, shapes: Mapping[str, Sequence[int]] | None, *, fallback: bool) -> Iterator[object]:
        """Step by step, the likeliest to be needed first. Without `shapes`, no general plan is wanted."""
        with collection_paused():
            # These can go on while a driver is being mapped, which holds up new threads and extensions.
            compiler_digest()
            importlib.import_module("clinfer.engine.packs")
            with Threads(1, "clinfer-hash") as pool:
                kept = None if is_bundle(self.source) else pool.submit(self._kept_description)
                importlib.import_module("clinfer.engine.runs")
            if not (kept and (kept.result() or self.description) and self._model is not None):
                return  # it is not new
            from clinfer.compiler.kernels.writer import load_usual_templates
            from clinfer.compiler.pipeline import lower_ahead
        yield None
        ports = with_shapes(self.description.inputs, shapes or {})
        if shapes is not None and has_known_ranks(ports):
            self._lowered = lower_ahead(self.model(), general(ports), fallback=fallback)
        yield None
        yield from load_usual_templates()

    def take_lowered(self) -> "Lowered | None":
        """Scheduling changes it, so it serves once."""
        lowered, self._lowered = self._lowered, None
        return lowered

    @functools.cached_property
    def description(self) -> Description:
        if (description := self._kept_description()) is None:
            from clinfer.compiler.describe import describe
            from clinfer.engine.packs import write_entry

            description = describe(self.source, self.model())
            write_entry(self._key(), description)
        return description

    def _kept_description(self) -> Description | None:
        from clinfer.engine.packs import read_entry

        found: Description | None = read_entry(self._key())
        return found if found and weights_match(self.source, found.external_weights) else None

    def _key(self) -> str:
        return cache.cache_key(compiler_digest(), self.source.digest())

    def model(self) -> "linked.Model":
        if self._model is None:
            from clinfer.compiler.graph import load_model

            self._model = load_model(self.source)
        return self._model

    def forget_model(self, *, at_once: bool = False) -> None:
        held, self._model = self._model.weight_bytes if self._model else 0, None
        if at_once:  # the compiler's objects hold its weights, in cycles
            gc.collect()
        elif held >= _WORTH_COLLECTING:
            chores.later(gc.collect)
