from dataclasses import asdict, replace

import pytest

from clinfer import host
from clinfer.device.describe import capabilities_of
from clinfer.device.records import RECORDS, within
from tests.device.rig import listing


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (listing("Mali-G610 r0p0"), {"flush_every": 24, "fast_local_memory": False}),
        (listing("Mali-G52", shares_host_memory=True), {"wraps_host_pointers": False}),
        (listing("QUALCOMM Adreno(TM) 640"), {"flush_every": 16, "max_allocation": 896 << 20}),
        (listing("FD630", "rusticl"), {"flush_every": 16}),
        (listing("PowerVR GE8300", profile="EMBEDDED_PROFILE"), {"flush_every": 8, "has_int64": False}),
        (listing("PowerVR", profile="EMBEDDED_PROFILE", extensions="cles_khr_int64"), {"has_int64": True}),
        (listing("gfx1030", vendor="Advanced Micro Devices, Inc."), {"slow_stride": 1024}),
        (
            listing("AMD EPYC", vendor="Intel(R) Corporation", kind="cpu"),
            {"slow_stride": 0, "flush_every": 0},
        ),
        (listing("Intel(R) UHD Graphics 630"), {"flush_every": 64, "family": "gpu", "subgroup_size": 16}),
    ],
)
def test_quirks_reach_the_devices_they_name(found, expected):
    assert expected.items() <= asdict(capabilities_of(found, {})).items()


def test_an_advertised_feature_counts_only_when_its_trial_passed():
    found = listing("GPU", extensions="cl_khr_fp16 cl_khr_subgroups")
    record = capabilities_of(found, {"has_subgroups": True})
    assert (record.has_half, record.has_subgroups) == (False, True)


@pytest.mark.parametrize(
    ("machine", "features", "reported", "expected"),
    [
        ("x86_64", ("avx", "avx512f"), 16, (16, 32)),
        ("x86_64", ("avx", "avx512f"), 8, (8, 16)),
        ("x86_64", ("avx", "avx2"), 16, (8, 16)),
        ("x86_64", ("sse4_2",), 4, (4, 16)),
        ("aarch64", ("asimd",), 4, (4, 32)),
    ],
)
def test_a_cpu_has_the_vector_registers_of_its_instruction_set(
    monkeypatch, machine, features, reported, expected
):
    monkeypatch.setattr(host, "instruction_sets", lambda: features)
    monkeypatch.setattr(host.os, "uname", lambda: host.os.uname_result(("", "", "", "", machine)))
    record = capabilities_of(listing("CPU", kind="cpu", native_float_width=reported), {})
    assert (record.vector_width, record.vector_registers) == expected


@pytest.mark.parametrize("name", RECORDS)
def test_a_restricted_record_claims_nothing_that_the_device_lacks(name):
    real = capabilities_of(listing("small CPU", kind="cpu", local_memory=16 << 10, max_work_group=32), {})
    record = within(real, replace(RECORDS[name], ptx=True))
    assert (record.family, record.fast_local_memory) == ("gpu", RECORDS[name].fast_local_memory)
    assert not (record.ptx or record.has_half or record.has_double or record.has_subgroups)
    assert (record.max_work_group, record.local_memory) == (32, min(16 << 10, RECORDS[name].local_memory))
    assert record.has_int64 == (name != "powervr")
