"""What a plan is built for: each input's type and sizes, and its value where that decides axes or rank."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from clinfer.errors import ClinferError
from clinfer.runtime.description import Port

if TYPE_CHECKING:
    from clinfer.runtime.plan import Needs


@dataclass(frozen=True)
class Slot:
    name: str
    dtype: str
    shape: tuple[int | str, ...]  # a text names an open size
    value: bytes | None = None


Signature = tuple[Slot, ...]


def with_shapes(ports: Sequence[Port], shapes: Mapping[str, Sequence[int]]) -> tuple[Port, ...]:
    """The inputs, with the sizes that the user fixes."""
    by_name = {port.name: port for port in ports}
    for name, shape in shapes.items():
        if name not in by_name:
            raise ClinferError(f"shapes= names {name!r}, but the model's inputs are {list(by_name)}.")
        declared = by_name[name].shape
        if not isinstance(shape, Sequence | np.ndarray) or not all(
            isinstance(size, int | np.integer) and size >= 0 for size in shape
        ):
            raise ClinferError(
                f"shapes[{name!r}] is {shape!r}. Give whole numbers, such as (1, 3, 224, 224)."
            )
        if declared is not None and not fits(tuple(shape), declared):
            raise ClinferError(f"shapes[{name!r}] is {list(shape)}, but the model declares {list(declared)}.")
        by_name[name] = replace(by_name[name], shape=tuple(map(int, shape)))
    return tuple(by_name.values())


def fits(shape: tuple[int, ...], declared: tuple[int | str | None, ...]) -> bool:
    return len(shape) == len(declared) and all(
        size == fixed for size, fixed in zip(shape, declared, strict=True) if isinstance(fixed, int)
    )


def general(ports: Sequence[Port], inputs: Sequence[Any] | None = None) -> Signature:
    """All that the model leaves open stays open. `inputs` give the ranks that it doesn't declare."""
    slots = []
    for number, port in enumerate(ports):
        shape = () if port.dtype == "object" else port.shape
        if shape is None:
            assert inputs is not None
            shape = (None,) * len(inputs[number].shape)
        named = tuple(
            f"{port.name}[{axis}]" if size is None or size == "?" else size for axis, size in enumerate(shape)
        )
        slots.append(Slot(port.name, port.dtype, named))
    return tuple(slots)


def _resized(
    signature: Signature, inputs: Sequence[Any], pick: Callable[[Slot, int, str, int], int | str]
) -> Signature:
    return tuple(
        replace(
            slot,
            shape=tuple(
                size if isinstance(size, int) else pick(slot, axis, size, item.shape[axis])
                for axis, size in enumerate(slot.shape)
            ),
        )
        for slot, item in zip(signature, inputs, strict=True)
    )


def satisfying(signature: Signature, needs: "Needs", inputs: Sequence[Any]) -> Signature:
    fixed = _resized(signature, inputs, lambda _, __, name, size: size if name in needs.sizes else name)
    return tuple(
        replace(slot, shape=item.shape, value=np.asarray(item).tobytes())
        if slot.name in needs.inputs
        else slot
        for slot, item in zip(fixed, inputs, strict=True)
    )


def loosened(signature: Signature, inputs: Sequence[Any]) -> Signature:
    """For inputs that break a plan's assumptions: sizes of 0 and 1 are fixed, and the rest unrelated."""
    return _resized(
        signature, inputs, lambda slot, axis, _, size: size if size <= 1 else f"{slot.name}[{axis}]"
    )


def exact(signature: Signature, inputs: Sequence[Any]) -> Signature:
    return _resized(signature, inputs, lambda _, __, ___, size: size)


def has_known_ranks(ports: Sequence[Port]) -> bool:
    """Then the general plan needs no inputs to be made."""
    return all(port.shape is not None or port.dtype == "object" for port in ports)
