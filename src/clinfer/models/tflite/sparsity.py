"""Expands TensorFlow Lite's sparse tensors: one dense or compressed level for each axis and block axis."""

import math
from typing import Any

import numpy as np

from clinfer.errors import UnsupportedError

MOST_ELEMENTS = 1 << 28


def densify(values: np.ndarray, sizes: list[int], sparsity: Any, schema: Any) -> np.ndarray:
    if math.prod(sizes) > MOST_ELEMENTS:
        raise UnsupportedError(f"a sparse tensor would have over {MOST_ELEMENTS} elements")
    order = sparsity.TraversalOrderAsNumpy().tolist()
    positions = np.zeros(1, np.int64)  # of each element found so far, in the level being read
    coordinates: dict[int, np.ndarray] = {}
    dense_sizes = {}
    for level, axis in enumerate(order):
        stored = sparsity.DimMetadata(level)
        if stored.Format() == schema.DimensionType.DENSE:
            size = dense_sizes[axis] = stored.DenseSize()
            starts, counts, indices = positions * size, np.full(len(positions), size), None
        else:
            segments = _indices(stored.ArraySegments(), stored.ArraySegmentsType(), schema)
            indices = _indices(stored.ArrayIndices(), stored.ArrayIndicesType(), schema)
            starts, counts = segments[positions], segments[positions + 1] - segments[positions]
        if counts.sum() > math.prod(sizes):
            raise ValueError("a sparse tensor has more elements than its shape")
        within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        positions = np.repeat(starts, counts) + within
        coordinates = {earlier: np.repeat(found, counts) for earlier, found in coordinates.items()}
        coordinates[axis] = within if indices is None else indices[positions]
    for block in range(sparsity.BlockMapLength()):
        axis, block_axis = sparsity.BlockMap(block), len(sizes) + block
        coordinates[axis] = coordinates[axis] * dense_sizes[block_axis] + coordinates[block_axis]
    dense = np.zeros(sizes, values.dtype)
    dense[tuple(coordinates[axis] for axis in range(len(sizes)))] = values[positions]
    return dense


def _indices(table: Any, kind: int, schema: Any) -> np.ndarray:
    vector = {1: schema.Int32Vector, 2: schema.Uint16Vector, 3: schema.Uint8Vector}[kind]()
    vector.Init(table.Bytes, table.Pos)
    return vector.ValuesAsNumpy().astype(np.int64)
