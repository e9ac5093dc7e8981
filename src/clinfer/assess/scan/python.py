"""Finds ties in Python by its syntax tree, so that comments, docstrings and messages don't count."""

import ast
import re
import warnings
from collections.abc import Iterable, Sequence

from clinfer.assess.scan import guards, kinds
from clinfer.assess.scan.kinds import Hit

_MESSAGE_CALLS = re.compile(r"print|debug|info|warn|warning|error|exception|\w+Error|Exception")
_LOOKUP_CALLS = ("startswith", "endswith", "hasattr", "find_spec", "replace", "split", "find", "get", "pop")
_IMPORTING_CALLS = ("import_module", "__import__")
_NUMBA_CALLS = ("vectorize", "guvectorize", "jit")
_PROSE_KEYWORDS = ("help", "description", "long_description", "epilog", "keywords", "reason")
_OTHER_DEVICES = ("cpu", "xpu", "mps", "CPUExecutionProvider", "gloo")
_MOST_MENDED_LINES = 20
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class PythonScanner:
    """Keeps imports and flags between calls, as a notebook does between cells."""

    def __init__(self, *, lists_requirements: bool = False) -> None:
        self._string_patterns = kinds.FLAGS + (kinds.REQUIREMENTS if lists_requirements else ())
        self._imports: dict[str, tuple[str, bool]] = {}  # local name: dotted name, whether guarded
        self._flags: dict[str, bool] = {}
        self._hits: list[Hit] = []

    def scan(self, source: str) -> tuple[list[Hit], list[SyntaxError]]:
        """The ties, and the fault of each line that was left out."""
        tree, faults = _parse(source)
        self._hits = []
        self._block(tree.body, guarded=False)
        return self._hits, faults

    def _block(self, statements: Sequence[ast.stmt], guarded: bool) -> None:
        for statement in statements:
            self._visit(statement, guarded)
            if isinstance(statement, ast.If) and guards.polarity(statement.test, self._flags) is False:
                guarded = guarded or guards.leaves(statement.body)

    def _each(self, nodes: Iterable[ast.AST], guarded: bool) -> None:
        for node in nodes:
            self._visit(node, guarded)

    def _visit(self, node: ast.AST, guarded: bool) -> None:
        match node:
            case ast.Import() | ast.ImportFrom():
                self._import(node, guarded)
            case ast.If():
                self._if(node, guarded)
            case ast.While(test, body, orelse):
                self._visit(test, guarded)
                self._block(body, guarded or guards.polarity(test, self._flags) is True)
                self._block(orelse, guarded)
            case ast.For(_, over, body, orelse) if "device_count" in ast.unparse(over):
                self._block(body, guarded=True)
                self._block(orelse, guarded)
            case ast.IfExp(test, body, orelse):
                present = guards.polarity(test, self._flags)
                self._visit(test, guarded)
                self._visit(body, guarded or present is True)
                self._visit(orelse, guarded or present is False)
            case ast.BoolOp(operator, values):
                for value in values:
                    self._visit(value, guarded)
                    guarded = guarded or guards.polarity(value, self._flags) is isinstance(operator, ast.And)
            case ast.Try() | ast.TryStar():
                self._try(node, guarded)
            case ast.With(items, body) | ast.AsyncWith(items, body):
                self._each(items, guarded)
                self._block(body, guarded or any(map(_suppresses_absence, items)))
            case ast.match_case(pattern, _, body):
                self._block(body, guarded or bool(kinds.VENDOR_WORDS.search(ast.unparse(pattern))))
            case ast.Expr(ast.Constant()):  # a docstring
                pass
            case ast.Assert(test):
                if guards.polarity(test, self._flags) and "is_available" in ast.unparse(test):
                    self._hits.append(Hit(node.lineno, "cuda-device", guarded))
                self._visit(test, guarded)
            case ast.Assign(targets, value):
                self._assign(targets, value, guarded)
            case ast.Compare(left, _, comparators):  # asking is not using
                self._each((part for part in [left, *comparators] if not _is_literal(part)), guarded)
            case ast.Subscript(value, index):
                self._each([value] if _is_literal(index) else [value, index], guarded)
            case ast.Dict(keys, values):
                self._each((key for key in keys if key and not _is_literal(key)), guarded)
                for key, value in zip(keys, values, strict=True):  # a table with an entry for each device
                    self._visit(value, guarded or getattr(key, "value", None) == "cuda")
            case ast.ClassDef(bases=bases) if any(ast.unparse(base).endswith("Enum") for base in bases):
                self._block([member for member in node.body if not isinstance(member, ast.Assign)], guarded)
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                self._each(items, guarded or any(map(_names_alternative, items)))
            case ast.Call():
                self._call(node, guarded)
            case ast.Attribute() | ast.Name(ctx=ast.Load()):
                self._name(node, guarded)
            case ast.Constant(str(text)):
                self._string(text, node.lineno, guarded)
            case _:
                self._children(node, guarded)

    def _children(self, node: ast.AST, guarded: bool) -> None:
        if isinstance(node, _DEFINITIONS):
            guarded = guarded or any(map(guards.skips_without_vendor, node.decorator_list))
        for name, value in ast.iter_fields(node):
            if name in ("annotation", "returns"):
                continue
            children = [
                child
                for child in (value if isinstance(value, list) else [value])
                if isinstance(child, ast.AST)
            ]
            if children and isinstance(children[0], ast.stmt):
                self._block(value, guarded)
            else:
                self._each(children, guarded)

    def _import(self, node: ast.Import | ast.ImportFrom, guarded: bool) -> None:
        if isinstance(node, ast.ImportFrom) and node.level:
            return
        for alias in node.names:
            if isinstance(node, ast.ImportFrom):
                dotted = bound = f"{node.module}.{alias.name}"
            else:
                dotted, bound = alias.name, alias.name if alias.asname else alias.name.partition(".")[0]
            local = alias.asname or alias.name.partition(".")[0]
            kind = _kind_of_name(dotted)
            self._imports[local] = (bound, guarded and bool(_kind_of_name(bound)))
            if kind and not dotted.startswith("torch."):  # PyTorch's modules import on any machine
                self._hits.append(Hit(alias.lineno, kind, guarded))

    def _if(self, node: ast.If, guarded: bool) -> None:
        present = guards.polarity(node.test, self._flags)
        without = node.orelse if present else node.body
        required = (
            present is not None and guards.is_fatal(without) and "is_available" in ast.unparse(node.test)
        )
        if required and "cuda" in ast.unparse(node.test):
            self._hits.append(Hit(node.lineno, "cuda-device", guarded))
        self._visit(node.test, guarded)
        self._block(node.body, guarded or (present is True and not required))
        self._block(node.orelse, guarded or (present is False and not required))

    def _try(self, node: ast.Try | ast.TryStar, guarded: bool) -> None:
        survives = guards.survives_absence(node.handlers)
        before = len(self._hits)
        self._block([*node.body, *node.orelse], guarded or survives)
        if survives and len(self._hits) > before:
            for statement in [*node.body, *node.orelse]:  # such as FAST = True, after the import
                if isinstance(statement, ast.Assign) and getattr(statement.value, "value", None) is True:
                    self._flags[ast.unparse(statement.targets[0])] = True
        for handler in node.handlers:
            self._block(handler.body, guarded)
        self._block(node.finalbody, guarded)

    def _assign(self, targets: Sequence[ast.expr], value: ast.expr, guarded: bool) -> None:
        if guards.asks_availability(value) and (present := guards.polarity(value, self._flags)) is not None:
            self._flags.update((ast.unparse(target), present) for target in targets)
        for target in targets:
            # PyTorch accepts its cuDNN settings on any machine, and ignores them there.
            self._visit(target, guarded or self._resolve(target)[0].startswith("torch.backends."))
        self._visit(value, guarded)

    def _call(self, node: ast.Call, guarded: bool) -> None:
        callee = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        if callee in ("cuda", "pin_memory") and isinstance(node.func, ast.Attribute):
            self._hits.append(Hit(node.func.end_lineno or node.lineno, "cuda-device", guarded))
        first = node.args[0].value if node.args and isinstance(node.args[0], ast.Constant) else None
        if callee in _IMPORTING_CALLS and isinstance(first, str) and (kind := _kind_of_name(first)):
            self._hits.append(Hit(node.lineno, kind, guarded))
        if first == "gpu" and self._resolve(node.func)[0] in ("jax.devices", "jax.local_devices"):
            self._hits.append(Hit(node.lineno, "cuda-device", guarded))
        self._visit(node.func, guarded)
        arguments = list(node.args)
        for keyword in node.keywords:
            if keyword.arg == "extras_require":
                self._visit(keyword.value, guarded=True)
            elif keyword.arg == "accelerator" and getattr(keyword.value, "value", None) == "gpu":
                self._hits.append(Hit(keyword.value.lineno, "cuda-device", guarded))
            elif keyword.arg not in _PROSE_KEYWORDS:
                arguments.append(keyword.value)
        if _MESSAGE_CALLS.fullmatch(callee):
            arguments = [argument for argument in arguments if not isinstance(argument, ast.Constant)]
        elif callee in _LOOKUP_CALLS and node.args and _is_literal(node.args[0]):
            arguments = arguments[1:]
        elif callee in _NUMBA_CALLS:
            on_gpu = [each for each in arguments if getattr(each, "value", None) == "cuda"]
            self._hits += [Hit(each.lineno, "numba-cuda", guarded) for each in on_gpu]
            arguments = [each for each in arguments if each not in on_gpu]
        self._each(arguments, guarded or callee == "autocast")  # which only warns where there is no GPU

    def _name(self, node: ast.Attribute | ast.Name, guarded: bool) -> None:
        dotted, import_is_guarded = self._resolve(node)
        if not dotted:
            if isinstance(node, ast.Attribute):
                self._visit(node.value, guarded)
        elif "." in dotted and (kind := _kind_of_name(dotted)):
            self._hits.append(Hit(node.lineno, kind, guarded or import_is_guarded))

    def _resolve(self, node: ast.expr) -> tuple[str, bool]:
        if isinstance(node, ast.Attribute):
            owner, guarded = self._resolve(node.value)
            return (f"{owner}.{node.attr}" if owner else "", guarded)
        if isinstance(node, ast.Name):
            return self._imports.get(node.id, ("torch" if node.id == "torch" else "", False))
        return "", False

    def _string(self, text: str, line: int, guarded: bool) -> None:
        found = [kind for pattern, kind in kinds.PYTHON_STRINGS if pattern.fullmatch(text)]
        found += kinds.kinds_in(text, self._string_patterns)
        if re.search(r"__global__\s+void", text):
            found.append("cuda-kernel")
        self._hits += [Hit(line, kind, guarded) for kind in found]


def _parse(source: str) -> tuple[ast.Module, list[SyntaxError]]:
    """Code for an older or a newer Python than ours is mostly readable once a few lines are set aside."""
    lines = source.split("\n")
    faults: list[SyntaxError] = []
    while True:
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse("\n".join(lines)), faults
        except SyntaxError as fault:
            at = (fault.lineno or 0) - 1
            is_new = all(earlier.lineno != fault.lineno for earlier in faults)
            faults.append(fault)
            if not (is_new and 0 <= at < len(lines)) or len(faults) > _MOST_MENDED_LINES:
                raise faults[0] from None
            opens_block = lines[at].partition("#")[0].rstrip().endswith(":")
            lines[at] = lines[at].removesuffix(lines[at].lstrip()) + ("if True:" if opens_block else "...")


def _kind_of_name(dotted: str) -> str:
    while dotted and dotted not in kinds.PYTHON_NAMES:
        dotted = dotted.rpartition(".")[0]
    return kinds.PYTHON_NAMES.get(dotted, "")


def _is_literal(node: ast.AST) -> bool:
    if isinstance(node, ast.List | ast.Tuple | ast.Set):
        return all(map(_is_literal, node.elts))
    return isinstance(node, ast.Constant)


def _names_alternative(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and node.value in _OTHER_DEVICES


def _suppresses_absence(item: ast.withitem) -> bool:
    call = item.context_expr
    return (
        isinstance(call, ast.Call)
        and ast.unparse(call.func).endswith("suppress")
        and any(map(guards.catches_absence, call.args))
    )
