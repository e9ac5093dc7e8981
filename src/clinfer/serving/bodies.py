"""Reading and answering a request over HTTP, whichever API it is for."""

import asyncio
import gzip
import io
import zlib
from collections.abc import Callable, Coroutine
from http import HTTPStatus
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from clinfer.errors import ClinferError
from clinfer.serving.offload import LONG_TO_COPY, in_thread
from clinfer.serving.options import ServeOptions
from clinfer.serving.refusal import CLIENT_GONE, Refusal

T = TypeVar("T")

_BODY_SECONDS = 60
_HEADERS_OF_STATUS: dict[int, dict[str, str]] = {
    HTTPStatus.UNAUTHORIZED: {"www-authenticate": "Bearer"},
    HTTPStatus.TOO_MANY_REQUESTS: {"retry-after": "1"},
    HTTPStatus.SERVICE_UNAVAILABLE: {"retry-after": "1"},
}


async def receive_body(request: Request, options: ServeOptions, hold: Callable[[int], None]) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)), options)
    chunks, size = [], 0
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                chunks.append(chunk)
                size += len(chunk)
                _check_size(size, options)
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


async def decompressed(
    request: Request, body: bytes, options: ServeOptions, hold: Callable[[int], None]
) -> bytes:
    if (encoding := request.headers.get("content-encoding", "").lower()) not in ("", "identity"):
        body = await asyncio.to_thread(_decompress, body, encoding, options.max_request_bytes)
        _check_size(len(body), options)
        hold(len(body))
    return body


async def while_connected(request: Request, work: Coroutine[Any, Any, T]) -> T:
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


def json_response(content: object, status: int = HTTPStatus.OK) -> Response:
    return Response(
        msgspec.json.encode(content), int(status), _HEADERS_OF_STATUS.get(status), "application/json"
    )


def _check_size(size: int, options: ServeOptions) -> None:
    if size > options.max_request_bytes:
        raise Refusal(
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
            f"The request is over the limit of {options.max_request_mb:g} MB. "
            "Send less at once, or raise the server's --max-request-mb.",
        )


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
