"""The part of opening a model that needs no device, and so is done while the drivers are probed."""

import functools
import gc
import importlib
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from clinfer.collection import collection_paused
from clinfer.device import cache
from clinfer.device.cache import compiler_digest
from clinfer.engine import chores
from clinfer.engine.packs import read_entry, write_entry
from clinfer.models.bundle_file import is_bundle
from clinfer.models.sources import ModelSource, weights_match
from clinfer.runtime.description import Description

if TYPE_CHECKING:
    from clinfer.compiler.graph import linked


class Reading:
    def __init__(self, source: ModelSource) -> None:
        self.source = source
        self._model: linked.Model | None = None

    @collection_paused()
    def ahead(self) -> None:
        has_own_description = is_bundle(self.source)
        with ThreadPoolExecutor(1, "clinfer-hash") as pool:
            hashed = None if has_own_description else pool.submit(self.source.digest)
            importlib.import_module("clinfer.engine.runs")
        if hashed and hashed.result() and self.description and self._model is not None:  # it is new
            importlib.import_module("clinfer.compiler.pipeline")

    @functools.cached_property
    def description(self) -> Description:
        key = cache.cache_key(compiler_digest(), self.source.digest())
        description = read_entry(key)
        if description is None or not weights_match(self.source, description.external_weights):
            from clinfer.compiler.describe import describe

            description = describe(self.source, self.model())
            write_entry(key, description)
        return description

    def model(self) -> "linked.Model":
        if self._model is None:
            from clinfer.compiler.graph import load_model

            self._model = load_model(self.source)
        return self._model

    def forget_model(self) -> None:
        model, self._model = self._model, None
        if model and model.weight_bytes >= chores.LARGE:  # the compiler's objects hold them, in cycles
            chores.later(gc.collect)
