"""A device's dot product of bytes, as kernels call it."""

from clinfer.compiler.ir.signs import SIGN
from clinfer.compiler.kernels.writer import KernelWriter
from clinfer.device.byte_dots import BYTE_DOTS, plain
from clinfer.device.capabilities import Capabilities


def centre_of(device: Capabilities) -> int:
    return SIGN if device.byte_dot and BYTE_DOTS[device.byte_dot].signed_only else 0


def centred(word: str, centre: int) -> str:
    return f"({word} ^ 0x80808080u)" if centre else word


def add_dots(writer: KernelWriter, width: int = 1) -> str:
    """The name of a function of sums, a word of activations, and words of weights."""
    device = writer.capabilities
    dot = (
        plain(bool(centre_of(device))) if device.twins or not device.byte_dot else BYTE_DOTS[device.byte_dot]
    )
    return writer.define("add_dots", dot.function("add_dots", width))
