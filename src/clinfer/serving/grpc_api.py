"""The Open Inference Protocol over gRPC."""

from collections.abc import AsyncIterator, Awaitable, Callable
from http import HTTPStatus
from typing import Any

from google.protobuf.message import DecodeError

from clinfer.errors import ClinferError, import_extra
from clinfer.serving.grpc_messages import CONFIG_TYPES, CONTENTS_FIELDS, build_messages
from clinfer.serving.refusal import status_of
from clinfer.serving.service import MODEL_VERSION, Service
from clinfer.wire import inference_protocol as protocol
from clinfer.wire.tensors import DATATYPES, Tensors

_CODES = {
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
        self._messages = build_messages()

    def build_server(self) -> Any:
        handlers = {
            "ServerLive": self._unary(self._live, "Empty", "Flag", public=True),
            "ServerReady": self._unary(self._ready, "Empty", "Flag", public=True),
            "ModelReady": self._unary(self._model_ready, "ModelName", "Flag"),
            "ServerMetadata": self._unary(self._metadata, "Empty", "ServerMetadata"),
            "ModelMetadata": self._unary(self._model_metadata, "ModelName", "ModelMetadata"),
            "ModelConfig": self._unary(self._model_config, "ModelName", "ConfigResponse"),
            "RepositoryIndex": self._unary(self._index, "Empty", "Index"),
            "ModelInfer": self._unary(self._infer, "InferRequest", "InferResponse"),
            "ModelStreamInfer": self._grpc.stream_stream_rpc_method_handler(self._stream),
        }
        options = self._service.options
        return self._grpc.aio.server(
            handlers=[self._grpc.method_handlers_generic_handler("inference.GRPCInferenceService", handlers)],
            options=[
                ("grpc.max_receive_message_length", options.max_request_bytes),
                ("grpc.max_send_message_length", -1),
                ("grpc.so_reuseport", 0),  # or a second server would silently share the port
            ],
        )

    def _unary(
        self, method: Callable[[Any], Awaitable[Fields]], takes: str, gives: str, *, public: bool = False
    ) -> Any:
        async def handle(data: bytes, context: Any) -> bytes:
            try:
                if not public:
                    self._authorise(context)
                return self._messages[gives](**await method(self._parse(takes, data))).SerializeToString()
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
                request = self._parse("InferRequest", data)
                fields["infer_response"] = {"id": request.id}
                fields["infer_response"] = await self._infer(request)
            except ClinferError as error:
                fields["error_message"] = str(error)
            yield self._messages["StreamResponse"](**fields).SerializeToString()

    def _authorise(self, context: Any) -> None:
        if self._service.options.token is not None:
            self._service.authorise(dict(context.invocation_metadata()).get("authorization", ""))

    async def _abort(self, context: Any, error: ClinferError) -> Any:
        code = self._grpc.StatusCode[_CODES.get(status_of(error), "INTERNAL")]
        await context.abort(code, str(error)[:_LONGEST_MESSAGE])

    def _parse(self, kind: str, data: bytes) -> Any:
        try:
            return self._messages[kind].FromString(data)
        except DecodeError as error:
            raise ClinferError(f"The request is not a valid message: {error}.") from None

    async def _live(self, _request: Any) -> Fields:
        return {"value": True}

    async def _ready(self, _request: Any) -> Fields:
        return {"value": self._service.is_ready()}

    async def _model_ready(self, request: Any) -> Fields:
        known = request.name in self._service.models and request.version in ("", MODEL_VERSION)
        return {"value": known and self._service.is_ready(self._service.models[request.name])}

    async def _metadata(self, _request: Any) -> Fields:
        return self._service.metadata()

    async def _index(self, _request: Any) -> Fields:
        return {"models": self._service.index()}

    async def _model_metadata(self, request: Any) -> Fields:
        return self._service.model_metadata(self._service.find(request.name, request.version))

    async def _model_config(self, request: Any) -> Fields:
        config = self._service.model_config(self._service.find(request.name, request.version))
        for entry in (*config["input"], *config["output"]):
            entry["data_type"] = CONFIG_TYPES[entry["data_type"]]
        return {"config": config}

    async def _infer(self, request: Any) -> Fields:
        model = self._service.find(request.model_name, request.model_version)
        try:
            self._service.admit(model)
            for entry in (*request.inputs, *request.outputs):
                protocol.refuse_extensions(entry.name, (parameter.key for parameter in entry.parameters))
            wanted = [entry.name for entry in request.outputs]
            outputs = await self._service.infer(model, _read_inputs(request), wanted)
        except ClinferError as error:
            model.metrics.count_refusal(status_of(error))
            raise
        return {
            "model_name": model.name,
            "model_version": MODEL_VERSION,
            "id": request.id,
            "outputs": [
                {"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape}
                for name, array in outputs.items()
            ],
            "raw_output_contents": [array.tobytes() for array in outputs.values()],
        }


def _read_inputs(request: Any) -> Tensors:
    raw = request.raw_input_contents
    if raw and len(raw) != len(request.inputs):
        raise ClinferError(f"The request has {len(request.inputs)} inputs and {len(raw)} raw_input_contents.")
    inputs: Tensors = {}
    for index, entry in enumerate(request.inputs):
        if entry.name in inputs:
            raise ClinferError(f"Tensor '{entry.name}' is given twice.")
        description = (entry.name, entry.datatype, list(entry.shape))
        if raw:
            inputs[entry.name] = protocol.tensor_from_bytes(*description, raw[index])
        elif entry.datatype in CONTENTS_FIELDS:
            values = list(getattr(entry.contents, CONTENTS_FIELDS[entry.datatype]))
            inputs[entry.name] = protocol.tensor_from_values(*description, values)
        else:
            raise ClinferError(
                f"Tensor '{entry.name}' is {entry.datatype!r:.40}: send it in raw_input_contents."
            )
    return inputs
