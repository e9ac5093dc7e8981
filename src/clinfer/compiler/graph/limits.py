"""The limits on a model file. Each is far above real models, and is checked before its cost is paid."""

import math
from collections.abc import Sequence

import onnx

ELEMENT_TYPES = frozenset(onnx.helper.get_all_tensor_dtypes())
MAX_NODES = 200_000  # in all graphs, after local functions are inlined
MAX_FUNCTION_CALLS = 10_000
MAX_NESTING = 24  # subgraphs inside subgraphs, and functions that call functions
MAX_FIELDS = 2_000_000  # nodes, initializers, declarations and the like, as the file is scanned
MAX_RANK = 32
MAX_ELEMENTS = 1 << 40  # in one tensor, stored or declared
MAX_SPARSE_BYTES = 1 << 30  # all sparse tensors, once dense


class InvalidModel(Exception):
    """What is wrong with a model, as a clause. `load_model` adds the file's name and the advice."""


class PastLimit(InvalidModel):
    def __init__(self, what: str, limit: int) -> None:
        super().__init__(f"{what} is past clinfer's limit of {limit:,}")


def check_sizes(name: str, sizes: Sequence[int]) -> None:
    if len(sizes) > MAX_RANK:
        raise PastLimit(f"the rank {len(sizes)} of {name!r}", MAX_RANK)
    if any(size < 0 for size in sizes):
        raise InvalidModel(f"the tensor {name!r} has a negative size in its shape {list(sizes)}")
    # An empty tensor's other sizes still become strides.
    if math.prod(size or 1 for size in sizes) > MAX_ELEMENTS:
        raise PastLimit(f"the element count of {name!r}, of shape {list(sizes)},", MAX_ELEMENTS)
