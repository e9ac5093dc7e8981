"""How many rows a worker can take at once, judged by how long its batches have taken."""

from clinfer.serving.options import ServeOptions
from clinfer.tools.tensors import Tensors

Kind = tuple[tuple[int, ...], ...]  # each input's sizes after the first

_SHARE_OF_HANG_LIMIT = 0.25  # the rest allows for a busier machine, and for rows that cost more in company
_MOST_KINDS = 1024


def kind_of(inputs: Tensors) -> Kind:
    return tuple([array.shape[1:] for array in inputs.values()])


class Pace:
    def __init__(self, options: ServeOptions) -> None:
        self._max_batch = options.max_batch
        self._batch_seconds = options.hang_seconds * _SHARE_OF_HANG_LIMIT
        self._row_seconds: dict[Kind, float] = {}  # the latest last

    def record(self, kind: Kind | None, rows: int, seconds: float) -> None:
        if kind is None:
            return
        self._row_seconds.pop(kind, None)
        self._row_seconds[kind] = seconds / rows
        if len(self._row_seconds) > _MOST_KINDS:
            del self._row_seconds[next(iter(self._row_seconds))]

    def most_rows(self, kind: Kind) -> int:
        """A new kind is taken to be as slow as a larger one. If none is known, it has to be timed alone."""
        known = self._row_seconds
        like = kind if kind in known else next((one for one in reversed(known) if _covers(one, kind)), None)
        if like is None:
            return 0
        if known[like] * self._max_batch <= self._batch_seconds:
            return self._max_batch
        return int(self._batch_seconds / known[like])


def _covers(larger: Kind, smaller: Kind) -> bool:
    return all(
        len(one) == len(other) and all(map(int.__ge__, one, other))
        for one, other in zip(larger, smaller, strict=True)
    )
