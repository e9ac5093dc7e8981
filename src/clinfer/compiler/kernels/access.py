"""Reading and writing runs of elements, between the type that is stored and the type computed in."""

from dataclasses import dataclass

from clinfer.compiler.ir.dtypes import BFLOAT16, BOOL, FLOAT16, is_long
from clinfer.compiler.kernels.writer import KernelWriter
from clinfer.compiler.schedule.groups import Buffer


@dataclass(frozen=True)
class Run:
    """`width` neighbouring elements of a buffer. If `aligned`, the address is a multiple of the width."""

    buffer: Buffer
    address: str
    width: int = 1
    aligned: bool = False

    @property
    def space(self) -> str:
        return "__local" if self.buffer.role == "local" else "__global"

    @property
    def suffix(self) -> str:
        return str(self.width) if self.width > 1 else ""


def is_split(writer: KernelWriter, buffer: Buffer) -> bool:
    """Whether its 64-bit integers are pairs of 32-bit ones to this device. They then go one at a time."""
    return is_long(buffer.dtype) and not writer.capabilities.has_int64


def _as_words(writer: KernelWriter, run: Run) -> str | None:
    """The type of the 32-bit words that hold a run of halves, where they can be converted in pairs."""
    device = writer.capabilities
    if (device.ptx or device.has_half) and _casts_pointer(writer, run) and run.width > 1:
        return f"uint{run.width // 2 if run.width > 2 else ''}"
    return None


def _casts_pointer(writer: KernelWriter, run: Run) -> bool:
    # A GPU compiler turns vloadN into single loads, as it can't know the alignment.
    if writer.capabilities.family == "gpu":
        return run.aligned
    # A CPU's compiler is slow over each call. But a caller's own memory needn't be aligned.
    return run.aligned and run.buffer.role != "shared" and run.buffer.dtype != FLOAT16


def fetch(writer: KernelWriter, run: Run) -> tuple[str, str]:
    """The type and the expression of a run as it arrives in registers."""
    name, dtype, suffix = writer.buffer(run.buffer), run.buffer.dtype, run.suffix
    stored, pointer = writer.stored_type(dtype) + suffix, f"{name} + ({run.address})"
    if dtype == FLOAT16:
        if words := _as_words(writer, run):
            return words, f"*(__global const {words}*)({pointer})"
        aligned = "a" * (run.width > 1 and _casts_pointer(writer, run))
        return f"float{suffix}", f"vload{aligned}_half{suffix}(0, {pointer})"
    if is_split(writer, run.buffer):
        low, high = f"{name}[2 * ({run.address})]", f"{name}[2 * ({run.address}) + 1]"
        fits = f"{high} == {low} >> 31 ? {low} : {high} < 0 ? INT_MIN : INT_MAX"
        return stored, f"({fits})" if dtype.kind == "i" else f"({high} ? UINT_MAX : {low})"
    if run.width == 1:
        return stored, f"{name}[{run.address}]"
    if _casts_pointer(writer, run):
        return stored, f"*({run.space} const {stored}*)({pointer})"
    return stored, f"vload{suffix}(0, {pointer})"


def decode(writer: KernelWriter, run: Run, fetched: str) -> str:
    dtype, suffix = run.buffer.dtype, run.suffix
    if dtype == FLOAT16 and _as_words(writer, run):
        words = [f"{fetched}.s{number:x}" for number in range(run.width // 2)] if run.width > 2 else [fetched]
        return f"(float{suffix})({', '.join(f'{writer.helper(_UNPACK)}({word})' for word in words)})"
    if dtype == BFLOAT16:
        return f"as_float{suffix}(convert_uint{suffix}({fetched}) << 16)"
    return f"convert_int{suffix}({fetched}) != 0" if dtype == BOOL else fetched


def write(writer: KernelWriter, run: Run, value: str) -> str:
    name, dtype, suffix = writer.buffer(run.buffer, written=True), run.buffer.dtype, run.suffix
    pointer = f"{name} + ({run.address})"
    if dtype == FLOAT16:
        if words := _as_words(writer, run):
            pairs = (
                f"{writer.helper(_PACK)}({value}.s{low:x}, {value}.s{low + 1:x})"
                for low in range(0, run.width, 2)
            )
            return f"*(__global {words}*)({pointer}) = ({words})({', '.join(pairs)});"
        aligned = "a" * (run.width > 1 and _casts_pointer(writer, run))
        return f"vstore{aligned}_half{suffix}({value}, 0, {pointer});"
    if is_split(writer, run.buffer):
        high = f"{value} >> 31" if dtype.kind == "i" else "0"
        return f"{name}[2 * ({run.address})] = {value}, {name}[2 * ({run.address}) + 1] = {high};"
    if dtype == BFLOAT16:
        rounded = f"{writer.helper('round_to_bfloat16', 'float', run.width)}({value})"
        value = f"convert_ushort{suffix}(as_uint{suffix}({rounded}) >> 16)"
    elif dtype == BOOL:
        value = f"convert_uchar{suffix}({value} & 1)"
    if run.width == 1:
        return f"{name}[{run.address}] = {value};"
    if run.buffer.role == "local" and run.width == 8:  # its rows are aligned to fours alone
        return (
            f"((__local float4*)({pointer}))[0] = {value}.lo, ((__local float4*)({pointer}))[1] = {value}.hi;"
        )
    if _casts_pointer(writer, run):
        return f"*({run.space} {writer.stored_type(dtype)}{suffix}*)({pointer}) = {value};"
    return f"vstore{suffix}({value}, 0, {pointer});"


_PACK, _UNPACK = "pack_halves", "unpack_halves"
