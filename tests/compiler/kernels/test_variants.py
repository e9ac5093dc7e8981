"""Every kernel variant, forced onto the self-test's awkward cases and compared with numpy."""

import os

import pytest

from clinfer.assess.selftest.cases import CASES
from clinfer.assess.selftest.checks import TOLERANCES, build_checks, list_checks, measure
from clinfer.errors import ClinferError

# For a deeper run: how many choices of each variant a case tries, and which.
PER_VARIANT = int(os.environ.get("CLINFER_TEST_CHOICES", "0"))
SEED = os.environ.get("CLINFER_TEST_SEED", "")
FORCED = [case for case in CASES if case.kind != "chain"]


def failures_of(checks, device):
    failures = {}
    for check in checks:
        try:
            measured = measure(check, device)
        except ClinferError as error:
            failures[check.choice] = str(error)[:1500]
            continue
        if not measured.launched:
            failures[check.choice] = "was not launched"
        elif not measured.error <= TOLERANCES[check.precision]:
            failures[check.choice] = f"is off by {measured.error:.2g}"
    return failures


def in_both_precisions():
    """The kernels differ most in fp16, so the quick run has only every other case in fp32."""
    for number, case in enumerate(FORCED):
        for precision in ("fp32", "fp16"):
            name = case.name.replace(",", "").replace(" ", "_")
            marks = [pytest.mark.slow] * (precision == "fp32" and number % 2)
            yield pytest.param(case, precision, marks=marks, id=f"{name}-{precision}")


@pytest.mark.parametrize(("case", "precision"), [*in_both_precisions()])
def test_variants_agree_with_numpy(device, case, precision):
    per_variant = PER_VARIANT or (1 if device.kind == "cpu" else 3)
    checks = list_checks(case, precision, device, per_variant, seed=SEED)
    assert checks
    build_checks(checks, device)
    failures = failures_of(checks, device)
    assert not failures, "\n".join(f"{choice}: {problem}" for choice, problem in failures.items())


def test_cases_reach_every_variant_of_the_family(device):
    reached = {
        check.variant
        for case in CASES
        for precision in TOLERANCES
        for check in list_checks(case, precision, device, 1)
    }
    capabilities = device.capabilities
    expected = {"cpu-loops", "cpu-product", "cpu-attention", "cpu-windows", "cpu-winograd"}
    expected |= {"cpu-few-queries", "cpu-one-query", "cpu-block-rows"}
    expected |= {"cpu-nonzeros"} if capabilities.vector_width >= 8 else set()
    if capabilities.family == "gpu":
        expected = {"gpu-points", "gpu-teams", "gpu-local-tiles", "gpu-register-tiles", "gpu-attention"}
        expected |= {"gpu-few-rows", "gpu-few-queries"}
        expected |= (
            {"nvidia-mma", "nvidia-attention", "nvidia-few-rows"} if capabilities.tensor_cores else set()
        )
        if capabilities.warpgroup_mma:
            expected |= {"nvidia-wgmma", "nvidia-wgmma-halo", "nvidia-wgmma-attention"}
        if capabilities.tensor_maps:
            expected.add("nvidia-wgmma-mapped")
    assert reached >= expected
