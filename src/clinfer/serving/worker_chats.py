"""A worker's side of a language model's chats."""

import time

from clinfer.errors import ClinferError
from clinfer.generation.scheduler import Chat, Scheduler
from clinfer.serving.worker import Progress, Turn

# Long enough to hide the messages between turns, and too short for a reader to notice.
_TURN_SECONDS = 0.02


class WorkerChats:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._chats: dict[int, Chat] = {}
        self._told: dict[int, int] = {}  # how many tokens, for those that the server knows to be admitted

    def take_turn(self, turn: Turn) -> tuple[dict[int, Progress], int]:
        """What has changed, and the bytes of cache in use."""
        for number in turn.cancelled:
            if number in self._chats:
                self._forget(number).cancel()
        self._chats |= {number: self.scheduler.submit(request) for number, request in turn.new.items()}
        starting = [chat for chat in self._chats.values() if not chat.tokens]
        deadline = time.perf_counter() + _TURN_SECONDS
        while self.scheduler.step() and time.perf_counter() < deadline:
            if any(chat.tokens for chat in starting):  # a first token is sent at once
                break
        news = {}
        for number, chat in list(self._chats.items()):
            told = self._told.get(number)
            if chat.admitted and (told != len(chat.tokens) or chat.done):
                news[number] = Progress(chat.tokens[told:], chat.cached_tokens, chat.done, _failure_of(chat))
                self._told[number] = len(chat.tokens)
                if chat.done:
                    self._forget(number)
        return news, self.scheduler.cache_bytes

    def _forget(self, number: int) -> Chat:
        self._told.pop(number, None)
        return self._chats.pop(number)


def _failure_of(chat: Chat) -> str | None:
    if chat.error is None:
        return None
    return (
        str(chat.error)
        if isinstance(chat.error, ClinferError)
        else f"{type(chat.error).__name__}: {chat.error}"
    )
