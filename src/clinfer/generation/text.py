"""From a prompt to a stream of text."""

import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from clinfer.engine.session import InferenceSession
from clinfer.errors import ClinferError
from clinfer.generation.decoder import Decoder, Sampling
from clinfer.generation.vocabulary import load_vocabulary


@dataclass
class Completion:
    """Iterate over it for the text. The other fields fill in as it goes."""

    prompt_tokens: int
    tokens: list[int] = field(default_factory=list)
    ended: bool = False  # the model stopped by itself
    first_token_seconds: float = 0.0
    tokens_per_second: float | None = None  # after the first
    _pieces: Iterator[str] = field(default_factory=lambda: iter(()), repr=False)

    def __iter__(self) -> Iterator[str]:
        return self._pieces


class TextModel:
    def __init__(
        self, model: str | os.PathLike[str], *, tokenizer: str | None = None, **options: Any
    ) -> None:
        """`tokenizer` is a folder or a repository, by default the model's. `options` are the session's."""
        self._vocabulary = load_vocabulary(tokenizer or os.fspath(model))
        self.session = InferenceSession(model, **options)
        self._decoder = Decoder(self.session, self._vocabulary.heads)

    def complete(
        self, prompt: str, *, max_tokens: int = 256, chat: bool = True, sampling: Sampling | None = None
    ) -> Completion:
        if max_tokens < 1:
            raise ClinferError(f"At least 1 token must be asked for, not {max_tokens}.")
        vocabulary = self._vocabulary
        start = vocabulary.encode(prompt, chat=chat)
        room = max_tokens if vocabulary.context is None else min(max_tokens, vocabulary.context - len(start))
        if room < 1:
            raise ClinferError(
                f"The prompt has {len(start)} tokens, and the model takes {vocabulary.context}."
            )
        completion = Completion(len(start))

        def timed() -> Iterator[int]:
            began = first = time.perf_counter()
            for number, token in zip(range(room), self._decoder.tokens(start, sampling), strict=False):
                if number:
                    completion.tokens_per_second = number / (time.perf_counter() - first)
                else:
                    first = time.perf_counter()
                    completion.first_token_seconds = first - began
                if token in vocabulary.stops:
                    completion.ended = True
                    return
                completion.tokens.append(token)
                yield token

        pieces = vocabulary.pieces(timed(), () if chat and vocabulary.template else start)
        completion._pieces = _up_to(vocabulary.stop_strings, pieces, completion)
        return completion


def _up_to(stops: Sequence[str], pieces: Iterator[str], completion: Completion) -> Iterator[str]:
    """Text that may be the start of a stop is held back until that is known."""
    held = ""
    for piece in pieces:
        held += piece
        if places := [held.index(stop) for stop in stops if stop in held]:
            held, completion.ended = held[: min(places)], True
            break
        starts = (at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in stops))
        if certain := next(starts, len(held)):
            yield held[:certain]
            held = held[certain:]
    if held:
        yield held
