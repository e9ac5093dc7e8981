"""The OpenCL C of this package's kernels."""

from collections.abc import Mapping
from importlib import resources

import numpy as np

C_TYPES = {
    "float32": "float",
    "float16": "half",
    "uint8": "uchar",
    "int8": "char",
    "uint16": "ushort",
    "int16": "short",
}


def typed(name: str, dtype: np.dtype) -> dict[str, object]:
    """Definitions that give a kernel an element type, and let it ask which."""
    return {name: C_TYPES[dtype.name], f"{name}_IS_{C_TYPES[dtype.name]}": 1}


def kernel_source(*files: str, definitions: Mapping[str, object] | None = None) -> str:
    lines = [f"#define {name} {value}" for name, value in (definitions or {}).items()]
    texts = [resources.files(__package__).joinpath(file).read_text("utf-8") for file in files]
    # In C99 a plain inline function has no definition to link to, should the compiler not inline it.
    return "\n".join([*lines, *texts]).replace("\ninline ", "\nstatic inline ")
