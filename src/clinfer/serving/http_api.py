"""The Open Inference Protocol over HTTP, as an ASGI application."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Callable, Sequence
from http import HTTPStatus

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from clinfer.errors import ClinferError
from clinfer.serving import protocol
from clinfer.serving.bodies import decompressed, json_response, receive_body, while_connected
from clinfer.serving.model import ServedModel
from clinfer.serving.offload import LONG_TO_CONVERT, LONG_TO_COPY, in_process
from clinfer.serving.openai_api import Exchange
from clinfer.serving.refusal import Refusal, status_of
from clinfer.serving.service import MODEL_VERSION, Service
from clinfer.tools.tensors import Tensors

_MODEL_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(?:/(infer|ready|config))?/?")


class HttpApi:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self.answer(Request(scope, receive))
        await response(scope, receive, send)

    async def answer(self, request: Request) -> Response:
        try:
            return await self._route(request)
        except ClinferError as error:
            await self._service.before_refusing(status_of(error))
            return json_response({"error": str(error)}, status_of(error))
        except Exception:
            logging.getLogger("clinfer.serving").exception("A request failed")
            return json_response({"error": "The server's log says why."}, HTTPStatus.INTERNAL_SERVER_ERROR)

    async def _route(self, request: Request) -> Response:
        service = self._service
        path = request.scope["path"].removeprefix(request.scope["root_path"])
        if path == "/v2/health/live":
            return json_response({"live": True})
        if path == "/v2/health/ready":
            return _readiness({}, service.is_ready())
        if path.startswith("/v1/"):
            return Exchange(service, request, path.removeprefix("/v1/"))
        service.authorise(request.headers.get("authorization", "").encode("latin-1"))
        if match := _MODEL_PATH.fullmatch(path):
            name, version, action = match.groups()
            model = service.find(name, version)
            if request.method != (wanted := "POST" if action == "infer" else "GET"):
                raise Refusal(
                    HTTPStatus.METHOD_NOT_ALLOWED, f"This path takes {wanted}, not {request.method}."
                )
            if action == "infer":
                return await self._infer(model, request)
            if action == "ready":
                return _readiness({"name": name}, service.is_ready(model))
            return json_response(service.model_config(model) if action else service.model_metadata(model))
        if path in ("/v2", "/v2/"):
            return json_response(service.metadata())
        if path == "/v2/repository/index":
            return json_response(service.index())
        if path == "/metrics":
            return Response(service.metrics.render(), media_type="text/plain; version=0.0.4; charset=utf-8")
        raise Refusal(HTTPStatus.NOT_FOUND, f"Nothing is at {path!r:.100}. Try POST /v2/models/NAME/infer.")

    async def _infer(self, model: ServedModel, request: Request) -> Response:
        with self._service.holding() as hold, self._service.taking(model):
            work = self._answer(
                model, request, await receive_body(request, self._service.options, hold), hold
            )
            return await while_connected(request, work)

    async def _answer(
        self, model: ServedModel, request: Request, body: bytes, hold: Callable[[int], None]
    ) -> Response:
        body = await decompressed(request, body, self._service.options, hold)
        text, following = protocol.split_body(body, request.headers.get(protocol.HEADER_LENGTH))
        head = await in_process(
            len(text) > LONG_TO_CONVERT, protocol.read_head, text, "inputs", len(following)
        )
        del body, text  # JSON is several times the size of its tensors, and must not wait in the queue
        hold(0)
        outputs = await self._service.infer(model, head.tensors(following), list(head.wanted))
        message = {"model_name": model.name, "model_version": MODEL_VERSION}
        if head.id is not None:
            message["id"] = head.id
        binary = {name for name in outputs if head.wanted.get(name, head.all_binary)}
        return await _write_outputs(message, outputs, binary)


async def _write_outputs(message: dict[str, str], outputs: Tensors, binary: set[str]) -> Response:
    is_long = sum(array.size for name, array in outputs.items() if name not in binary) > LONG_TO_CONVERT // 8
    text = [
        await in_process(is_long, piece.write) if isinstance(piece, protocol.Values) else piece
        for piece in protocol.json_pieces(message, "outputs", outputs, binary)
    ]
    pieces: list[bytes | memoryview] = [*text, *protocol.raw_pieces(outputs, binary)]
    size = sum(map(len, pieces))
    headers = {"content-length": str(size), "content-type": "application/json"}
    if binary:
        headers["content-type"] = "application/octet-stream"
        headers[protocol.HEADER_LENGTH] = str(sum(map(len, text)))
    if size <= LONG_TO_COPY:
        return Response(b"".join(pieces), headers=headers)
    return StreamingResponse(_in_short_writes(pieces), headers=headers)


async def _in_short_writes(pieces: Sequence[bytes | memoryview]) -> AsyncIterator[bytes]:
    for piece in pieces:
        for start in range(0, len(piece), LONG_TO_COPY):
            yield bytes(piece[start : start + LONG_TO_COPY])
            await asyncio.sleep(0)  # a write that needn't wait gives nobody else a turn


def _readiness(content: dict[str, str], ready: bool) -> Response:
    """The protocol says "no" with a 4xx status."""
    return json_response({**content, "ready": ready}, HTTPStatus.OK if ready else HTTPStatus.BAD_REQUEST)
