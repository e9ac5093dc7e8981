"""A pool of threads that still works after the main thread has ended, when Python's own refuses all work."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class Threads(Executor):
    """A thread ends when it finds no work. An exit waits for those that have some."""

    def __init__(self, most: int, name: str) -> None:
        self._most, self._name = most, name
        self._waiting: deque[tuple[Future[Any], Callable[[], object]]] = deque()
        self._running = 0
        self._changed = threading.Condition()

    def submit(self, function: Callable[..., _Result], /, *arguments: Any, **options: Any) -> Future[_Result]:
        future = Future[_Result]()
        with self._changed:
            self._waiting.append((future, partial(function, *arguments, **options)))
            if self._running < self._most:
                threading.Thread(target=self._work, name=self._name, daemon=False).start()
                self._running += 1
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._changed:
            while cancel_futures and self._waiting:
                self._waiting.pop()[0].cancel()
            self._changed.wait_for(lambda: not wait or self._running <= 0)

    def _work(self) -> None:
        while job := self._next():
            future, call = job
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)

    def _next(self) -> tuple[Future[Any], Callable[[], object]] | None:
        with self._changed:
            if self._waiting:
                return self._waiting.popleft()
            self._running -= 1
            self._changed.notify_all()
            return None
