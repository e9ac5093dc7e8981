"""Any server that speaks the Open Inference Protocol over HTTP."""

import http.client
import queue
from collections.abc import Mapping
from urllib.parse import quote, urlsplit

from clinfer.assess.bench.backends.base import Backend, Configuration
from clinfer.assess.bench.load import RequestFailed
from clinfer.assess.bench.model import ModelFacts
from clinfer.errors import ClinferError
from clinfer.serving import protocol
from clinfer.tools.tensors import Shape, Tensors

_ANSWER_SECONDS = 60


class Runner(Backend):
    api = "remote"
    lanes = 64

    def __init__(self, configuration: Configuration, model: ModelFacts, shapes: Mapping[str, Shape]) -> None:
        address = urlsplit(configuration.target)
        self._host = address.netloc
        self._kind = http.client.HTTPSConnection if address.scheme == "https" else http.client.HTTPConnection
        path = address.path.rstrip("/").removesuffix("/infer")
        if "/v2/models/" not in path:
            path = f"{path.removesuffix('/v2')}/v2/models/{quote(model.name, safe='')}"
        self._path = f"{path}/infer"
        self._token = configuration.token
        self._headers = {"Authorization": f"Bearer {self._token}"} if self._token else {}
        self._idle: queue.LifoQueue[http.client.HTTPConnection] = queue.LifoQueue()
        self._binary: bool | None = None  # whether it has the binary tensor extension
        self.device = {"name": address.netloc, "kind": None, "driver": None}

    def run(self, inputs: Tensors) -> Tensors:
        if self._binary is not None:
            return self._infer(inputs, self._binary)
        try:
            outputs, self._binary = self._infer(inputs, binary=True), True
        except RequestFailed:
            outputs, self._binary = self._infer(inputs, binary=False), False
        return outputs

    def _infer(self, inputs: Tensors, binary: bool) -> Tensors:
        message = {"parameters": {"binary_data_output": True}} if binary else {}
        body, length = protocol.encode_body(message, "inputs", inputs, inputs if binary else ())
        headers = {
            **self._headers,
            "Content-Type": "application/octet-stream" if length else "application/json",
        }
        if length:
            headers[protocol.HEADER_LENGTH] = str(length)
        response, answer = self._post(body, headers)
        if response.status != 200:
            if self._token:  # the answer goes into the record, and may repeat what it refuses
                answer = answer.replace(self._token.encode(), b"***")
            raise RequestFailed(
                f"The server answered {response.status}: {answer[:300].decode(errors='replace')}"
            )
        try:
            return protocol.decode_body(answer, "outputs", response.getheader(protocol.HEADER_LENGTH))[1]
        except ClinferError as error:
            raise RequestFailed(f"The server's answer can't be read. {error}") from None

    def _post(self, body: bytes, headers: dict[str, str]) -> tuple[http.client.HTTPResponse, bytes]:
        while True:
            try:
                connection, reused = self._idle.get_nowait(), True
            except queue.Empty:
                connection, reused = self._kind(self._host, timeout=_ANSWER_SECONDS), False
            try:
                connection.request("POST", self._path, body, headers)
                response = connection.getresponse()
                answer = response.read()
            except TimeoutError:
                connection.close()
                raise TimeoutError(f"The server gave no answer in {_ANSWER_SECONDS} s.") from None
            except (OSError, http.client.HTTPException) as error:
                connection.close()
                if reused:  # the server may have closed it while other sides had their turn
                    continue
                raise RequestFailed(f"No answer from {self._host}: {error}") from None
            self._idle.put(connection)
            return response, answer
