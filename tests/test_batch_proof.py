import pytest

from clinfer.assess.selftest.cases import parse_model
from tests.models import CPU, plan

ROWS = "float[n, 16] x"
ZERO = "zero = Constant<value_ints = [0]>()"
COUNT = "count = Shape<end = 1>(x)"
RECURRENT = "float[1, 32, 16] W, float[1, 32, 8] R"


def verdict(inputs, body):
    return plan(parse_model(inputs, body), CPU).why_rows_mix


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        (ROWS, "m = ReduceMax<axes = [1]>(x) y = Sub(x, m)"),
        (ROWS, "y = ArgMax<axis = 1>(x)"),
        (ROWS, "k = Constant<value_ints = [3]>() y, i = TopK(x, k)"),
        (ROWS, "a = Constant<value_int = 1>() y = CumSum(x, a)"),
        ("int64[n, s] ids, float[7, 4] Table", "y = Gather(Table, ids)"),
        ("float[n, 16] x, float[m, 16] z", "y = Add(x, z)"),
        ("float[n, 16] x, int64[n, 3] i", "y = GatherElements<axis = 1>(x, i)"),
        (
            "float[n, 3, h, w] x, float[8, 3, 3, 3] W",
            "c = Conv(x, W) p = MaxPool<kernel_shape = [3, 3]>(c) y = GlobalAveragePool(p)",
        ),
        (
            "float[n, s, 16] x, float[16, 16] W",
            "f = Flatten<axis = 2>(x) p = MatMul(f, W) shape = Shape(x) y = Reshape(p, shape)",
        ),
        (
            "float[n, s, 16] x, float[16, 16] W",
            "t = Transpose<perm = [1, 0, 2]>(x) f = Flatten<axis = 2>(t) p = MatMul(f, W) shape = Shape(t) "
            "r = Reshape(p, shape) y = Transpose<perm = [1, 0, 2]>(r)",
        ),
        (
            f"float[n, s, 16] x, {RECURRENT}",
            "t = Transpose<perm = [1, 0, 2]>(x) o, h = LSTM<hidden_size = 8>(t, W, R) "
            "y = Transpose<perm = [1, 0, 2]>(h)",
        ),
    ],
)
def test_independent_rows_are_proved(inputs, body):
    assert verdict(inputs, body) is None


@pytest.mark.parametrize(
    ("inputs", "body", "node"),
    [
        (ROWS, "m = ReduceMax<axes = [0]>(x) y = Sub(x, m)", "node 'm'"),
        (ROWS, "a = Constant<value_int = 0>() y = CumSum(x, a)", "node 'y'"),
        (ROWS, "y = Softmax<axis = 0>(x)", "node 'y'"),
        (ROWS, "t = Transpose(x) y = MatMul(x, t)", "node 'y'"),
        (ROWS, f"{COUNT} c = Cast<to = 1>(count) y = Div(x, c)", "node 'y'"),
        (ROWS, "e = EyeLike(x) y = Add(x, e)", "node 'y'"),
        (ROWS, "t = Transpose(x) shape = Shape(x) y = Reshape(t, shape)", "node 'y'"),
        (ROWS, "y = Transpose(x)", "node 'y'"),
        (ROWS, "y = Concat<axis = 0>(x, x)", "node 'y'"),
        (ROWS, "q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)", "node 'q'"),
        (ROWS, "r = RandomUniformLike(x) y = Add(x, r)", "node 'r'"),
        (ROWS, "i = NonZero(x) y = Transpose(i)", "node 'i'"),
        (ROWS, "y = Squeeze(x)", "node 'y'"),
        (
            ROWS,
            f"{ZERO} last = Constant<value_ints = [-1]>() far = Constant<value_ints = [-9999999999]>() "
            "y = Slice(x, last, far, zero, last)",
            "node 'y'",
        ),
        ("float[n, 16] x, int64[n] i", "y = Gather(x, i)", "node 'y'"),
        ("float[n, n] x", "y = Relu(x)", "input 'x'"),
        (f"float[n, s, 16] x, {RECURRENT}", "y = LSTM<hidden_size = 8>(x, W, R)", "node 'y'"),
        ("float[1, 16] x", "y = Relu(x)", "is fixed"),
    ],
)
def test_without_a_proof_the_node_is_named(inputs, body, node):
    assert node in verdict(inputs, body)
