"""The protocol's gRPC messages: the fields that we read or write.

They are built at run time, in a pool of their own. Generated code would tie us to one protobuf release,
and clash with any client library in the same process, which registers the same names.
"""

import functools
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Each field is "type name number", and [type] repeats. A map is, on the wire, a repeated key and value.
_MESSAGES = {
    "Empty": "",
    "Flag": "bool value 1",
    "ModelName": "string name 1, string version 2",
    "ServerMetadata": "string name 1, string version 2, [string] extensions 3",
    "TensorMetadata": "string name 1, string datatype 2, [int64] shape 3",
    "ModelMetadata": "string name 1, [string] versions 2, string platform 3, "
    "[TensorMetadata] inputs 4, [TensorMetadata] outputs 5",
    "ParameterKey": "string key 1",
    "Contents": "[bool] bool_contents 1, [int32] int_contents 2, [int64] int64_contents 3, "
    "[uint32] uint_contents 4, [uint64] uint64_contents 5, [float] fp32_contents 6, [double] fp64_contents 7",
    "Tensor": "string name 1, string datatype 2, [int64] shape 3, [ParameterKey] parameters 4, "
    "Contents contents 5",
    "RequestedOutput": "string name 1, [ParameterKey] parameters 2",
    # A request in two halves: what is quick to parse at any size, and what may not be.
    "InferEnvelope": "string model_name 1, string model_version 2, string id 3, [bytes] raw_input_contents 7",
    "InferTensors": "[Tensor] inputs 5, [RequestedOutput] outputs 6",
    "InferResponse": "string model_name 1, string model_version 2, string id 3, [Tensor] outputs 5, "
    "[bytes] raw_output_contents 6",
    "StreamResponse": "string error_message 1, bytes infer_response 2",  # an InferResponse
    "ConfigInput": "string name 1, int32 data_type 2, [int64] dims 4",
    "ConfigOutput": "string name 1, int32 data_type 2, [int64] dims 3",
    "Config": "string name 1, string platform 2, int32 max_batch_size 4, [ConfigInput] input 5, "
    "[ConfigOutput] output 6, string backend 17",
    "ConfigResponse": "Config config 1",
    "IndexEntry": "string name 1, string version 2, string state 3",
    "Index": "[IndexEntry] models 1",
}

# The DataType enumeration in a model's configuration, in the order of its numbers.
CONFIG_TYPES = (
    *("INVALID", "BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64"),
    *("FP16", "FP32", "FP64", "STRING", "BF16"),
)

# Where a tensor's values lie when they are not sent as raw bytes.
CONTENTS_FIELDS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    "INT64": "int64_contents",
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
}


@functools.cache
def build_messages() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="inference.proto", package="inference", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for declaration in filter(None, fields.split(", ")):
            kind, field_name, number = declaration.split()
            field = message.field.add(name=field_name, number=int(number))
            field.label = field.LABEL_REPEATED if kind.startswith("[") else field.LABEL_OPTIONAL
            kind = kind.strip("[]")
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".inference.{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"inference.{name}"))
        for name in _MESSAGES
    }
