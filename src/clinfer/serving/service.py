"""What the server does, whichever protocol asks."""

import asyncio
import hmac
import time
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Any

from clinfer import __version__
from clinfer.errors import ClinferError
from clinfer.serving.metrics import Metrics
from clinfer.serving.model import ServedModel
from clinfer.serving.options import ServeOptions
from clinfer.serving.recording import Recorder
from clinfer.serving.refusal import Refusal
from clinfer.storage.sources import resolve_source
from clinfer.wire.tensors import DATATYPES, Tensors, TensorSpec

MODEL_VERSION = "1"
_PLATFORM = "onnx_onnxv1"


def name_models(sources: Sequence[str | Path]) -> dict[str, str]:
    """Each model under its file's stem."""
    if isinstance(sources, str | Path) or not sources:
        raise ClinferError("Give a list of at least one model.")
    named: dict[str, str] = {}
    for source in map(str, sources):
        name = PurePosixPath(source).stem
        if name in named:
            raise ClinferError(
                f"'{named[name]}' and '{source}' would both be served as '{name}'. Rename one."
            )
        named[name] = source
    return named


class Service:
    def __init__(self, sources: Sequence[str | Path], options: ServeOptions) -> None:
        self.options = options
        self.metrics = Metrics()
        self.models = {
            name: ServedModel(name, _find_file(source), options, self.metrics)
            for name, source in name_models(sources).items()
        }
        self._recorder = Recorder(options.record) if options.record else None
        self._draining = False
        self._unanswered = 0

    async def start(self) -> None:
        for model in self.models.values():  # in turn: compiling is hungry for memory and cores
            await model.start()

    async def drain(self) -> None:
        """Refuse new requests, answer those already taken, and end the workers."""
        self._draining = True
        for model in self.models.values():
            model.hurry()
        deadline = time.monotonic() + self.options.drain_seconds
        while self._unanswered and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        await asyncio.gather(*(model.stop() for model in self.models.values()))
        if self._recorder:
            self._recorder.close()

    def is_ready(self, model: ServedModel | None = None) -> bool:
        models = [model] if model else self.models.values()
        return not self._draining and all(one.ready_workers() for one in models)

    def authorise(self, authorization: str) -> None:
        if self.options.token is None:
            return
        scheme, _, token = authorization.partition(" ")
        matches = hmac.compare_digest(token.strip().encode(), self.options.token.strip().encode())
        if scheme.lower() != "bearer" or not matches:
            raise Refusal(
                HTTPStatus.UNAUTHORIZED, "Send this server's token, as 'Authorization: Bearer TOKEN'."
            )

    def find(self, name: str, version: str | None = None) -> ServedModel:
        if name not in self.models:
            raise Refusal(
                HTTPStatus.NOT_FOUND, f"No model is named {name!r:.100}. Served: {list(self.models)}."
            )
        if version and version != MODEL_VERSION:
            raise Refusal(HTTPStatus.NOT_FOUND, f"Model '{name}' has only version {MODEL_VERSION}.")
        return self.models[name]

    def admit(self, model: ServedModel) -> None:
        """Shed overload before any work is spent on the request, unless the trace needs its shapes."""
        if not self._recorder:
            model.queue.check_room()

    async def infer(self, model: ServedModel, inputs: Tensors, wanted: Sequence[str]) -> Tensors:
        if self._draining:
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, "The server is shutting down.")
        inputs = model.check(inputs, wanted)
        arrived, is_valid = time.time(), True
        self._unanswered += 1
        try:
            outputs = await model.submit(inputs)
        except Refusal as refusal:
            is_valid = refusal.status != HTTPStatus.BAD_REQUEST  # only the model can tell of some mistakes
            raise
        finally:
            self._unanswered -= 1
            if self._recorder and is_valid:
                self._recorder.write(model.name, inputs, arrived)
        model.metrics.answered.inc()
        return {name: outputs[name] for name in wanted} if wanted else outputs

    def metadata(self) -> dict[str, Any]:
        extensions = ["binary_tensor_data", "model_configuration"]
        return {"name": "clinfer", "version": __version__, "extensions": extensions}

    def index(self) -> list[dict[str, str]]:
        return [
            {
                "name": name,
                "version": MODEL_VERSION,
                "state": "READY" if self.is_ready(model) else "UNAVAILABLE",
            }
            for name, model in self.models.items()
        ]

    def model_metadata(self, model: ServedModel) -> dict[str, Any]:
        def entries(specs: Sequence[TensorSpec]) -> list[dict[str, Any]]:
            return [
                {"name": spec.name, "datatype": DATATYPES[spec.dtype], "shape": _sizes(spec)}
                for spec in specs
            ]

        return {
            "name": model.name,
            "versions": [MODEL_VERSION],
            "platform": _PLATFORM,
            "inputs": entries(model.loaded.inputs),
            "outputs": entries(model.loaded.outputs),
        }

    def model_config(self, model: ServedModel) -> dict[str, Any]:
        """In Triton's form, where the sizes of a batched model leave out the first."""
        first = 0 if model.loaded.why_unbatched else 1

        def entries(specs: Sequence[TensorSpec]) -> list[dict[str, Any]]:
            return [
                {
                    "name": spec.name,
                    "data_type": f"TYPE_{DATATYPES[spec.dtype]}",
                    "dims": _sizes(spec)[first:],
                }
                for spec in specs
            ]

        return {
            "name": model.name,
            "platform": _PLATFORM,
            "backend": "clinfer",
            "max_batch_size": self.options.max_batch if first else 0,
            "input": entries(model.loaded.inputs),
            "output": entries(model.loaded.outputs),
        }

    def status(self) -> list[dict[str, Any]]:
        return [
            {
                "name": name,
                "why_unbatched": model.loaded.why_unbatched,
                "workers": [
                    {"device": worker.loaded.device, "pid": worker.pid}
                    for worker in model.workers
                    if worker.loaded
                ],
            }
            for name, model in self.models.items()
        ]


def _sizes(spec: TensorSpec) -> list[int]:
    return [size if isinstance(size, int) else -1 for size in spec.shape]


def _find_file(source: str) -> str:
    """Fetched once, so that every worker and its replacements hold the same revision."""
    return str(resolve_source(source).path)
