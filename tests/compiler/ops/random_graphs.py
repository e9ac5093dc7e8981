"""Seeded random graphs: odd, empty and open sizes, extreme numbers, and the patterns that get rewritten."""

import math

import numpy as np
import onnx

from tests.compiler.ops.models import Fixed, Graph

STEPS = 7
RUNS = (5, 1, 19, 0)  # the first open size in each run, from which the other open sizes follow
_SIZES = [1, 1, 2, 3, 4, 5, 7, 8, 16, 17, 33]
_LARGEST = 20_000
_LOWEST = float(np.finfo(np.float32).min)
_SPECIAL = [np.nan, np.inf, -np.inf, _LOWEST, 1e30, -9999.0, 0.0, 1e-40]
_SCALES = [1e-30, 1e-20, 1e-8, 1e-4, 300.0, 1e5, 1e20, 1e30]
_FAR = 2**63 - 1


def is_open(size):
    return isinstance(size, str)


class RandomGraph:
    """Each step takes a value and its shape, and gives another pair, or None where it doesn't apply.

    The same seed with fewer steps gives the start of the same graph.
    """

    def __init__(self, seed, steps=STEPS):
        self.seed, self.random = seed, np.random.default_rng(seed)
        self.graph, self.shapes = Graph(), {}
        self.sizes = {"n": RUNS, "m": (6, 9, 1, 2)}  # of each open size, in each run
        self.has_special_values, self.has_extreme_scales = self.below(3) == 0, self.below(3) == 0
        shape = self.first_shape()
        self.values = [(self.input(shape), shape)]
        moves = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        moves += [self.step_matmul, self.step_attention, self.step_conv, self.step_wide_conv]
        while len(self.values) <= steps:
            name, shape = self.values[-1] if self.random.random() < 0.8 else self.pick(self.values)
            made = self.pick(moves)(name, list(shape)) if shape else self.step_unsqueeze(name, [])
            if made and self.count(made[1]) <= _LARGEST:
                self.values.append(made)
        self.model = self.model_of(self.values[-1][0], self.pick(self.values[1:])[0])

    def first_shape(self):
        if self.below(4) == 0:  # an image
            return [
                self.pick([1, 2, "n"]),
                self.pick([3, 16, 24]),
                *self.pick([("m", "n"), (17, 16), (5, 8)]),
            ]
        shape = [self.pick(_SIZES) for _ in range(self.pick([1, 2, 3, 3, 4]))]
        shape[self.below(len(shape))] = self.pick(["m", 3, 8, 16])
        shape[self.below(len(shape))] = self.pick(["n", "n", "n", "n", "n", 3, 4, 0])
        while self.count(shape) > _LARGEST:
            shape[shape.index(max(size for size in shape if not is_open(size)))] = 3
        return shape

    def model_of(self, *outputs):
        """Without what the outputs don't need, which may not even be valid."""
        whole, needed, nodes = self.graph, set(outputs), []
        for node in reversed(whole.nodes):
            if not needed.isdisjoint(node.output):
                nodes.insert(0, node)
                needed.update(node.input)
        inputs, weights = (
            [item for item in items if item.name in needed] for items in (whole.inputs, whole.weights)
        )
        return Graph(nodes=nodes, inputs=inputs, weights=weights).model(*dict.fromkeys(outputs))

    def feeds(self, run):
        return {item.name: self.feed(item.name, run) for item in self.model.graph.input}

    def feed(self, name, run):
        random = np.random.default_rng([self.seed, run, *name.encode()])
        array = random.standard_normal([self.in_runs(size)[run] for size in self.shapes[name]], np.float32)
        if self.has_special_values and array.size and random.random() < 0.7:
            places = random.integers(array.size, size=random.choice([1, 1, 3]))
            array.flat[places] = random.choice(_SPECIAL, len(places))
        return array

    def describe(self):
        graph = self.model.graph
        shown = {item.name: f"{item.name}{self.shapes[item.name]}" for item in graph.input}
        for item in graph.initializer:
            array = onnx.numpy_helper.to_array(item)
            large = f"<{list(array.shape)} up to {abs(array.astype(float)).max(initial=0):.2g}>"
            shown[item.name] = large if array.size > 4 else " ".join(str(array).split())
        lines = []
        for node in graph.node:
            operands = [shown.get(name, name.removesuffix(":0")) for name in node.input]
            operands += [f"{item.name}={onnx.helper.get_attribute_value(item)}" for item in node.attribute]
            lines.append(f"{node.name}({', '.join(operands)})")
        used = {size for item in graph.input for size in self.shapes[item.name] if is_open(size)}
        return "\n".join([*lines, *(f"{size} by run: {self.sizes[size]}" for size in sorted(used))])

    def pick(self, options):
        return options[self.below(len(options))]

    def below(self, limit):
        return int(self.random.integers(limit))

    def in_runs(self, size):
        return self.sizes[size] if is_open(size) else (size,) * len(RUNS)

    def open_size(self, in_runs):
        name = f"s{len(self.sizes)}"
        self.sizes[name] = tuple(in_runs)
        return name

    def derived(self, size, function):
        return self.open_size(map(function, self.sizes[size])) if is_open(size) else function(size)

    def count(self, shape):
        return math.prod(max(self.in_runs(size)) for size in shape)

    def normal(self, shape):
        return self.random.standard_normal(shape).astype(np.float32)

    def input(self, shape):
        name = self.graph.input(np.zeros(0, np.float32), shape)
        self.shapes[name] = list(shape)
        return name

    def operand(self, shape, scale=1.0):
        if any(map(is_open, shape)) or self.below(3) == 0:
            return self.input(shape) if scale == 1 else self.graph.add("Mul", self.input(shape), scale)
        return Fixed(self.normal(shape) * np.float32(scale))

    def scale(self):
        return self.pick(_SCALES) if self.has_extreme_scales and self.below(2) else 1.0

    def fixed_axis(self, shape, least=1):
        axes = [axis for axis, size in enumerate(shape) if not is_open(size) and size >= least]
        return self.pick(axes) if axes else None

    def product(self, op, x, shape, columns, trailing, **settings):
        """With weights of this shape, and then what may be folded into them.

        `columns` is an axis of the weights, and `trailing` counts the result's axes after its columns.
        The input, the weights and the scale may each be extreme, while the result is ordinary.
        """
        add, width = self.graph.add, shape[columns]
        before, own = self.scale(), self.scale()
        before = before if 1e-35 < before * own < 1e35 else 1 / own
        weights = self.normal(shape) * np.float32(own / math.sqrt(max(math.prod(shape) / width, 1)))
        if self.has_extreme_scales and self.below(4) == 0:  # a dead channel
            np.moveaxis(weights, columns, 0)[0] = self.pick([0, 1e-40])
        bias = [self.operand([width], before * own)] * (op != "MatMul" and self.below(2))
        x = add(op, x if before == 1 else add("Mul", x, before), Fixed(weights), *bias, **settings)
        each, after = [width, *[1] * trailing], 1 / (before * own)
        scale = self.normal(self.pick([each, [1]]))
        if self.has_extreme_scales and self.below(4) == 0:
            scale.flat[0] = self.pick([0, 0, np.inf])
        match self.below(5):
            case 0:
                return add("Div", x, Fixed(scale / np.float32(after)))
            case 1:
                return add("Add", add("Mul", x, Fixed(scale * np.float32(after))), self.operand(each))
            case 2 if trailing:
                gain, shift, mean, deviation = self.normal([4, width])
                statistics = gain * np.float32(after), shift, mean / np.float32(after), deviation**2
                return add("BatchNormalization", x, *map(Fixed, statistics))
        return x if after == 1 else add("Mul", x, after)

    def step_unary(self, x, shape):
        op = self.pick(["Relu", "Relu", "Tanh", "Sigmoid", "Abs", "Gelu", "HardSwish", "Sin", "LeakyRelu"])
        return self.graph.add(op, x), shape

    def step_scale(self, x, shape):
        scale = self.scale() * 1.5
        return self.graph.add("Div", self.graph.add("Mul", x, scale), scale * self.pick([-2, 1])), shape

    def step_broadcast(self, x, shape):
        other = [size if self.below(2) else 1 for size in shape][self.below(len(shape)) :]
        op = self.pick(["Add", "Mul", "Sub", "Max", "Div"])
        return self.graph.add(op, x, self.operand(other)), shape

    def step_broadcast_at_run_time(self, x, shape):
        """Along an open size that is 1 in some runs."""
        axis = self.below(len(shape))
        other = self.open_size(self.pick([size, 1]) for size in self.in_runs(shape[axis]))
        return self.graph.add(self.pick(["Add", "Mul"]), x, self.input([other, *shape[axis + 1 :]])), shape

    def step_against_one_slice(self, x, shape):
        start, end = self.pick([(0, 1), (-1, _FAR)])
        one = self.graph.add("Slice", x, [start], [end], [self.below(len(shape))])
        if self.below(2):
            return self.graph.add("Sub", x, one), shape
        axes = "abcde"[: len(shape)]
        kept = axes[: len(shape) - self.below(2)]
        return self.graph.add("Einsum", one, x, equation=f"{axes},{axes}->{kept}"), shape[: len(kept)]

    def step_rejoin(self, x, shape):
        earlier = [name for name, other in self.values if other == shape]
        return self.graph.add(self.pick(["Add", "Min"]), x, self.pick(earlier)), shape

    def step_select(self, x, shape):
        chosen = self.graph.add("Greater", self.input(shape[-1:]), 0.0)
        return self.graph.add("Where", chosen, x, self.pick([self.graph.add("Neg", x), 0.0])), shape

    def step_transpose(self, x, shape):
        order = self.random.permutation(len(shape)).tolist()
        return self.graph.add("Transpose", x, perm=order), [shape[axis] for axis in order]

    def step_reshape(self, x, shape):
        axis = self.below(len(shape))
        if 0 in shape or any(map(is_open, shape[axis : axis + 2])) or sum(map(is_open, shape[axis:])) > 1:
            return None
        total = math.prod(shape[axis : axis + 2])
        first = self.pick([factor for factor in range(1, total + 1) if total % factor == 0])
        shape[axis : axis + 2] = self.pick([[total], [first, total // first]])
        target = [0] * axis + [-1 if is_open(size) else size for size in shape[axis:]]
        return (self.graph.add("Reshape", x, target), shape) if len(shape) <= 5 else None

    def step_unsqueeze(self, x, shape):
        axis = self.below(len(shape) + 1)
        if len(shape) > 4:
            return None
        shape.insert(axis, self.pick([1, 3]))
        stretch = [size if place == axis else 1 for place, size in enumerate(shape)]
        return self.graph.add("Expand", self.graph.add("Unsqueeze", x, [axis]), stretch), shape

    def step_slice(self, x, shape):
        axis, step = self.below(len(shape)), self.pick([1, 1, 2, -1, -3])
        forwards = [(0, 1), (1, _FAR), (0, -1), (-3, _FAR), (2, 6), (1, -1)]
        start, end = self.pick(forwards if step > 0 else [(-1, -_FAR), (4, 0), (_FAR, -4)])
        shape[axis] = self.derived(shape[axis], lambda size: len(range(size)[start:end:step]))
        return self.graph.add("Slice", x, [start], [end], [axis], [step]), shape

    def step_slice_a_share(self, x, shape):
        """Its length is computed in floats."""
        add, axis, share = (
            self.graph.add,
            self.below(len(shape)),
            np.float32(self.pick([0.2, 0.6, 0.7, 1 / 3])),
        )
        length = add("Cast", add("Gather", add("Shape", x), [axis]), to=onnx.TensorProto.FLOAT)
        end = add("Cast", add("Ceil", add("Mul", length, Fixed(share))), to=onnx.TensorProto.INT64)
        shape[axis] = self.derived(shape[axis], lambda size: math.ceil(np.float32(size) * share))
        return add("Slice", x, [0], end, [axis]), shape

    def step_add_positions(self, x, shape):
        """They pass through integers of more than 32 bits."""
        add, rate = self.graph.add, self.pick([1, 48_000, 10**10])
        length = add("Gather", add("Shape", x), -1)
        ticks = add("Mul", add("Add", add("Range", 0, length, 1), length), rate)
        return add("Add", x, add("Mul", add("Cast", ticks, to=onnx.TensorProto.FLOAT), 0.1 / rate)), shape

    def step_pad(self, x, shape):
        axis, pads = self.below(len(shape)), [self.below(3), self.below(3)]
        has_room = min(self.in_runs(shape[axis])) >= 3 and 0 not in shape
        mode = self.pick(["constant", "reflect", "edge"]) if has_room else "constant"
        shape[axis] = self.derived(shape[axis], lambda size: size + sum(pads))
        return self.graph.add("Pad", x, pads, self.pick([0.0, 0.5]), [axis], mode=mode), shape

    def step_concat(self, x, shape):
        axis, extra = self.below(len(shape)), self.pick([0, 1, 3, 8])
        other = self.operand([*shape[:axis], extra, *shape[axis + 1 :]])
        shape[axis] = self.derived(shape[axis], lambda size: 2 * size + extra)
        return self.graph.add("Concat", x, other, self.graph.add("Cos", x), axis=axis), shape

    def step_branches(self, x, shape):
        """Products, and what is no product, joined along their channels."""
        axis = 1 if len(shape) == 4 and self.below(3) else len(shape) - 1
        if is_open(shape[axis]) or 0 in shape:
            return None
        parts, widths = [], []
        for _ in range(self.pick([2, 2, 3])):
            width, side = self.pick([8, 16, 24, 5]), self.pick([1, 3])
            if self.below(4) == 0:
                part, width = self.pick([x, self.graph.add("Sin", x)]), shape[axis]
            elif axis == len(shape) - 1:
                part = self.product("MatMul", x, [shape[axis], width], 1, 0)
            else:
                part = self.product("Conv", x, [width, shape[1], side, side], 0, 2, pads=[side // 2] * 4)
            parts, widths = [*parts, part], [*widths, width]
            if self.below(5) == 0:  # it may have another reader
                self.values.append((part, [*shape[:axis], width, *shape[axis + 1 :]]))
        shape[axis] = sum(widths)
        return self.graph.add("Concat", *parts, axis=axis), shape

    def step_shuffle(self, x, shape):
        axis, turns = self.pick([1 % len(shape), len(shape) - 1]), self.pick([2, 3, 4])
        if is_open(size := shape[axis]) or not size or size % turns:
            return None
        order = [*range(axis), *range(axis + 1, len(shape)), axis]
        moved, kept = self.graph.add("Transpose", x, perm=order), [0] * (len(shape) - 1)
        split = self.graph.add("Reshape", moved, [*kept, turns, size // turns])
        turned = self.graph.add("Transpose", split, perm=[*range(len(kept)), len(kept) + 1, len(kept)])
        whole = self.graph.add("Reshape", turned, [*kept, size])
        return self.graph.add("Transpose", whole, perm=np.argsort(order).tolist()), shape

    def step_gather(self, x, shape):
        if (axis := self.fixed_axis(shape)) is None:
            return None
        indices = self.random.integers(-shape[axis], shape[axis], self.pick([1, 3, 8]))
        shape[axis] = len(indices)
        return self.graph.add("Gather", x, Fixed(indices), axis=axis), shape

    def step_reduce(self, x, shape):
        axes, keep = {self.below(len(shape)), self.below(len(shape))}, self.below(2)
        op = self.pick(["ReduceSum", "ReduceMean", "ReduceMax", "ReduceL2"])
        reduced = [1 if axis in axes else size for axis, size in enumerate(shape) if keep or axis not in axes]
        return self.graph.add(op, x, sorted(axes), keepdims=keep), reduced

    def step_softmax(self, x, shape):
        return self.graph.add(self.pick(["Softmax", "LogSoftmax"]), x, axis=self.below(len(shape))), shape

    def step_norm(self, x, shape):
        add, epsilon = self.graph.add, self.pick([0.1, 1e-5])
        if shape[-1] == 0:
            return None
        if self.below(2):
            return add("LayerNormalization", x, self.operand(shape[-1:]), epsilon=epsilon), shape
        axis = [self.pick([len(shape) - 1, self.below(len(shape))])]
        centred = add("Sub", x, add("ReduceMean", x, axis)) if self.below(2) else x
        variance = add("ReduceMean", add("Mul", centred, centred), axis)
        return add("Div", centred, add("Sqrt", add("Add", variance, epsilon))), shape

    def step_running_sum(self, x, shape):
        return self.graph.add("Tanh", self.graph.add("CumSum", x, self.below(len(shape)))), shape

    def step_matmul(self, x, shape):
        width = self.pick([*_SIZES, 64])
        if len(shape) < 2:
            return None
        if is_open(shape[-1]) or self.below(3) == 0:
            batch = [size if self.below(2) else 1 for size in shape[:-2]] * self.below(2)
            y = self.graph.add("MatMul", x, self.operand([*batch, shape[-1], width], 0.3))
        else:
            y = self.product(
                self.pick(["MatMul", "Gemm"][: 1 + (len(shape) == 2)]), x, [shape[-1], width], 1, 0
            )
        return y, [*shape[:-1], width]

    def step_attention(self, x, shape):
        """Over itself or other keys, of which there may be none. A mask may hide all of a row."""
        add, rank = self.graph.add, len(shape)
        if rank < 2:
            return None
        length = self.pick([shape[-2], shape[-2], "n", 9])
        if self.count([*shape[:-1], length]) > _LARGEST:
            return None
        if length != shape[-2]:
            query, key, value = x, *(self.input([*shape[:-2], length, shape[-1]]) for _ in "kv")
        elif is_open(shape[-1]) or self.below(2):
            query, key, value = x, add("Tanh", x), x
        else:  # three products of one matrix are merged
            shape[-1], depth = self.pick([4, 8, 16]), shape[-1]
            query, key, value = (self.product("MatMul", x, [depth, shape[-1]], 1, 0) for _ in "qkv")
        scores = add("MatMul", query, add("Transpose", key, perm=[*range(rank - 2), rank - 1, rank - 2]))
        scores = add(*self.pick([("Mul", scores, 0.1), ("Div", scores, 4.0)]))
        hidden = add("Greater", self.input([self.pick([1, shape[-2]]), length]), self.pick([-1.0, 0.5]))
        low = self.pick([-np.inf, _LOWEST, -1e4])
        masked = [add("Where", hidden, low, scores), add("Add", scores, add("Where", hidden, low, 0.0))]
        shares = add("Softmax", self.pick([scores, *masked]))
        if self.below(2):
            shares = add("Where", add("IsNaN", shares), 0.0, shares)
        return add("MatMul", shares, value), shape

    def step_conv(self, x, shape):
        if len(shape) not in (3, 4) or is_open(shape[1]) or 0 in shape:
            return None
        group = self.pick([1, 1, shape[1], *(shape[1] // size for size in (4, 8) if shape[1] % size == 0)])
        filters = self.pick(_SIZES) if group == 1 else shape[1]
        kernel, strides = ([self.pick(options) for _ in shape[2:]] for options in ([1, 2, 3], [1, 2]))
        settings = {"group": group, "strides": strides, "auto_pad": "SAME_UPPER"}
        y = self.product("Conv", x, [filters, shape[1] // group, *kernel], 0, len(kernel), **settings)
        image = [
            size if stride == 1 else self.derived(size, lambda size: -(-size // 2))
            for size, stride in zip(shape[2:], strides, strict=True)
        ]
        return y, [shape[0], filters, *image]

    def step_wide_conv(self, x, shape):
        """Enough channels for Winograd's transforms."""
        if len(shape) != 4 or is_open(shape[1]) or 0 in shape:
            return None
        if shape[1] not in (16, 24):
            x, shape[1] = self.product("Conv", x, [16, shape[1], 1, 1], 0, 2), 16
        filters = self.pick([16, 17, 24])
        return self.product("Conv", x, [filters, shape[1], 3, 3], 0, 2, pads=[1] * 4), [
            shape[0],
            filters,
            *shape[2:],
        ]

    def step_transposed_conv(self, x, shape):
        if len(shape) not in (3, 4) or is_open(shape[1]) or 0 in shape:
            return None
        rank, filters = len(shape) - 2, self.pick([1, 3, 8])
        taps, stride = self.pick([(2, 2), (3, 2), (4, 2), (3, 1), (1, 2), (2, 3)])
        pad = self.below(2) * (taps > 2)
        settings = {"strides": [stride] * rank, "pads": [pad] * 2 * rank}
        y = self.product("ConvTranspose", x, [shape[1], filters, *[taps] * rank], 1, rank, **settings)
        image = [
            self.derived(size, lambda size: max((size - 1) * stride + taps - 2 * pad, 0))
            for size in shape[2:]
        ]
        return y, [shape[0], filters, *image]

    def step_pool(self, x, shape):
        if len(shape) not in (3, 4) or 0 in shape:
            return None
        rank = len(shape) - 2
        op = self.pick(["MaxPool", "AveragePool"])
        return self.graph.add(op, x, kernel_shape=[3] * rank, pads=[1] * 2 * rank), shape

    def codes(self, shape):
        """Small enough that ONNX Runtime's pairs of products can't saturate on any CPU."""
        return Fixed(self.random.integers(-63, 64, shape).astype(np.int8))

    def step_quantise_and_back(self, x, shape):
        add, kind = self.graph.add, self.pick([np.uint8, np.int8])
        grid = self.pick([0.03, 0.125]), Fixed(kind(np.iinfo(kind).min + self.pick([0, 100, 128])))
        codes = add("QuantizeLinear", x, *grid)
        if len(shape) < 2 or is_open(shape[-1]) or self.below(3) == 0:
            return add("DequantizeLinear", codes, *grid), shape
        width = self.pick(_SIZES)
        weights = self.codes([shape[-1], width]), Fixed(abs(self.normal([width])) / 100 + np.float32(1e-3))
        if self.below(2):
            y = add(
                "MatMul", add("DequantizeLinear", codes, *grid), add("DequantizeLinear", *weights, axis=1)
            )
        else:
            codes = add("QLinearMatMul", codes, *grid, weights[0], 0.007, Fixed(np.int8(0)), *grid)
            y = add("DequantizeLinear", codes, *grid)
        return y, [*shape[:-1], width]

    def step_integer_product(self, x, shape):
        """As dynamic quantisation writes it."""
        add, width = self.graph.add, self.pick(_SIZES)
        if len(shape) < 2 or is_open(shape[-1]):
            return None
        codes, scale, zero = add("DynamicQuantizeLinear", x, outputs=3)
        sums = add(
            "MatMulInteger", codes, self.codes([shape[-1], width]), zero, Fixed(np.int8(self.below(3)))
        )
        y = add("Mul", add("Cast", sums, to=onnx.TensorProto.FLOAT), add("Mul", scale, 0.01))
        return y, [*shape[:-1], width]
