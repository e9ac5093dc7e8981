"""ResNet-50 and BERT-base with every node of a real export, and thin random weights."""

from tests.small_models import parse_model


class Network:
    def __init__(self, *inputs):
        self.inputs, self.nodes = list(inputs), []

    def weight(self, *shape):
        self.inputs.append(f"float{list(shape)} W{len(self.inputs)}")
        return f"W{len(self.inputs) - 1}"

    def add(self, operator, *operands, **attributes):
        settings = ", ".join(f"{name} = {value}" for name, value in attributes.items())
        operator += f"<{settings}>" * bool(settings)
        self.nodes.append(f"n{len(self.nodes)} = {operator}({', '.join(operands)})")
        return f"n{len(self.nodes) - 1}"

    def number(self, value):
        return self.add("Constant", value_float=value)

    def integers(self, *values):
        return self.add("Constant", value_ints=list(values))

    def model(self, output):
        return parse_model(", ".join(self.inputs), " ".join(self.nodes), output)


def resnet50(batch, width=16):
    """The real one has a width of 64."""
    net = Network(f"float[{batch}, 3, 224, 224] pixels")

    def convolve(x, channels, filters, size, stride=1):
        weights = net.weight(filters, channels, size, size)
        x = net.add("Conv", x, weights, strides=[stride] * 2, pads=[size // 2] * 4)
        scale, shift, mean, spread = (net.weight(filters) for _ in range(4))
        return net.add("BatchNormalization", x, scale, shift, mean, net.add("Exp", spread))

    x = net.add("Relu", convolve("pixels", 3, width, 7, 2))
    x, channels = net.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), width
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            inner, stride = width << stage, 2 if stage and not block else 1
            branch = net.add("Relu", convolve(x, channels, inner, 1))
            branch = net.add("Relu", convolve(branch, inner, inner, 3, stride))
            branch = convolve(branch, inner, 4 * inner, 1)
            shortcut = x if block else convolve(x, channels, 4 * inner, 1, stride)
            x, channels = net.add("Relu", net.add("Add", branch, shortcut)), 4 * inner
    pooled = net.add("Flatten", net.add("GlobalAveragePool", x))
    return net.model(net.add("Gemm", pooled, net.weight(1000, channels), net.weight(1000), transB=1))


def bert_base(batch, length, heads=2):
    """Norms, GELU and attention are spelled out. The real one has 12 heads."""
    net = Network(*(f"int64[{batch}, {length}] {name}" for name in ("ids", "mask", "types")))
    width, last = 64 * heads, net.integers(-1)

    def linear(x, rows, columns):
        return net.add("Add", net.add("MatMul", x, net.weight(rows, columns)), net.weight(columns))

    def norm(x):
        centred = net.add("Sub", x, net.add("ReduceMean", x, last))
        variance = net.add("ReduceMean", net.add("Pow", centred, net.number(2.0)), last)
        x = net.add("Div", centred, net.add("Sqrt", net.add("Add", variance, net.number(1e-12))))
        return net.add("Add", net.add("Mul", x, net.weight(width)), net.weight(width))

    def split(x, order):
        shape = net.add("Concat", net.add("Shape", x, end=2), net.integers(heads, 64), axis=0)
        return net.add("Transpose", net.add("Reshape", linear(x, width, width), shape), perm=order)

    positions = net.add("Slice", net.weight(512, width), net.integers(0), net.add("Shape", "ids", start=1))
    words, kinds = (
        net.add("Gather", net.weight(99, width), "ids"),
        net.add("Gather", net.weight(2, width), "types"),
    )
    x = norm(net.add("Add", net.add("Add", words, kinds), positions))
    seen = net.add("Cast", net.add("Unsqueeze", "mask", net.integers(1, 2)), to=1)
    bias = net.add("Mul", net.add("Sub", net.number(1.0), seen), net.number(-3.4e38))
    for _ in range(12):
        query, key, value = split(x, [0, 2, 1, 3]), split(x, [0, 2, 3, 1]), split(x, [0, 2, 1, 3])
        scores = net.add("Add", net.add("Div", net.add("MatMul", query, key), net.number(8.0)), bias)
        mixed = net.add("Transpose", net.add("MatMul", net.add("Softmax", scores), value), perm=[0, 2, 1, 3])
        x = norm(net.add("Add", linear(net.add("Reshape", mixed, net.add("Shape", x)), width, width), x))
        wide = linear(x, width, 4 * width)
        gate = net.add("Add", net.add("Erf", net.add("Div", wide, net.number(1.4142135))), net.number(1.0))
        gelu = net.add("Mul", net.add("Mul", wide, gate), net.number(0.5))
        x = norm(net.add("Add", linear(gelu, 4 * width, width), x))
    return net.model(x)
