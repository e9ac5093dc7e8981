"""Each vendor's instruction through its portable twin, in the kernels that the vendor's GPU would get."""

import pytest

from clinfer.assess.selftest.cases import CASES
from clinfer.assess.selftest.checks import build_checks, list_checks
from clinfer.device.records import RECORDS
from tests.compiler.kernels.test_variants import failures_of

UNITS = [name for name, record in RECORDS.items() if record.matrix_unit]
LAYERS = ("strided convolution, channels last", "attention with heads of 32", "integer convolution")
CASES_BY_NAME = {case.name: case for case in CASES}


def checked(device, case, variants):
    checks = [
        check for check in list_checks(CASES_BY_NAME[case], "fp16", device, 1) if check.variant in variants
    ]
    assert checks
    build_checks(checks, device)
    return failures_of(checks, device)


@pytest.mark.parametrize("case", LAYERS)
@pytest.mark.parametrize("record", UNITS)
def test_each_row_of_the_table_computes(portable_device, cpu_device, record, case):
    device = (portable_device if portable_device.kind == "gpu" else cpu_device).restricted(RECORDS[record])
    assert checked(device, case, ("matrix-product", "matrix-attention")) == {}


@pytest.mark.parametrize(
    ("record", "case", "variant"),
    [
        ("intel-gen9", "strided convolution, channels last", "gpu-subgroup-tiles"),
        ("intel-xe", "integer convolution", "gpu-subgroup-tiles"),
        ("amd-rdna", "odd product", "gpu-local-tiles"),
        ("amd-rdna", "odd attention", "gpu-attention"),
        ("adreno-6xx", "odd product", "gpu-register-tiles"),
    ],
)
def test_block_reads_dot_products_and_images_compute(cpu_device, record, case, variant):
    assert checked(cpu_device.restricted(RECORDS[record]), case, [variant]) == {}
