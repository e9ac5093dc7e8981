"""The table of operators, and how a node's inputs and attributes reach an operator's function."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeGuard, TypeVar

import numpy as np
import onnx

from clinfer.compiler.graph import linked
from clinfer.compiler.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from clinfer.compiler.ir.notes import ShapeError
from clinfer.compiler.ir.tensor import Tensor, compute, constant
from clinfer.compiler.ops.scope import HOST, Lowered, Scope

MICROSOFT = "com.microsoft"
_FLOATS = (onnx.AttributeProto.FLOAT, onnx.AttributeProto.FLOATS)
Function = TypeVar("Function", bound=Callable[..., Any])


class Unsupported(Exception):
    """Why a valid node can't run on the device, as a clause."""


@dataclass(frozen=True)
class Node:
    """What an operator gets if it has the keyword `node`."""

    name: str
    opset: int
    wanted: tuple[bool, ...]  # for each output, whether anything reads it
    scope: Scope
    source: linked.Node

    def wants(self, output: int) -> bool:
        return output < len(self.wanted) and self.wanted[output]


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    since: int
    ignores: tuple[str, ...] = ()
    widen: bool = False
    any_value: bool = False
    repeatable: bool = True
    note: str = ""

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def __call__(self, inputs: Sequence[Lowered | None], node: Node) -> list[Lowered | None]:
        if not self.any_value and any(is_host_value(item) or isinstance(item, list) for item in inputs):
            raise Unsupported("it reads a value that stays on the host")
        halves = [item.dtype for item in inputs[:1] if self.widen and _is_half(item)]
        if self.widen:
            inputs = [item.cast(FLOAT32) if _is_half(item) else item for item in inputs]
        arguments = self._bind(list(inputs), node)
        result = self.function(*arguments.args, **arguments.kwargs)
        results = list(result) if isinstance(result, tuple) else [result]
        if halves and results[0].dtype == FLOAT32:
            results[0] = narrowed(results[0], halves[0])
        return results

    def _bind(self, inputs: list[Lowered | None], node: Node) -> inspect.BoundArguments:
        parameters = self.signature.parameters
        while inputs and inputs[-1] is None:
            inputs.pop()
        keywords: dict[str, Any] = {"node": node} if "node" in parameters else {}
        takes_any = any(item.kind is item.VAR_KEYWORD for item in parameters.values())
        for name, attribute in node.source.attributes.items():
            keyword = re.sub("(?<=[a-z])[A-Z]", r"_\g<0>", name).lower()
            if name in self.ignores:
                continue
            if name == "node" or not (takes_any or keyword in parameters):
                raise Unsupported(f"clinfer does not know its attribute '{name}'")
            value = attribute.value
            if keyword in parameters and parameters[keyword].kind is not inspect.Parameter.KEYWORD_ONLY:
                value = constant(value, FLOAT32 if attribute.proto.type in _FLOATS else np.int64)
            keywords[keyword] = value
        try:
            arguments = self.signature.bind(*inputs, **keywords)
        except TypeError as error:
            raise ShapeError(f"its inputs and attributes don't fit the operator ({error})") from None
        for name, value in arguments.arguments.items():
            parameter = parameters[name]
            if value is None and parameter.default is parameter.empty and "None" not in str(parameter):
                raise ShapeError(f"its input '{name}' is missing")
        return arguments


OPERATORS: dict[tuple[str, str], list[Operator]] = {}


def operator(
    *names: str,
    since: int = 1,
    domain: str = "",
    ignores: tuple[str, ...] = (),
    widen: bool = False,
    any_value: bool = False,
    repeatable: bool = True,
    note: str = "",
) -> Callable[[Function], Function]:
    """Make a function the meaning of these operators, from opset `since` until another takes over.

    Positional parameters are the inputs, and keyword-only ones the attributes, in snake case. An attribute
    that a later opset turned into an input arrives as that input. A tuple is several outputs.

    ignores     attributes that can't change the result; any other unknown one makes the node unsupported
    widen       compute in float32 what comes in half precision, and narrow the first output again
    any_value   inputs may be sequences and host values
    repeatable  the same inputs give the same results, so twin nodes are computed once
    note        a limit, for the operator table in the docs
    """

    def register(function: Function) -> Function:
        for name in names:
            meanings = OPERATORS.setdefault((domain, name), [])
            meanings[:] = [meaning for meaning in meanings if meaning.since != since]
            meanings.append(Operator(function, since, ignores, widen, any_value, repeatable, note))
        return function

    return register


def find_operator(domain: str, name: str, opset: int) -> Operator | None:
    meanings = (meaning for meaning in OPERATORS.get((domain, name), ()) if meaning.since <= opset)
    return max(meanings, key=lambda meaning: meaning.since, default=None)


def is_host_value(item: object) -> bool:
    return isinstance(item, Tensor) and item.dtype == HOST


def _is_half(item: object) -> TypeGuard[Tensor]:
    return isinstance(item, Tensor) and item.dtype in (FLOAT16, BFLOAT16)


def narrowed(x: Tensor, dtype: np.dtype) -> Tensor:
    """A widened result in its own type again. Unlike a cast, it is rounded only if it reaches memory."""
    return x if x.dtype == dtype else compute(x.shape, x.at, dtype)
