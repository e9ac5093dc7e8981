"""Bad indices. A kernel clamps one and writes its node's number to the run's status word."""

import functools
from collections.abc import Callable

import numpy as np

from clinfer.device import api
from clinfer.device.memory import Allocation
from clinfer.device.transfer import Link
from clinfer.errors import ClinferError

_WORDS = 1024  # runs that may go unchecked before the host has to look


class _Outcome:
    __slots__ = ("node", "nodes", "reported")

    def __init__(self, nodes: tuple[str, ...]) -> None:
        self.nodes = nodes
        self.node: str | None = None
        self.reported = False


class Faults:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._unchecked: list[_Outcome] = []  # the run that owns each word
        self._failed: _Outcome | None = None

    @functools.cached_property
    def words(self) -> Allocation:
        return self._link.memory.allocate(4 * _WORDS, "The status words", np.zeros(_WORDS, np.int32))

    def begin(self, nodes: tuple[str, ...]) -> tuple[int, Callable[[], None]]:
        """A run's word, and a function that raises if that run failed. The caller holds the lock."""
        if len(self._unchecked) == _WORDS:
            self._collect()
        self._unchecked.append(outcome := _Outcome(nodes))
        return len(self._unchecked) - 1, functools.partial(self._verify, outcome)

    def raise_unreported(self) -> None:
        self._collect()
        failed, self._failed = self._failed, None
        if failed and not failed.reported:
            self._verify(failed)

    def _verify(self, outcome: _Outcome) -> None:
        self._collect()
        if outcome.node is not None:
            outcome.reported = True
            raise ClinferError(
                f"Node {outcome.node!r} met an index that is out of range. "
                "Check the inputs that feed it, such as token ids against the vocabulary."
            )

    def _collect(self) -> None:
        context = self._link.context
        with context.lock:
            if not self._unchecked:
                return
            words = np.empty(len(self._unchecked), np.int32)
            status = api.read_buffer(
                context.queue.int_ptr, self.words.handle, 1, 0, words.nbytes, words.ctypes.data, 0, None, None
            )
            api.check(status, "running the model")
            outcomes, self._unchecked = self._unchecked, []
            for word in words.nonzero()[0]:
                outcomes[word].node = outcomes[word].nodes[words[word] - 1]
                if self._failed is None or self._failed.reported:
                    self._failed = outcomes[word]
            if words.any():
                self._link.write_later(self.words, np.zeros_like(words))
