"""The order, the budget, the blame and the file. A script stands in for the checks."""

import getpass
import json
import socket
from dataclasses import replace
from types import SimpleNamespace

import pytest

from clinfer import ClinferError
from clinfer.assess.selftest import run, selftest
from clinfer.assess.selftest.checks import Check, Measurement, measure
from clinfer.assess.selftest.privacy import scrubbed
from clinfer.child import Isolated
from clinfer.device import verdicts
from clinfer.device.fast_paths import Finding
from clinfer.device.records import RECORDS

PATHS = {"plain", "subgroup_blocks", "half_sums", "byte_dot", "matrix_unit", "launch_flops"}


@pytest.fixture
def scripted(cpu_device, own_cache, monkeypatch):
    """Each check takes a second, and fails with what `fault` says of its case's kind and its record."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    device = replace(
        cpu_device, offered=None, capabilities=replace(RECORDS["intel-arc"], launch_flops=1 << 30)
    )

    def list_checks(case, precision, *_, **__):
        return [Check(case.name, precision, case.kind, case.kind, "", 0)]

    def test(fault=lambda kind, record: None, device=device, **options):
        def call(_, function, *arguments, seconds):
            if function is measure:
                clock.now += 1
                if message := fault(arguments[0].variant, arguments[1].capabilities):
                    raise ClinferError(message)
            return Measurement(0, True, True)

        monkeypatch.setattr(Isolated, "call", call)
        return selftest(device, speeds=False, **{"seconds": 1000} | options)

    monkeypatch.setattr(run, "time", clock)
    monkeypatch.setattr(run, "list_checks", list_checks)
    test.device = device
    return test


def test_a_short_budget_reaches_every_path_and_says_what_it_missed(scripted):
    whole, short = scripted(), scripted(seconds=40)
    assert short.seconds <= 40 and not whole.unreached
    assert len(short.outcomes) + len(short.unreached) == len(whole.outcomes)
    for kind in ("loops", "product", "attention"):
        assert {item.path for item in short.by_variant()[kind]} == PATHS


def test_a_failure_is_laid_to_its_path_and_only_a_whole_test_lifts_it(scripted):
    identity = scripted.device.identity
    result = scripted(lambda kind, record: kind == "product" and record.matrix_unit and "wrong")
    assert result.avoided == ["matrix_unit"]
    scripted(seconds=40)
    assert verdicts.load(identity) == ("matrix_unit",)
    scripted()
    assert verdicts.load(identity) == ()


def test_neither_a_path_nor_a_later_kernel_is_blamed_for_a_variant_beneath_it(scripted):
    def fault(kind, record):
        return (kind == "loops" or "loops" not in record.avoided_variants) and "wrong"

    assert scripted(fault).avoided == ["loops"]


def test_the_report_holds_nothing_private(scripted, monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "jdoe")
    monkeypatch.setattr(socket, "gethostname", lambda: "attic.example.org")
    monkeypatch.setenv("HOME", "/srv/Jane Doe")
    serial, uuid = "0123456789abcdef" * 2, "01234567-89ab-cdef-0123-456789abcdef"
    log = (
        f"/tmp/secret dir/input.cl:3:9: error: no such builtin\nin /srv/Jane Doe and build/secret/a.h, "
        f"file:///opt/secret by jdoe@attic.example.org on attic, GPU-{uuid} {serial}"
    )
    device = replace(
        scripted.device,
        library="/home/jdoe/secret/libOpenCL.so",
        driver="1.0 (jdoe@attic)",
        listing=replace(scripted.device.listing, uuid=serial, platform_version="built in /secret"),
        verdict=(Finding("half_sums", "failed", log),),
    )
    report = scripted(lambda *_: log, device, seconds=3).to_json()
    text = json.dumps(report)
    assert [
        word for word in ("secret", "jdoe", "Doe", "attic", "example.org", "01234567") if word in text
    ] == []
    assert "<path>:3:9: error: no such builtin" in report["checks"][0]["failure"]
    assert report["answers"]["extensions"] == device.listing.extensions
    assert report["trial"][0]["outcome"] == "failed"


def test_code_and_drivers_names_survive_the_scrubbing():
    text = (
        "x = (a + b) / 2 + row/4; // 3 GFLOP/s /* all */ AMD Radeon (radeonsi, DRM 3.57) Mali-G610 OpenCL 3.0"
    )
    assert scrubbed(text) == text


def test_a_budget_must_be_positive():
    with pytest.raises(ClinferError, match="seconds above 0"):
        selftest(seconds=float("nan"))
