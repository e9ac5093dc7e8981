"""Which chats run, and when. Every token that clinfer generates comes from here.

Callers only submit, cancel and step. A step is one run of the model: a piece of one chat's prompt, or a token
for each of several chats. On a GPU the next step is queued before this one's tokens are awaited.
"""

import threading
from collections import deque
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from clinfer.errors import ClinferError
from clinfer.generation.sampling import Sampling
from clinfer.generation.stepping import Cache, Flight, Part, Stepper
from clinfer.runtime.faults import PlanReplaced

_SHORTEST_PIECE = 16  # tokens: a shorter turn is not worth a run of its own
_LONGEST_PIECE_ON_A_CPU, _LONGEST_PIECE = 128, 2048
_PIECE_A_UNIT = 16
_GOLDEN = 0x9E3779B9
_MOST_KEPT = 256
_SHARE_OF_FREE_MEMORY = 3  # a third: a step may copy its chat's cache, and needs scratch too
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
    dice: int
    origin: _Kept | None
    alone: bool = False  # a step that it shared has failed


@dataclass(frozen=True)
class _Step:
    """Nothing of it counts until it has landed."""

    chats: list[_Running]
    parts: list[Part]
    flight: Flight


class Scheduler:
    def __init__(
        self,
        model: Stepper,
        *,
        stops: Collection[int] = (),
        context: int | None = None,
        cache_bytes: int | None = None,
        most_chats: int = 32,
        lock: "threading.Lock | None" = None,
    ) -> None:
        """`stops` end an answer, and in a prompt mark the ends of turns. `cache_bytes` is for all chats."""
        device = model.session.device
        if cache_bytes is None:
            free = device.capabilities.memory_bytes - model.session.stats.device_bytes
            cache_bytes = free // _SHARE_OF_FREE_MEMORY
        self._model, self._stops = model, frozenset(stops)
        self._budget, self._most_chats = cache_bytes, most_chats
        units = 0 if device.kind == "cpu" else device.capabilities.compute_units
        self._longest_piece = min(max(_PIECE_A_UNIT * units, _LONGEST_PIECE_ON_A_CPU), _LONGEST_PIECE)
        room = model.tokens_within(cache_bytes)
        self.context = min(context or room, room)  # the most tokens of a prompt and its answer
        if room < 2:
            raise ClinferError(f"A cache of {cache_bytes:,} bytes has no room for a chat with this model.")
        self._waiting: deque[Chat] = deque()
        self._running: deque[_Running] = deque()
        self._kept: list[_Kept] = []  # the last used last
        self._stepping = lock or threading.Lock()
        self._ahead: _Step | None = None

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
        before, self._ahead = self._ahead, None
        chats, parts = self._choose(before)
        step = None
        try:
            if chats:
                step = _Step(chats, parts, self._model.start(parts, before.flight if before else None))
        except Exception as error:
            _blame(chats, error)
        if not self._model.looks_ahead:
            before, step = step, None
        try:
            if before:
                self._land(before)
            self._ahead = step
        except Exception as error:
            _blame(before.chats if before else [], error)
        self._running = deque(running for running in self._running if not running.chat.done)
        return bool(chats or before)

    def _choose(self, before: _Step | None) -> tuple[list[_Running], list[Part]]:
        """The chat whose turn it is and, if it has one token to read, others that have."""
        chats: list[_Running] = []
        parts: list[Part] = []
        for running in self._running:
            part = self._next_part(running, before)
            shares = (
                bool(part and part.cache.length >= len(running.chat.request.prompt)) and not running.alone
            )
            if part and (shares or not chats):
                chats.append(running)
                parts.append(part)
                if not shares or len(chats) == self._model.most_chats:
                    break
        self._running = deque(sorted(self._running, key=chats.__contains__))
        return chats, parts

    def _next_part(self, running: _Running, before: _Step | None) -> Part | None:
        chat, cache, place = running.chat, running.cache, 0
        prompt = chat.request.prompt
        if before and running in before.chats:
            cache = before.flight.caches[place := before.chats.index(running)]
        number = max(cache.length + 1 - len(prompt), 0)  # of the token that is next to be drawn
        if number >= chat.most_tokens:
            return None
        tokens = (
            chat.tokens[number - 1 : number]
            if number
            else prompt[cache.length : self._end_of_piece(prompt, cache.length)]
        )
        draws = number or cache.length + len(tokens) == len(prompt)
        dice = (running.dice + number * _GOLDEN) % 2**32
        return Part(cache, tokens, chat.request.sampling if draws else None, dice, place)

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
            dice = np.random.default_rng(chat.request.sampling.seed).integers(2**32)
            self._running.append(_Running(chat, cache, int(dice), origin))
            self._forget_what_does_not_fit()

    def _land(self, step: _Step) -> None:
        for running, part, cache, token in zip(
            step.chats, step.parts, step.flight.caches, step.flight.land(), strict=False
        ):
            chat, prompt = running.chat, running.chat.request.prompt
            running.cache, running.alone = cache, False
            if chat.done:
                continue
            if part.sampling and token < 0:
                _blame(
                    [running],
                    ClinferError("The model's logits are not finite. If it runs in fp16, try fp32."),
                )
            elif part.sampling:
                running.origin = None
                chat.tokens.append(token)
                if token in self._stops or len(chat.tokens) == chat.most_tokens:
                    chat.done = True
            elif chat.request.owner is not None and self._end_of_piece(prompt, cache.length) == len(prompt):
                self._kept = [kept for kept in self._kept if kept is not running.origin]
                self._kept.append(_Kept(chat.request.owner, prompt[: cache.length], cache))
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


def _blame(chats: Sequence[_Running], error: Exception) -> None:
    """Chats that shared the step each try it alone. Under a more careful plan, all simply try again."""
    for running in () if isinstance(error, PlanReplaced) else chats:
        running.alone = True
        if len(chats) == 1 and not running.chat.done:
            running.chat.error, running.chat.done = error, True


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
