"""Finds attention spelled out as a product, a softmax and a product, whatever views and masks lie between."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.arithmetic import REDUCTIONS
from clinfer.compiler.ir.rewriting import Rewriter, substitute, walk
from clinfer.compiler.ir.sizes import Atom
from clinfer.compiler.ir.tensor import Attention, Contract, Map, Tensor, in_order
from clinfer.compiler.ir.values import Value, loads_in
from clinfer.compiler.schedule.groups import DOT, RESULT
from clinfer.compiler.schedule.target import Target
from clinfer.compiler.schedule.views import is_view, through_views

_MILD = 256  # a stronger scale may be what keeps its operand, or the product, in range
_FARTHEST = 32  # tensors between the two products


class _Found(NamedTuple):
    attention: Attention
    nodes: tuple[str, ...]
    gate: Value  # of RESULT: what the model does to whole rows of weights, and so to the result's rows


def find_attention(outputs: Sequence[Tensor], target: Target) -> None:
    tensors = in_order(outputs)
    # How many steps each tensor lies after the nearest product of two activations.
    distance: dict[Tensor, int] = {}
    for tensor in tensors:
        product = tensor.definition
        if isinstance(product, Contract) and not product.is_exact:
            found = _match(product, distance) if product.left.source in distance else None
            if found and target.fuses_attention(int(found.attention.depth.extent), int(tensor.shape[-1])):
                _replace(tensor, found)
            elif not any(source.is_constant for source in tensor.sources):
                distance[tensor] = 0
        elif isinstance(product, Map):
            nearest = min((distance.get(source, _FARTHEST) for source in tensor.sources), default=_FARTHEST)
            if nearest < _FARTHEST:
                distance[tensor] = nearest + 1


def _replace(tensor: Tensor, found: _Found) -> None:
    attention, nodes = found.attention, (*found.nodes, *tensor.nodes)
    if found.gate is RESULT:
        tensor.define(attention)
        tensor.nodes = nodes
        return
    ungated = Tensor(tensor.shape, tensor.dtype, attention)
    ungated.nodes = nodes
    element = ungated.load([*map(sizes.position, attention.axes)])
    tensor.define(Map(attention.axes, _filled(found.gate, RESULT, element)))


def _filled(value: Value, hole: Value, filling: Value) -> Value:
    return Rewriter(replace=lambda part: filling if part is hole else part)(value)


def _split_gate(weights: Value, keys: Atom, distance: dict[Tensor, int]) -> tuple[Value, Value]:
    """The weights apart from what zeroes or scales whole rows of them, such as a mask on the queries."""

    def is_by_row(value: Value) -> bool:
        return keys not in value.axes and not any(load.source in distance for load in loads_in(value))

    weights = _without_rounding(weights)
    if weights.op in ("where", "mul"):
        varying = [arg for arg in weights.args if not is_by_row(arg)]
        zeroes = weights.op == "where" and any(arg.is_number(0) for arg in weights.args[1:])
        if len(varying) == 1 and (weights.op == "mul" or (zeroes and is_by_row(weights.args[0]))):
            inner, gate = _split_gate(varying[0], keys, distance)
            return inner, _filled(weights, varying[0], gate)
    return weights, RESULT


def _split_guard(weights: Value) -> tuple[Value, Literal["none", "empty", "nan"], Value | None]:
    """The weights apart from a guard against NaN, the rows that it zeroes, and what it compares with -inf."""
    if weights.op == "where":
        test, if_true, if_false = weights.args
        if test is if_true.equals(if_true) and if_false.is_number(0):
            return _without_rounding(if_true), "nan", None
        if test.op == "eq" and test.args[1].is_number(-math.inf) and if_true.is_number(0):
            return _without_rounding(if_false), "empty", test.args[0]
    return weights, "none", None


def _reduces(tensor: Tensor) -> bool:
    definition = tensor.definition
    return isinstance(definition, Map) and any(part.op in REDUCTIONS for part in walk(definition.body))


class _Expander:
    """Spells a value out down to the first product, the reductions, and tensors that don't depend on them."""

    def __init__(self, distance: dict[Tensor, int]) -> None:
        self._distance = distance
        self.passed: Counter[Tensor] = Counter()
        self.expand = Rewriter(replace=self._replace)

    def _replace(self, value: Value) -> Value:
        if value.op != "load" or value.source not in self._distance or value.mask:
            return value
        self.passed[value.source] += 1
        if isinstance(value.source.definition, Contract) or _reduces(value.source):
            return value
        return self.expand(value.source.inlined(value.index))

    def term_of(self, load: Value, reduction: str, over: Atom) -> Value | None:
        """What is reduced, if this loads such a reduction over the keys."""
        if load.op != "load" or not _reduces(load.source) or over in load.axes:
            return None
        whole = load.source.inlined(load.index)
        if whole.op != reduction or [axis.extent for axis in whole.args[1]] != [over.extent]:
            return None
        return self.expand(substitute(whole.args[0], {whole.args[1][0]: over.expr}))


def _match(second: Contract, distance: dict[Tensor, int]) -> _Found | None:
    if len(second.inner) != 1 or len(second.axes) < 2 or not second.bias.is_number(0):
        return None
    keys, (row, feature) = second.inner[0], second.axes[-2:]
    expander = _Expander(distance)
    weights, gate = _split_gate(expander.expand(second.left), keys, distance)
    weights, zeroes, tested = _split_guard(weights)
    normalised = weights.op == "div" and expander.term_of(weights.args[1], "sum", keys) is weights.args[0]
    if not normalised:
        return None
    if weights.args[0].op != "exp" or weights.args[0].args[0].op != "sub":
        return None
    score: Value
    score, greatest = weights.args[0].args[0].args
    dots = [load for load in loads_in(score) if load.source in distance]
    shifted = expander.term_of(greatest, "greatest", keys) is score
    if not shifted or len(dots) != 1 or dots[0].mask:
        return None
    if tested is not None and expander.term_of(tested, "greatest", keys) is not score:
        return None
    first = dots[0].source.definition
    if not isinstance(first, Contract) or len(first.inner) != 1 or not first.bias.is_number(0):
        return None
    depth = first.inner[0]
    operands = substitute((first.left, first.right), dict(zip(first.axes, dots[0].index, strict=True)))
    (query, query_scale), (key, key_scale) = map(
        _unscaled, sorted(operands, key=lambda load: keys in load.axes)
    )
    apart = keys not in query.axes and row not in key.axes | second.right.axes and feature not in score.axes
    if not apart or not sizes.is_static([depth.extent, feature.extent]) or feature.extent == 1:
        return None
    score = _filled(score, dots[0], DOT * (query_scale * key_scale))
    nodes = (
        node for tensor in sorted(expander.passed, key=lambda item: item.serial) for node in tensor.nodes
    )
    attention = Attention(second.axes, keys, depth, query, key, second.right, score, zeroes)
    return _Found(attention, tuple(nodes), gate)


def _without_rounding(value: Value) -> Value:
    return value.args[0] if value.op == "round_to" else value


def _unscaled(load: Value) -> tuple[Value, float]:
    """Exporters scale the query and the key apart. On the score that costs no pass over memory."""
    *_, deepest = through_views(load)
    if isinstance(deepest.source.definition, Map) and not is_view(deepest.source) and not deepest.mask:
        body = deepest.source.inlined(deepest.index)
        if body.op in ("mul", "div"):
            inner, factor = body.args[::-1] if body.op == "mul" and body.args[0].op == "const" else body.args
            if inner.op == "load" and factor.op == "const" and 1 / _MILD <= abs(factor.number) <= _MILD:
                return inner, factor.number if body.op == "mul" else 1 / factor.number
    return load, 1.0
