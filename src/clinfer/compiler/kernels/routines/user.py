"""A kernel that a user registered: their statements, inside a function that names its tensors."""

from clinfer.compiler.ir.dtypes import INT64
from clinfer.compiler.kernels.access import is_split
from clinfer.compiler.kernels.routines.launch import NewWriter, float_literal, independent_items
from clinfer.compiler.kernels.writer import Kernel
from clinfer.compiler.schedule.groups import Routine
from clinfer.errors import UnsupportedError


def write(new_writer: NewWriter, routine: Routine) -> list[Kernel]:
    writer, call, options = new_writer(), routine.call, routine.call.options
    parameters = {"const int index": "index"}
    buffers = (*routine.inputs, *routine.results)
    for name, tensor, buffer in zip(options["names"], (*call.inputs, *call.results), buffers, strict=True):
        if is_split(writer, buffer):
            raise UnsupportedError(
                f"A registered kernel's {name!r} has 64-bit integers. This device has none."
            )
        written = buffer in routine.results
        pointer = f"__global {'' if written else 'const '}{writer.stored_type(tensor.dtype)}* {name}"
        parameters[pointer] = writer.buffer(buffer, written=written)
        parameters |= {
            f"const int {name}_size{axis}": writer.size(size) for axis, size in enumerate(tensor.shape)
        }
    for name, number in options["attributes"].items():
        whole = isinstance(number, int)
        parameters[f"const {writer.stored_type(INT64) if whole else 'float'} {name}"] = (
            str(number) if whole else float_literal(number)
        )
    count = options["work_items"]
    function = (
        f"{options['helpers']}\nvoid user_statements({', '.join(parameters)}) {{\n{options['source']}\n}}"
    )
    body = (
        "// A user's kernel.\nconst int index = get_global_id(0);\n"
        f"if (index < {writer.size(count)}) user_statements({', '.join(parameters.values())});"
    )
    return [writer.finish("user", body, *independent_items(writer, count), preamble=function)]
