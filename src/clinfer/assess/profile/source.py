"""Reads the profiled program's source to learn what a sampled instruction was doing."""

import ast
import functools
import tokenize
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from clinfer.assess.profile.places import NUMERIC_PACKAGES
from clinfer.assess.profile.spans import Cause, Frame

Arrays = Mapping[str, Sequence[int]]  # name: rank, bytes on the host, whether on a GPU

_LOOPS = (ast.For, ast.AsyncFor, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.Module)
_SCALAR_CALLS = frozenset(
    {"range", "len", "abs", "min", "max", "int", "float", "round", "pow", "divmod", "sum"}
)
_LOOP_HELPERS = frozenset({"enumerate", "zip", "reversed"})
_TINY_CALL_WEIGHT = 10  # an array operation costs about as much as ten of Python's own


@dataclass(frozen=True)
class Site:
    """The expression being evaluated."""

    callee: str = ""  # the last part of a called name
    package: str = ""  # where that name was imported from
    is_operator: bool = False
    is_statement: bool = False  # entering or leaving a `with`, or fetching the next item of a `for`
    operand_bytes: int = 0
    on_gpu: bool = False  # an operand is


class Sources:
    """Parses each file once. A file that can't be read simply says nothing."""

    def __init__(self) -> None:
        self._file = functools.cache(_parse)

    def site(self, frame: Frame, position: Sequence[int | None] | None, arrays: Arrays) -> Site:
        file = self._file(frame.file)
        node = file.node_at(position) if position else None
        if node is None:
            return Site()
        on_gpu = any(arrays.get(_dotted(part), (0, 0, False))[2] for part in ast.walk(node))
        if isinstance(node, ast.Call):
            operands = [*node.args, *(keyword.value for keyword in node.keywords)]
            operands += [node.func.value] if isinstance(node.func, ast.Attribute) else []
            return Site(
                _callee(node),
                file.package(node.func),
                operand_bytes=_bytes_of(operands, arrays),
                on_gpu=on_gpu,
            )
        if isinstance(node, ast.With):
            opened = [item.context_expr for item in node.items if isinstance(item.context_expr, ast.Call)]
            return Site("close" if any(_callee(call) == "open" for call in opened) else "", is_statement=True)
        if isinstance(node, ast.For):
            return Site(is_statement=True)
        return Site(
            is_operator=True, operand_bytes=_bytes_of(list(ast.iter_child_nodes(node)), arrays), on_gpu=on_gpu
        )

    def sites_on_line(self, frame: Frame) -> list[Site]:
        """For samplers that know only the line: its calls, with `@` as one of them."""
        file = self._file(frame.file)
        nodes = file.nodes_on(frame.line)
        calls = [Site(_callee(node), file.package(node.func)) for node in nodes if isinstance(node, ast.Call)]
        return calls + [Site("@") for node in nodes if isinstance(getattr(node, "op", None), ast.MatMult)]

    def cause(self, frame: Frame, arrays: Arrays) -> Cause:
        """Judges the innermost loop or function around a line of the user's by the operations it holds."""
        file = self._file(frame.file)
        array_operations = arithmetic = other = 0
        for node in _own_nodes(file.block_around(frame)):
            if file.is_array_operation(node, arrays):
                array_operations += 1
            elif isinstance(node, ast.BinOp | ast.AugAssign | ast.Compare):
                arithmetic += 1
            elif isinstance(node, ast.Call):
                scalar = _callee(node) in _SCALAR_CALLS | _LOOP_HELPERS or file.package(node.func) == "math"
                other += not scalar
            elif isinstance(node, ast.JoinedStr | ast.Dict | ast.Set) or _is_text(node):
                other += 1
        if array_operations and array_operations * _TINY_CALL_WEIGHT >= arithmetic + other:
            return Cause.TINY_CALLS
        return Cause.ARITHMETIC if arithmetic and not other else Cause.OBJECTS

    def has_matrix_product(self, frame: Frame) -> bool:
        """Whether the function that starts on this line uses `@`."""
        block = self._file(frame.file).block_around(frame)
        return any(isinstance(node, ast.MatMult) for node in _own_nodes(block, into_loops=True))

    def is_straight_array_code(self, frame: Frame) -> bool:
        """Whether the function that starts on this line has no loop, in a file that uses arrays."""
        file = self._file(frame.file)
        nodes = ast.walk(file.block_around(frame))
        return file.uses_arrays and not any(isinstance(node, _LOOPS) for node in nodes)


class _File:
    def __init__(self, tree: ast.Module) -> None:
        self._tree = tree
        self._imports: dict[str, str] = {}
        self._by_end: dict[tuple[int | None, int | None], list[ast.stmt | ast.expr]] = {}
        self._blocks: list[Any] = []
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    self._imports[(alias.asname or alias.name).split(".")[0]] = alias.name.split(".")[0]
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                for alias in node.names:
                    self._imports[alias.asname or alias.name] = node.module.split(".")[0]
            elif isinstance(node, ast.Call | ast.BinOp | ast.AugAssign | ast.Compare | ast.With | ast.For):
                self._by_end.setdefault((node.end_lineno, node.end_col_offset), []).append(node)
            if node is not tree and isinstance(node, _LOOPS + _SCOPES):
                self._blocks.append(node)

    @property
    def uses_arrays(self) -> bool:
        return not NUMERIC_PACKAGES.isdisjoint(self._imports.values())

    def node_at(self, position: Sequence[int | None]) -> ast.AST | None:
        line, end_line, column, end_column = position
        candidates = self._by_end.get((end_line, end_column), [])
        exact = [node for node in candidates if (node.lineno, node.col_offset) == (line, column)]
        # A method call that spans lines is placed at the method's name, not at the start of the expression.
        chained = [
            node
            for node in candidates
            if isinstance(node, ast.Call) and node.lineno != line == node.func.end_lineno
        ]
        return next(iter(exact + chained), None)

    def nodes_on(self, line: int) -> list[ast.AST]:
        return [node for nodes in self._by_end.values() for node in nodes if node.lineno == line]

    def block_around(self, frame: Frame) -> ast.AST:
        around = [node for node in self._blocks if node.lineno <= frame.line <= (node.end_lineno or 0)]
        return around[-1] if around else self._tree  # the walk is breadth first, so the last is innermost

    def package(self, name: ast.expr) -> str:
        while isinstance(name, ast.Attribute):
            name = name.value
        return self._imports.get(name.id, "") if isinstance(name, ast.Name) else ""

    def is_array_operation(self, node: ast.AST, arrays: Arrays) -> bool:
        if isinstance(node, ast.Call):
            on_array = isinstance(node.func, ast.Attribute) and self._is_array(node.func.value, arrays)
            return on_array or self.package(node.func) in NUMERIC_PACKAGES
        if isinstance(node, ast.BinOp | ast.AugAssign | ast.Compare):
            children = ast.iter_child_nodes(node)
            return any(isinstance(child, ast.MatMult) or self._is_array(child, arrays) for child in children)
        return False

    def _is_array(self, node: ast.AST, arrays: Arrays) -> bool:
        """An array or a part of one. A single element is a number, which Cython reads at no cost."""
        if isinstance(node, ast.Subscript):
            rank = arrays.get(_dotted(node.value), (0,))[0]
            indices = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
            return rank > sum(not isinstance(index, ast.Slice) for index in indices)
        if isinstance(node, ast.BinOp):
            return self.is_array_operation(node, arrays)
        return _dotted(node) in arrays


def _parse(path: str) -> _File:
    try:
        with tokenize.open(path) as text, warnings.catch_warnings(action="ignore"):
            return _File(ast.parse(text.read()))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return _File(ast.parse(""))


def _own_nodes(block: ast.AST, *, into_loops: bool = False) -> Iterator[ast.AST]:
    """A block's nodes, without those of the loops and functions inside it, which get samples of their own."""
    for child in ast.iter_child_nodes(block):
        is_docstring = isinstance(child, ast.Expr) and _is_text(child.value)
        if is_docstring or isinstance(child, _SCOPES) or (isinstance(child, _LOOPS) and not into_loops):
            continue
        yield child
        yield from _own_nodes(child, into_loops=into_loops)


def _is_text(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str | bytes)


def _callee(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _dotted(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        return _dotted(node.value) if node.attr == "T" else f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else "?"


def _bytes_of(operands: Sequence[ast.AST], arrays: Arrays) -> int:
    return sum(
        _bytes_of([operand.left, operand.right], arrays)
        if isinstance(operand, ast.BinOp)
        else arrays.get(_dotted(operand), (0, 0))[1]
        for operand in operands
    )
