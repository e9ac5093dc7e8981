"""The inputs by which a step plan finds its chats and their pages."""

from clinfer.compiler.ir import sizes, values
from clinfer.compiler.ir.dtypes import INT32
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.tensor import Input, Tensor
from clinfer.compiler.ir.values import Value
from clinfer.runtime.decoding import LONGEST_CHAT, PAGE, ChatColumn, PageColumn


class Tables:
    def __init__(self, chats: Size) -> None:
        self.capacity = sizes.symbol("pages in a pool", 1)
        self.most_pages = sizes.symbol("pages of the longest chat", 1, LONGEST_CHAT // PAGE)
        self.chats = Tensor((chats, len(ChatColumn)), INT32, Input("chats"))
        self.pages = Tensor((sizes.symbol("pages in use", 1), len(PageColumn)), INT32, Input("pages"))

    def of_chat(self, chat: Size, column: ChatColumn, extent: Size = LONGEST_CHAT) -> Size:
        return _index(self.chats.load((chat, int(column))), extent)

    def of_page(self, row: Size, column: PageColumn, extent: Size = LONGEST_CHAT) -> Size:
        return _index(self.pages.load((row, int(column))), extent)

    def page_number(self, row: Size) -> Size:
        return self.of_page(row, PageColumn.NUMBER, self.capacity)


def _index(value: Value, extent: Size) -> Size:
    """The tables are our own, so nothing is clamped."""
    return values.trusted_lookup(value, extent)
