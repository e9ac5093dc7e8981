"""The server's handle on a worker process."""

import asyncio
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from clinfer.child import Child
from clinfer.errors import ClinferError
from clinfer.generation.scheduler import Request
from clinfer.generation.settings import Architecture
from clinfer.serving.offload import LONG_TO_COPY, in_thread
from clinfer.serving.options import ServeOptions
from clinfer.serving.pace import Kind, Pace
from clinfer.serving.pinning import Pin
from clinfer.tools.tensors import Tensors, TensorSpec, pack, unpack

_LOAD_SECONDS = 1800
_TOO_SOON_TO_BE_LARGE = 0.01  # seconds: a reply takes as long to write as to read


@dataclass(frozen=True)
class Loaded:
    device: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    why_unbatched: str | None
    row_seconds: dict[Kind, float]  # as timed at warm-up
    context: int  # the most tokens of a chat
    why_no_chats: str | None


@dataclass(frozen=True)
class Language:
    """What a worker needs of the files beside the model. It sees tokens, and never text."""

    architecture: Architecture
    stops: frozenset[int]


@dataclass(frozen=True)
class Turn:
    """Chats are known by their numbers."""

    new: dict[int, Request]
    cancelled: list[int]


@dataclass(frozen=True)
class Progress:
    """Of an admitted chat, since the last turn."""

    tokens: list[int]
    cached_tokens: int
    done: bool
    failure: str | None


@dataclass(frozen=True)
class Result:
    outputs: Tensors
    compute_seconds: float
    rows_apart: bool  # proved of the plan that served these sizes


@dataclass(frozen=True)
class Failure:
    message: str
    is_users: bool


class WorkerLost(ClinferError):
    """The process crashed or hung."""


class Worker:
    def __init__(
        self, source: str, pin: Pin, device: str, options: ServeOptions, on_exit: Callable[[], None]
    ) -> None:
        self._source, self._pin, self._device, self._options = source, pin, device, options
        self._on_exit = on_exit
        self._child: Child | None = None
        self._in_use = threading.Lock()  # a thread that uses the channel outlives a cancelled task
        self._reply_came: asyncio.Future[None] | None = None
        self.pace = Pace(options)
        self.loaded: Loaded | None = None  # None unless it can take work

    @property
    def pid(self) -> int | None:
        return self._child.pid if self._child else None

    async def start(self, language: Language | None) -> Loaded:
        self._child = Child("clinfer.serving.worker_process:main")
        self._watch(self._child)
        try:
            self._pin.check(await self._prepare(self._source))
            self.loaded = await self._prepare((self._device, self._options, language))
        except ClinferError:
            await self.stop()
            raise
        return self.loaded

    async def run(self, inputs: Tensors) -> Result | Failure:
        is_large = sum([array.nbytes for array in inputs.values()]) > LONG_TO_COPY
        reply = await self._ask(pack(inputs), self._options.hang_seconds, is_large=is_large)
        return reply if isinstance(reply, Failure) else Result(unpack(reply[0]), *reply[1:])

    async def take_turn(self, turn: Turn) -> tuple[dict[int, Progress], int]:
        """The chats that have changed, and the bytes of cache in use."""
        return await self._ask(turn, self._options.hang_seconds)

    async def stop(self) -> str:
        child, self._child, self.loaded = self._child, None, None
        if child is None:
            return "stopped"
        asyncio.get_running_loop().remove_reader(child.channel.fileno())
        return await asyncio.to_thread(self._alone, child.close)

    async def _prepare(self, message: object) -> Any:
        reply = await self._ask(message, _LOAD_SECONDS)
        if isinstance(reply, Failure):
            raise ClinferError(reply.message)
        return reply

    async def _ask(self, message: object, seconds: float, *, is_large: bool = False) -> Any:
        child, started = self._child, time.perf_counter()
        assert child is not None
        self._reply_came = asyncio.get_running_loop().create_future()
        try:
            await in_thread(is_large, self._alone, child.channel.send, message)
            async with asyncio.timeout(seconds):
                await self._reply_came
            is_late = time.perf_counter() - started > _TOO_SOON_TO_BE_LARGE  # or only the loop was busy
            may_be_large = is_late and child.channel.largest_message() > LONG_TO_COPY
            reply = await in_thread(may_be_large, self._alone, child.channel.receive)
        except TimeoutError:
            await self.stop()
            raise WorkerLost(f"The worker gave no answer in {seconds:g} s.") from None
        except (EOFError, OSError):
            raise WorkerLost(f"The worker crashed ({await self.stop()}).") from None
        finally:
            self._reply_came = None
        self._watch(child)
        return reply

    def _alone(self, function: Callable[..., Any], *arguments: object) -> Any:
        with self._in_use:
            return function(*arguments)

    def _watch(self, child: Child) -> None:
        """For the next thing that the process does: answer, or, if nothing was asked, end."""
        loop, descriptor = asyncio.get_running_loop(), child.channel.fileno()

        def on_readable() -> None:
            loop.remove_reader(descriptor)
            if self._reply_came is None:
                self.loaded = None
                self._on_exit()
            elif not self._reply_came.done():
                self._reply_came.set_result(None)

        loop.add_reader(descriptor, on_readable)
