"""The Open Inference Protocol over gRPC."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sized
from http import HTTPStatus
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from clinfer.errors import ClinferError, import_extra
from clinfer.serving import protocol
from clinfer.serving.grpc_messages import CONFIG_TYPES, CONTENTS_FIELDS, build_messages
from clinfer.serving.offload import LONG_TO_CONVERT, LONG_TO_COPY, in_process, in_thread
from clinfer.serving.refusal import status_of
from clinfer.serving.service import MODEL_VERSION, Service
from clinfer.serving.tls import Tls
from clinfer.tools.tensors import Tensors

_CODES: dict[int, str] = {
    HTTPStatus.BAD_REQUEST: "INVALID_ARGUMENT",
    HTTPStatus.UNAUTHORIZED: "UNAUTHENTICATED",
    HTTPStatus.NOT_FOUND: "NOT_FOUND",
    HTTPStatus.TOO_MANY_REQUESTS: "RESOURCE_EXHAUSTED",
    HTTPStatus.SERVICE_UNAVAILABLE: "UNAVAILABLE",
}
_LONGEST_MESSAGE = 1500  # clients drop a status that overflows their limit on metadata

Fields = dict[str, Any]


class GrpcApi:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._grpc = import_extra("grpc", "serve")

    def build_server(self, address: str, tls: Tls | None) -> tuple[Any, int]:
        """The server and its port."""
        service = self._service
        handlers = {
            "ServerLive": self._unary(lambda _: {"value": True}, "Empty", "Flag", public=True),
            "ServerReady": self._unary(lambda _: {"value": service.is_ready()}, "Empty", "Flag", public=True),
            "ModelReady": self._unary(self._model_ready, "ModelName", "Flag"),
            "ServerMetadata": self._unary(lambda _: service.metadata(), "Empty", "ServerMetadata"),
            "ModelMetadata": self._unary(self._model_metadata, "ModelName", "ModelMetadata"),
            "ModelConfig": self._unary(self._model_config, "ModelName", "ConfigResponse"),
            "RepositoryIndex": self._unary(lambda _: {"models": service.index()}, "Empty", "Index"),
            "ModelInfer": self._handler(lambda data: self._infer(_parse("InferEnvelope", data))),
            "ModelStreamInfer": self._grpc.stream_stream_rpc_method_handler(self._stream),
        }
        server = self._grpc.aio.server(
            handlers=[self._grpc.method_handlers_generic_handler("inference.GRPCInferenceService", handlers)],
            options=[
                ("grpc.max_receive_message_length", service.options.max_request_bytes),
                ("grpc.max_send_message_length", -1),
                ("grpc.so_reuseport", 0),  # or a second server would silently share the port
            ],
        )
        if tls is None:
            return server, server.add_insecure_port(address)
        credentials = self._grpc.ssl_server_credentials([(tls.key.read_bytes(), tls.cert.read_bytes())])
        return server, server.add_secure_port(address, credentials)

    def _unary(self, method: Callable[[Any], Fields], takes: str, gives: str, *, public: bool = False) -> Any:
        async def answer(data: bytes) -> bytes:
            return _write(gives, method(_parse(takes, data)))

        return self._handler(answer, public=public)

    def _handler(self, answer: Callable[[bytes], Awaitable[bytes]], *, public: bool = False) -> Any:
        async def handle(data: bytes, context: Any) -> bytes:
            try:
                if not public:
                    self._authorise(context)
                return await answer(data)
            except ClinferError as error:
                return await self._abort(context, error)

        return self._grpc.unary_unary_rpc_method_handler(handle)

    async def _stream(self, requests: AsyncIterator[bytes], context: Any) -> AsyncIterator[bytes]:
        """One request at a time, in order. A refused one doesn't end the stream."""
        try:
            self._authorise(context)
        except ClinferError as error:
            await self._abort(context, error)
        async for data in requests:
            fields: Fields = {}
            try:
                envelope = _parse("InferEnvelope", data)
                fields["infer_response"] = _write_response({"id": envelope.id}, {})
                fields["infer_response"] = await self._infer(envelope)
            except ClinferError as error:
                fields["error_message"] = str(error)
            is_long = len(fields.get("infer_response", b"")) > LONG_TO_COPY
            yield await in_thread(is_long, _write, "StreamResponse", fields)

    def _authorise(self, context: Any) -> None:
        if self._service.options.token is not None:
            self._service.authorise(dict(context.invocation_metadata()).get("authorization", "").encode())

    async def _abort(self, context: Any, error: ClinferError) -> Any:
        await self._service.before_refusing(status_of(error))
        code = self._grpc.StatusCode[_CODES.get(status_of(error), "INTERNAL")]
        await context.abort(code, str(error)[:_LONGEST_MESSAGE])

    def _model_ready(self, request: Any) -> Fields:
        known = request.name in self._service.models and request.version in ("", MODEL_VERSION)
        return {"value": known and self._service.is_ready(self._service.models[request.name])}

    def _model_metadata(self, request: Any) -> Fields:
        return self._service.model_metadata(self._service.find(request.name, request.version))

    def _model_config(self, request: Any) -> Fields:
        config = self._service.model_config(self._service.find(request.name, request.version))
        for entry in (*config["input"], *config["output"]):
            entry["data_type"] = CONFIG_TYPES.index(entry["data_type"].removeprefix("TYPE_"))
        return {"config": config}

    async def _infer(self, envelope: Any) -> bytes:
        model = self._service.find(envelope.model_name, envelope.model_version)
        with self._service.holding() as hold, self._service.taking(model):
            _check_count(envelope.raw_input_contents)
            raw = list(envelope.raw_input_contents)
            envelope.ClearField("raw_input_contents")
            rest = envelope.SerializeToString()  # it keeps the fields that it doesn't know
            hold(len(rest))
            parts, wanted = await in_process(
                len(rest) > LONG_TO_CONVERT, _read_tensors, rest, [*map(len, raw)]
            )
            hold(0)
            inputs = {
                name: part.read(raw[index]) if isinstance(part, protocol.Span) else part
                for index, (name, part) in enumerate(parts.items())
            }
            outputs = await self._service.infer(model, inputs, wanted)
            fields = {"model_name": model.name, "model_version": MODEL_VERSION, "id": envelope.id}
            is_long = sum(array.nbytes for array in outputs.values()) > LONG_TO_COPY
            return await in_thread(is_long, _write_response, fields, outputs)


def _parse(kind: str, data: bytes) -> Any:
    try:
        return build_messages()[kind].FromString(data)
    except DecodeError as error:
        raise ClinferError(f"The request is not a valid message: {error}.") from None


def _write(kind: str, fields: Fields) -> bytes:
    return build_messages()[kind](**fields).SerializeToString()


def _write_response(fields: Fields, outputs: Tensors) -> bytes:
    entries = [protocol.entry_of(name, array) for name, array in outputs.items()]
    contents = [array.tobytes() for array in outputs.values()]
    return _write("InferResponse", {**fields, "outputs": entries, "raw_output_contents": contents})


def _check_count(tensors: Sized) -> None:
    if len(tensors) > protocol.MAX_TENSORS:
        raise ClinferError(f"The request has more than {protocol.MAX_TENSORS} tensors.")


def _read_tensors(
    data: bytes, raw_sizes: list[int]
) -> tuple[dict[str, np.ndarray | protocol.Span], list[str]]:
    """The inputs, and the names of the outputs wanted."""
    request = _parse("InferTensors", data)
    for entries in (request.inputs, request.outputs):
        _check_count(entries)
        for entry in entries:
            protocol.refuse_extensions(entry.name, (parameter.key for parameter in entry.parameters))
    if raw_sizes and len(raw_sizes) != len(request.inputs):
        raise ClinferError(
            f"The request has {len(request.inputs)} inputs and {len(raw_sizes)} raw_input_contents."
        )
    parts: dict[str, np.ndarray | protocol.Span] = {}
    for index, entry in enumerate(request.inputs):
        if entry.name in parts:
            raise ClinferError(f"Tensor '{entry.name}' is given twice.")
        description = (entry.name, entry.datatype, list(entry.shape))
        if raw_sizes:
            parts[entry.name] = protocol.span(*description, 0, raw_sizes[index])
        elif entry.datatype in CONTENTS_FIELDS:
            values = getattr(entry.contents, CONTENTS_FIELDS[entry.datatype])
            slices = (
                values[start : start + protocol.SLICE] for start in range(0, len(values), protocol.SLICE)
            )
            parts[entry.name] = protocol.tensor_from_values(*description, len(values), slices)
        else:
            raise ClinferError(
                f"Tensor '{entry.name}' is {entry.datatype!r:.40}: send it in raw_input_contents."
            )
    return parts, [entry.name for entry in request.outputs]
