"""Lowering the nodes of one graph, and setting aside those that the device can't run."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from clinfer.compiler.graph import expand_function, linked
from clinfer.compiler.graph.limits import MAX_ELEMENTS, MAX_RANK
from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.dtypes import BOOL
from clinfer.compiler.ir.evaluate import evaluate
from clinfer.compiler.ir.host import NeedsInputs
from clinfer.compiler.ir.notes import Blamed, ShapeError, as_literal, current_notes, spelled
from clinfer.compiler.ir.sizes import NeedsSizes
from clinfer.compiler.ir.tensor import SMALL, Map, Tensor, constant
from clinfer.compiler.ops import schemas
from clinfer.compiler.ops.fallback import Piece, describe_refusals, reads_of
from clinfer.compiler.ops.registry import Node, Unsupported
from clinfer.compiler.ops.scope import Lowered, Scope
from clinfer.compiler.ops.user_operators import meaning_of
from clinfer.errors import ClinferError, UnsupportedError

# What an operator's arithmetic raises when a node breaks its schema in a way that nothing checks by name.
_MALFORMED = (TypeError, ValueError, LookupError, ArithmeticError, AttributeError)

_LARGEST_MASK = 1 << 20


class NodesRefused(UnsupportedError):
    def __init__(self, reasons: Mapping[linked.Node, str]) -> None:
        self.summary = describe_refusals(reasons)
        super().__init__(
            f"The model can't run wholly on the device: {self.summary}. "
            'Open it with fallback="warn" to run those nodes on the host.'
        )


class GraphScope(Scope):
    def lower(self, graph: linked.Graph, wanted: Sequence[linked.Value] | None = None) -> list[Lowered]:
        """Each round lowers all that it can before it hands the rest to the host, so pieces are few."""
        wanted = list(graph.outputs) if wanted is None else wanted
        kept = set(wanted)
        pending = list(graph.nodes)
        refused: dict[linked.Node, str] = {}
        while True:
            piece = Piece(self)
            pending = [node for node in pending if not self._place(node, piece, kept)]
            if not pending:
                piece.add_constants([value for value in wanted if not self.has(value)])
            refused.update(piece.reasons)
            if refused and not self.fallback:
                later = {node: reason for node in pending if (reason := self._why_unknown(node))}
                raise NodesRefused(refused | later)
            if not piece.reasons:
                return [self.get(value) for value in wanted]
            with self._blaming(next(iter(piece.reasons))):
                piece.close(kept)

    def _place(self, node: linked.Node, piece: Piece, kept: set[linked.Value]) -> bool:
        """Lower the node or add it to the piece. False if it must wait for the piece's results."""
        awaited = [value for value in reads_of(node) if not self.has(value)]
        if any(value.constant is None and value not in piece.types for value in awaited):
            return False
        reason = self._why_unknown(node) if awaited else self._attempt(node, kept)
        if awaited and not reason:
            if not any(value.constant is not None or piece.stays_on_host(value) for value in awaited):
                return False
            reason = "it reads a value that stays on the host"
        if reason:
            piece.add(node, reason)
        return True

    def _why_unknown(self, node: linked.Node) -> str:
        opset = self.opsets.get(node.domain, 1)
        if meaning_of(node.domain, node.op_type, opset) or schemas.has_body(node, opset):
            return ""
        return "clinfer has no kernel for this operator"

    def _attempt(self, node: linked.Node, kept: set[linked.Value]) -> str:
        """Lower the node, or say why not."""
        notes = current_notes()
        records: list[dict] = [notes.guards, notes.origins, notes.read_sizes, self.shared]
        lengths = [len(record) for record in records]
        try:
            with self._blaming(node):
                self._lower_node(node, kept)
            return ""
        except Unsupported as refusal:
            reason = str(refusal)
        except NeedsInputs as need:
            if need.names and need.names <= self.fixable.names:
                raise
            reason = "its axes or settings are computed from data"
        except NeedsSizes as need:
            if need.symbols & self.fixable.symbols:
                raise NeedsSizes(need.symbols & self.fixable.symbols) from None
            reason = "it needs a size that depends on data to be known beforehand"
        for record, length in zip(records, lengths, strict=True):
            while len(record) > length:
                record.popitem()
        return reason

    def _lower_node(self, node: linked.Node, kept: set[linked.Value]) -> None:
        opset = self.opsets.get(node.domain, 1)
        inputs = [None if value is None else self.get(value) for value in node.inputs]
        if any(isinstance(item, Tensor) and item.dtype.kind == "c" for item in inputs):
            raise Unsupported("the device has no complex type")
        if not self.caller:
            schemas.check_node(node, opset, inputs)
        wanted = tuple(bool(value.uses) or value in kept for value in node.outputs)
        meaning = meaning_of(node.domain, node.op_type, opset)
        try:
            if meaning is None:
                raise Unsupported("clinfer has no kernel for this operator")
            key = _identity(node, inputs, wanted) if meaning.repeatable else node
            if key not in self.shared:
                self.shared[key] = meaning(inputs, Node(node.name, opset, wanted, self, node))
            results = list(self.shared[key])
        except Unsupported:
            types = [None if item is None else self.type_of(item) for item in inputs]
            body = expand_function(node, self.opsets, types)
            if body is None:
                raise
            results = self._lower_body(node, body, inputs)
        results += [None] * (len(wanted) - len(results))
        for number, (value, result) in enumerate(zip(node.outputs, results, strict=False)):
            if result is not None:
                _check_size(result)
                self.values[value] = _settled(result)
            elif wanted[number]:
                raise Unsupported(f"clinfer does not compute its output {number}")

    def _lower_body(
        self, node: linked.Node, body: linked.Model, inputs: Sequence[Lowered | None]
    ) -> list[Lowered | None]:
        given = {
            value: item for value, item in zip(body.graph.inputs, inputs, strict=False) if item is not None
        }
        caller = self.caller or node.name
        inner = replace(self, opsets=body.opsets, fallback=False, caller=caller)
        self.values.update(given)
        try:
            results = iter(inner.lower(body.graph))
        except NodesRefused as refusal:
            raise Unsupported(f"in its definition, {refusal.summary}") from None
        return [next(results) if value.name else None for value in node.outputs]

    @contextmanager
    def _blaming(self, node: linked.Node) -> Iterator[None]:
        """Tensors, guards and errors made inside are put down to this node, or to the one that it defines."""
        if self.caller:
            yield
            return
        notes = current_notes()
        given = [(value.name, self.get(value)) for value in node.inputs if value and self.has(value)]
        shapes = tuple((name, item.shape) for name, item in given if isinstance(item, Tensor))
        outer, notes.node = notes.node, Blamed(node.name, node.op_type, shapes)
        try:
            yield
        except ShapeError as error:
            complaint = spelled(*notes.node.complaint(as_literal(str(error)), ()))
            raise ClinferError(f"{complaint} Check the inputs' shapes and the model.") from error
        except _MALFORMED as error:
            raise ClinferError(
                f"Node {node.name!r} ({node.op_type}) has inputs or attributes that don't fit its operator "
                f"({type(error).__name__}: {error}). Check the model with onnx.checker."
            ) from error
        finally:
            notes.node = outer


def _identity(node: linked.Node, inputs: Sequence[Lowered | None], wanted: tuple[bool, ...]) -> Hashable:
    """Nodes that agree in this give the same results. Sizes that they read from the device are then equal."""
    attributes = tuple(
        node if attribute.graphs else (name, attribute.proto.SerializeToString())
        for name, attribute in node.attributes.items()
    )
    operands = tuple(tuple(item) if isinstance(item, list) else item for item in inputs)
    return node.domain, node.op_type, attributes, operands, wanted


def _settled(result: Lowered) -> Lowered:
    """A fixed mask that repeats along an axis is made to show that, so what follows needn't have the axis."""
    if not (isinstance(result, Tensor) and result.dtype == BOOL and result.is_constant):
        return result
    if not (isinstance(result.definition, Map) and SMALL < result.size <= _LARGEST_MASK):
        return result
    values = constant(evaluate(result))
    return values if values.varies != result.varies else result


def _check_size(result: Lowered) -> None:
    for tensor in result if isinstance(result, list) else [result]:
        fixed = sizes.product(size or 1 for size in tensor.shape if isinstance(size, int))
        if tensor.rank > MAX_RANK or fixed > MAX_ELEMENTS:
            raise ShapeError(
                f"its result, of shape {list(tensor.shape)}, is past clinfer's limit of "
                f"{MAX_RANK} axes and {MAX_ELEMENTS:,} elements"
            )
