"""The step-by-step part of LSTM, GRU and RNN."""

import math

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.dtypes import FLOAT32
from clinfer.compiler.kernels.nests import widest_dividing
from clinfer.compiler.kernels.routines.launch import lanes_for, name_buffers
from clinfer.compiler.kernels.writer import Kernel, KernelWriter
from clinfer.compiler.schedule.groups import Routine

_ACTIVATIONS = {
    "relu": "x < zero ? zero : x",
    "tanh": "{tanh}(x)",
    "sigmoid": "1 / (1 + {exp}(-x))",
    "softsign": "x / (1 + fabs(x))",
    "softplus": "(x < zero ? zero : x) + log1p({exp}(-fabs(x)))",
    "affine": "{alpha} * x + {beta}",
    "leakyrelu": "x < zero ? {alpha} * x : x",
    "thresholdedrelu": "x > {alpha} ? x : zero",
    "scaledtanh": "{alpha} * {tanh}({beta} * x)",
    "hardsigmoid": "fmin(fmax({alpha} * x + {beta}, zero), zero + 1)",
    "elu": "x < zero ? {alpha} * expm1(x) : x",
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
    lanes = lanes_for(writer, width)
    vector = widest_dividing(hidden, writer.capabilities.vector_width) if lanes == 1 else 1
    device = writer.capabilities
    # On a CPU, sequences that would take turns on a core share each read of the weights instead.
    most = device.vector_registers // 8 if device.family == "cpu" else 1
    share = sizes.clamp(sizes.ceil_div(ways * batch, device.compute_units), 1, max(most, 1))
    share = sizes.clamp(batch, 1, share)
    parts, together = sizes.ceil_div(batch, share), int(sizes.bounds(share)[1])
    counts = [share] if isinstance(share, int) else sorted({1, together})
    c_type = writer.computed_type(history.dtype, vector)
    own = {
        name: writer.helper(name, "float", vector) if history.dtype == FLOAT32 else name
        for name in ("exp", "tanh")
    }
    formulas = [
        _ACTIVATIONS[name].format(alpha=float_literal(alpha), beta=float_literal(beta), **own)
        for name, alpha, beta in options["activations"]
    ]
    each = len(formulas) // int(ways)
    functions = [
        f"{c_type} activation{number}(int way, {c_type} x) {{\nconst {c_type} zero = 0;\n"
        + (f"if (way) return {formulas[number + each]};\n" if ways == 2 else "")
        + f"return {formulas[number]};\n}}"
        for number in range(each)
    ]
    body = writer.render(
        "routines/recurrence.cl",
        **name_buffers(writer, routine, _INPUTS, _RESULTS),
        **{**options, "clip": options["clip"] and float_literal(options["clip"])},
        type=writer.stored_type(history.dtype),
        V=c_type,
        steps=steps,
        ways=ways,
        batch=batch,
        hidden=hidden,
        width=width,
        lanes=lanes,
        vector=vector,
        share=share,
        parts=parts,
        together=together,
        lines={count: widest_dividing(hidden, 8 if count == 1 else 4) for count in counts},
    )
    return writer.finish(options["cell"].lower(), body, ways * parts, lanes, preamble="\n".join(functions))
