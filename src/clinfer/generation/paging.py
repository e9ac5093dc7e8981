"""Steps by a decoder's own plans, which add to the cache in place and draw the token on the device."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from clinfer.device.array import DeviceArray
from clinfer.engine.loaded import Loaded
from clinfer.engine.session import InferenceSession, engine_of
from clinfer.errors import ClinferError
from clinfer.generation.pages import Pools
from clinfer.generation.sampling import Sampling
from clinfer.generation.stepping import Cache, CopyingStepper, Flight, Part, Stepper
from clinfer.runtime.decoding import LONGEST_CHAT, MOST_CHATS, PAGE, Step
from clinfer.tools.decoding import ADVICE, DecodingLoop, loop_of

_CHAT_ROW = struct.Struct("4i2fI")  # the columns of `ChatColumn`
_GREEDY = Sampling()
_LARGEST_FLOAT = float(np.finfo(np.float32).max)


def open_stepper(session: InferenceSession, heads: tuple[int, int] | None = None) -> Stepper:
    """`heads` is how many the cache has and the size of each, for an export that leaves them open."""
    loop, engine = loop_of(session, heads), engine_of(session)
    if not loop.presents:
        raise ClinferError(f"The model has no input 'past_key_values.*'. {ADVICE}")
    steps = engine.loader.obtain_steps(loop.steps())
    if not steps:
        return CopyingStepper(session, loop)
    engine.plans.forget_model()
    return PagingStepper(session, loop, steps)


class PagingStepper(Stepper):
    empty = Cache(0, ())

    def __init__(self, session: InferenceSession, loop: DecodingLoop, steps: Sequence[Step]) -> None:
        """Without a plan for batches, the prompt's takes single tokens too."""
        super().__init__(session, loop)
        self._engine, self._steps = engine_of(session), steps
        self._link = link = self._engine.link
        self.most_chats = MOST_CHATS if steps[-1].is_batch else 1
        self.looks_ahead = (
            steps[-1].is_batch and session.device.kind != "cpu"
        )  # a CPU's waiting thread works too
        self._shapes = [tuple(size or PAGE for size in array.shape) for array in loop.empty_cache(1).values()]
        self._last = self._loaded(steps[0])
        self._pools = Pools(link, self._shapes, self._dtypes(self._last))
        self._tables: dict[int, DeviceArray] = {}
        self._no_tokens = link.upload(np.zeros(MOST_CHATS, np.int32))

    def bytes_for(self, tokens: int) -> int:
        return -(-tokens // PAGE) * sum(self._pools.page_bytes)

    def tokens_within(self, nbytes: int) -> int:
        return min(min(nbytes // self.bytes_for(PAGE), self._pools.most_pages) * PAGE, LONGEST_CHAT)

    def start(self, parts: Sequence[Part], before: Flight | None = None) -> Flight:
        first, link = parts[0], self._link
        step = self._steps[-1 if len(first.tokens) <= 1 and first.cache.length else 0]
        if (loaded := self._loaded(step)) is not self._last:
            self._pools.widen(self._dtypes(loaded))
            self._last = loaded
        caches = [self._extended(part) for part in parts]
        if step.is_batch:
            follows = before is not None and not all(part.tokens for part in parts)
            tokens = before.on_device[0] if before and follows else self._no_tokens
            size = max(len(cache.held) for cache in caches)
        else:
            tokens, size = (
                link.upload_later(np.array([*map(_as_id, first.tokens)], np.int32)),
                first.cache.length,
            )
        sized = link.empty((0, size), tokens.dtype)
        # Arrays that stay the same need no binding, and the queue keeps their uses in order.
        tables = [*map(self._sent, range(2), _tables(parts, caches))]
        outputs = self._engine.start_step(loaded, [*tables, tokens, sized, *self._pools.arrays])
        if self.looks_ahead:
            later = link.download_later(outputs[:1])
            return Flight(caches, lambda: later()[0].tolist(), outputs)
        return Flight(caches, lambda: outputs[0].numpy().tolist(), outputs)

    def _sent(self, number: int, table: np.ndarray) -> DeviceArray:
        kept = self._tables.get(number)
        kept = self._tables[number] = self._link.upload_later(
            table, kept if kept and kept.shape == table.shape else None
        )
        return kept

    def _extended(self, part: Part) -> Cache:
        cache, added = part.cache, len(part.tokens) or 1
        return Cache(cache.length + added, self._pools.extended(cache.held, cache.length, added))

    def _loaded(self, step: Step) -> Loaded:
        loaded = self._engine.loader.obtain(step)
        if not isinstance(loaded, Loaded):
            raise ClinferError(
                "The model's plan has changed, and can't keep its cache in place. Open it again."
            )
        return loaded

    def _dtypes(self, loaded: Loaded) -> list[np.dtype]:
        return [np.dtype(array.dtype) for array in loaded.executor.plan.inputs[-len(self._shapes) :]]


def _as_id(token: int) -> int:
    """One that no vocabulary has stays so."""
    return token if 0 <= token < 1 << 31 else (1 << 31) - 1


def _tables(parts: Sequence[Part], caches: Sequence[Cache]) -> tuple[np.ndarray, np.ndarray]:
    chats, pages = b"", list[Any]()
    for row, (part, cache) in enumerate(zip(parts, caches, strict=True)):
        seen, sampling = part.cache.length, part.sampling or _GREEDY
        token = _as_id(part.tokens[0]) if part.tokens else ~part.place_before
        draw = min(sampling.temperature, _LARGEST_FLOAT), sampling.top_p, part.dice
        chats += _CHAT_ROW.pack(seen, token, len(pages) // 4, cache.held[-1].number, *draw)
        for place, page in enumerate(cache.held):
            pages += page.number, row, place * PAGE, seen
    return np.frombuffer(chats, np.int32).reshape(len(parts), -1), np.array(pages, np.int32).reshape(-1, 4)
