"""Make sparse initializers and sparse Constant nodes dense."""

import math

import numpy as np
import onnx

from clinfer.compiler.graph.limits import MAX_SPARSE_BYTES, InvalidModel, PastLimit, check_sizes
from clinfer.compiler.graph.walk import Body
from clinfer.compiler.graph.weights import WeightReader


def densify(bodies: list[Body], reader: WeightReader) -> None:
    graphs = [body for body in bodies if isinstance(body, onnx.GraphProto)]
    attributes = [
        attribute
        for body in bodies
        for node in body.node
        for attribute in node.attribute
        if attribute.HasField("sparse_tensor")
    ]
    tensors = [tensor for graph in graphs for tensor in graph.sparse_initializer]
    tensors += [attribute.sparse_tensor for attribute in attributes]
    if sum(map(_dense_bytes, tensors)) > MAX_SPARSE_BYTES:
        raise PastLimit("the dense size of its sparse tensors, in bytes,", MAX_SPARSE_BYTES)
    for graph in graphs:
        graph.initializer.extend([_dense(tensor, reader) for tensor in graph.sparse_initializer])
        graph.ClearField("sparse_initializer")
    for attribute in attributes:
        name = "value" if attribute.name == "sparse_value" else attribute.name
        attribute.CopyFrom(onnx.helper.make_attribute(name, _dense(attribute.sparse_tensor, reader)))


def _dense_bytes(tensor: onnx.SparseTensorProto) -> int:
    check_sizes(tensor.values.name, tensor.dims)
    return math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.values.data_type).itemsize


def _dense(tensor: onnx.SparseTensorProto, reader: WeightReader) -> onnx.TensorProto:
    name, sizes = tensor.values.name, tuple(tensor.dims)
    values, indices = reader.read(tensor.values), reader.read(tensor.indices)
    if values.dtype.kind in "OS":
        dense = np.full(math.prod(sizes), b"", object)
    else:
        dense = np.zeros(math.prod(sizes), values.dtype)
    try:
        # Indices are flat positions, or a row of coordinates for each value.
        if indices.ndim == 2:
            dense[np.ravel_multi_index(tuple(indices.T), sizes)] = values
        else:
            dense[np.ravel_multi_index((indices,), dense.shape)] = values
    except (ValueError, TypeError) as error:
        raise InvalidModel(f"the indices of the sparse tensor {name!r} don't fit it ({error})") from error
    return onnx.numpy_helper.from_array(dense.reshape(sizes), name)
