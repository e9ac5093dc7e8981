"""Seeded random graphs: odd, empty and open sizes, broadcasts, views, reductions and products."""

import numpy as np

from tests.ops.models import Fixed, Graph

OPEN = "open"
_SIZES = [1, 1, 2, 3, 4, 5, 7, 8, 16, 17, 33]
_LARGEST = 20_000


class RandomGraph:
    """Each step takes a value and its shape, and gives another pair, or None where it doesn't apply."""

    def __init__(self, seed, steps=9):
        self.random = np.random.default_rng(seed)
        self.graph, self.shapes = Graph(), {}
        shape = [self.pick(_SIZES) for _ in range(self.pick([1, 2, 3, 4, 4]))]
        shape[self.below(len(shape))] = self.pick([OPEN, OPEN, OPEN, OPEN, 3, 0])
        while self.count(shape) > _LARGEST:
            shape[shape.index(max(size for size in shape if size != OPEN))] = 3
        self.values = [(self.input(shape), shape)]
        moves = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        while len(self.values) <= steps:
            name, shape = self.values[-1] if self.random.random() < 0.8 else self.pick(self.values)
            made = self.pick(moves)(name, list(shape)) if shape else self.step_unsqueeze(name, [])
            if made and self.count(made[1]) <= _LARGEST:
                self.values.append(made)
        self.model = self.graph.model(*dict.fromkeys([self.values[-1][0], self.pick(self.values[1:])[0]]))

    def feeds(self, open_size):
        return {
            name: self.normal([open_size if size == OPEN else size for size in shape])
            for name, shape in self.shapes.items()
        }

    def pick(self, options):
        return options[self.below(len(options))]

    def below(self, limit):
        return int(self.random.integers(limit))

    def count(self, shape):
        return np.prod([9 if size == OPEN else size for size in shape])

    def normal(self, shape):
        return self.random.standard_normal(shape).astype(np.float32)

    def input(self, shape):
        name = self.graph.input(np.zeros(0, np.float32), shape)
        self.shapes[name] = list(shape)
        return name

    def operand(self, shape, scale=1.0):
        if OPEN in shape or self.below(3) == 0:
            return self.graph.add("Mul", self.input(shape), scale)
        return Fixed(self.normal(shape) * np.float32(scale))

    def fixed_axis(self, shape, least=1):
        axes = [axis for axis, size in enumerate(shape) if size != OPEN and size >= least]
        return self.pick(axes) if axes else None

    def step_unary(self, x, shape):
        return self.graph.add(
            self.pick(["Relu", "Tanh", "Sigmoid", "Abs", "Gelu", "HardSwish", "Sin"]), x
        ), shape

    def step_broadcast(self, x, shape):
        other = [size if self.below(2) else 1 for size in shape][self.below(len(shape)) :]
        return self.graph.add(self.pick(["Add", "Mul", "Sub", "Max"]), x, self.operand(other)), shape

    def step_rejoin(self, x, shape):
        earlier = [name for name, other in self.values if other == shape]
        return self.graph.add(self.pick(["Add", "Min"]), x, self.pick(earlier)), shape

    def step_select(self, x, shape):
        chosen = self.graph.add("Greater", self.input(shape[-1:]), 0.0)
        return self.graph.add("Where", chosen, x, self.graph.add("Neg", x)), shape

    def step_transpose(self, x, shape):
        order = self.random.permutation(len(shape)).tolist()
        return self.graph.add("Transpose", x, perm=order), [shape[axis] for axis in order]

    def step_reshape(self, x, shape):
        axis = self.below(len(shape))
        if 0 in shape or OPEN in shape[axis : axis + 2]:
            return None
        total = int(np.prod(shape[axis : axis + 2]))
        first = self.pick([factor for factor in range(1, total + 1) if total % factor == 0])
        shape[axis : axis + 2] = self.pick([[total], [first, total // first]])
        return self.graph.add("Reshape", x, [-1 if size == OPEN else size for size in shape]), shape

    def step_unsqueeze(self, x, shape):
        axis = self.below(len(shape) + 1)
        if len(shape) > 4:
            return None
        shape.insert(axis, self.pick([1, 3]))
        stretch = [1 if size == OPEN or place != axis else size for place, size in enumerate(shape)]
        return self.graph.add("Expand", self.graph.add("Unsqueeze", x, [axis]), stretch), shape

    def step_slice(self, x, shape):
        if (axis := self.fixed_axis(shape, 2)) is None:
            return None
        start, step = self.below(shape[axis]), self.pick([1, 1, 2, -1, -3])
        end = 99999 * int(np.sign(step))
        shape[axis] = len(range(shape[axis])[start:end:step])
        return self.graph.add("Slice", x, [start], [end], [axis], [step]), shape

    def step_pad(self, x, shape):
        if (axis := self.fixed_axis(shape, 3)) is None or 0 in shape:
            return None
        pads = [self.below(3), self.below(3)]
        shape[axis] += sum(pads)
        return self.graph.add(
            "Pad", x, pads, 0.5, [axis], mode=self.pick(["constant", "reflect", "edge"])
        ), shape

    def step_concat(self, x, shape):
        if (axis := self.fixed_axis(shape)) is None:
            return None
        other = [*shape[:axis], self.pick([0, 1, 3, 8]), *shape[axis + 1 :]]
        shape[axis] = 2 * shape[axis] + other[axis]
        return self.graph.add("Concat", x, self.operand(other), self.graph.add("Cos", x), axis=axis), shape

    def step_gather(self, x, shape):
        if (axis := self.fixed_axis(shape)) is None:
            return None
        indices = self.random.integers(-shape[axis], shape[axis], self.pick([1, 3, 8]))
        shape[axis] = len(indices)
        return self.graph.add("Gather", x, Fixed(indices), axis=axis), shape

    def step_reduce(self, x, shape):
        axes, keep = {self.below(len(shape)), self.below(len(shape))}, self.below(2)
        op = "ReduceSum" if 0 in shape else self.pick(["ReduceMean", "ReduceMax", "ReduceL2"])
        reduced = [1 if axis in axes else size for axis, size in enumerate(shape) if keep or axis not in axes]
        return self.graph.add(op, x, sorted(axes), keepdims=keep), reduced

    def step_softmax(self, x, shape):
        return self.graph.add(self.pick(["Softmax", "LogSoftmax"]), x, axis=self.below(len(shape))), shape

    def step_norm(self, x, shape):
        if shape[-1] in (OPEN, 0):
            return None
        return self.graph.add("LayerNormalization", x, self.operand(shape[-1:]), epsilon=0.1), shape

    def step_running_sum(self, x, shape):
        return self.graph.add("Tanh", self.graph.add("CumSum", x, self.below(len(shape)))), shape

    def step_matmul(self, x, shape):
        if len(shape) < 2 or 0 in shape:
            return None
        width = self.pick(_SIZES)
        batch = [size if self.below(2) else 1 for size in shape[:-2]] * self.below(2)
        return self.graph.add("MatMul", x, self.operand([*batch, shape[-1], width], 0.3)), [
            *shape[:-1],
            width,
        ]

    def step_attention(self, x, shape):
        if len(shape) < 2 or 0 in shape or self.count([*shape[:-1], shape[-2]]) > _LARGEST:
            return None
        add, rank = self.graph.add, len(shape)
        keys = add("Transpose", add("Tanh", x), perm=[*range(rank - 2), rank - 1, rank - 2])
        return add("MatMul", add("Softmax", add("Mul", add("MatMul", x, keys), 0.1)), x), shape

    def step_conv(self, x, shape):
        if len(shape) not in (3, 4) or shape[1] == OPEN or 0 in shape:
            return None
        group = self.pick([1, 1, shape[1]])
        filters = self.pick(_SIZES) if group == 1 else group
        kernel = [self.pick([1, 2, 3]) for _ in shape[2:]]
        strides = [1 if size == OPEN else self.pick([1, 2]) for size in shape[2:]]
        weights = Fixed(self.normal([filters, shape[1] // group, *kernel]) * np.float32(0.2))
        settings = {"group": group, "strides": strides, "auto_pad": "SAME_UPPER"}
        image = [
            size if stride == 1 else -(-size // 2) for size, stride in zip(shape[2:], strides, strict=True)
        ]
        return self.graph.add("Conv", x, weights, self.operand([filters]), **settings), [
            shape[0],
            filters,
            *image,
        ]

    def step_pool(self, x, shape):
        if len(shape) not in (3, 4) or 0 in shape:
            return None
        rank = len(shape) - 2
        op = self.pick(["MaxPool", "AveragePool"])
        return self.graph.add(op, x, kernel_shape=[3] * rank, pads=[1] * 2 * rank), shape
