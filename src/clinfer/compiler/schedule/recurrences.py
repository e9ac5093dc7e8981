"""Gives each recurrence its weights as its kernel reads them: in panels on a CPU, or as halves on a GPU."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from clinfer.compiler.ir import build
from clinfer.compiler.ir.dtypes import FLOAT16, FLOAT32
from clinfer.compiler.ir.tensor import Call, Result, Tensor
from clinfer.compiler.schedule.peaks import peak_of
from clinfer.compiler.schedule.precision import fits_half
from clinfer.compiler.schedule.target import Traits


def prepare_recurrences(
    tensors: Sequence[Tensor], traits: Traits, in_half: bool, overflowed: Collection[str]
) -> None:
    for call in dict.fromkeys(
        item.definition.call for item in tensors if isinstance(item.definition, Result)
    ):
        if call.kind != "recurrence" or call.inputs[1].dtype != FLOAT32:
            continue
        (driven, weights, *rest), options = call.inputs, call.options
        ways, hidden, _ = weights.shape
        if traits.vector > 1 and isinstance(hidden, int) and hidden:
            panel = min(traits.vector, hidden & -hidden)
            apart = build.reshape(weights, (ways, hidden, options["gates"], hidden // panel, panel))
            weights, options = build.transpose(apart, (0, 3, 1, 2, 4)), {**options, "panel": panel}
        elif in_half and traits.half_activations and set(call.results[0].nodes).isdisjoint(overflowed):
            weights = (
                weights.cast(FLOAT16) if weights.is_constant and fits_half(peak_of(weights)) else weights
            )
        prepared = replace(call, inputs=(driven, weights, *rest), options=options)
        for result in call.results:
            result.define(Result(prepared))


def halved_input(call: Call, wide: Collection[Tensor]) -> Tensor | None:
    """A recurrence whose weights are halves takes the inputs' share of its gates as halves too."""
    if call.kind != "recurrence" or call.inputs[1].dtype != FLOAT16:
        return None
    return None if call.inputs[0] in wide or call.inputs[0].is_constant else call.inputs[0]
