"""Which chats run, and when. Every token that clinfer generates comes from here.

Callers only submit, cancel and step. A step is one run of the model for one chat, and chats take turns.
"""

import threading
from collections import deque
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field

import numpy as np

from clinfer.errors import ClinferError
from clinfer.generation.sampling import Sampling
from clinfer.generation.stepping import Cache, Stepper

_SHORTEST_PIECE = 16  # tokens: a shorter turn is not worth a run of its own
_LONGEST_PIECE_ON_A_CPU, _LONGEST_PIECE = 128, 512
_MOST_KEPT = 256
_SHARE_OF_FREE_MEMORY = 3  # a third: a step copies its chat's cache, and needs scratch too
_LOOK_AGAIN_SECONDS = 0.005


class PromptTooLong(ClinferError):
    """It leaves no room for an answer."""


@dataclass(frozen=True)
class Request:
    prompt: tuple[int, ...]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    owner: Hashable = None  # only the same owner's prompts reuse this one's cache; None keeps nothing


@dataclass(eq=False)
class Chat:
    """A request's progress. Only the scheduler writes to it."""

    request: Request
    most_tokens: int  # as many as were asked for and fit
    tokens: list[int] = field(default_factory=list)  # with the stop token, if one came
    admitted: bool = False
    cached_tokens: int = 0  # of the prompt, which didn't have to be read
    done: bool = False
    error: Exception | None = None

    def cancel(self) -> None:
        """From any thread. Its cache is freed at the next step."""
        self.done = True


@dataclass(frozen=True, eq=False)
class _Kept:
    """The cache of a prompt up to its last piece, for the conversation's next turn."""

    owner: Hashable
    tokens: tuple[int, ...]
    cache: Cache


@dataclass(eq=False)
class _Running:
    chat: Chat
    cache: Cache
    generator: np.random.Generator
    origin: _Kept | None


class Scheduler:
    def __init__(
        self,
        model: Stepper,
        *,
        stops: Collection[int] = (),
        context: int | None = None,
        cache_bytes: int | None = None,
        most_chats: int = 32,
    ) -> None:
        """`stops` end an answer, and in a prompt mark the ends of turns. `cache_bytes` is for all chats."""
        device = model.session.device
        if cache_bytes is None:
            free = device.capabilities.memory_bytes - model.session.stats.device_bytes
            cache_bytes = free // _SHARE_OF_FREE_MEMORY
        self._model, self._stops = model, frozenset(stops)
        self._budget, self._most_chats = cache_bytes, most_chats
        self._longest_piece = _LONGEST_PIECE_ON_A_CPU if device.kind == "cpu" else _LONGEST_PIECE
        room = model.tokens_within(cache_bytes)
        self.context = min(context or room, room)  # the most tokens of a prompt and its answer
        if room < 2:
            raise ClinferError(f"A cache of {cache_bytes:,} bytes has no room for a chat with this model.")
        self._waiting: deque[Chat] = deque()
        self._running: deque[_Running] = deque()
        self._kept: list[_Kept] = []  # the last used last
        self._stepping = threading.Lock()

    @property
    def cache_bytes(self) -> int:
        """Set aside for the chats that run, and kept from earlier ones."""
        return self._reserved() + sum(self._model.bytes_for(kept.cache.length) for kept in self._kept)

    def submit(self, request: Request) -> Chat:
        """From any thread. The chat waits, behind earlier ones, until its longest cache fits."""
        chat = Chat(request, room_for_answer(len(request.prompt), request.max_tokens, self.context))
        self._waiting.append(chat)
        return chat

    def step(self) -> bool:
        """False if there was nothing to do. A run that fails ends its own chat alone."""
        with self._stepping:
            return self._step()

    def tokens(self, chat: Chat) -> Iterator[int]:
        """Steps, for every chat, while this one's next token is awaited. Threads may do so at once."""
        given = 0
        while True:
            was_done = chat.done
            if given < len(chat.tokens):
                yield chat.tokens[given]
                given += 1
            elif was_done:
                break
            elif self._stepping.acquire(timeout=_LOOK_AGAIN_SECONDS):  # another's step may bring the token
                try:
                    self._step()
                finally:
                    self._stepping.release()
        if chat.error:
            raise chat.error

    def _step(self) -> bool:
        self._admit()
        if not self._running:
            return False
        running = self._running[0]
        self._running.rotate(-1)
        try:
            self._advance(running)
        except Exception as error:
            running.chat.error, running.chat.done = error, True
        if running.chat.done:
            self._running.pop()
        return True

    def _admit(self) -> None:
        self._running = deque(running for running in self._running if not running.chat.done)
        for chat in [chat for chat in self._waiting.copy() if chat.done]:
            self._waiting.remove(chat)
        while self._waiting and len(self._running) < self._most_chats:
            if self._reserved() + self._bytes_of(self._waiting[0]) > self._budget:
                break
            chat = self._waiting.popleft()
            origin = self._find_kept(chat.request)
            cache = origin.cache if origin else self._model.empty
            chat.admitted, chat.cached_tokens = True, cache.length
            generator = np.random.default_rng(chat.request.sampling.seed)
            self._running.append(_Running(chat, cache, generator, origin))
            self._forget_what_does_not_fit()

    def _advance(self, running: _Running) -> None:
        chat, start = running.chat, running.cache.length
        prompt = chat.request.prompt
        fresh = chat.tokens[-1:] or prompt[start : self._end_of_piece(prompt, start)]
        end = start + len(fresh)
        running.cache, scores = self._model.step(running.cache, fresh, scored=end >= len(prompt))
        if scores is not None:
            running.origin = None
            chat.tokens.append(token := chat.request.sampling.pick(scores, running.generator))
            if token in self._stops or len(chat.tokens) == chat.most_tokens:
                chat.done = True
        elif chat.request.owner is not None and self._end_of_piece(prompt, end) == len(prompt):
            self._kept = [kept for kept in self._kept if kept is not running.origin]
            self._kept.append(_Kept(chat.request.owner, prompt[:end], running.cache))
            self._forget_what_does_not_fit()

    def _end_of_piece(self, prompt: tuple[int, ...], start: int) -> int:
        """The end of a turn, if one is near.

        How a prompt is cut changes its rounding. Cuts depend only on the tokens before them, and only a cut's
        cache is kept, so a prompt gives the same bits whether or not its beginning was found there.
        """
        if self._model.loop.takes_one_token:
            return start + 1
        if self._model.loop.has_two_branches:
            return len(prompt)
        last = min(start + self._longest_piece, len(prompt))
        return next(
            (end for end in range(start + _SHORTEST_PIECE, last) if prompt[end - 1] in self._stops), last
        )

    def _find_kept(self, request: Request) -> _Kept | None:
        """Only a whole one: a hit on a part would let a prompt be guessed bit by bit, from the time taken."""
        fitting = [
            kept
            for kept in self._kept
            if kept.owner == request.owner
            and len(kept.tokens) < len(request.prompt)
            and kept.tokens == request.prompt[: len(kept.tokens)]
        ]
        found = max(fitting, key=lambda kept: len(kept.tokens), default=None)
        if found:
            self._kept.remove(found)
            self._kept.append(found)
        return found

    def _forget_what_does_not_fit(self) -> None:
        while len(self._kept) > _MOST_KEPT or self.cache_bytes > self._budget:
            del self._kept[0]

    def _reserved(self) -> int:
        return sum(self._bytes_of(running.chat) for running in self._running)

    def _bytes_of(self, chat: Chat) -> int:
        return self._model.bytes_for(len(chat.request.prompt) + chat.most_tokens)


def room_for_answer(prompt_tokens: int, max_tokens: int, context: int) -> int:
    if max_tokens < 1:
        raise ClinferError(f"At least 1 token must be asked for, not {max_tokens}.")
    if not prompt_tokens:
        raise ClinferError("The prompt is empty: the model needs at least one token to go on from.")
    if prompt_tokens >= context:
        raise PromptTooLong(
            f"The prompt has {prompt_tokens} tokens, and the context holds {context}, the answer included."
        )
    return min(max_tokens, context - prompt_tokens)
