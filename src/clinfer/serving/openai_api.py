"""OpenAI's API for language models and text encoders, under /v1."""

import asyncio
import base64
import contextlib
import logging
import time
import uuid
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from typing import Any

import msgspec
import numpy as np
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from clinfer.errors import ClinferError
from clinfer.generation.scheduler import PromptTooLong, Request, room_for_answer
from clinfer.generation.transcript import Transcript
from clinfer.generation.vocabulary import Vocabulary
from clinfer.serving.bodies import decompressed, json_response, receive_body, while_connected
from clinfer.serving.chats import ServedChat
from clinfer.serving.model import ServedModel
from clinfer.serving.offload import in_process
from clinfer.serving.openai_requests import (
    CHAT,
    COMPLETION,
    EMBEDDING,
    BadParameter,
    Embedding,
    Writing,
    read_request,
)
from clinfer.serving.refusal import Refusal, status_of
from clinfer.serving.service import Service

_LONG_TO_PARSE = 512 << 10  # bytes; more than for tensors, since most of it is in a few strings
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the text back
]
_CODES: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: "invalid_api_key",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_exceeded",
}


class _UnknownModel(Refusal):
    param, code = "model", "model_not_found"


class Exchange(Response):
    """A request's whole life is in its response, so that a stream is counted and drained to its end."""

    def __init__(self, service: Service, request: HttpRequest, path: str) -> None:
        """`path` is what follows /v1/."""
        super().__init__()
        self._service, self._request, self._path = service, request, path.rstrip("/")
        self._is_streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        try:
            content, status = await self._route(), int(HTTPStatus.OK)
        except ClinferError as error:
            status = status_of(error)
            content = _error(str(error), status, getattr(error, "param", None), getattr(error, "code", None))
            await self._service.before_refusing(status)
        except Exception:
            logging.getLogger("clinfer.serving").exception("A request failed")
            status = HTTPStatus.INTERNAL_SERVER_ERROR
            content = _error("The server's log says why.", status)
        if self._is_streaming:
            last = _event(content) if content else b"data: [DONE]\n\n"
            await send({"type": "http.response.body", "body": last})
        else:
            await json_response(content, status)(scope, receive, send)

    async def _route(self) -> dict[str, Any] | None:
        """The answer, unless it has been streamed."""
        service, request, path = self._service, self._request, self._path
        service.authorise(request.headers.get("authorization", "").encode("latin-1"))
        is_listing = path.partition("/")[0] == "models"
        if not is_listing and path not in (CHAT, COMPLETION, EMBEDDING):
            message = (
                f"Nothing is at /v1/{path:.100}. Try /v1/ and models, {CHAT}, {COMPLETION} or {EMBEDDING}."
            )
            raise Refusal(HTTPStatus.NOT_FOUND, message)
        if request.method != (wanted := "GET" if is_listing else "POST"):
            raise Refusal(HTTPStatus.METHOD_NOT_ALLOWED, f"This path takes {wanted}, not {request.method}.")
        if is_listing:
            return self._listing(path.partition("/")[2])
        with service.holding() as hold:
            body = await receive_body(request, service.options, hold)
            arrived, body = time.perf_counter(), await decompressed(request, body, service.options, hold)
            name, asked = await in_process(len(body) > _LONG_TO_PARSE, read_request, path, body)
            del body
            with service.taking(model := self._find(name)):
                if isinstance(asked, BadParameter):
                    raise asked
                model.check_open()
                work = (
                    _embed(service, model, asked)
                    if isinstance(asked, Embedding)
                    else self._write(model, asked, arrived)
                )
                return await while_connected(request, work)

    def _find(self, name: str) -> ServedModel:
        try:
            return self._service.find(name)
        except Refusal as refusal:
            raise _UnknownModel(refusal.status, str(refusal)) from None

    def _listing(self, name: str) -> dict[str, Any]:
        def entry(model: ServedModel) -> dict[str, Any]:
            return {
                "id": model.name,
                "object": "model",
                "created": self._service.started,
                "owned_by": "clinfer",
            }

        if not name:
            models = self._service.models.values()
            return {"object": "list", "data": [entry(model) for model in models if model.text.description]}
        if not (model := self._find(name)).text.description:
            raise _UnknownModel(HTTPStatus.NOT_FOUND, f"Model '{name}' takes no text.")
        return entry(model)

    async def _write(self, model: ServedModel, asked: Writing, arrived: float) -> dict[str, Any] | None:
        vocabulary, chats, context = model.text.for_chats(), model.chats, model.text.context
        assert chats is not None
        chats.check_room()
        is_chat = asked.messages is not None
        with _blaming("messages" if is_chat else "prompt"):
            prompt = await asyncio.to_thread(_encode, vocabulary, asked, context)
            room = room_for_answer(
                len(prompt), asked.max_tokens or self._service.options.default_max_tokens, context
            )
        owner = (self._request.client and self._request.client.host, *asked.client)
        transcript = Transcript(vocabulary, asked.stops, () if is_chat else prompt)
        answer, pieces = _Answer(model.name, asked), []
        model.check_open()  # again, since encoding took time
        with chats.open(Request(tuple(prompt), room, asked.sampling, owner), arrived) as chat:
            # Nothing is sent before the first token, so that a refusal still gets its status.
            while not transcript.stopped and (tokens := await chat.next_tokens()):
                pieces += [transcript.add(token) for token in tokens if not transcript.stopped]
                if asked.stream and not transcript.stopped:
                    await self._stream(answer.chunks(pieces))
                    pieces = []
        pieces.append(transcript.finish())
        reason, usage = "stop" if transcript.stopped else "length", _usage(chat, transcript)
        if not asked.stream:
            return answer.whole("".join(pieces), reason, usage)
        await self._stream(answer.chunks(pieces) + answer.last_chunks(reason, usage))
        return None

    async def _stream(self, chunks: Sequence[dict[str, Any]]) -> None:
        if not self._is_streaming:
            self._is_streaming = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        if chunks:
            await self._send(
                {"type": "http.response.body", "body": b"".join(map(_event, chunks)), "more_body": True}
            )


class _Answer:
    """The forms of a chat's answer, or of a completion's."""

    def __init__(self, model: str, asked: Writing) -> None:
        self._is_chat, self._has_usage = asked.messages is not None, asked.stream_usage
        kind = "chat.completion.chunk" if asked.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": kind if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._opening = [self._chunk({"role": "assistant", "content": ""})] if self._is_chat else []

    def whole(self, text: str, reason: str, usage: dict[str, Any]) -> dict[str, Any]:
        message = {"role": "assistant", "content": text, "refusal": None}
        return self._with({"message": message} if self._is_chat else {"text": text}, reason) | {
            "usage": usage
        }

    def chunks(self, pieces: Sequence[str]) -> list[dict[str, Any]]:
        opening, self._opening = self._opening, []
        return opening + [self._chunk({"content": piece}) for piece in pieces if piece]

    def last_chunks(self, reason: str, usage: dict[str, Any]) -> list[dict[str, Any]]:
        return [self._chunk({}, reason)] + [self._head | {"choices": [], "usage": usage}] * self._has_usage

    def _chunk(self, delta: dict[str, str], reason: str | None = None) -> dict[str, Any]:
        chunk = self._with({"delta": delta} if self._is_chat else {"text": delta.get("content", "")}, reason)
        return chunk | {"usage": None} if self._has_usage else chunk

    def _with(self, choice: dict[str, Any], reason: str | None) -> dict[str, Any]:
        return self._head | {"choices": [{"index": 0, **choice, "logprobs": None, "finish_reason": reason}]}


def _encode(vocabulary: Vocabulary, asked: Writing, context: int) -> list[int]:
    if asked.messages is not None:
        return vocabulary.encode_chat(asked.messages, context)
    prompt = asked.prompt
    return vocabulary.encode(prompt, context) if isinstance(prompt, str) else vocabulary.checked(prompt)


def _usage(chat: ServedChat, transcript: Transcript) -> dict[str, Any]:
    read, written = len(chat.request.prompt), len(transcript.tokens)
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": chat.cached_tokens},
    }


async def _embed(service: Service, model: ServedModel, asked: Embedding) -> dict[str, Any]:
    """Texts go through the model's queue, where they share batches with other clients'."""
    embedder = model.text.for_embeddings()
    with _blaming("input"):
        texts = await asyncio.to_thread(list, map(embedder.encode, asked.inputs))
    data: list[object] = [None] * len(texts)

    def write(numbers: list[int], outputs: dict[str, np.ndarray]) -> None:
        for row, number in enumerate(numbers):
            vector = embedder.vector(outputs, row, len(texts[number]))
            entry = {"object": "embedding", "index": number, "embedding": _written(vector, asked)}
            data[number] = msgspec.Raw(msgspec.json.encode(entry))

    for numbers, feeds in embedder.batches(
        texts, 1 if model.loaded.why_unbatched else service.options.max_batch
    ):
        await asyncio.to_thread(write, numbers, await service.infer(model, feeds, ()))
    tokens = sum(map(len, texts))
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "data": data, "model": model.name, "usage": usage}


def _written(vector: np.ndarray, asked: Embedding) -> str | list[float]:
    if asked.dimensions not in (None, len(vector)):
        message = f"This server doesn't support 'dimensions' other than the model's {len(vector)}."
        raise BadParameter(message, "dimensions", "unsupported_parameter")
    if not np.isfinite(vector).all():
        message = "The model's output is not finite. If it runs in fp16, try fp32."
        raise Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, message)
    return base64.b64encode(vector.astype("<f4").tobytes()).decode() if asked.as_base64 else vector.tolist()


@contextlib.contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except ClinferError as error:
        code = "context_length_exceeded" if isinstance(error, PromptTooLong) else "invalid_value"
        raise BadParameter(str(error), param, code) from None


def _error(message: str, status: int, param: str | None = None, code: str | None = None) -> dict[str, Any]:
    kind = "server_error" if status >= HTTPStatus.INTERNAL_SERVER_ERROR else "invalid_request_error"
    kind = "rate_limit_error" if status == HTTPStatus.TOO_MANY_REQUESTS else kind
    return {"error": {"message": message, "type": kind, "param": param, "code": code or _CODES.get(status)}}


def _event(content: object) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"
