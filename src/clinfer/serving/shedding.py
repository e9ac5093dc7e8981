"""Refuses a request for a full queue straight from its bytes.

On a fast GPU the HTTP front end is the limit, not the device. A refusal that went through ASGI would cost
nearly half of what an answer does, and overload would leave little time for answers. Whatever is unusual
about a request or its connection sends it the ordinary way.
"""

import asyncio
import functools
import json
import re
import time
from collections import Counter
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from clinfer.errors import ClinferError
from clinfer.serving.batching import QUEUE_FULL
from clinfer.serving.model import ServedModel
from clinfer.serving.service import Service

_REQUEST_LINE = re.compile(r"POST /v2/models/([\w.-]+)(?:/versions/(\d+))?/infer HTTP/1\.1", re.ASCII)
_LONGEST_HEAD = 2048
_RECENT_SECONDS = 30  # well inside the keep-alive time, which only an ordinary answer renews
_BODY = json.dumps({"error": QUEUE_FULL}).encode()
_REFUSAL = (
    b"HTTP/1.1 429 Too Many Requests\r\ncontent-type: application/json\r\nretry-after: 1\r\n"
    b"content-length: %d\r\n\r\n%s" % (len(_BODY), _BODY)
)


class Gate:
    """Shared by all connections."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._let_in: Counter[ServedModel] = Counter()  # read in this turn of the loop, and not yet queued
        self._read_head = functools.lru_cache(256)(self._parse_head)

    def refuses(self, data: bytes) -> bool:
        """Whether `data` is exactly one plain inference request, and its queue has no room."""
        end = data.find(b"\r\n\r\n", 0, _LONGEST_HEAD)
        model, length = self._read_head(data[:end]) if end > 0 else (None, 0)
        if model is None or end + 4 + length != len(data):
            return False
        if len(model.queue) + self._let_in[model] >= self._service.options.max_queue:
            model.metrics.count_refusal(HTTPStatus.TOO_MANY_REQUESTS)
            return True
        if not self._let_in:
            asyncio.get_running_loop().call_soon(self._let_in.clear)
        self._let_in[model] += 1
        return False

    def _parse_head(self, head: bytes) -> tuple[ServedModel | None, int]:
        first, *lines = head.decode("latin-1").split("\r\n")
        headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
        match, length = _REQUEST_LINE.fullmatch(first), headers.get("content-length", "")
        if (
            not match
            or len(headers) < len(lines)
            or not length.isdecimal()
            or headers.keys() & {"transfer-encoding", "expect", "upgrade"}
            or headers.get("connection", "keep-alive").lower() != "keep-alive"
        ):
            return None, 0
        try:
            self._service.authorise(headers.get("authorization", ""))
            return self._service.find(*match.groups()), int(length)
        except ClinferError:
            return None, 0


class SheddingProtocol(HttpToolsProtocol):
    def __init__(self, gate: Gate, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._gate = gate
        self._unfinished = 0  # requests not wholly read, and answers not wholly written
        self._renewed = time.monotonic()

    def data_received(self, data: bytes) -> None:
        if (
            not self._unfinished
            and time.monotonic() - self._renewed < _RECENT_SECONDS
            and not self.transport.get_write_buffer_size()
            and self._gate.refuses(data)
        ):
            self.transport.write(_REFUSAL)
        else:
            super().data_received(data)

    def on_message_begin(self) -> None:
        self._unfinished += 2
        super().on_message_begin()

    def on_message_complete(self) -> None:
        self._unfinished -= 1
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._unfinished -= 1
        self._renewed = time.monotonic()
        super().on_response_complete()
