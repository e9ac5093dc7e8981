import json
import os
from dataclasses import replace

import pytest

from clinfer import ClinferWarning
from clinfer.assess.selftest import selftest
from clinfer.assess.selftest.cases import CASES
from clinfer.assess.selftest.checks import TOLERANCES, list_checks, measure
from clinfer.assess.selftest.paths import paths_of
from clinfer.child import Isolated
from clinfer.compiler.kernels.families import DeviceTarget
from clinfer.device.discovery import select_device
from clinfer.device.records import RECORDS
from tests.cli.program import clinfer
from tests.small_models import launches_of, plan

(PRODUCT,) = (case for case in CASES if case.name == "odd product")


def fresh_gpu():
    return select_device("cpu").restricted(replace(RECORDS["generic-gpu"], half_sums=False))


def variant_in_use():
    launches = launches_of(plan(PRODUCT.model(), fresh_gpu().capabilities))
    return next(launch.choice.split()[0] for launch in launches if launch.name == "product")


@pytest.mark.usefixtures("uncached_plans")
def test_a_check_notices_one_wrong_row_of_weights(cpu_device, monkeypatch):
    pack = DeviceTarget.pack

    def pack_wrongly(target, matrix, half):
        def element(batch, depth, column):
            return matrix.element(batch, depth - depth // 66, column)  # the last row repeats the one before

        return pack(target, replace(matrix, element=element), half)

    monkeypatch.setattr(DeviceTarget, "pack", pack_wrongly)
    (check,) = list_checks(PRODUCT, "fp16", cpu_device, 1)
    assert measure(check, cpu_device).error > TOLERANCES["fp16"]


def selftest_that_crashes_in(faulty):
    call = Isolated.call

    def crash(child, function, *arguments, seconds):
        if function is measure and (arguments[0].variant, arguments[0].precision) == (faulty, "fp16"):
            function, arguments = os._exit, (9,)
        return call(child, function, *arguments, seconds=seconds)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Isolated, "call", crash)
        return selftest(fresh_gpu(), per_variant=1, cases=[PRODUCT], speeds=False)


def test_a_variant_that_crashes_is_avoided_until_it_passes(own_cache):
    faulty = variant_in_use()
    result = selftest_that_crashes_in(faulty)
    assert result.avoided == [faulty] != [variant_in_use()]
    assert "exit status 9" in json.dumps(result.to_json())
    clinfer("cache", "clear", "--tuning")
    selftest(fresh_gpu(), cases=[], speeds=False)
    assert variant_in_use() != faulty
    assert selftest(fresh_gpu(), per_variant=1, cases=[PRODUCT], speeds=False).avoided == []
    assert variant_in_use() == faulty


@pytest.mark.parametrize("has_state", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_with_an_unwritable_cache_the_report_says_truly_what_is_avoided(
    own_cache, tmp_path, monkeypatch, recwarn, has_state
):
    (tmp_path / "cache").write_text("a file, so that even root can't make the folder")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / ("state" if has_state else "cache")))
    faulty = variant_in_use()
    report = selftest_that_crashes_in(faulty).to_json()
    assert report["avoided"] == [faulty]
    assert report["remembered"] == (variant_in_use() != faulty) == has_state
    assert any(each.category is ClinferWarning for each in recwarn) != has_state


def test_chains_are_checked_and_can_be_avoided(chaining_cpu):
    device, record = chaining_cpu, chaining_cpu.capabilities
    (case,) = (case for case in CASES if case.kind == "chain")
    (check,) = list_checks(case, "fp32", device, 1)
    measured = measure(check, device)
    assert measured.launched
    assert measured.error <= TOLERANCES["fp32"]
    unchained = plan(case.model(), replace(record, avoided_variants=(check.variant,)))
    assert len(launches_of(unchained)) == 19


def test_the_checks_reach_subgroups(cpu_device):
    mali = replace(cpu_device, capabilities=RECORDS["mali-g610"])
    assert "gpu-subgroups" in {
        check.variant for case in CASES[3:5] for check in list_checks(case, "fp16", mali, 2)
    }


def test_a_path_is_checked_where_it_changes_a_kernel(cpu_device):
    record = replace(RECORDS["intel-arc"], image_texels=1 << 20)
    _, *paths = paths_of(replace(cpu_device, capabilities=record, offered=None))

    def reached(path, precision):
        checks = list_checks(PRODUCT, precision, path.device, 1, beyond=path.base)
        return {check.variant for check in checks if check.is_new} or bool(checks)

    assert {path.name: (reached(path, "fp32"), reached(path, "fp16")) for path in paths} == {
        "subgroup_blocks": ({"gpu-subgroup-tiles"}, {"gpu-subgroup-tiles"}),
        "image_texels": (True, True),
        "half_sums": (False, True),
        "byte_dot": (False, False),
        "matrix_unit": (False, {"matrix-product"}),
    }


@pytest.mark.slow
def test_the_command_passes_and_writes_its_report(own_cache, tmp_path):
    assert "Every check passed" in clinfer("selftest", "--choices", 1, "--seconds", 3000, cwd=tmp_path).stdout
    report = json.loads((tmp_path / "clinfer-selftest.json").read_text())
    assert (report["version"], report["avoided"]) == (1, [])
    assert all(speed["gflops"] > 0 for speed in report["speeds"]) and len(report["speeds"]) == 6
    assert {check["case"] for check in report["checks"]} == {
        case.name for case in CASES if case.kind != "chain"
    }
