"""Answers or refuses a small inference request straight from its bytes.

On a fast GPU the HTTP front end is the limit, not the device, and uvicorn's way through ASGI is half of its
cost. Whatever is unusual about a request or its connection sends it the ordinary way.
"""

import asyncio
import functools
import math
import re
from collections.abc import Coroutine
from http import HTTPStatus
from typing import Any, NamedTuple

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from clinfer.errors import ClinferError
from clinfer.serving.batching import QUEUE_FULL
from clinfer.serving.courier import start_courier
from clinfer.serving.http_api import HttpApi, Reply, refusal_reply
from clinfer.serving.model import ServedModel
from clinfer.serving.refusal import Refusal
from clinfer.serving.service import Service

# Stricter than HTTP, so that no proxy in front can find another end to the request.
_HEAD = re.compile(rb"POST /v2/models/([\w.-]+)(?:/versions/(\d+))?/infer HTTP/1\.1((?:\r\n[\w-]+:[ -~]*)+)")
_LONGEST_HEAD = 2048
_UNUSUAL = {b"transfer-encoding", b"expect", b"upgrade", b"proxy-connection"}
_TOO_MANY = HTTPStatus.TOO_MANY_REQUESTS
Header = tuple[bytes, bytes]


class _Head(NamedTuple):
    model: ServedModel
    headers: dict[bytes, bytes]
    body_length: int


def _as_bytes(reply: Reply, *headers: Header) -> bytes:
    first = b"HTTP/1.1 %d %s" % (reply.status, reply.status.phrase.encode())
    return b"\r\n".join([first, *map(b": ".join, (*headers, *reply.all_headers())), b"", reply.body])


@functools.lru_cache(1)
def _queue_full(*headers: Header) -> bytes:
    return _as_bytes(refusal_reply(Refusal(_TOO_MANY, QUEUE_FULL)), *headers)


class Gate:
    """Shared by all connections."""

    def __init__(self, service: Service, api: HttpApi) -> None:
        self._service, self._api = service, api
        self.courier = start_courier()
        self._let_in: dict[ServedModel, int] = {}  # read in this turn of the loop, and not yet queued
        self._read_head = functools.lru_cache(256)(self._parse_head)

    def take(self, data: bytes) -> Coroutine[Any, Any, Reply] | HTTPStatus | None:
        """The work of answering, or 429, if `data` is exactly one plain inference request."""
        end = data.find(b"\r\n\r\n", 0, _LONGEST_HEAD)
        head = self._read_head(data[:end]) if end > 0 else None
        if head is None or end + 4 + head.body_length != len(data):
            return None
        model, options, let_in = head.model, self._service.options, self._let_in.get(head.model, 0)
        if len(model.queue) + let_in >= options.max_queue and not options.record:
            model.metrics.count_refusal(_TOO_MANY)
            return _TOO_MANY
        if not self._let_in:
            asyncio.get_running_loop().call_soon(self._let_in.clear)
        self._let_in[model] = let_in + 1
        return self._api.infer(model, head.headers, data[end + 4 :])

    def _parse_head(self, head: bytes) -> _Head | None:
        if not (match := _HEAD.fullmatch(head)):
            return None
        lines = [line.partition(b":") for line in match[3].split(b"\r\n")[1:]]
        headers = {name.lower(): value.strip() for name, _, value in lines}
        if (
            len(headers) < len(lines)
            or not headers.get(b"content-length", b"").isdigit()
            or headers.keys() & _UNUSUAL
            or headers.get(b"connection", b"keep-alive").lower() != b"keep-alive"
        ):
            return None
        try:
            self._service.authorise(headers.get(b"authorization", b"").decode())
            model = self._service.find(match[1].decode(), (match[2] or b"").decode())
        except ClinferError:
            return None
        return _Head(model, headers, int(headers[b"content-length"]))


class ShortcutProtocol(HttpToolsProtocol):
    def __init__(self, gate: Gate, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._gate = gate
        self._unfinished = 0  # ordinary requests not wholly read, and their answers not wholly written
        self._last_shortcut = -math.inf
        self._answering: asyncio.Task[None] | None = None
        self._pipelined = b""  # arrived meanwhile
        self._closes = False
        self._ticket = 0  # of a refusal that the courier may not have sent yet

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._socket: int = transport.get_extra_info("socket").fileno()

    def data_received(self, data: bytes) -> None:
        courier = self._gate.courier
        if courier and self._ticket:
            courier.await_sent(self._ticket)
            self._ticket = 0
        if self._answering:
            self._pipelined += data
            self.flow.pause_reading()
            return
        is_idle = not self._unfinished and not self.transport.get_write_buffer_size()
        taken = self._gate.take(data) if is_idle else None
        if taken is None:
            super().data_received(data)
        elif isinstance(taken, HTTPStatus):
            refusal = _queue_full(*self.server_state.default_headers)
            self._ticket = courier.send_soon(self._socket, refusal, len(refusal)) if courier else 0
            if not self._ticket:
                self.transport.write(refusal)
            self._keep_alive()
        else:
            self._answering = self.loop.create_task(self._answer(taken))

    async def _answer(self, work: Coroutine[Any, Any, Reply]) -> None:
        try:
            reply = await work
        except Exception:
            self.logger.exception("A request failed")
            reply = refusal_reply(Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, "The server's log says why."))
        self._answering = None
        if self.transport.is_closing():
            return
        closing = [(b"connection", b"close")] * self._closes
        self.transport.write(_as_bytes(reply, *self.server_state.default_headers, *closing))
        self._keep_alive()
        if self._closes:
            self.transport.close()
        elif self._pipelined:
            data, self._pipelined = self._pipelined, b""
            self.flow.resume_reading()
            self.data_received(data)

    def _keep_alive(self) -> None:
        """A timer that is running is left to find out that it is early, which is cheaper than a new one."""
        self._last_shortcut = self.loop.time()
        if self.timeout_keep_alive_task is None:
            self.timeout_keep_alive_handler()

    def timeout_keep_alive_handler(self) -> None:
        left = self.timeout_keep_alive - (0 if self._answering else self.loop.time() - self._last_shortcut)
        if left > 0 and not self.transport.is_closing():
            self.timeout_keep_alive_task = self.loop.call_later(left, self.timeout_keep_alive_handler)
        else:
            super().timeout_keep_alive_handler()

    def shutdown(self) -> None:
        self._closes = True
        if not self._answering:
            super().shutdown()

    def on_message_begin(self) -> None:
        self._unfinished += 2
        super().on_message_begin()

    def on_message_complete(self) -> None:
        self._unfinished -= 1
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._unfinished -= 1
        super().on_response_complete()
