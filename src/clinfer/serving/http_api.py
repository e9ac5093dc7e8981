"""The Open Inference Protocol over HTTP, as an ASGI application.

It is plain ASGI because a framework's routing would cost as much as a small model's run.
"""

import asyncio
import json
import re
import zlib
from collections.abc import Awaitable, Callable, MutableMapping
from http import HTTPStatus
from typing import Any, NamedTuple

from clinfer.errors import ClinferError
from clinfer.serving.model import ServedModel
from clinfer.serving.refusal import Refusal, status_of
from clinfer.serving.service import MODEL_VERSION, Service
from clinfer.wire import inference_protocol as protocol

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_MODEL_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(?:/(infer|ready|config))?/?")
_BODY_SECONDS = 60
_HEADER_LENGTH = protocol.HEADER_LENGTH.encode()
_HEADERS_OF_STATUS = {
    HTTPStatus.UNAUTHORIZED: ((b"www-authenticate", b"Bearer"),),
    HTTPStatus.TOO_MANY_REQUESTS: ((b"retry-after", b"1"),),
    HTTPStatus.SERVICE_UNAVAILABLE: ((b"retry-after", b"1"),),
}


class Reply(NamedTuple):
    body: bytes
    status: HTTPStatus = HTTPStatus.OK
    content_type: bytes = b"application/json"
    headers: tuple[tuple[bytes, bytes], ...] = ()

    def all_headers(self) -> list[tuple[bytes, bytes]]:
        return [
            (b"content-type", self.content_type),
            (b"content-length", b"%d" % len(self.body)),
            *self.headers,
        ]


class HttpApi:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._arriving_bytes = 0

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        reply = await self.answer(scope, receive)
        await send(
            {"type": "http.response.start", "status": int(reply.status), "headers": reply.all_headers()}
        )
        await send({"type": "http.response.body", "body": reply.body})

    async def answer(self, scope: Message, receive: Receive) -> Reply:
        try:
            return await self._route(scope["method"], scope["path"], dict(scope["headers"]), receive)
        except ClinferError as error:
            return refusal_reply(error)

    async def infer(self, model: ServedModel, headers: dict[bytes, bytes], body: Receive) -> Reply:
        try:
            self._check_size(int(headers.get(b"content-length", 0)))
            self._service.admit(model)
            return await self._infer(model, headers, body)
        except ClinferError as error:
            model.metrics.count_refusal(status_of(error))
            return refusal_reply(error)

    async def _route(self, method: str, path: str, headers: dict[bytes, bytes], receive: Receive) -> Reply:
        service = self._service
        if path == "/v2/health/live":
            return _json({"live": True})
        if path == "/v2/health/ready":
            return _readiness({}, service.is_ready())
        service.authorise(headers.get(b"authorization", b"").decode(errors="replace"))
        if match := _MODEL_PATH.fullmatch(path):
            name, version, action = match.groups()
            model = service.find(name, version)
            _require(method, "POST" if action == "infer" else "GET")
            if action == "infer":
                return await self.infer(model, headers, receive)
            if action == "ready":
                return _readiness({"name": name}, service.is_ready(model))
            return _json(service.model_config(model) if action else service.model_metadata(model))
        if path in ("/v2", "/v2/"):
            return _json(service.metadata())
        if path == "/v2/repository/index":
            return _json(service.index())
        if path == "/metrics":
            return Reply(service.metrics.render(), content_type=b"text/plain; version=0.0.4; charset=utf-8")
        raise Refusal(HTTPStatus.NOT_FOUND, f"Nothing is at {path!r:.100}. Try POST /v2/models/NAME/infer.")

    async def _infer(self, model: ServedModel, headers: dict[bytes, bytes], body: bytes | Receive) -> Reply:
        if not isinstance(body, bytes):
            body = await self._read_body(body)
        if encoding := headers.get(b"content-encoding"):
            body = self._decompress(body, encoding.decode("latin-1").lower())
        length = headers.get(_HEADER_LENGTH)
        request, inputs = protocol.decode_body(body, "inputs", length.decode("latin-1") if length else None)
        response = {"model_name": model.name, "model_version": MODEL_VERSION}
        if request.get("id") is not None:
            if not isinstance(request["id"], str):
                raise ClinferError("'id' must be a string.")
            response["id"] = request["id"]
        all_binary = protocol.parameters_of(request).get("binary_data_output", False)
        wanted = {}
        for entry in protocol.named_entries(request, "outputs"):
            parameters = protocol.parameters_of(entry)
            protocol.refuse_extensions(entry["name"], parameters)
            wanted[entry["name"]] = parameters.get("binary_data", all_binary)
        del request, body  # parsed JSON is many times the size of its tensors, and must not wait in the queue
        outputs = await self._service.infer(model, inputs, list(wanted))
        binary = [name for name in outputs if wanted.get(name, all_binary)]
        body, json_length = protocol.encode_body(response, "outputs", outputs, binary)
        if json_length is None:
            return Reply(body)
        return Reply(
            body, HTTPStatus.OK, b"application/octet-stream", ((_HEADER_LENGTH, b"%d" % json_length),)
        )

    async def _read_body(self, receive: Receive) -> bytes:
        chunks, size = [], 0
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                while True:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise ClinferError("The connection closed before the body ended.")
                    chunks.append(message.get("body", b""))
                    size += len(chunks[-1])
                    self._arriving_bytes += len(chunks[-1])
                    self._check_size(size)
                    if not message.get("more_body"):
                        return b"".join(chunks)
                    if self._arriving_bytes > self._service.options.max_held_bytes:
                        raise Refusal(
                            HTTPStatus.TOO_MANY_REQUESTS, "Too many uploads at once. Try again later."
                        )
        except TimeoutError:
            raise Refusal(HTTPStatus.REQUEST_TIMEOUT, f"The body took over {_BODY_SECONDS} s.") from None
        finally:
            self._arriving_bytes -= size

    def _decompress(self, body: bytes, encoding: str) -> bytes:
        if encoding == "identity":
            return body
        if encoding not in ("gzip", "deflate"):
            raise Refusal(
                HTTPStatus.UNSUPPORTED_MEDIA_TYPE,
                f"Content-Encoding is {encoding!r:.40}. Use gzip or deflate.",
            )
        either_header = zlib.MAX_WBITS | 32
        try:
            plain = zlib.decompressobj(either_header).decompress(
                body, self._service.options.max_request_bytes + 1
            )
        except zlib.error as error:
            raise ClinferError(f"The body is not valid {encoding}: {error}.") from None
        self._check_size(len(plain))
        return plain

    def _check_size(self, size: int) -> None:
        if size > self._service.options.max_request_bytes:
            raise Refusal(
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
                f"The request is over the limit of {self._service.options.max_request_mb:g} MB. "
                "Send less at once, or raise the server's --max-request-mb.",
            )


def refusal_reply(error: ClinferError) -> Reply:
    return _json({"error": str(error)}, status_of(error))


def _json(content: object, status: HTTPStatus = HTTPStatus.OK) -> Reply:
    return Reply(json.dumps(content).encode(), status, headers=_HEADERS_OF_STATUS.get(status, ()))


def _readiness(content: dict[str, str], ready: bool) -> Reply:
    """The protocol says "no" with a 4xx status."""
    return _json({**content, "ready": ready}, HTTPStatus.OK if ready else HTTPStatus.BAD_REQUEST)


def _require(method: str, allowed: str) -> None:
    if method != allowed:
        raise Refusal(HTTPStatus.METHOD_NOT_ALLOWED, f"This path takes {allowed}, not {method}.")
