"""A chain asks for weights before it needs them, or memory would idle at each member's start and end."""

from collections.abc import Collection, Sequence

from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.kernels.writer import KernelWriter
from clinfer.compiler.schedule.groups import Buffer

MEMBERS_AHEAD = 4
_BYTES_AHEAD = 12 << 20
_FEWEST_BYTES = 128 << 10  # that are worth an argument
_MOST_BYTES = 10 << 20  # a larger buffer may be a table, of which a few rows are read


def worth_fetching(buffers: Sequence[Buffer], streamed: Collection[int]) -> list[Buffer]:
    """Those of a member's weights that the members before it ask for, in order."""
    large = (
        buffer
        for number, buffer in enumerate(buffers)
        if buffer.role == "constant"
        and (number in streamed or _FEWEST_BYTES <= _bytes_of(buffer) <= _MOST_BYTES)
    )
    return sorted(large, key=_bytes_of)


def own_weights(writer: KernelWriter, buffers: Sequence[Buffer], item: str, items: Size) -> str:
    """For the start of a member, whose work-items share the asking."""
    return "\n".join(
        _request(writer, buffer, 0, _bytes_of(buffer), f"{item}, {writer.size(items)}")
        for buffer in buffers
        if writer.capabilities.ptx
        and buffer.role == "constant"
        and buffer not in writer.streamed
        and _bytes_of(buffer) <= _MOST_BYTES
    )


def coming_weights(writer: KernelWriter, weights: Sequence[Sequence[Buffer]], share: str) -> str:
    """For the end of the first of some members: what comes within reach as its own weights are done with."""
    before = _within_reach(weights)
    return "\n".join(
        _request(writer, buffer, before.get(buffer, 0), reach, share)
        for buffer, reach in _within_reach(weights[1:]).items()
        if reach > before.get(buffer, 0)
    )


def _within_reach(weights: Sequence[Sequence[Buffer]]) -> dict[Buffer, int]:
    reach, left = {}, _BYTES_AHEAD
    for buffer in dict.fromkeys(buffer for own in weights[:MEMBERS_AHEAD] for buffer in own):
        reach[buffer] = min(_bytes_of(buffer), left) // 128 * 128
        left -= reach[buffer]
    return reach


def _request(writer: KernelWriter, buffer: Buffer, first: int, end: int, share: str) -> str:
    start = f"(__global const uchar*){writer.buffer(buffer)} + {first}"
    return f"{writer.helper('prefetch_lines', 'uchar')}({start}, {end - first}, {share});"


def _bytes_of(buffer: Buffer) -> int:
    return int(buffer.size) * buffer.dtype.itemsize
