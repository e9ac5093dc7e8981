"""Tokens from a decoder, for callers that have no tokenizer."""

import threading
from collections.abc import Iterator, Sequence

from clinfer.engine.session import InferenceSession
from clinfer.generation.paging import open_stepper
from clinfer.generation.sampling import Sampling
from clinfer.generation.scheduler import Request, Scheduler


class Decoder:
    """A model from `input_ids` and `past_key_values.*` to `logits` and `present.*`."""

    def __init__(self, session: InferenceSession, heads: tuple[int, int] | None = None) -> None:
        """`heads` is how many the cache has and the size of each, for an export that leaves them open."""
        self.session = session
        self._stepping = threading.Lock()  # chats share the model's pools
        self._model = open_stepper(session, heads)

    def tokens(self, prompt: Sequence[int], sampling: Sampling | None = None) -> Iterator[int]:
        """The tokens that follow the prompt, for as long as they are asked for and memory lasts."""
        scheduler = Scheduler(
            self._model, lock=self._stepping
        )  # its own, since a chat with no end takes the whole cache
        request = Request(tuple(map(int, prompt)), scheduler.context, sampling or Sampling())
        yield from scheduler.tokens(scheduler.submit(request))
