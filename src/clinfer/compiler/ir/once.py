"""A cached property for objects that are made by the million."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

Found = TypeVar("Found")


class Once(Generic[Found]):
    """As `functools.cached_property`, whose lock, before Python 3.12, costs more than most values do."""

    def __init__(self, find: Callable[[Any], Found]) -> None:
        self._find, self._name = find, find.__name__

    def __get__(self, owner: Any, kind: type | None = None) -> Found:
        setattr(owner, self._name, found := self._find(owner))  # asking for its `__dict__` would make one
        return found
