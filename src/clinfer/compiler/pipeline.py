"""The way from a loaded model to a plan, for one signature of its inputs."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import numpy as np

from clinfer.collection import collection_paused
from clinfer.compiler.batching import why_rows_mix
from clinfer.compiler.decoding.caches import Unsuited
from clinfer.compiler.decoding.steps import lower_step
from clinfer.compiler.graph import linked
from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.host import NeedsInputs
from clinfer.compiler.ir.notes import ShapeError
from clinfer.compiler.ir.sizes import NeedsSizes
from clinfer.compiler.ir.tensor import Program
from clinfer.compiler.kernels.families import DeviceTarget
from clinfer.compiler.ops.lowering import InputSpec, lower_model
from clinfer.compiler.planner import Options, Planned, make_plan
from clinfer.errors import ClinferError
from clinfer.runtime.decoding import Step
from clinfer.runtime.plan import Compiled, Needs, dtype_named
from clinfer.runtime.precautions import IN_PLACE
from clinfer.runtime.signature import Signature

_RECURSION = 8000  # expressions are walked recursively, and a fused one can be some hundreds deep


@contextmanager
def deep_recursion() -> Iterator[None]:
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _RECURSION))
    try:
        with collection_paused():
            yield
    except ShapeError as error:
        raise ClinferError(f"The model's constants can't be computed: {error}.") from None


def lower(
    model: linked.Model,
    signature: Signature,
    *,
    fallback: bool,
    outputs: Sequence[str] | None = None,
    unassumed: tuple[str, ...] = (),
) -> Program:
    """Open sizes that the model needs to be equal become one, which lets reshapes between them stay views."""
    specs = [
        InputSpec(
            item.name,
            dtype := dtype_named(item.dtype),
            item.shape,
            None if item.value is None else np.frombuffer(item.value, dtype).reshape(item.shape),  # type: ignore[arg-type]
        )
        for item in signature
    ]
    while True:
        program = lower_model(model, specs, fallback=fallback, outputs=outputs, unassumed=unassumed)
        own = frozenset().union(*(tensor.symbols for tensor in program.inputs))
        renamed: dict[int | str, str] = {}
        for guard in program.notes.guards.values():
            terms = sizes.terms_of(guard.margin)
            pair = [monomial[0] for monomial in terms if len(monomial) == 1 and monomial[0] in own]
            if guard.exact and len(pair) == len(terms) == 2 and sorted(terms.values()) == [-1, 1]:
                kept, dropped = sorted(renamed.get(atom.args[0], atom.args[0]) for atom in pair)
                renamed = {old: kept if new == dropped else new for old, new in renamed.items()}
                renamed[dropped] = kept
        if not renamed:
            return program
        specs = [replace(spec, shape=tuple(renamed.get(size, size) for size in spec.shape)) for spec in specs]


@dataclass(frozen=True)
class Lowered:
    """A model's program under no precautions."""

    signature: Signature
    fallback: bool
    program: Program
    why_rows_mix: str | None


def lower_ahead(model: linked.Model, signature: Signature, *, fallback: bool) -> Lowered | None:
    """The part of a compile that needs no device. What goes wrong here will again, and be told then."""
    with suppress(ClinferError, NeedsInputs, NeedsSizes), deep_recursion():
        program = lower(model, signature, fallback=fallback)
        return Lowered(signature, fallback, program, why_rows_mix(program))
    return None


def plan_model(
    model: linked.Model,
    signature: Signature,
    options: Options,
    *,
    fallback: bool,
    outputs: Sequence[str] | None = None,
    ahead: Lowered | None = None,
) -> Planned | Needs:
    with deep_recursion():
        try:
            unassumed = options.precautions.unassumed
            is_usual = outputs is None and not unassumed
            if ahead and is_usual and (ahead.signature, ahead.fallback) == (signature, fallback):
                return make_plan(ahead.program, options, ahead.why_rows_mix)
            program = lower(model, signature, fallback=fallback, outputs=outputs, unassumed=unassumed)
            return make_plan(program, options, why_rows_mix(program))
        except NeedsInputs as need:
            return Needs(inputs=tuple(sorted(need.names)))
        except NeedsSizes as need:
            return Needs(sizes=tuple(sorted(symbol.args[0] for symbol in need.symbols)))


def plan_step(model: linked.Model, step: Step, options: Options) -> Planned | Needs:
    """An empty `Needs` if the model can't have such a plan."""
    taken = options.precautions
    in_half = options.precision == "fp16" and not taken.no_half and IN_PLACE not in taken.wide
    with deep_recursion():
        try:
            target = DeviceTarget(options.capabilities)
            program = lower_step(model, step, target, in_half=in_half, unassumed=taken.unassumed)
            return make_plan(program, options, "a decoder's step has no batch of requests")
        except (Unsuited, NeedsInputs, NeedsSizes):
            return Needs()


def compile_model(
    model: linked.Model, signature: Signature, options: Options, *, fallback: bool
) -> Compiled | Needs:
    return _packed(plan_model(model, signature, options, fallback=fallback), options)


def compile_step(model: linked.Model, step: Step, options: Options) -> Compiled | Needs:
    return _packed(plan_step(model, step, options), options)


def _packed(planned: Planned | Needs, options: Options) -> Compiled | Needs:
    return planned if isinstance(planned, Needs) else planned.packed(options.packed)


def check_sizes(model: linked.Model, signature: Signature, *, fallback: bool) -> None:
    with deep_recursion(), suppress(NeedsInputs, NeedsSizes):
        lower(model, signature, fallback=fallback)
