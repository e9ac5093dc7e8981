"""64-bit integers on a device that has none. They are held in 32 bits, whose two ends mean "or beyond".

Such a value can still be compared, bounded and chosen. What needs its digits fails the run by name.
"""

import numpy as np

from clinfer.compiler.ir.dtypes import is_long
from clinfer.compiler.ir.values import Value
from clinfer.compiler.kernels import operations
from clinfer.compiler.kernels.writer import KernelWriter
from clinfer.compiler.schedule.groups import Store
from clinfer.runtime.precautions import Report

_SATURATING = {
    "add": "add_sat({0}, {1})",
    "sub": "sub_sat({0}, {1})",
    "mul": "mad_sat({0}, {1}, ({type})(0))",
}


def are_cut(writer: KernelWriter, operation: Value) -> bool:
    return not writer.capabilities.has_int64 and (
        is_long(operation.dtype) or is_long(operation.args[0].dtype)
    )


def _beyond(name: str, dtype: np.dtype) -> str:
    return f"{name} == UINT_MAX" if dtype.kind == "u" else f"({name} == INT_MAX || {name} == INT_MIN)"


def _failing(writer: KernelWriter, tests: list[str], width: int, node: str = "") -> str:
    test = " || ".join(tests)
    return test and f"if ({f'any({test})' if width > 1 else test}) {writer.report(Report('integer', node))}"


def checked(writer: KernelWriter, text: str, dtype: np.dtype) -> str:
    """A scalar expression that fails the run if it is beyond 32 bits."""
    helper = writer.helper("within_32_bits", writer.stored_type(dtype))
    return f"{helper}({text}, status, {writer.word_of(Report('integer', ''))})"


def combined(writer: KernelWriter, op: str, first: str, last: str, dtype: np.dtype) -> str:
    return checked(writer, _SATURATING[op].format(first, last, type=writer.stored_type(dtype)), dtype)


def check_stored(writer: KernelWriter, store: Store, name: str, width: int) -> str:
    return _failing(writer, [_beyond(name, store.buffer.dtype)], width, store.buffer.blamed[0])


def spell(writer: KernelWriter, value: Value, operands: list[str], width: int) -> tuple[str, str]:
    """A statement that checks the operands, if one is needed, and the operation itself."""
    op, dtype, first, last = value.op, value.args[0].dtype, operands[0], operands[-1]
    vector, floats = writer.computed_type(value.dtype, width), f"float{width if width > 1 else ''}"
    text = operations.spell(writer, value, operands, width, False)
    unknown = [
        _beyond(name, dtype)
        for name, arg in zip(operands, value.args, strict=False)
        if is_long(dtype) and not (arg.op == "index" or (arg.op == "const" and abs(arg.number) < 2**31 - 1))
    ]
    if op in ("min", "max"):
        unknown = []
    elif op in ("lt", "le", "eq"):
        unknown = [f"({first} == {last} && {unknown[0]})"] if len(unknown) == 2 else []
    elif op == "and" and value.args[1].op == "const" and value.args[1].number >= 2**31 - 1:
        # A wide mask leaves a small number its low bits.
        unknown = [_beyond(first, dtype), f"{first} < 0"]
        text = f"{first} & {value.args[1].number & 0x7FFFFFFF}"
    elif op in _SATURATING:
        text = _SATURATING[op].format(*(f"({vector})({name})" for name in operands), type=vector)
    elif op in ("pow", "shl"):
        grown = "pow({0}, {1})" if op == "pow" else "{0} * exp2({1})"
        unknown.append(
            f"fabs({grown.format(*(f'convert_{floats}({name})' for name in operands))}) >= 0x1p31f"
        )
    elif op == "cast" and dtype.kind in "iu" and is_long(value.dtype):
        text = f"convert_{vector}_sat({first})"
        unknown += [f"convert_{floats}({first}) < 0.0f"] * (dtype.kind + value.dtype.kind == "iu")
    if dtype.kind == "u" and op in ("sub", "not", "neg"):  # these wrap round into the high word
        unknown.append(f"{first} < {last}" if op == "sub" else f"{first} == {first}")
    return _failing(writer, unknown, width), text
