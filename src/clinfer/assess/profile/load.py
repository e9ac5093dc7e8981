"""Keeps a server busy while it is profiled: one request after another, to the address the user gave."""

import http.client
import threading
import time
from collections import Counter
from contextlib import closing
from urllib.parse import urlsplit

from clinfer.errors import ClinferError

STARTUP_PATIENCE_SECONDS = 60.0
_REQUEST_TIMEOUT_SECONDS = 30.0


class Load:
    def __init__(self, url: str, body: bytes | None = None) -> None:
        try:
            parts = urlsplit(url)
            self._host, self._port = parts.hostname or "", parts.port
        except ValueError as error:
            raise ClinferError(f"--load {url} is not a URL: {error}.") from error
        if parts.scheme not in ("http", "https") or not self._host:
            raise ClinferError(f"--load needs a URL such as http://127.0.0.1:8000/predict, not '{url}'.")
        self._body, self._secure = body, parts.scheme == "https"
        self._server = parts.netloc.rpartition("@")[2]  # for the notes: the rest of a URL may hold a secret
        self._target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        self._stopping = threading.Event()
        self._statuses: Counter[int] = Counter()
        self._last_failure = "no request was answered"
        self.latencies: list[float] = []

    def start(self) -> None:
        threading.Thread(target=self._run, daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()

    def notes(self) -> list[str]:
        if not self.latencies:
            return [f"{self._server} never answered ({self._last_failure}). Check the address and the port."]
        refused = {status: count for status, count in self._statuses.items() if status >= 300}
        return [
            f"{count} of {self._statuses.total()} requests got HTTP {status}, so this may be a profile of "
            "the error path. Check the URL, and give a POST's body with --load-body."
            for status, count in sorted(refused.items())
        ]

    def _run(self) -> None:
        while not self._stopping.is_set():
            began = time.monotonic()
            try:
                status = self._request()
            except (OSError, ValueError, http.client.HTTPException) as error:
                self._last_failure = getattr(error, "strerror", None) or type(error).__name__
                self._stopping.wait(0.1)
                continue
            if not self._stopping.is_set():
                self.latencies.append(time.monotonic() - began)
                self._statuses[status] += 1

    def _request(self) -> int:
        connect = http.client.HTTPSConnection if self._secure else http.client.HTTPConnection
        with closing(connect(self._host, self._port, timeout=_REQUEST_TIMEOUT_SECONDS)) as connection:
            if self._body is None:
                connection.request("GET", self._target)
            else:
                is_json = self._body.lstrip()[:1] in (b"{", b"[")
                content_type = "application/json" if is_json else "application/octet-stream"
                connection.request("POST", self._target, self._body, {"Content-Type": content_type})
            response = connection.getresponse()
            response.read()
            return response.status
