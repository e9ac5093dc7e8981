"""Sequences whose length is known while lowering: exporters use them to split and join tensors.

They cost nothing, and their elements stay on the device. Any other sequence is a host value.
"""

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.dtypes import BOOL, INT64
from clinfer.compiler.ir.tensor import Tensor, constant
from clinfer.compiler.ops.arguments import axis_of, number, open_sizes, require
from clinfer.compiler.ops.registry import Unsupported, is_host_value, operator
from clinfer.compiler.ops.scope import Lowered
from clinfer.compiler.ops.views import concat, split_into, squeeze, unsqueeze

_NOTE = "where the sequence's length is fixed by the model"
_LONGEST = 4096


def _elements(sequence: Lowered, *tensors: Lowered | None) -> list[Tensor]:
    if not isinstance(sequence, list) or any(map(is_host_value, tensors)):
        raise Unsupported("it reads a value that stays on the host")
    return list(sequence)


def _position(position: Tensor, length: int, *, past_the_end: bool = False) -> int:
    place = number(position)
    require(-length <= place < length + past_the_end, f"{place} is outside a sequence of {length}")
    return place


@operator("SequenceConstruct", note=_NOTE)
def sequence_construct(*tensors: Tensor) -> list[Tensor]:
    return list(tensors)


@operator("SequenceEmpty", ignores=("dtype",), note=_NOTE)
def sequence_empty() -> list[Tensor]:
    return []


@operator("SequenceLength", any_value=True, note=_NOTE)
def sequence_length(sequence: Lowered) -> Tensor:
    return constant(len(_elements(sequence)), INT64)


@operator("SequenceAt", any_value=True, note=_NOTE)
def sequence_at(sequence: Lowered, position: Tensor) -> Tensor:
    elements = _elements(sequence)
    return elements[_position(position, len(elements))]


@operator("SequenceInsert", any_value=True, note=_NOTE)
def sequence_insert(sequence: Lowered, tensor: Tensor, position: Tensor | None = None) -> list[Tensor]:
    elements = _elements(sequence, tensor)
    count = len(elements)
    elements.insert(count if position is None else _position(position, count, past_the_end=True), tensor)
    return elements


@operator("SequenceErase", any_value=True, note=_NOTE)
def sequence_erase(sequence: Lowered, position: Tensor | None = None) -> list[Tensor]:
    elements = _elements(sequence)
    del elements[_position(constant(-1) if position is None else position, len(elements))]
    return elements


@operator("ConcatFromSequence", any_value=True, note=_NOTE)
def concat_from_sequence(sequence: Lowered, *, axis: int, new_axis: int = 0) -> Tensor:
    elements = _elements(sequence)
    require(elements, "its sequence is empty")
    return concat(*(unsqueeze(x, constant([axis])) if new_axis else x for x in elements), axis=axis)


@operator("SplitToSequence", note=_NOTE)
def split_to_sequence(
    x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    axis = axis_of(axis, x.rank)
    if split is not None and split.rank:
        return split_into(x, axis, open_sizes(split, low=0))
    size, step = int(x.shape[axis]), 1 if split is None else number(split)
    require(step > 0, "its split is not positive")
    if sizes.ceil_div(size, step) > _LONGEST:
        raise Unsupported(f"its sequence has more than {_LONGEST} elements")
    parts = split_into(x, axis, [min(step, size - start) for start in range(0, size, step)])
    return parts if keepdims or split is not None else [squeeze(part, constant([axis])) for part in parts]


@operator("OptionalHasElement", any_value=True, note="not on a model's optional input")
def optional_has_element(x: Lowered | None = None) -> Tensor:
    _elements([], x)
    return constant(x is not None, BOOL)


@operator("OptionalGetElement", any_value=True, note="not on a model's optional input")
def optional_get_element(x: Lowered) -> Lowered:
    _elements([], x)
    return x
