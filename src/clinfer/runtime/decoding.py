"""What a decoder's step plans take. They keep its cache in pages, and add to it in place.

Their inputs are a table of chats, a table of their pages, tokens, an empty array whose shape gives one more
size, and a pool of pages for each part of the cache. They give each chat's next token, and its scores.
"""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal

from clinfer.runtime.signature import Slot

PAGE = 64  # positions
MOST_CHATS = 16  # in one step
LONGEST_CHAT = 1 << 20

Role = Literal["tokens", "ones", "positions", "zeros", "setting", "past"]


class ChatColumn(IntEnum):
    SEEN = 0  # positions in its cache
    TOKEN = 1  # its next one, or the complement of its place among the tokens of the step before
    FIRST_PAGE = 2  # its row in the table of pages
    LAST_PAGE = 3  # its number in the pools
    TEMPERATURE = 4  # these two are floats
    TOP_P = 5
    DICE = 6


class PageColumn(IntEnum):
    NUMBER = 0
    CHAT = 1
    START = 2  # its first position
    SEEN = 3  # its chat's


@dataclass(frozen=True)
class Step:
    """Stands where a signature does. The slots' open sizes are "fresh", "seen" and their sum, "total"."""

    is_batch: bool  # one token for each of several chats, and not several for one
    inputs: tuple[tuple[Role, Slot], ...] = field(hash=False)  # it is looked up for every token
    outputs: tuple[str, ...]  # the scores, and what each past becomes
