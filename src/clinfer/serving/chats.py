"""The server's side of a language model's chats. Each worker has a scheduler, and is given turns."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus

from clinfer.generation.scheduler import Request
from clinfer.serving.metrics import ChatMetrics, Metrics
from clinfer.serving.options import ServeOptions
from clinfer.serving.refusal import Refusal
from clinfer.serving.worker import Progress, Turn, Worker, WorkerLost

_OPENING = 16  # tokens, by which a conversation finds the worker that has its cache
_WORTH_OF_A_CACHE = 1.5  # chats: so much busier may that worker be than another


@dataclass(eq=False)
class ServedChat:
    request: Request
    rank: int  # of its worker
    arrived: float
    is_sent: bool = False
    admitted: bool = False
    cached_tokens: int = 0
    generated: int = 0
    first_token: float = 0.0  # when it came
    last_token: float = 0.0
    done: bool = False
    refusal: Refusal | None = None
    unread: list[int] = field(default_factory=list)
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    async def next_tokens(self) -> list[int]:
        """Those that have come since the last call. There are none only at the end."""
        while not (self.unread or self.done):
            self.changed.clear()
            await self.changed.wait()
        if self.refusal and not self.unread:
            raise self.refusal
        tokens, self.unread = self.unread, []
        return tokens


class Chats:
    def __init__(
        self,
        name: str,
        workers: Sequence[Worker],
        wake: Callable[[int], None],
        options: ServeOptions,
        metrics: Metrics,
    ) -> None:
        self._workers, self._wake, self._options = workers, wake, options
        self._chats: dict[int, ServedChat] = {}  # by number, until they are done
        self._numbers = itertools.count()
        self._cancelled: list[list[int]] = [[] for _ in workers]
        self._cache_bytes = [0 for _ in workers]
        self._metrics = ChatMetrics(
            metrics, name, lambda: len(self._chats) - self.waiting(), lambda: sum(self._cache_bytes)
        )

    def waiting(self) -> int:
        return sum(not chat.admitted for chat in self._chats.values())

    def check_room(self) -> None:
        if self.waiting() >= self._options.max_queue:
            raise Refusal(HTTPStatus.TOO_MANY_REQUESTS, "Too many chats are waiting. Try again later.")

    @contextlib.contextmanager
    def open(self, request: Request, arrived: float) -> Iterator[ServedChat]:
        """Leaving the block stops the generation."""
        self.check_room()
        number, chat = next(self._numbers), ServedChat(request, self._choose_worker(request), arrived)
        self._chats[number] = chat
        self._wake(chat.rank)
        try:
            yield chat
        finally:
            self._end(number)

    def has_work(self, rank: int) -> bool:
        return bool(self._cancelled[rank] or self._chats_of(rank))

    async def take_turn(self, rank: int) -> None:
        new = {number: chat for number, chat in self._chats_of(rank).items() if not chat.is_sent}
        for chat in new.values():
            chat.rank, chat.is_sent = rank, True
        turn = Turn({number: chat.request for number, chat in new.items()}, self._cancelled[rank])
        self._cancelled[rank] = []
        try:
            news, self._cache_bytes[rank] = await self._workers[rank].take_turn(turn)
        except WorkerLost as error:
            self.lose(rank, str(error))
            return
        for number, progress in news.items():
            self._metrics.generated_tokens.inc(len(progress.tokens))  # even if the client has just left
            if number in self._chats:
                self._note(number, progress)

    def lose(self, rank: int, cause: str = "The worker crashed.") -> None:
        """Chats that the worker never got go on waiting."""
        for number, chat in self._chats_of(rank).items():
            if chat.is_sent:
                self._end(number, Refusal(HTTPStatus.SERVICE_UNAVAILABLE, f"{cause} It is being replaced."))
        self._cancelled[rank], self._cache_bytes[rank] = [], 0

    def refuse_waiting_longer_than(self, seconds: float, message: str) -> None:
        latest = time.perf_counter() - seconds
        for number, chat in list(self._chats.items()):
            if not chat.admitted and chat.arrived <= latest:
                self._end(number, Refusal(HTTPStatus.SERVICE_UNAVAILABLE, message))

    def refuse_all(self, message: str) -> None:
        for number in list(self._chats):
            self._end(number, Refusal(HTTPStatus.SERVICE_UNAVAILABLE, message))

    def _choose_worker(self, request: Request) -> int:
        home = hash((request.owner, request.prompt[:_OPENING])) % len(self._workers)

        def cost(rank: int) -> tuple[bool, float]:
            load = sum(chat.rank == rank for chat in self._chats.values())
            return self._workers[rank].loaded is None, load - _WORTH_OF_A_CACHE * (rank == home)

        return min(range(len(self._workers)), key=cost)

    def _chats_of(self, rank: int) -> dict[int, ServedChat]:
        """With those that were meant for a worker that is gone."""
        return {
            number: chat
            for number, chat in self._chats.items()
            if chat.rank == rank or not (chat.is_sent or self._workers[chat.rank].loaded)
        }

    def _note(self, number: int, progress: Progress) -> None:
        chat, now = self._chats[number], time.perf_counter()
        if not chat.admitted:
            chat.admitted, chat.cached_tokens = True, progress.cached_tokens
            self._metrics.prompt_tokens.inc(len(chat.request.prompt))
            self._metrics.cached_tokens.inc(chat.cached_tokens)
        if progress.tokens:
            if not chat.generated:
                chat.first_token = now
                self._metrics.first_token.observe(now - chat.arrived)
            chat.generated, chat.last_token = chat.generated + len(progress.tokens), now
            chat.unread += progress.tokens
            chat.changed.set()
        if progress.done:
            chat.is_sent = False  # the worker has forgotten it
            failure = progress.failure
            self._end(number, Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, failure) if failure else None)

    def _end(self, number: int, refusal: Refusal | None = None) -> None:
        if (chat := self._chats.pop(number, None)) is None:
            return
        chat.done, chat.refusal = True, refusal
        chat.changed.set()
        if chat.is_sent:
            self._cancelled[chat.rank].append(number)
        if chat.last_token > chat.first_token:
            self._metrics.tokens_per_second.observe(
                (chat.generated - 1) / (chat.last_token - chat.first_token)
            )
