"""The server's handle on a worker process."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from clinfer.errors import ClinferError
from clinfer.serving.options import ServeOptions
from clinfer.wire.child import Child
from clinfer.wire.tensors import Tensors, TensorSpec, pack, unpack

_LOAD_SECONDS = 1800


@dataclass(frozen=True)
class Loaded:
    device: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    why_unbatched: str | None


@dataclass(frozen=True)
class Result:
    outputs: Tensors
    compute_seconds: float


@dataclass(frozen=True)
class Failure:
    message: str
    is_users: bool


class WorkerLost(ClinferError):
    """The process crashed or hung."""


class Worker:
    def __init__(self, source: str, device: str, options: ServeOptions, on_exit: Callable[[], None]) -> None:
        self._job = (source, device, options)
        self._hang_seconds = options.hang_seconds
        self._on_exit = on_exit
        self._child: Child | None = None
        self._reply: asyncio.Future[Any] | None = None
        self.loaded: Loaded | None = None  # None unless it can take work

    @property
    def pid(self) -> int | None:
        return self._child.pid if self._child else None

    async def start(self) -> Loaded:
        self._child = Child("clinfer.serving.worker_process")
        asyncio.get_running_loop().add_reader(self._child.channel.fileno(), self._read)
        reply = await self._ask(self._job, _LOAD_SECONDS)
        if isinstance(reply, Failure):
            await self.stop()
            raise ClinferError(reply.message)
        self.loaded = reply
        return reply

    async def run(self, inputs: Tensors) -> Result | Failure:
        reply = await self._ask(pack(inputs), self._hang_seconds)
        return reply if isinstance(reply, Failure) else Result(unpack(reply[0]), reply[1])

    async def stop(self) -> str:
        child, self._child, self.loaded = self._child, None, None
        if child is None:
            return "stopped"
        asyncio.get_running_loop().remove_reader(child.channel.fileno())
        return await asyncio.to_thread(child.close)

    async def _ask(self, message: object, seconds: float) -> Any:
        assert self._child is not None
        self._reply = asyncio.get_running_loop().create_future()
        try:
            self._child.channel.send(message)
            async with asyncio.timeout(seconds):
                return await self._reply
        except TimeoutError:
            await self.stop()
            raise WorkerLost(f"The worker gave no answer in {seconds:g} s.") from None
        except (EOFError, OSError):
            raise WorkerLost(f"The worker crashed ({await self.stop()}).") from None
        finally:
            self._reply = None

    def _read(self) -> None:
        assert self._child is not None
        waiting = self._reply if self._reply and not self._reply.done() else None
        try:
            reply = self._child.channel.receive()
        except (EOFError, OSError):
            asyncio.get_running_loop().remove_reader(self._child.channel.fileno())
            self.loaded = None
            if waiting:
                waiting.set_exception(EOFError())
            self._on_exit()
        else:
            if waiting:
                waiting.set_result(reply)
