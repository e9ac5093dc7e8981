"""Small valid models, and seeded damage to them."""

import random

import numpy as np
import onnx

from tests.compiler.graph.models import parse

NUMBERS = [-(1 << 63), -(1 << 31), -9, -2, -1, 0, 1, 2, 3, 5, 7, 16, 1 << 31, 1 << 40, (1 << 63) - 1]
HOSTILE_NAMES = ["", "*/ }", 'a"\\\n#error', "{{ 1 / 0 }}", "\0", "ü" * 300]


def _weights(*sizes):
    return np.random.default_rng(0).standard_normal(sizes, np.float32)


def originals():
    """Each model, with the inputs that it runs on."""
    convolution = parse(
        """g (float[n,3,8,8] x) => (float[n,2] y) {
            a = Conv<pads = [1, 1, 1, 1], strides = [1, 1], dilations = [1, 1], group = 1>(x, w, b)
            c = BatchNormalization(a, b, b, b, v)  d = Relu(c)
            e = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(d)
            f = Resize<mode = "linear">(e, "", scales)  h = GlobalAveragePool(f)
            i = Flatten<axis = 1>(h)  y = Gemm<transB = 1>(i, m) }""",
        w=_weights(4, 3, 3, 3),
        b=_weights(4),
        v=np.ones(4, np.float32),
        m=_weights(2, 4),
        scales=np.array([1, 1, 2, 2], np.float32),
    )
    attention = parse(
        """g (int64[n,s] ids) => (float[n,s,8] y) {
            a = Gather<axis = 0>(table, ids)  b = LayerNormalization<axis = -1>(a, scale)
            c = Reshape(b, heads)  q = Transpose<perm = [0, 2, 1, 3]>(c)
            k = Transpose<perm = [0, 2, 3, 1]>(c)
            d = MatMul(q, k)  e = Softmax<axis = -1>(d)  f = MatMul(e, q)
            h = Transpose<perm = [0, 2, 1, 3]>(f)  size = Shape(a)  y = Reshape(h, size) }""",
        table=_weights(160, 8),
        scale=_weights(8),
        heads=np.array([0, 0, 2, 4]),
    )
    indexing = parse(
        """g (float[4,6] x) => (float[] y, int64[] order) {
            one = Constant<value_ints = [1]>()  two = Constant<value = int64[1] {2}>()
            a = Pad<mode = "reflect">(x, pads)  b = Slice(a, one, end, one, two)
            c, d = Split<axis = 0, num_outputs = 2>(b)  e = Concat<axis = 1>(d, c)  f = Tile(e, repeats)
            h, order = TopK(f, two)  i = ReduceSum<keepdims = 1>(h, one)  y = Expand(i, repeats) }""",
        pads=np.array([0, 1, 0, 1]),
        end=np.array([7]),
        repeats=np.array([1, 3]),
    )
    control = parse(
        """g (float[3] x, bool c) => (float[3] y) {
            trips = Constant<value_int = 3>()
            a = If(c) <then_branch = t () => (float[3] p) { p = local.Leaky<slope = 0.5>(x) },
                       else_branch = e () => (float[3] q) { q = Neg(x) }>
            y = Loop(trips, c, a) <body = b (int64 i, bool go, float[3] s) => (bool on, float[3] r) {
                on = Identity(go)  r = Add(s, x) }> }
        <domain: "local", opset_import: ["": 18]>
        Leaky <slope> (x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }"""
    )
    return [
        (convolution, {"x": _weights(2, 3, 8, 8)}),
        (attention, {"ids": np.arange(10).reshape(2, 5)}),
        (indexing, {"x": _weights(4, 6)}),
        (control, {"x": _weights(3), "c": np.array(True)}),
    ]


def mutant(seed, models):
    """A damaged model's bytes, and the inputs of the model that it was."""
    chance = random.Random(seed)
    original, feeds = models[seed % len(models)]
    if chance.random() < 0.2:
        return _damage_bytes(original.SerializeToString(), chance), feeds
    model = onnx.ModelProto.FromString(original.SerializeToString())
    for _ in range(chance.choice([1, 1, 2])):
        _damage_a_field(model, chance)
    return model.SerializeToString(), feeds


def _damage_bytes(data, chance):
    place = chance.randrange(min(len(data), 900))  # the nodes come first; a changed weight shows nothing
    replacement = chance.choice([b"", chance.randbytes(1), chance.randbytes(1), chance.randbytes(3)])
    return data[:place] + replacement + data[place + 1 :]


def _fields(message):
    for field, value in message.ListFields():
        yield message, field, value
        if field.message_type is not None:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _fields(child)


def _damage_a_field(model, chance):
    fields = list(_fields(model))
    message, field, value = chance.choice(fields)
    is_list = hasattr(value, "extend")

    def another(like):
        if isinstance(like, str):
            siblings = [other for _, kind, other in fields if kind is field]
            texts = [text for other in siblings for text in (other if is_list else [other])]
            return chance.choice(texts if chance.random() < 0.7 else HOSTILE_NAMES)
        if isinstance(like, bytes):
            if field.name == "raw_data" and message.data_type == onnx.TensorProto.INT64 and like:
                numbers = np.frombuffer(like, np.int64).copy()
                numbers[chance.randrange(len(numbers))] = chance.choice(NUMBERS)
                return numbers.tobytes()
            return chance.choice([like[:-1], chance.randbytes(len(like))])
        if field.enum_type is not None:
            return chance.choice(field.enum_type.values).number
        if isinstance(like, float):
            return chance.choice([0.0, -1.0, float("nan"), float("inf")])
        return chance.choice(NUMBERS) if field.type == field.TYPE_INT64 else chance.randrange(30)

    action = chance.random()
    if is_list:
        place = chance.randrange(len(value))
        if action < 0.2 or (field.message_type is not None and action < 0.6):
            del value[place]
        elif action < 0.4 or field.message_type is not None:
            value.append(value[place])
        else:
            value[place] = another(value[place])
    elif action < 0.1 or field.message_type is not None:
        message.ClearField(field.name)
    else:
        setattr(message, field.name, another(value))
