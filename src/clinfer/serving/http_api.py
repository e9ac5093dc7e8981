"""The Open Inference Protocol over HTTP, as an ASGI application."""

import asyncio
import gzip
import io
import logging
import re
import zlib
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from http import HTTPStatus
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from clinfer.errors import ClinferError
from clinfer.serving import protocol
from clinfer.serving.model import ServedModel
from clinfer.serving.offload import LONG_TO_CONVERT, LONG_TO_COPY, in_process, in_thread
from clinfer.serving.refusal import CLIENT_GONE, Refusal, status_of
from clinfer.serving.service import MODEL_VERSION, Service
from clinfer.tools.tensors import Tensors

_MODEL_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(?:/(infer|ready|config))?/?")
_BODY_SECONDS = 60
_HEADERS_OF_STATUS: dict[int, dict[str, str]] = {
    HTTPStatus.UNAUTHORIZED: {"www-authenticate": "Bearer"},
    HTTPStatus.TOO_MANY_REQUESTS: {"retry-after": "1"},
    HTTPStatus.SERVICE_UNAVAILABLE: {"retry-after": "1"},
}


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
            return _json({"error": str(error)}, status_of(error))
        except Exception:
            logging.getLogger("clinfer.serving").exception("A request failed")
            return _json({"error": "The server's log says why."}, HTTPStatus.INTERNAL_SERVER_ERROR)

    async def _route(self, request: Request) -> Response:
        service = self._service
        path = request.scope["path"].removeprefix(request.scope["root_path"])
        if path == "/v2/health/live":
            return _json({"live": True})
        if path == "/v2/health/ready":
            return _readiness({}, service.is_ready())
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
            return _json(service.model_config(model) if action else service.model_metadata(model))
        if path in ("/v2", "/v2/"):
            return _json(service.metadata())
        if path == "/v2/repository/index":
            return _json(service.index())
        if path == "/metrics":
            return Response(service.metrics.render(), media_type="text/plain; version=0.0.4; charset=utf-8")
        raise Refusal(HTTPStatus.NOT_FOUND, f"Nothing is at {path!r:.100}. Try POST /v2/models/NAME/infer.")

    async def _infer(self, model: ServedModel, request: Request) -> Response:
        with self._service.taking(model) as hold:
            self._check_size(int(request.headers.get("content-length", 0)))
            work = self._answer(model, request, await self._receive(request, hold), hold)
            return await _while_connected(request, work)

    async def _receive(self, request: Request, hold: Callable[[int], None]) -> bytes:
        chunks, size = [], 0
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for chunk in request.stream():
                    chunks.append(chunk)
                    size += len(chunk)
                    self._check_size(size)
                    hold(size)
        except TimeoutError:
            raise Refusal(HTTPStatus.REQUEST_TIMEOUT, f"The body took over {_BODY_SECONDS} s.") from None
        except ClientDisconnect:
            raise Refusal(CLIENT_GONE, "The connection closed before the body ended.") from None
        if not size and "upgrade" in request.headers:  # as behind Ray's proxy, whose parser we can't choose
            raise ClinferError(
                "No body arrived. A proxy may drop that of a request that offers an upgrade: ask for "
                "HTTP/1.1, as `curl --http1.1` does."
            )
        return await in_thread(size > LONG_TO_COPY, b"".join, chunks)

    async def _answer(
        self, model: ServedModel, request: Request, body: bytes, hold: Callable[[int], None]
    ) -> Response:
        if (encoding := request.headers.get("content-encoding", "").lower()) not in ("", "identity"):
            body = await asyncio.to_thread(
                _decompress, body, encoding, self._service.options.max_request_bytes
            )
            self._check_size(len(body))
            hold(len(body))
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

    def _check_size(self, size: int) -> None:
        if size > self._service.options.max_request_bytes:
            raise Refusal(
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
                f"The request is over the limit of {self._service.options.max_request_mb:g} MB. "
                "Send less at once, or raise the server's --max-request-mb.",
            )


async def _while_connected(request: Request, work: Coroutine[Any, Any, Response]) -> Response:
    """Once the body is read, all that is left to receive is the news that the client has gone."""
    working, leaving = asyncio.create_task(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise Refusal(CLIENT_GONE, "The connection closed before the answer was ready.")
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


def _decompress(body: bytes, encoding: str, limit: int) -> bytes:
    """Stops one byte past the limit."""
    if encoding not in ("gzip", "deflate"):
        message = f"Content-Encoding is {encoding!r:.40}. Use gzip or deflate."
        raise Refusal(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, message)
    try:
        if encoding == "gzip":
            return gzip.GzipFile(fileobj=io.BytesIO(body)).read(limit + 1)
        stream = zlib.decompressobj()
        plain = stream.decompress(body, limit + 1)
        if len(plain) <= limit and (not stream.eof or stream.unused_data):
            raise EOFError("It doesn't end where its stream does")
        return plain
    except (zlib.error, gzip.BadGzipFile, EOFError) as error:
        raise ClinferError(f"The body is not valid {encoding}: {error}.") from None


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


def _json(content: object, status: int = HTTPStatus.OK) -> Response:
    return Response(
        msgspec.json.encode(content), int(status), _HEADERS_OF_STATUS.get(status), "application/json"
    )


def _readiness(content: dict[str, str], ready: bool) -> Response:
    """The protocol says "no" with a 4xx status."""
    return _json({**content, "ready": ready}, HTTPStatus.OK if ready else HTTPStatus.BAD_REQUEST)
