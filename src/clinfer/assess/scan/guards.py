"""Which Python conditions test for a vendor's hardware, and which way they point."""

import ast
import re
from collections.abc import Mapping, Sequence

from clinfer.assess.scan.kinds import VENDOR_WORDS

_NEGATIVE_NAME = re.compile(r"(?i)(^|[_.])(no|disable|disabled|without|skip)_?(cuda|gpu|triton|cupy)")
_CPU_NAME = re.compile(r"(?i)(^|[_.])(cpu|cpu_only)$")
_AVAILABILITY = re.compile(r"is_available|device_count|find_spec|which|get_available_providers")
_FATAL_CALLS = ("exit", "_exit", "quit", "abort")
_SKIPPING_CALLS = ("skip", "skipTest")
_ABSENCE_ERRORS = re.compile(
    r"Import|ModuleNotFound|Runtime|Assertion|OSError|^Exception$|^BaseException$|(?i:cuda)"
)
_REQUIRING_DECORATOR = re.compile(r"(?i)skip|require|only")


def polarity(test: ast.expr, flags: Mapping[str, bool]) -> bool | None:
    """True if the test holds only where the vendor is present, False if it fails only there, else None.

    `flags` has the same for variables that were given the result of such a test.
    """
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        inner = polarity(test.operand, flags)
        return None if inner is None else not inner
    if isinstance(test, ast.BoolOp):
        parts = [polarity(value, flags) for value in test.values]
        deciding = isinstance(test.op, ast.And)  # one true part of an `and`, one false part of an `or`
        if deciding in parts:
            return deciding
        return not deciding if all(part is (not deciding) for part in parts) else None
    if isinstance(test, ast.Compare):
        return _comparison(test, flags)
    if isinstance(test, ast.NamedExpr):
        return polarity(test.value, flags)
    if not isinstance(test, ast.Name | ast.Attribute | ast.Call | ast.Subscript):
        return None
    text = ast.unparse(test)
    if text in flags:
        return flags[text]
    if _NEGATIVE_NAME.search(text) or _CPU_NAME.search(text):
        return False
    return True if VENDOR_WORDS.search(text) or text.endswith("TYPE_CHECKING") else None


def _comparison(test: ast.Compare, flags: Mapping[str, bool]) -> bool | None:
    left, operator, right = test.left, test.ops[0], test.comparators[0]
    is_equal = isinstance(operator, ast.Eq | ast.Is | ast.In)
    if isinstance(right, ast.Constant) and right.value == "cpu":
        return not is_equal
    if isinstance(right, ast.Constant) and not isinstance(right.value, str):
        subject = polarity(left, flags)
        if subject is None or isinstance(operator, ast.Gt | ast.GtE):
            return subject
        if isinstance(operator, ast.Lt | ast.LtE):
            return not subject
        if right.value and not is_equal:
            return None if right.value is not True else not subject
        return subject if is_equal == bool(right.value) else not subject
    # A name counts by its last part: Device.CUDA asks for the vendor, and tensorrt.INPUT just uses it.
    words = [ast.unparse(side) for side in (left, right)]
    if any(VENDOR_WORDS.search(text if "'" in text else text.rpartition(".")[2]) for text in words):
        return not isinstance(operator, ast.NotEq | ast.IsNot | ast.NotIn)
    return None


def asks_availability(value: ast.expr) -> bool:
    if isinstance(value, ast.Call | ast.BoolOp | ast.UnaryOp):
        return bool(_AVAILABILITY.search(ast.unparse(value)))
    return isinstance(value, ast.Compare)


def is_fatal(body: Sequence[ast.stmt]) -> bool:
    """Whether a branch gives up, which makes the vendor a requirement however politely it says so."""
    return bool(body) and (isinstance(body[-1], ast.Raise) or _last_call(body) in _FATAL_CALLS)


def leaves(body: Sequence[ast.stmt]) -> bool:
    """Whether a branch carries on somewhere else than after its `if`."""
    return isinstance(body[-1], ast.Return | ast.Continue | ast.Break) or _last_call(body) in _SKIPPING_CALLS


def _last_call(body: Sequence[ast.stmt]) -> str:
    last = body[-1]
    if isinstance(last, ast.Expr) and isinstance(last.value, ast.Call):
        return ast.unparse(last.value.func).rpartition(".")[2]
    return ""


def survives_absence(handlers: Sequence[ast.ExceptHandler]) -> bool:
    return any(
        not is_fatal(handler.body) and (handler.type is None or catches_absence(handler.type))
        for handler in handlers
    )


def catches_absence(errors: ast.expr) -> bool:
    names = errors.elts if isinstance(errors, ast.Tuple) else [errors]
    return any(_ABSENCE_ERRORS.search(ast.unparse(name)) for name in names)


def skips_without_vendor(decorator: ast.expr) -> bool:
    text = ast.unparse(decorator)
    return bool(_REQUIRING_DECORATOR.search(text.partition("(")[0]) and VENDOR_WORDS.search(text))
