"""From a prompt or a conversation to a stream of text."""

import os
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from clinfer.engine.session import UnbuiltSession
from clinfer.errors import ClinferError
from clinfer.generation.paging import open_stepper
from clinfer.generation.sampling import Sampling
from clinfer.generation.scheduler import Chat, Request, Scheduler, room_for_answer
from clinfer.generation.transcript import Transcript
from clinfer.generation.vocabulary import load_vocabulary
from clinfer.models.chat_template import Message
from clinfer.models.folders import ENCODER_AND_DECODER
from clinfer.models.sources import resolve_source

_OWNER = "this program"


class Completion:
    """Iterate over it for the text. Its attributes fill in as it goes."""

    def __init__(self, scheduler: Scheduler, request: Request, transcript: Transcript) -> None:
        self.prompt_tokens = len(request.prompt)
        self.cached_tokens = 0  # of the prompt, found in an earlier turn's cache
        self.tokens = transcript.tokens
        self.ended = False  # at a stop, and not for want of room
        self.first_token_seconds = 0.0
        self.tokens_per_second: float | None = None  # after the first
        self._scheduler, self._request, self._transcript = scheduler, request, transcript
        self._chat: Chat | None = None
        self._coming: Iterator[tuple[int, int]] = iter(())
        self._began, self._closed = 0.0, False

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        while not self._closed:
            chat = self._chat or self._start()
            number, token = next(self._coming, (0, None))
            if token is None:
                text = self._transcript.finish()
            else:
                self._time(number)
                text = self._transcript.add(token)
            self.cached_tokens, self.ended = chat.cached_tokens, self._transcript.stopped
            if token is None or self.ended:
                self.close()
            if text:
                return text
        raise StopIteration

    def close(self) -> None:
        """Stop generating. Dropping the completion does so too."""
        self._closed = True
        if self._chat:
            self._chat.cancel()

    def _start(self) -> Chat:
        self._began = time.perf_counter()
        self._chat = chat = self._scheduler.submit(self._request)
        self._coming = enumerate(self._scheduler.tokens(chat))
        weakref.finalize(self, chat.cancel)
        return chat

    def _time(self, number: int) -> None:
        seconds = time.perf_counter() - self._began
        if number:
            self.tokens_per_second = number / (seconds - self.first_token_seconds)
        else:
            self.first_token_seconds = seconds


class TextModel:
    """Any number of threads may use it at once."""

    def __init__(
        self, model: str | os.PathLike[str], *, tokenizer: str | None = None, **options: Any
    ) -> None:
        """`tokenizer` is a folder or a repository, by default the model's. `options` are the session's."""
        source = resolve_source(model)
        if not (place := source.label if source.path else tokenizer):
            raise ClinferError("A model that is given in memory needs tokenizer=.")
        self._vocabulary = vocabulary = load_vocabulary(place, tokenizer)
        architecture = vocabulary.architecture
        if architecture.has_encoder:
            raise ClinferError(f"'{source.label}' is part of a model. {ENCODER_AND_DECODER}")
        self.session = UnbuiltSession(source, **options)
        self._scheduler = Scheduler(
            open_stepper(self.session, architecture.heads),
            stops=vocabulary.stops,
            context=architecture.context,
        )

    def complete(
        self,
        prompt: str | Sequence[Message],
        *,
        max_tokens: int = 256,
        chat: bool = True,
        sampling: Sampling | None = None,
        stop: str | Sequence[str] = (),
    ) -> Completion:
        """Answer messages, each with a `role` and a `content`. The text ends before any `stop`.

        A string is a user's message. Without `chat`, or if the model has no chat template, it is continued.
        """
        vocabulary, context = self._vocabulary, self._scheduler.context
        if isinstance(prompt, str) and not (chat and vocabulary.template):
            tokens = after = vocabulary.encode(prompt, context)
        elif chat:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            tokens, after = vocabulary.encode_chat(messages, context), []
        else:
            raise ClinferError("Messages go through the chat template. With chat=False, give a string.")
        room = room_for_answer(len(tokens), max_tokens, context)
        transcript = Transcript(vocabulary, [stop] if isinstance(stop, str) else list(stop or ()), after)
        request = Request(tuple(tokens), room, sampling or Sampling(), _OWNER)
        return Completion(self._scheduler, request, transcript)
