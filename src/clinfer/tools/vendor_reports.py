"""What a program costs on a GPU, read from AMD's assembly and from Intel's binary."""

import re
import struct
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

# A SIMD's registers for each lane, the step in which a wave takes them, and the most waves that it holds.
_REGISTER_FILES = {
    "gfx90c": (256, 4, 10),
    "gfx942": (512, 8, 8),
    "gfx1030": (1024, 16, 16),
    "gfx1100": (1536, 24, 16),
    "gfx1201": (1536, 24, 16),
}
_VECTOR = re.compile(r"(?:^\s+|:: )v_(?:dual_)?(\w+)", re.MULTILINE)
_MULTIPLY_ADD = re.compile(r"(pk_)?(fma|ma[cd]\w*_f\d)|dot|wmma|mfma")
_OF_INTEGERS = re.compile(
    r"mad_i32_i24"
)  # which mostly compute addresses, so they never count beside the others
_BLOCK = re.compile(r"^(?=\.LBB\d+_\d+:|; %bb\.\d+:)", re.MULTILINE)
_DP4A, _DPAS, _DPASW = 0x58, 0x59, 0x5A  # from Xe on
_COMPACTED = 1 << 29


@dataclass(frozen=True)
class Report:
    """Of a program with several kernels, the worst of each figure, and the sum of each count."""

    error: str = ""  # the compiler's words; the rest is then empty
    registers: int = 0  # AMD: the vector registers that a work-item uses. Intel: those that a thread is given
    spilled_bytes: int = 0  # of a work-item, with any private array that is kept in memory
    lanes: int = 0
    waves: int | None = None  # that a SIMD's registers hold, on AMD
    matrix_instructions: int = 0
    dot_instructions: int = 0
    multiply_add_share: float | None = None  # of the inner loop's vector instructions, on AMD


def read_amd(assembly: str, architecture: str) -> Report:
    registers = max(_numbers(r"\.vgpr_count:", assembly), default=0)
    available, step, most = _REGISTER_FILES[architecture]
    names = _VECTOR.findall(assembly)
    return Report(
        registers=registers,
        spilled_bytes=max(_numbers(r"\.private_segment_fixed_size:", assembly), default=0),
        lanes=min(_numbers(r"\.wavefront_size:", assembly), default=0),
        waves=min(most, available // (step * -(-max(registers, 1) // step))),
        matrix_instructions=sum(name.startswith(("wmma", "mfma")) for name in names),
        dot_instructions=sum(name.startswith("dot") for name in names),
        multiply_add_share=_inner_share(assembly),
    )


def _inner_share(assembly: str) -> float | None:
    found = max(_busiest_loop(assembly, kind) for kind in (_MULTIPLY_ADD, _OF_INTEGERS))
    return found[1] if found[0] else None


def _busiest_loop(assembly: str, multiply_add: re.Pattern[str]) -> tuple[int, float]:
    """The most terms that a loop adds itself, and their share. Inner loops count against it, once each."""
    own: Counter[str] = Counter()
    multiply_adds: Counter[str] = Counter()
    vector: Counter[str] = Counter()
    blocks, parents = [], {}
    for block in _BLOCK.split(assembly):
        # LLVM's comments name each block's innermost loop, and each loop's parents.
        if re.search(r"=>\s*This (Inner )?Loop Header", block) and (label := re.match(r"\.L(\w+)", block)):
            parents[label[1]] = re.findall(r"Parent Loop (\w+)", block)
            blocks.append((label[1], block))
        elif member := re.search(r"in Loop: Header=(\w+)", block):
            blocks.append((member[1], block))
    for loop, block in blocks:
        names = _VECTOR.findall(block)
        found = sum(bool(multiply_add.match(name)) for name in names)
        own[loop] += found + sum(name.startswith("dot") for name in names) * bool(found)
        for outer in (loop, *parents[loop]):
            multiply_adds[outer] += found
            vector[outer] += len(names)
    if not own.total():
        return 0, 0
    ((inner, terms),) = own.most_common(1)
    return terms, multiply_adds[inner] / vector[inner]


def read_intel(binary: bytes, architecture: str) -> Report:
    """The binary holds only the compiler's last attempt at each kernel."""
    sections = dict(_sections(binary))
    described = sections[".ze_info"].decode(errors="replace").partition("\nkernels_misc_info:")[0]
    kernels = [text for text in described.split("\n  - name:") if "simd_size:" in text]
    code = [data for name, data in sections.items() if name.startswith(".text") and architecture != "skl"]
    opcodes = Counter(opcode for data in code for opcode in _opcodes(data))
    return Report(
        registers=max(_numbers("grf_count:", described), default=0),
        spilled_bytes=max(map(_private_bytes, kernels), default=0),
        lanes=min(_numbers("simd_size:", described), default=0),
        matrix_instructions=opcodes[_DPAS] + opcodes[_DPASW],
        dot_instructions=opcodes[_DP4A],
    )


def _private_bytes(kernel: str) -> int:
    """Scratch is given for a whole thread, and rounded up."""
    (lanes,) = _numbers("simd_size:", kernel)
    buffers = kernel.partition("per_thread_memory_buffers:")[2].split("- type:")[1:]
    return sum(
        -(-_numbers(r"\bsize:", text)[0] // (1 if re.search(r"is_simt_thread:\s*true", text) else lanes))
        for text in buffers
    )


def _sections(elf: bytes) -> Iterator[tuple[str, bytes]]:
    table, step, count, names_at = struct.unpack_from("<Q10xHHH", elf, 0x28)
    headers = [struct.unpack_from("<I20xQQ", elf, table + step * number) for number in range(count)]
    for name, start, size in headers:
        name += headers[names_at][1]
        yield elf[name : elf.index(0, name)].decode(), elf[start : start + size]


def _opcodes(code: bytes) -> Iterator[int]:
    position = 0
    while position < len(code):
        (word,) = struct.unpack_from("<I", code, position)
        yield word & 0x7F
        position += 8 if word & _COMPACTED else 16


def _numbers(label: str, text: str) -> list[int]:
    return [*map(int, re.findall(rf"{label}\s*(\d+)", text))]
