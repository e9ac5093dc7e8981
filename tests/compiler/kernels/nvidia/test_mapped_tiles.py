from dataclasses import replace

import numpy as np
import pytest

from clinfer.assess.selftest.cases import CASES
from clinfer.compiler.kernels.families import costs_of
from clinfer.compiler.kernels.nvidia.tiles import MappedTiles
from clinfer.compiler.kernels.writer import KernelWriter, Tables
from clinfer.compiler.tuning.trial import Trial, agree
from tests.compiler.kernels.layers import product_of
from tests.small_models import NVIDIA, check, parse_model

SLICED = """from = Constant<value_ints = [8]>() to = Constant<value_ints = [272]>()
    axis = Constant<value_ints = [1]>() part = Slice(x, from, to, axis) y = MatMul(part, Weights)"""
LAYERS = {
    "cast": (
        "float16[512, 1024] x, float[1024, 256] Weights",
        "f = Cast<to = 1>(x) a = MatMul(f, Weights) y = Cast<to = 10>(a)",
    ),
    "bias and gelu": (
        "float[3, 256, 320] x, float[320, 768] Weights, float[768] Bias",
        "a = MatMul(x, Weights) b = Add(a, Bias) y = Gelu(b)",
    ),
    "ragged, with a residual": (
        "float[777, 328] x, float[328, 204] Weights, float[204] Bias, float[777, 204] rest",
        "a = Gemm(x, Weights, Bias) y = Add(a, rest)",
    ),
    "open rows": (
        "float[w, 3, 320] x, float[320, 391] Weights, float[391] Bias",
        "a = MatMul(x, Weights) y = Add(a, Bias)",
    ),
    "three tables": (
        "float[900, 320] x, float[320, 264] Weights, float[264] Bias, float[264] Scale, float[264] Shift",
        "a = Gemm(x, Weights, Bias) b = Tanh(a) c = Mul(b, Scale) y = Add(c, Shift)",
    ),
    "gate": (
        "float[640, 448] x, float[448, 208] Up, float[448, 208] Gate",
        "a = MatMul(x, Up) b = MatMul(x, Gate) c = Sigmoid(b) y = Mul(a, c)",
    ),
    "siblings": (
        "float[640, 320] x, float[320, 128] First, float[320, 192] Second, "
        "float[320, 64] Third, float[192] Scale",
        "a = MatMul(x, First) r = Relu(a) b = MatMul(x, Second) c = Tanh(b) "
        "z = Mul(c, Scale) u = MatMul(x, Third) y = Concat<axis = 1>(u, z, r)",
    ),
    "part of each row": ("float16[600, 320] x, float16[264, 192] Weights", SLICED),
    "pixels": (
        "float[2, 320, 19, 20] x, float[192, 320, 1, 1] Filters, float[192] Bias",
        "y = Conv(x, Filters, Bias)",
    ),
    "bytes": ("uint8[700, 656] x, int8[656, 264] Weights", "y = MatMulInteger(x, Weights)"),
}


def mapped_choices(sized, capabilities):
    return [item for item in costs_of(sized.group, capabilities, sized.work) if isinstance(item, MappedTiles)]


@pytest.mark.parametrize(
    ("name", "start", "pitch"),
    [("cast", 0, 1024), ("open rows", 0, 320), ("part of each row", 8, 320), ("pixels", 0, 320)],
)
def test_a_map_is_of_the_rows_as_they_lie(name, start, pitch):
    assert product_of(parse_model(*LAYERS[name])).group.core.dense_left == (start, pitch)


@pytest.mark.parametrize(
    "layer",
    [
        ("float[2, 256, 20, 20] x, float[192, 256, 3, 3] Filters", "y = Conv(x, Filters)"),
        ("float[2, 512, 320] x, float[2, 320, 256] Weights", "y = MatMul(x, Weights)"),
        ("float16[3, 320, 384] x, float16[384, 192] Weights", SLICED),
    ],
    ids=["taps", "batches", "gaps between runs of rows"],
)
def test_rows_at_unequal_distances_have_no_map(layer):
    assert not mapped_choices(product_of(parse_model(*layer)), NVIDIA)


def test_a_driver_that_failed_the_trial_of_maps_gets_none():
    sized = product_of(parse_model(*LAYERS["cast"]))
    assert mapped_choices(sized, NVIDIA)
    assert not mapped_choices(sized, replace(NVIDIA, tensor_maps=False))


@pytest.mark.parametrize(("name", "tables"), [("bias and gelu", 1), ("three tables", 2), ("open rows", 0)])
def test_whole_aligned_rows_of_constants_are_fetched_before_the_products(name, tables):
    sized = product_of(parse_model(*LAYERS[name]), open_size=211)
    kernel = mapped_choices(sized, NVIDIA)[0].write(KernelWriter(NVIDIA, Tables()), sized.group)
    assert kernel.source.count("(size_t)(tables + ") == tables


def test_a_row_that_only_some_columns_read_is_not_fetched_for_all():
    model = parse_model(
        "float[640, 320] x, float[320, 512] Weights, float[1024] scales",
        """a = MatMul(x, Weights) sizes = Constant<value_ints = [128, 384]>() b, z = Split<axis = 1>(a, sizes)
        parts = Constant<value_ints = [128, 896]>() scale, others = Split(scales, parts)
        c = Tanh(b) y = Mul(c, scale)""",
        "y, z",
    )
    sized = product_of(model)
    assert [bool(store.mask) for store in sized.group.stores] == [True, True]
    assert (
        "tables"
        not in mapped_choices(sized, NVIDIA)[0].write(KernelWriter(NVIDIA, Tables()), sized.group).source
    )


def test_the_self_tests_small_products_make_both_teams_take_a_turn():
    sized = product_of(next(case for case in CASES if case.name == "whole tiles").model())
    choice = next(item for item in mapped_choices(sized, NVIDIA) if item.alternate)
    assert choice.write(KernelWriter(NVIDIA, Tables()), sized.group).work_groups == 2  # for four tiles


@pytest.mark.nvidia
@pytest.mark.parametrize("name", LAYERS)
def test_mapped_tiles_agree_with_those_that_warps_copy(nvidia_device, name):
    if not nvidia_device.capabilities.tensor_maps:
        pytest.skip("needs tensor maps")
    few_units = replace(nvidia_device.capabilities, compute_units=3)  # so each takes tile after tile
    sized = product_of(parse_model(*LAYERS[name]), few_units, open_size=211)
    plain = next(
        item for item in costs_of(sized.group, few_units, sized.work) if item.variant == "nvidia-mma"
    )
    mapped = mapped_choices(sized, few_units)
    assert {item.alternate for item in mapped} == {False, True}
    trial = Trial(nvidia_device.restricted(few_units), sized.group, sized.known)
    kernels = [trial.write(choice) for choice in (plain, *mapped)]
    wanted, *results = map(trial.outputs, kernels, trial.build(kernels))
    assert all(np.isfinite(output).all() and output.any() for output in wanted)
    assert [str(choice) for choice, own in zip(mapped, results, strict=True) if not agree(own, wanted)] == []


@pytest.mark.nvidia
@pytest.mark.parametrize("rows", [512, 4096])
def test_a_deep_product_that_is_cast_at_once_has_all_its_terms(nvidia_device, rows):
    inputs = f"float16[{rows}, 512] x, float[512, 4096] Weights"
    check(parse_model(inputs, LAYERS["cast"][1]), nvidia_device, precision="fp16", tolerance=4e-3)
