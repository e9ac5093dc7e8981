"""A small Llama in both of its usual spellings, and what ONNX Runtime makes of a text with no cache."""

import functools

import numpy as np
import onnx

from tests.compiler.ops.models import MICROSOFT, Fixed, Graph, open_onnx_runtime

LAYERS, HEADS, SHARED, HEAD, WIDTH, INNER, TOKENS, CONTEXT = 2, 4, 2, 32, 128, 192, 203, 400
SPELLINGS = "plain", "built"
_PARTS = [f"{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")]
_ANGLES = np.arange(CONTEXT)[:, None] / 100 ** (np.arange(HEAD // 2) / (HEAD // 2))


class _Llama(Graph):
    def __init__(self, spelling, value_scale):
        super().__init__()
        self.random, self.is_built, self.presents = np.random.default_rng(3), spelling == "built", []
        self.value_scale = value_scale
        self.ids = self.input(np.array([[0]]), ["batch", "fresh"])
        self.mask = self.input(np.array([[0]]), ["batch", "total"])
        self.positions = None if self.is_built else self.input(np.array([[0]]), ["batch", "fresh"])
        self.pasts = [self.input(np.zeros(1, np.float32), ["batch", SHARED, "past", HEAD]) for _ in _PARTS]

    def weight(self, *shape, scale=1.0):
        return Fixed((self.random.standard_normal(shape) * scale).astype(np.float32))

    def linear(self, x, inputs, outputs, scale=1.0):
        return self.add("MatMul", x, self.weight(inputs, outputs, scale=scale * inputs**-0.5))

    def norm(self, x):
        mean = self.add("ReduceMean", self.add("Pow", x, 2.0), [-1])
        normed = self.add("Div", x, self.add("Sqrt", self.add("Add", mean, 1e-6)))
        return self.add("Mul", normed, Fixed(1 + self.weight(WIDTH, scale=0.1).array))

    def attend(self, query, key, value, pasts):
        add, tables = self.add, [np.float32(wave(_ANGLES)) for wave in (np.cos, np.sin)]
        total = add("Gather", add("Shape", self.mask), 1)
        if self.is_built:
            last = add("Sub", add("ReduceSum", self.mask, [1], keepdims=0), [1])
            lengths = [add("Cast", length, to=onnx.TensorProto.INT32) for length in (last, total)]
            mixed, *presents = add(
                "GroupQueryAttention", query, key, value, *pasts, *lengths, *map(Fixed, tables),
                outputs=3, domain=MICROSOFT, num_heads=HEADS, kv_num_heads=SHARED, do_rotary=1,
            )  # fmt: skip
            self.presents += presents
            return mixed

        def heads(x):
            return add("Transpose", add("Reshape", x, [0, 0, -1, HEAD]), perm=[0, 2, 1, 3])

        def turned(x):
            waves = (add("Gather", Fixed(np.tile(table, 2)), self.positions) for table in tables)
            cosine, sine = (add("Unsqueeze", wave, [1]) for wave in waves)
            low, high = add("Split", x, axis=3, num_outputs=2, outputs=2)
            return add(
                "Add", add("Mul", x, cosine), add("Mul", add("Concat", add("Neg", high), low, axis=3), sine)
            )

        def for_each_head(x):
            repeated = add("Expand", add("Unsqueeze", x, [2]), [1, 1, HEADS // SHARED, 1, 1])
            return add("Reshape", repeated, [0, HEADS, -1, HEAD])

        fresh = turned(heads(key)), heads(value)
        self.presents += [add("Concat", *pair, axis=2) for pair in zip(pasts, fresh, strict=True)]
        keys, values = map(for_each_head, self.presents[-2:])
        scores = add("MatMul", turned(heads(query)), add("Transpose", keys, perm=[0, 1, 3, 2]))
        earlier = add("LessOrEqual", add("Range", 0, total, 1), add("Unsqueeze", self.positions, [1, 3]))
        bias = add("Where", earlier, 0.0, -3.4e38)
        shares = add("Softmax", add("Add", add("Mul", scores, HEAD**-0.5), bias))
        mixed = add("Transpose", add("MatMul", shares, values), perm=[0, 2, 1, 3])
        return add("Reshape", mixed, [0, 0, WIDTH])

    def logits(self):
        add, linear = self.add, self.linear
        x = add("Gather", self.weight(TOKENS, WIDTH), self.ids)
        for layer in range(LAYERS):
            y, narrow = self.norm(x), SHARED * HEAD
            parts = (
                linear(y, WIDTH, WIDTH, 2),
                linear(y, WIDTH, narrow),
                linear(y, WIDTH, narrow, self.value_scale),
            )
            mixed = self.attend(*parts, self.pasts[2 * layer : 2 * layer + 2])
            x = add("Add", x, linear(mixed, WIDTH, WIDTH, 2 / self.value_scale))
            gate = linear(y := self.norm(x), WIDTH, INNER)
            gated = add("Mul", add("Mul", gate, add("Sigmoid", gate)), linear(y, WIDTH, INNER))
            x = add("Add", x, linear(gated, INNER, WIDTH))
        return linear(self.norm(x), WIDTH, TOKENS)


def llama(spelling, *, value_scale=1.0):
    """The same function in either spelling, and with any scale of the cached values."""
    graph = _Llama(spelling, value_scale)
    logits = graph.logits()
    model = graph.model(logits, *graph.presents)
    names = {
        graph.ids: "input_ids",
        graph.mask: "attention_mask",
        graph.positions: "position_ids",
        logits: "logits",
    }
    for prefix, own in (("past_key_values", graph.pasts), ("present", graph.presents)):
        names |= {name: f"{prefix}.{part}" for name, part in zip(own, _PARTS, strict=True)}
    for info in (*model.graph.input, *model.graph.output):
        info.name = names[info.name]
    for info in model.graph.output:
        info.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    for ends in (ends for node in model.graph.node for ends in (node.input, node.output)):
        ends[:] = [names.get(name, name) for name in ends]
    return model


@functools.cache
def _reference():
    return open_onnx_runtime(llama("plain"))


def next_scores(text):
    ids = np.array([text])
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
    empty = {f"past_key_values.{part}": np.zeros((1, SHARED, 0, HEAD), np.float32) for part in _PARTS}
    return _reference().run(["logits"], feeds | empty)[0][0, -1]


def greedy(prompt, count):
    text = list(prompt)
    for _ in range(count):
        text.append(int(next_scores(text).argmax()))
    return text[len(prompt) :]


def text_of(length):
    return tuple(np.random.default_rng(length).integers(0, TOKENS, length).tolist())
