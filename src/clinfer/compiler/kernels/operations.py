"""How each elementwise operation is spelled in OpenCL C, for scalars and for vectors."""

import itertools
import math

import numpy as np

from clinfer.compiler.ir.arithmetic import REDUCTIONS
from clinfer.compiler.ir.dtypes import BOOL, FLOAT32
from clinfer.compiler.ir.rewriting import walk
from clinfer.compiler.ir.values import Value
from clinfer.compiler.kernels.writer import KernelWriter

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^",
    "lt": "<", "le": "<=", "eq": "==",
}  # fmt: skip
_RENAMED = {"abs": "fabs", "rem": "fmod"}
_SIGNED_OF_SIZE = {1: np.int8, 2: np.int16, 4: np.int32, 8: np.int64}


def literal(writer: KernelWriter, value: Value) -> str:
    number, name = value.number, writer.computed_type(value.dtype)
    if value.dtype.kind == "f":
        if not math.isfinite(number):
            text = "NAN" if math.isnan(number) else "(-INFINITY)" if number < 0 else "INFINITY"
            return text if name == "float" else f"({name}){text}"
        text = (
            f"{np.format_float_scientific(np.float32(number), trim='0')}f"
            if name == "float"
            else repr(number)
        )
        if (name == "float" and 1e-4 <= abs(number) < 1e7) or number == 0:
            text = np.format_float_positional(value.dtype.type(number), trim="0") + "f" * (name == "float")
        return f"({text})" if text.startswith("-") else text
    limits = np.iinfo({"int": np.int32, "uint": np.uint32}.get(name, value.dtype))
    number = min(max(number, limits.min), limits.max)  # on a device without 64-bit integers
    suffix = {"uint": "u", "long": "L", "ulong": "UL"}.get(name, "")
    text = (
        f"({number + 1}{suffix} - 1)"
        if number == limits.min < 0
        else f"({number}{suffix})"
        if number < 0
        else f"{number}{suffix}"
    )
    return f"({name}){text}" if value.dtype.itemsize < 4 and value.dtype != BOOL else text


def convert(writer: KernelWriter, operand: str, source: np.dtype, target: np.dtype, width: int) -> str:
    name = writer.computed_type(target, width)
    if source == BOOL and width > 1:
        if target == FLOAT32:  # Oclgrind would convert true to 255
            return f"as_{name}({operand} & 0x3f800000)"
        operand = f"-{operand}"
    if source.kind == "f" and target.kind != "f":
        # Out of range, a plain conversion is undefined, and so would be an index clamped after it.
        wide = name if target.itemsize >= 4 else writer.computed_type(np.dtype(np.int32), width)
        is_slow = writer.capabilities.family == "cpu" and (source, wide) == (FLOAT32, f"int{width}")
        operand = (
            f"{writer.helper('saturated', 'float', width) if is_slow else f'convert_{wide}_sat'}({operand})"
        )
        if wide == name:
            return operand
    return f"convert_{name}({operand})"


def choose(
    writer: KernelWriter, condition: str, if_true: str, if_false: str, dtype: np.dtype, width: int
) -> str:
    """`width` is the condition's. A vector condition must have elements as large as the choices."""
    if width > 1 and dtype != BOOL and dtype.itemsize != 4:
        condition = (
            f"convert_{writer.computed_type(np.dtype(_SIGNED_OF_SIZE[dtype.itemsize]), width)}({condition})"
        )
    return f"{condition} ? {if_true} : {if_false}"


def spell(writer: KernelWriter, value: Value, operands: list[str], width: int, precise: bool) -> str:
    """All operands have the result's width."""
    op, dtype = value.op, value.args[0].dtype
    first, last = operands[0], operands[-1]
    scalar, vector = writer.computed_type(dtype), writer.computed_type(dtype, width)
    if op == "cast":
        return convert(writer, first, dtype, value.dtype, width)
    if op == "bitcast":
        return f"as_{writer.computed_type(value.dtype, width)}({first})"
    if op == "round_to":
        return f"{writer.helper(f'round_to_{value.args[1]}', scalar, width)}({first})"
    if op in ("steps", "quantise"):
        return f"{writer.helper(op, scalar, width)}({first}, {last})"
    if (
        op == "div"
        and precise
        and dtype == FLOAT32
        and value.args[1].op == "const"
        and 1e-20 < value.args[1].number < 1e20
    ):
        inverse = literal(writer, 1 / value.args[1])
        return f"{writer.helper('divide_by', scalar, width)}({first}, {last}, ({vector})({inverse}))"
    if op in ("min", "max"):
        if dtype == FLOAT32 and writer.capabilities.tensor_cores:
            return f"{writer.helper(f'{op}_or_nan', scalar, width)}({first}, {last})"
        return _extreme(value, first, last)
    if op == "not":
        return f"!{first}" if dtype == BOOL else f"~{first}"
    if (
        op in ("add", "sub", "mul", "neg")
        and dtype.kind in "iu"
        and (dtype.kind == "i") == (dtype.itemsize >= 4)
    ):
        # ONNX's integers wrap. C's signed ones, and the narrow ones that it promotes to those, needn't.
        unsigned = f"u{vector}" if dtype.kind == "i" else writer.computed_type(np.dtype(np.uint32), width)
        cast = "as" if dtype.kind == "i" else "convert"
        terms = [f"{cast}_{unsigned}({operand})" for operand in operands]
        return f"{cast}_{vector}({'-' + terms[0] if op == 'neg' else f' {_INFIX[op]} '.join(terms)})"
    if op == "neg":
        return f"-{first}"
    if op in ("shl", "shr"):
        shifted = f"{first} {'<<' if op == 'shl' else '>>'} {last}"
        return f"{last} < ({vector})({8 * dtype.itemsize}) ? {shifted} : ({vector})(0)"
    if dtype.kind != "f" and op not in ("div", "rem", "pow") and op not in _INFIX:
        return f"as_{vector}(abs({first}))" if op == "abs" else first  # whole numbers need no rounding
    helper = _helper_for(writer, value, precise)
    if helper:
        return f"{writer.helper(helper, scalar, width)}({', '.join(operands)})"
    if op not in _INFIX and not (op == "rem" and dtype.kind != "f"):
        return f"{_RENAMED.get(op, op)}({', '.join(operands)})"
    if dtype == BOOL and op in ("lt", "le") and width > 1:
        first, last = last, first  # true is -1
    text = f"{first} {_INFIX.get(op, '%')} {last}"
    resized = value.dtype == BOOL and dtype != BOOL and dtype.itemsize != 4 and width > 1
    return f"convert_int{width}({text})" if resized else text


def within_one_plus_erf(value: Value) -> Value | None:
    """`x`, if the value is 1 + erf(x). Its last bit hardly shows, so a division becomes a product."""
    if value.op != "add" or value.dtype != FLOAT32:
        return None
    one, erf = sorted(value.args, key=lambda arg: arg.op)
    if (one.op, erf.op) != ("const", "erf") or one.number != 1:
        return None
    inner: Value = erf.args[0]
    if inner.op == "div" and inner.args[1].op == "const" and 1e-9 < abs(inner.args[1].number) < 1e9:
        inner = inner.args[0] * (1 / float(inner.args[1].number))
    return inner


def must_be_rounded(term: Value, other: Value) -> bool:
    """Fused into its difference from the row's greatest or mean, a product would not give 0 where it should.

    Adding 0 first keeps a driver from fusing it.
    """
    is_product = term.op == "mul" and term.dtype.kind == "f"
    return is_product and any(part is term or part.op in ("hole", *REDUCTIONS) for part in walk(other))


def within_gelu(value: Value) -> Value | None:
    """`x`, if the value is its GELU, with the three factors in any order."""
    if value.op != "mul":
        return None
    for product, other in (value.args, value.args[::-1]):
        for half, gate, x in itertools.permutations((*product.args, other)) if product.op == "mul" else ():
            inner = within_one_plus_erf(gate) if half.is_number(0.5) else None
            for scaled, factor in (
                (inner.args, inner.args[::-1]) if inner is not None and inner.op == "mul" else ()
            ):
                if (
                    scaled is x
                    and factor.op == "const"
                    and math.isclose(factor.number**2, 0.5, rel_tol=1e-6)
                    and factor.number > 0
                ):
                    return scaled  # type: ignore[no-any-return]
    return None


def _helper_for(writer: KernelWriter, value: Value, precise: bool) -> str | None:
    op, last = value.op, value.args[-1]
    on_cpu = writer.capabilities.family == "cpu"
    if value.dtype == FLOAT32:
        if op == "div" and precise and not on_cpu:
            return "divide_precisely"
        if op in ("erf", "exp") and writer.is_rough and not precise:
            return f"rough_{op}"
        return op if op in ("erf", "tanh") or (op == "exp" and on_cpu) else None
    safe = op != "pow" and last.op == "const" and last.number > 0
    return op if value.dtype.kind != "f" and op in ("div", "rem", "pow") and not safe else None


def _extreme(value: Value, first: str, last: str) -> str:
    if value.dtype == BOOL:
        return f"{first} {'|' if value.op == 'max' else '&'} {last}"
    if value.dtype.kind != "f":
        return f"{value.op}({first}, {last})"
    # Not fmax, which drops a NaN, and costs a CPU three instructions for it.
    beats = ">" if value.op == "max" else "<"
    if value.args[0].op == "const":
        return f"{first} {beats} {last} ? {first} : {last}"
    if value.args[1].op == "const":
        return f"{last} {beats} {first} ? {last} : {first}"
    return f"{first} {beats} {last} || {first} != {first} ? {first} : {last}"
