"""Groups that differ only in their buffers, and in where they start in those, share one kernel."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, TypeVar

from clinfer.compiler.ir import sizes, values
from clinfer.compiler.ir.rewriting import Node, replace_loads
from clinfer.compiler.ir.sizes import Atom, Expr, Size
from clinfer.compiler.ir.tensor import Attention
from clinfer.compiler.ir.values import Value
from clinfer.compiler.kernels.writer import Kernel
from clinfer.compiler.schedule.groups import WIDEST_VECTOR, Buffer, Group, Product, Routine, Store
from clinfer.runtime.precautions import Report

AnyKernel = TypeVar("AnyKernel", bound=Kernel)


class _Outline:
    """All of a group that its kernels depend on. Buffers, nodes' names and first places are listed apart."""

    def __init__(self, group: Group) -> None:
        self.buffers: dict[Buffer, list[int]] = {}  # each with the fixed part of every address in it
        self.names: dict[str, int] = {}
        self._walked: set[Buffer] = set()
        self._numbers: dict[Any, int] = {}
        self._parts: list[Any] = []
        whole = self._visit(group)
        # Whole vectors stay aligned.
        steps = {buffer: WIDEST_VECTOR if buffer in self._walked else 1 for buffer in self.buffers}
        least = {item: min(max(min(own, default=0), 0), sizes.LARGEST) for item, own in self.buffers.items()}
        self.starts = [least[item] // step * step for item, step in steps.items()]
        rests = (
            tuple(place - start for place in own)
            for start, own in zip(self.starts, self.buffers.values(), strict=True)
        )
        self.key = whole, tuple(self._parts), tuple(rests)

    def _visit(self, node: Any) -> Any:
        if isinstance(node, tuple):
            return tuple(map(self._visit, node))
        if isinstance(node, Value | Expr | Atom | Buffer):
            if node not in self._numbers:
                self._parts.append(self._part(node))
                self._numbers[node] = len(self._parts)
            return self._numbers[node], None
        if isinstance(node, Store):
            words = node.buffer.range_at and self._access(*node.buffer.range_at)
            return self._access(node.buffer, node.address), words, self._visit((node.value, node.mask))
        if isinstance(node, Group):
            return self._visit((node.axes, node.columns, node.core, node.stores, node.windowed))
        if is_dataclass(node):
            return type(node), *(self._visit(getattr(node, field.name)) for field in fields(node))
        return node

    def _part(self, node: Value | Expr | Atom | Buffer) -> Any:
        if isinstance(node, Buffer):
            self.buffers[node] = []
            return node.role, node.dtype, node.size, tuple(map(self._name, node.blamed))
        if isinstance(node, Expr):
            return self._visit(tuple(node.terms.items()))
        if isinstance(node, Atom):
            return (node.kind, self._visit(node.args)) if node.varies else node
        if node.op == "load":
            return node.dtype, self._access(node.source, node.index[0]), self._visit(node.mask)
        if node.op == "checked":
            return self._visit(node.args[:2]), self._name(node.args[2]), self._visit(node.mask)
        return node.op, node.dtype, self._visit(node.args)

    def _access(self, buffer: Buffer, address: Size) -> Any:
        number, terms = self._visit(buffer), sizes.terms_of(address)
        self.buffers[buffer].append(terms.get((), 0))
        if isinstance(address, Expr):
            self._walked.add(buffer)
        return number, self._visit(tuple(term for term in terms.items() if term[0]))

    def _name(self, name: str) -> int:
        return self.names.setdefault(name, len(self.names))


@dataclass(frozen=True)
class Lookalike:
    """A group, and the `model` whose kernels it takes."""

    group: Group
    model: Group
    buffers: Mapping[Buffer, Buffer]
    names: Mapping[str, str]
    starts: Mapping[Buffer, int]  # by the model's buffers, for those that its kernels are told where to start

    def own(self, kernel: AnyKernel) -> AnyKernel:
        """The model's kernel, for this group."""
        buffers = {
            item: self.buffers.get(item) or (replace(item) if item.role in ("scratch", "counters") else item)
            for item in kernel.buffers
        }
        return replace(
            kernel,
            buffers=tuple(buffers.values()),
            reports=tuple(map(self._report, kernel.reports)),
            images=frozenset(map(buffers.__getitem__, kernel.images)),
            written=frozenset(map(buffers.__getitem__, kernel.written)),
            starts=tuple(
                (number, self.starts[item]) for number, item in enumerate(buffers) if item in self.starts
            ),
        )

    def _report(self, report: Report) -> Report:
        remedy = report.remedy
        if remedy and remedy.wide:
            remedy = replace(remedy, wide=tuple(sorted(self.names[name] for name in remedy.wide)))
        return replace(report, node=self.names.get(report.node, report.node), remedy=remedy)


def find_lookalikes(groups: Sequence[Group]) -> list[Lookalike]:
    found = {number: Lookalike(group, group, {}, {}, {}) for number, group in enumerate(groups)}
    alike: dict[Any, list[tuple[int, _Outline]]] = defaultdict(list)
    for number, group in enumerate(groups):
        if not isinstance(group.core, Routine):
            outline = _Outline(group)
            alike[outline.key].append((number, outline))
    for (number, first), *others in alike.values():
        moving = [
            place
            for place, start in enumerate(first.starts)
            if any(other.starts[place] != start for _, other in others)
        ]
        buffers = [*first.buffers]
        model, renamed = _from_zero(groups[number], {buffers[place]: first.starts[place] for place in moving})
        buffers = [renamed.get(item, item) for item in buffers]
        for own, outline in ((number, first), *others):
            found[own] = Lookalike(
                groups[own],
                model,
                dict(zip(buffers, outline.buffers, strict=True)),
                dict(zip(first.names, outline.names, strict=True)),
                {buffers[place]: outline.starts[place] for place in moving},
            )
    return [*found.values()]


def _from_zero(group: Group, starts: Mapping[Buffer, int]) -> tuple[Group, dict[Buffer, Buffer]]:
    """With its addresses counted from those starts, and the buffers whose ranges have moved for that."""
    if not starts:
        return group, {}
    renamed = {
        store.buffer: replace(store.buffer, range_at=(at[0], at[1] - starts[at[0]]))
        for store in group.stores
        if (at := store.buffer.range_at) and at[0] in starts
    }

    def moved(node: Node) -> Node:
        return replace_loads(
            node,
            lambda load: values.load(
                load.source, [load.index[0] - starts.get(load.source, 0)], load.mask, load.dtype
            ),
        )

    core = group.core
    if isinstance(core, Product):
        factors = core.factors and replace(
            core.factors, scale=moved(core.factors.scale), zero=moved(core.factors.zero)
        )
        prologue = core.prologue and _from_zero(core.prologue, starts)[0]
        window = core.window and replace(core.window, pixel=moved(core.window.pixel))
        core = replace(core, left=moved(core.left), factors=factors, prologue=prologue, window=window)
    elif isinstance(core, Attention):
        query, key, value, score = moved(core.expressions)
        core = replace(core, query=query, key=key, value=value, score=score)
    stores = tuple(
        Store(
            renamed.get(item.buffer, item.buffer),
            moved(item.address) - starts.get(item.buffer, 0),
            moved(item.value),
            item.mask,
        )
        for item in group.stores
    )
    return replace(group, core=core, stores=stores), renamed
