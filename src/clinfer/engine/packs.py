"""A model's packed weights in the disk cache. Each is stored once, however many plans read it."""

import functools
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from clinfer.device import cache
from clinfer.engine import chores
from clinfer.runtime import serialisation
from clinfer.runtime.plan import Pack, Weights

_unwritten: dict[str, Pack] = {}


def read_entry(key: str) -> Any:
    if pack := _unwritten.get(key):
        return pack
    data = cache.read("plans", key)
    return None if data is None else serialisation.decode(data)


def write_entry(key: str, item: object) -> None:
    cache.write("plans", key, serialisation.encode(item))


def _write_pack(key: str) -> None:
    if pack := _unwritten.get(key):
        write_entry(key, pack)
        del _unwritten[key]


class Packs:
    """It holds on to the weights that it has seen. If two processes add at once, one's are packed again."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._seen: dict[str, np.ndarray] = {}
        self._places: dict[str, str] = read_entry(key) or {}  # each digest's pack
        self._opened: set[str] = set()
        self.promised: dict[str, Future[np.ndarray]] = {}  # while another plan's are being packed

    def find(self, digest: str) -> np.ndarray | None:
        if digest in self.promised:
            return self.promised[digest].result()
        if digest not in self._seen and (key := self._places.get(digest)) and key not in self._opened:
            self._opened.add(key)
            pack = read_entry(key) or Pack(())
            self._seen |= {weights.digest: weights.data for weights in pack.constants}
        return self._seen.get(digest)

    def add(self, constants: Sequence[Weights]) -> None:
        if new := tuple(weights for weights in constants if weights.digest not in self._seen):
            key = cache.cache_key(self._key, *(weights.digest for weights in new))
            self._seen |= {weights.digest: weights.data for weights in new}
            if sum(weights.data.nbytes for weights in new) < chores.LARGE:
                write_entry(key, Pack(new))
            else:
                _unwritten[key] = Pack(new)
                chores.later(functools.partial(_write_pack, key))
            self._places |= (read_entry(self._key) or {}) | {weights.digest: key for weights in new}
            write_entry(self._key, self._places)
