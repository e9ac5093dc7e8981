"""Tables that make equal expressions one object, and keep nothing alive.

A weak-valued dictionary would hold its keys, and so each object's operands: a collection could then free only
the last layer of a model. Here an object holds its own key, which is a set since no tuple can be held weakly.
"""

import threading
import weakref
from collections.abc import Hashable
from typing import Generic, TypeVar

_Item = TypeVar("_Item")


class Interned(Generic[_Item]):
    def __init__(self) -> None:
        self._items: dict[weakref.ref[frozenset[Hashable]], weakref.ref[_Item]] = {}
        self._adding = threading.Lock()

    def get(self, parts: Hashable) -> _Item | None:
        key = frozenset((parts,))
        found = self._items.get(weakref.ref(key))
        return found() if found else None

    def add(self, parts: Hashable, item: _Item) -> _Item:
        """Gives an equal one, if another thread has added that meanwhile."""
        item._key = key = frozenset((parts,))  # type: ignore[attr-defined]
        with self._adding:
            place, own = weakref.ref(key, self._forget), weakref.ref(item)
            if (other := self._items.setdefault(place, own)()) is not None:
                return other
            self._forget(place)  # the other is dying, and its entry would go with its key
            self._items[place] = own
            return item

    def _forget(self, place: weakref.ref[frozenset[Hashable]]) -> None:
        self._items.pop(place, None)
