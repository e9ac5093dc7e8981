"""LSTM, GRU and RNN. The inputs' share of every step is one product; only the rest runs step by step."""

from collections.abc import Sequence
from functools import partial

from clinfer.compiler.ir import build
from clinfer.compiler.ir.dtypes import INT32
from clinfer.compiler.ir.sizes import Size
from clinfer.compiler.ir.tensor import Tensor, compute
from clinfer.compiler.ir.values import as_value
from clinfer.compiler.ops.arguments import (
    as_float,
    checked_index,
    choose,
    require,
    require_rank,
    require_shape,
)
from clinfer.compiler.ops.products import transposed
from clinfer.compiler.ops.registry import operator

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_USUAL = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
# The defaults of alpha and beta, for the activations that take them.
_PARAMETERS: dict[str, tuple[float, ...]] = {
    "relu": (), "tanh": (), "sigmoid": (), "softsign": (), "softplus": (), "affine": (1.0, 0.0),
    "leakyrelu": (0.01,), "thresholdedrelu": (1.0,), "scaledtanh": (1.0, 1.0), "hardsigmoid": (0.2, 0.5),
    "elu": (1.0,),
}  # fmt: skip


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[list]:
    """[name, alpha, beta] for each. Only those that take a parameter use one up."""
    supplies = iter(alphas), iter(betas)
    result = []
    for name in map(str.lower, names):
        defaults = choose("activation", name, _PARAMETERS)
        taken = [next(supply, default) for supply, default in zip(supplies, defaults, strict=False)]
        result.append([name, *[*taken, 0.0, 0.0][:2]])
    return result


def _recurrence(
    cell: str,
    x: Tensor,
    weight: Tensor,
    recurrent: Tensor,
    bias: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    direction: str = "forward",
    layout: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    input_forget: int = 0,
    linear_before_reset: int = 0,
) -> tuple[Tensor, ...]:
    def time_major(tensor: Tensor) -> Tensor:
        return build.transpose(tensor, (1, 0, 2)) if layout else tensor

    require_rank(x, "X", 3)
    require_rank(recurrent, "R", 3)
    stored, x = x.dtype, as_float(time_major(x))
    ways = choose("direction", direction, {"forward": 1, "reverse": 1, "bidirectional": 2})
    (steps, batch, features), hidden = x.shape, recurrent.shape[2]
    width = _GATES[cell] * hidden
    names = list(activations or _USUAL[cell] * ways)[: ways * len(_USUAL[cell])]
    require(len(names) == ways * len(_USUAL[cell]), f"it has too few activations: {names}")

    def given(tensor: Tensor | None, name: str, *shape: Size) -> Tensor:
        if tensor is None:
            return build.full(shape, 0, x.dtype)
        tensor = time_major(tensor) if name.startswith("initial") else tensor
        require_shape(tensor, shape, name)
        return as_float(tensor)

    weight = build.reshape(given(weight, "W", ways, width, features), (ways * width, features))
    bias = given(bias, "B", ways, 2 * width)
    driven = build.matmul(x, transposed(weight)) + build.reshape(
        build.narrow(bias, 1, 0, width), [ways * width]
    )
    lengths = build.full([batch], steps, INT32)
    if sequence_lens is not None:
        require_shape(sequence_lens, [batch], "sequence_lens")
        lengths = compute(
            [batch],
            lambda item: as_value(checked_index(sequence_lens.at(item), steps + 1, wraps=False), INT32),
        )
    state = (ways, batch, hidden)
    inputs = [
        driven,
        transposed(given(recurrent, "R", ways, width, hidden)),
        build.narrow(bias, 1, width, width),
        lengths,
        given(initial_h, "initial_h", *state),
        given(initial_c, "initial_c", *state),
        given(peepholes, "P", ways, 3 * hidden),
    ]
    history, last_h, last_c, _ = build.routine(
        "recurrence",
        inputs,
        [(shape, x.dtype) for shape in ((steps, *state), state, state, (ways, batch, width))],
        apart=(1, None, None, 0, 1, 1, None, 2, 1, 1, 1),
        cell=cell,
        gates=_GATES[cell],
        direction=direction,
        activations=_activations(names, activation_alpha, activation_beta),
        clip=clip,
        input_forget=bool(input_forget),
        linear_before_reset=bool(linear_before_reset),
    )
    history = build.transpose(history, (2, 0, 1, 3)) if layout else history
    return history.cast(stored), time_major(last_h).cast(stored), time_major(last_c).cast(stored)


for _cell in _GATES:
    operator(_cell, ignores=("hidden_size",))(partial(_recurrence, _cell))
