"""What the server does, whichever protocol asks."""

import asyncio
import contextlib
import hmac
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any

from clinfer.errors import ClinferError
from clinfer.models.folders import name_of
from clinfer.models.sources import resolve_source
from clinfer.serving.metrics import Metrics
from clinfer.serving.model import ServedModel
from clinfer.serving.offload import LONG_TO_CONVERT
from clinfer.serving.options import ServeOptions
from clinfer.serving.pinning import Fingerprint, Pin
from clinfer.serving.recording import Recorder
from clinfer.serving.refusal import CLIENT_GONE, Refusal, status_of
from clinfer.tools.tensors import DATATYPES, Tensors, TensorSpec
from clinfer.version import __version__

MODEL_VERSION = "1"
_PLATFORM = "onnx_onnxv1"


def name_models(sources: Sequence[str | Path]) -> dict[str, str]:
    """Each model under its file's stem, or its folder's name."""
    if isinstance(sources, str | Path) or not sources:
        raise ClinferError("Give a list of at least one model.")
    named: dict[str, str] = {}
    for source in map(str, sources):
        name = name_of(source)
        if name in named:
            raise ClinferError(
                f"'{named[name]}' and '{source}' would both be served as '{name}'. Rename one."
            )
        named[name] = source
    return named


class Service:
    def __init__(
        self,
        sources: Sequence[str | Path],
        options: ServeOptions,
        fingerprints: Mapping[str, Fingerprint] | None = None,
    ) -> None:
        """`fingerprints` holds each source to what another process found in it."""
        self.options = options
        self.metrics = Metrics()
        self.models: dict[str, ServedModel] = {}
        self.started = int(time.time())
        named = name_models(sources)
        if options.tokenizer and len(named) > 1:
            raise ClinferError("--tokenizer is for one model. With several, put each one's files beside it.")
        for name, source in named.items():
            # Fetched once, so that every worker and its replacements hold the same revision.
            found, pin = resolve_source(source), Pin((fingerprints or {}).get(source))
            self.models[name] = ServedModel(name, found, pin, options, self.metrics)
        self._recorder = Recorder(options.record) if options.record else None
        self._draining = False
        self._refusing = asyncio.Lock()
        self._unanswered = 0
        self._unparsed_bytes = 0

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

    def authorise(self, authorization: bytes) -> None:
        if self.options.token is None:
            return
        scheme, _, token = authorization.partition(b" ")
        matches = hmac.compare_digest(token.strip(), self.options.token.strip().encode())
        if scheme.lower() != b"bearer" or not matches:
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

    @contextlib.contextmanager
    def holding(self) -> Iterator[Callable[[int], None]]:
        """Gives a function by which a request tells how many unparsed bytes it holds."""
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            self._unparsed_bytes += size - held
            held = size
            if size > LONG_TO_CONVERT and self._unparsed_bytes > self.options.max_held_bytes:
                raise Refusal(HTTPStatus.TOO_MANY_REQUESTS, "Too many uploads at once. Try again later.")

        try:
            yield hold
        finally:
            hold(0)

    @contextlib.contextmanager
    def taking(self, model: ServedModel) -> Iterator[None]:
        """Surrounds an inference request, from when its model is known until its answer is encoded."""
        status = int(HTTPStatus.INTERNAL_SERVER_ERROR)
        self._unanswered += 1
        try:
            if self._draining:
                raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, "The server is shutting down.")
            if not self._recorder:  # which needs the shapes of refused requests too
                model.queue.check_room()
            yield
            status = HTTPStatus.OK
        except ClinferError as error:
            status = status_of(error)
            raise
        except asyncio.CancelledError:
            status = CLIENT_GONE
            raise
        finally:
            self._unanswered -= 1
            model.metrics.requests(status).inc()

    async def before_refusing(self, status: int) -> None:
        """Overload is refused one request to a turn of the event loop, and so with the time that is left.

        A batch needs several turns. If each answered every refused client, who then asks again, refusals
        would take nearly all of the loop while the workers stood idle.
        """
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            async with self._refusing:
                await asyncio.sleep(0)

    async def infer(self, model: ServedModel, inputs: Tensors, wanted: Sequence[str]) -> Tensors:
        """Cancelling this takes the request out of the queue."""
        inputs = model.check(inputs, wanted)
        arrived, is_valid = time.time(), True
        try:
            outputs = await model.infer(inputs)
        except Refusal as refusal:
            is_valid = refusal.status != HTTPStatus.BAD_REQUEST  # only the model can tell of some mistakes
            raise
        finally:
            if self._recorder and is_valid:
                self._recorder.write(model.name, inputs, arrived)
        return {name: outputs[name] for name in wanted} if wanted else outputs

    def metadata(self) -> dict[str, Any]:
        extensions = ["binary_tensor_data", "model_configuration"]
        return {"name": "clinfer", "version": __version__, "extensions": extensions}

    def index(self) -> list[dict[str, str]]:
        states = {
            name: "READY" if self.is_ready(model) else "UNAVAILABLE" for name, model in self.models.items()
        }
        return [{"name": name, "version": MODEL_VERSION, "state": state} for name, state in states.items()]

    def model_metadata(self, model: ServedModel) -> dict[str, Any]:
        return {
            "name": model.name,
            "versions": [MODEL_VERSION],
            "platform": _PLATFORM,
            "inputs": [*map(_metadata_of, model.loaded.inputs)],
            "outputs": [*map(_metadata_of, model.loaded.outputs)],
        }

    def model_config(self, model: ServedModel) -> dict[str, Any]:
        """In Triton's form, where the sizes of a batched model leave out the first."""
        first = 0 if model.loaded.why_unbatched else 1

        def entry(spec: TensorSpec) -> dict[str, Any]:
            datatype = DATATYPES[spec.dtype]
            return {"name": spec.name, "data_type": f"TYPE_{datatype}", "dims": _sizes(spec)[first:]}

        return {
            "name": model.name,
            "platform": _PLATFORM,
            "backend": "clinfer",
            "max_batch_size": self.options.max_batch if first else 0,
            "input": [*map(entry, model.loaded.inputs)],
            "output": [*map(entry, model.loaded.outputs)],
        }

    def status(self) -> list[dict[str, Any]]:
        return [
            {
                "name": name,
                "why_unbatched": model.loaded.why_unbatched,
                "text": model.text.description,
                "workers": [
                    {"device": worker.loaded.device, "pid": worker.pid}
                    for worker in model.workers
                    if worker.loaded
                ],
            }
            for name, model in self.models.items()
        ]


def _metadata_of(spec: TensorSpec) -> dict[str, Any]:
    return {"name": spec.name, "datatype": DATATYPES[spec.dtype], "shape": _sizes(spec)}


def _sizes(spec: TensorSpec) -> list[int]:
    return [size if isinstance(size, int) else -1 for size in spec.shape]
