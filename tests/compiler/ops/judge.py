"""What a graph may answer, given how much rounding can change it.

ONNX Runtime runs it a node at a time, once as it is and ten times with every operand shaken by a few
roundings. An element may be off by a multiple of what the shaking did to it. Where ONNX leaves a value open,
or it rests on the order of a sum that overflows, the trials are given values of every kind. An element is
not judged if it is then finite in some trials and not in others.
"""

from dataclasses import dataclass

import numpy as np
import onnx
from onnxruntime.capi import onnxruntime_pybind11_state as refusals

from tests.compiler.ops.models import open_onnx_runtime

_PAIRS = 5  # of trials, shaken in opposite directions
_MARGIN = 6
_FLOAT = np.finfo(np.float32)
_ROUNDING = {"fp32": 2.0**-20, "fp16": 2.0**-10}
_UNDERFLOW = {"fp32": 0.0, "fp16": 2.0**-23}
_ANYTHING = np.array([0, np.nan, np.inf, -np.inf, 1, -1, 1e9, -1e9, 0, 0, 0], np.float32)

_PRODUCTS = {"MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose"}
_SUMS = _PRODUCTS | {"ReduceSum", "ReduceMean", "AveragePool", "CumSum"}
_MAY_OVERFLOW = {"Add", "Sub", "Mul", "Div", "BatchNormalization", "LogSoftmax"}
_APPROXIMATED = {"Tanh", "Sigmoid", "Gelu", "HardSwish", "Sin", "Cos", "LogSoftmax"}  # to an absolute error
_ROUND = {"QuantizeLinear", "DynamicQuantizeLinear", "QLinearMatMul"}
# For these values of the first operand, ONNX gives no answer, or its formula and its limit differ.
_LEFT_OPEN = {
    "MaxPool": lambda x: ~(x > _FLOAT.min),
    "ReduceMax": np.isnan,
    "QuantizeLinear": np.isnan,
    "Gelu": np.isneginf,
    "HardSwish": np.isneginf,
    "DynamicQuantizeLinear": lambda x: ~(abs(x) < _FLOAT.max / 2),
    "ReduceL2": lambda x: abs(x) > 1e17,
    "LayerNormalization": lambda x: abs(x) > 1e17,
}


class UnjudgedError(Exception):
    """ONNX Runtime refuses these inputs, as it does an empty image."""


@dataclass(frozen=True)
class Expected:
    name: str
    values: np.ndarray
    tolerance: np.ndarray  # infinite where any answer will do

    def complaint(self, actual):
        if (actual.shape, actual.dtype) != (self.values.shape, self.values.dtype):
            return f"{self.name} is {actual.dtype}{actual.shape}, not {self.values.dtype}{self.values.shape}"
        with np.errstate(all="ignore"):
            near = abs(actual.astype(float) - self.values) <= self.tolerance
        wrong = ~(near | _same(actual, self.values) | np.isinf(self.tolerance))
        if not wrong.any():
            return None
        first = tuple(np.argwhere(wrong)[0].tolist())
        return (
            f"{self.name}{list(actual.shape)} is wrong in {wrong.sum()} places. At {list(first)} it is "
            f"{actual[first]:.7g}, not {self.values[first]:.7g} ± {self.tolerance[first]:.2g}"
        )


class Judge:
    """Each value is an array whose first axis counts the trials."""

    def __init__(self, model, precision="fp32"):
        self._model, self._precision = model, precision
        self._random, self._sessions = np.random.default_rng(0), {}

    def expect(self, feeds):
        graph = self._model.graph
        arrays = {item.name: onnx.numpy_helper.to_array(item) for item in graph.initializer} | feeds
        values = {name: np.stack([array] * len(_ANYTHING)) for name, array in arrays.items()}
        varying = set(feeds)  # what is made of sizes and constants alone is exact
        with np.errstate(all="ignore"):
            for node in graph.node:
                operands = [values[name] for name in node.input]
                if node.op_type == "Shape" or varying.isdisjoint(node.input):
                    results = self._run(node, operands)
                else:
                    stored = [name in varying or node.op_type in _PRODUCTS for name in node.input]
                    results = self._run_roughly(node, [*map(self._shaken, operands, stored)])
                    varying.update(node.output)
                values.update(zip(node.output, results, strict=True))
            return [_summary(item.name, self._shaken(values[item.name], True)) for item in graph.output]

    def _run(self, node, operands):
        names = [f"operand{number}" for number in range(len(operands))]
        try:
            if node.name not in self._sessions:
                self._sessions[node.name] = open_onnx_runtime(self._alone(node, names, operands))
            trials = [
                self._sessions[node.name].run(None, dict(zip(names, map(np.asarray, trial), strict=True)))
                for trial in zip(*operands, strict=True)
            ]
        except (refusals.Fail, refusals.InvalidArgument, refusals.RuntimeException) as error:
            raise UnjudgedError(f"{node.name}: {error}") from None
        return [np.stack(result) for result in zip(*trials, strict=True)]

    def _alone(self, node, names, operands):
        helper = onnx.helper
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(operand.dtype), None)
            for name, operand in zip(names, operands, strict=True)
        ]
        graph = helper.make_graph(
            [node], "node", inputs, [onnx.ValueInfoProto(name=name) for name in node.output]
        )
        graph.node[0].input[:] = names
        return helper.make_model(
            graph, opset_imports=self._model.opset_import, ir_version=self._model.ir_version
        )

    def _run_roughly(self, node, operands):
        op, first = node.op_type, operands[0]
        if op in ("MatMulInteger", "QLinearMatMul") and not first.shape[-1]:
            raise UnjudgedError(f"{node.name}: ONNX Runtime leaves a sum of no terms unwritten")
        if op in _ROUND:  # so that whatever could round the other way does so in some trial
            operands = [*map(_exaggerated, operands)]
        if op == "Einsum" and len({*node.attribute[0].s.split(b"->")[0].split(b",")}) == 1:
            # Along a broadcast axis ONNX Runtime would add before it multiplies, and lose a NaN.
            operands = [*map(np.array, np.broadcast_arrays(*operands))]
        if op in _LEFT_OPEN:
            operands[0] = _doubted(operands[0], _LEFT_OPEN[op](first))
        result, *others = self._run(node, operands)
        if result.dtype != np.float32 or not result.size:
            return [result, *others]
        error = np.where(result != 0, float(_FLOAT.smallest_normal), 0)
        if op in _SUMS:
            (terms,) = self._run(node, [_magnitude(item[:1]) for item in operands])
            result = _doubted(result, (terms > _FLOAT.max / 2) | (op == "ReduceMean" and not first.size))
            error = _FLOAT.smallest_normal * (terms > 0) + _ROUNDING["fp32"] / 2 * _with_neighbours(op, terms)
        elif op in _MAY_OVERFLOW:
            # With operands of 0 or ±1 in their place, only an infinity that isn't an overflow remains.
            (tamed,) = self._run(node, [np.where(np.isinf(item), item, np.sign(item)) for item in operands])
            result = _doubted(result, ~np.isfinite(result) & np.isfinite(tamed))
        elif op == "Softmax":
            error = _FLOAT.smallest_normal * np.isfinite(first)
        elif op == "ReduceL2":
            error = np.sqrt(_FLOAT.smallest_normal)
        if op in _APPROXIMATED:
            error = _ROUNDING[self._precision] / 2
        result = self._moved(result, error)
        return [_doubted(result, _is_undecided(result)), *others]

    def _shaken(self, trials, may_be_half):
        if trials.dtype != np.float32:
            return trials
        precision = self._precision if may_be_half else "fp32"
        return self._moved(trials, _ROUNDING[precision] * abs(trials) + _UNDERFLOW[precision] * (trials != 0))

    def _moved(self, trials, error):
        noise = self._random.standard_normal((_PAIRS, *trials.shape[1:]), np.float32)
        noise = np.concatenate([np.zeros_like(noise[:1]), noise, -noise])
        moved = (trials + noise * error).clip(_FLOAT.min, _FLOAT.max).astype(np.float32)
        return np.where(np.isfinite(trials) & np.isfinite(error), moved, trials)


def _same(left, right):
    return (left == right) | (np.isnan(left) & np.isnan(right))


def _is_undecided(trials):
    return ~np.isfinite(trials).all(0) & ~_same(trials, trials[0]).all(0)


def _doubted(trials, where):
    """`where` may have an axis of trials. The last trial keeps ONNX Runtime's own values."""
    where = np.broadcast_to(where, trials.shape).any(0)
    doubted = np.where(where, _ANYTHING.reshape(-1, *[1] * where.ndim), trials)
    return np.concatenate([doubted[:-1], trials[-1:]])


def _exaggerated(trials):
    if trials.dtype != np.float32:
        return trials
    return np.where(np.isfinite(trials).all(0), trials[0] + _MARGIN * (trials - trials[0]), trials)


def _magnitude(array):
    return np.where(np.isfinite(array), abs(array), 0) if array.dtype == np.float32 else array


def _with_neighbours(op, terms):
    """Winograd's rounding goes by the pixels around too. An outlier among them excuses nothing."""
    if op != "Conv":
        return terms
    return terms + 2 * np.median(terms, axis=tuple(range(3, terms.ndim)), keepdims=True)


def _summary(name, trials):
    spread = np.nan_to_num(abs(trials.astype(float) - trials[0]).max(0), nan=0)
    return Expected(name, np.asarray(trials[0]), np.where(_is_undecided(trials), np.inf, _MARGIN * spread))
