"""The step-by-step part of LSTM, GRU and RNN."""

import math

from clinfer.ir.indexing import is_multiple
from clinfer.kernels.routines.launch import lanes_for, name_buffers
from clinfer.kernels.writer import Kernel, KernelWriter
from clinfer.schedule.groups import Routine

_ACTIVATIONS = {
    "relu": "x < 0 ? 0 : x",
    "tanh": "tanh(x)",
    "sigmoid": "1 / (1 + exp(-x))",
    "softsign": "x / (1 + fabs(x))",
    "softplus": "(x < 0 ? 0 : x) + log1p(exp(-fabs(x)))",
    "affine": "{alpha} * x + {beta}",
    "leakyrelu": "x < 0 ? {alpha} * x : x",
    "thresholdedrelu": "x > {alpha} ? x : 0",
    "scaledtanh": "{alpha} * tanh({beta} * x)",
    "hardsigmoid": "fmin(fmax({alpha} * x + {beta}, 0), 1)",
    "elu": "x < 0 ? {alpha} * expm1(x) : x",
}
_INPUTS = ["driven", "weights", "bias", "lengths", "first_h", "first_c", "peepholes"]
_RESULTS = ["history", "last_h", "last_c", "sums"]


def float_literal(number: float) -> str:
    if math.isfinite(number):
        return f"({float(number)!r}f)"
    return "NAN" if math.isnan(number) else "INFINITY" if number > 0 else "(-INFINITY)"


def write(writer: KernelWriter, routine: Routine) -> Kernel:
    options, history = routine.call.options, routine.call.results[0]
    steps, ways, batch, hidden = history.shape
    width = routine.call.results[3].shape[2]
    scalar = writer.stored_type(history.dtype)
    formulas = [
        _ACTIVATIONS[name].format(alpha=float_literal(alpha), beta=float_literal(beta))
        for name, alpha, beta in options["activations"]
    ]
    each = len(formulas) // int(ways)
    functions = [
        f"{scalar} activation{number}(int way, {scalar} x) {{\n"
        + (f"if (way) return {formulas[number + each]};\n" if ways == 2 else "")
        + f"return {formulas[number]};\n}}"
        for number in range(each)
    ]
    lanes = lanes_for(writer, width)
    vector = next(size for size in (16, 8, 4, 1) if is_multiple(hidden, size)) if lanes == 1 else 1
    body = writer.render(
        "routines/recurrence.cl",
        **name_buffers(writer, routine, _INPUTS, _RESULTS),
        **{**options, "clip": options["clip"] and float_literal(options["clip"])},
        type=scalar,
        steps=steps,
        ways=ways,
        batch=batch,
        hidden=hidden,
        width=width,
        lanes=lanes,
        vector=vector,
    )
    return writer.finish(options["cell"].lower(), body, ways * batch, lanes, preamble="\n".join(functions))
