"""What the kernels of LSTM, GRU and RNN share: their sizes, buffers and activations."""

from typing import Any

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.dtypes import FLOAT16, FLOAT32
from clinfer.compiler.kernels.routines.launch import float_literal, name_buffers
from clinfer.compiler.kernels.writer import KernelWriter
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


class Cell:
    def __init__(self, routine: Routine) -> None:
        self._routine, self.options, self.weights = routine, routine.call.options, routine.inputs[1]
        history = routine.call.results[0]
        self.steps, ways, self.batch, self.hidden = history.shape
        self.ways, self.dtype, self.nodes = int(ways), history.dtype, history.nodes
        self.name, self.gates = self.options["cell"].lower(), self.options["gates"]
        self.resets_first = self.name == "gru" and not self.options["linear_before_reset"]
        # With no steps, one pass still copies the first states to the last.
        self.passes = sizes.maximum(self.steps * (1 + self.resets_first), 1)

    def names(self, writer: KernelWriter) -> dict[str, Any]:
        """For a template."""
        clip = self.options["clip"]
        return {
            **name_buffers(writer, self._routine, _INPUTS, _RESULTS),
            **{
                name: getattr(self, name)
                for name in ("steps", "ways", "batch", "hidden", "gates", "resets_first")
            },
            "options": {**self.options, "clip": clip and float_literal(clip)},
            "driven_by_halves": self._routine.inputs[0].dtype == FLOAT16,
            "in_halves": self.weights.dtype == FLOAT16,
        }

    def activations(self, writer: KernelWriter, width: int) -> str:
        c_type = writer.computed_type(self.dtype, width)
        own = {
            name: writer.helper(name, "float", width) if self.dtype == FLOAT32 else name
            for name in ("exp", "tanh")
        }
        formulas = [
            _ACTIVATIONS[name].format(alpha=float_literal(alpha), beta=float_literal(beta), **own)
            for name, alpha, beta in self.options["activations"]
        ]
        each = len(formulas) // self.ways
        return "\n".join(
            f"{c_type} activation{number}(int way, {c_type} x) {{\nconst {c_type} zero = 0;\n"
            + "".join(
                f"if (way) return {other};\n" for other in formulas[each:][number::each] if other != formula
            )
            + f"return {formula};\n}}"
            for number, formula in enumerate(formulas[:each])
        )
