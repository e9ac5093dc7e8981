"""Records from real drivers' answers, as `clinfo` listings give them.

A row holds what its source showed, over its driver's usual answers. Where no listing was found, the row
says so, and where a listing leaves out an answer that we read, `unlisted` gives it from the vendor's
documents.
"""

import struct
from dataclasses import asdict
from types import SimpleNamespace

import pytest

from clinfer.device.describe import capabilities_of, rank_of
from clinfer.device.probe.listing import read_listing
from clinfer.device.probe.trials import feature_trials
from clinfer.device.probe.vendor import build_options
from clinfer.device.records import RECORDS

# Each query's number, and how its answer is packed.
QUERIES = {
    **{"platform": (0x0902, "text"), "name": (0x102B, "text"), "vendor": (0x102C, "text")},
    **{"driver": (0x102D, "text"), "profile": (0x102E, "text"), "extensions": (0x1030, "text")},
    **{"c": (0x103D, "text"), "c_features": (0x106F, "names"), "type": (0x1000, "Q")},
    **{"units": (0x1002, "I"), "mhz": (0x100C, "I"), "group": (0x1004, "N"), "local_type": (0x1022, "I")},
    **{"images": (0x1016, "I"), "texels": (0x1040, "N"), "major": (0x4000, "I"), "minor": (0x4001, "I")},
    **{"wave": (0x4043, "I"), "subgroups": (0x4108, "N"), "intel": (0x4256, "Q")},
}
LOCAL, GLOBAL, DP4A, DPAS = 1, 2, 1, 2


def packed(code, value):
    if code == "text":
        return value.encode() + b"\0"
    if code == "names":
        return b"".join(struct.pack("I64s", 0, name.encode()) for name in value.split())
    return b"".join(struct.pack(code, item) for item in (value if isinstance(value, tuple) else (value,)))


def gpu(usual, name, unlisted=None, **listed):
    answers = {"type": 4, "local_type": LOCAL, "name": name} | usual | listed | (unlisted or {})
    raw = {QUERIES[key][0]: packed(QUERIES[key][1], value) for key, value in answers.items()}
    driver = SimpleNamespace(handle=None, query=lambda function, subject, question: raw.get(question, b""))
    return read_listing(driver, None, 0, 0)


def record_of(listing):
    """As if every trial passed."""
    return asdict(capabilities_of(listing, {trial.feature: trial.value for trial in feature_trials(listing)}))


# https://github.com/ROCm/ROCm/issues/1779
ROCM = {
    **{"platform": "AMD Accelerated Parallel Processing", "vendor": "Advanced Micro Devices, Inc."},
    **{"driver": "3452.0 (HSA1.1,LC)", "c": "OpenCL C 2.0", "group": 256, "wave": 32},
    "extensions": "cl_khr_fp64 cl_khr_fp16 cl_amd_device_attribute_query cl_khr_subgroups",
}
# The extensions are from https://github.com/intel/compute-runtime/files/15042460/clinfo.txt
INTEL = {
    **{"platform": "Intel(R) OpenCL Graphics", "vendor": "Intel(R) Corporation", "c": "OpenCL C 1.2"},
    **{"c_features": "__opencl_c_subgroups", "subgroups": (8, 16, 32)},
    "extensions": "cl_khr_fp16 cl_intel_subgroups cl_intel_required_subgroup_size cl_intel_subgroups_short "
    "cl_intel_device_attribute_query cl_khr_integer_dot_product",
}
UNIT = {
    "intel": DP4A | DPAS,
    "extensions": f"{INTEL['extensions']} cl_intel_subgroup_matrix_multiply_accumulate",
}
# Mesa 25.0.7's own answers, with radeonsi under drm-shim.
RUSTICL = {
    **{"platform": "rusticl", "vendor": "AMD", "driver": "25.0.7", "profile": "EMBEDDED_PROFILE"},
    **{"c": "OpenCL C 1.2 ", "c_features": "__opencl_c_int64 __opencl_c_subgroups", "group": 1024},
    **{"local_type": GLOBAL, "images": 1, "texels": 1 << 27},
    "extensions": "cl_khr_integer_dot_product cles_khr_int64 cl_khr_subgroup_shuffle",
}
NO_HALVES = {"has_half": False, "half_sums": False}
MESA = NO_HALVES | {"unrolls_all": True, "slow_unions": True}
RADEONSI = MESA | {"language": "CL3.0", "half_dot": False, "byte_dot": "khr", "matrix_unit": ""}
MESA_BOARD = MESA | {"has_subgroups": False, "language": "CL1.2", "byte_dot": "khr"}

# A listing, the record that it is to match, its compute units, and how it differs from that record.
DEVICES = [
    # https://github.com/ROCm/legacy-rocm-build/issues/883
    (gpu(ROCM, "gfx902+xnack", {"wave": 64, "units": 11}), "amd-vega", 11, {}),
    (gpu(ROCM, "gfx1030", units=36), "amd-rdna", 36, {}),
    # https://github.com/ROCm/ROCm/issues/3748
    (gpu(ROCM, "gfx1102", units=16, driver="3625.0 (HSA1.1,LC)"), "amd-rdna3", 16, {}),
    # No listing was found for RDNA4 or MI300. These are rocminfo's names, from
    # https://github.com/ROCm/legacy-rocm-build/issues/5849 and /issues/4414.
    (gpu(ROCM, "gfx1201", {"units": 32}), "amd-rdna4", 32, {}),
    (gpu(ROCM, "gfx942:sramecc+:xnack-", {"wave": 64, "units": 304}), "amd-cdna3", 304, {}),
    # https://github.com/CLRX/CLRX-mirror/issues/34
    (
        gpu(ROCM, "gfx908:sramecc+:xnack-", {"wave": 64}, units=120),
        *("amd-cdna3", 120, {"matrix_unit": "amd-cdna"}),
    ),
    # https://github.com/intel/compute-runtime/issues/428
    (gpu(INTEL, "Intel(R) UHD Graphics [0x9bca]", units=24, group=256), "intel-gen9", 3, {}),
    # https://github.com/diku-dk/futhark/issues/1901
    (gpu(INTEL, "Intel(R) Graphics [0x46a6]", {"intel": DP4A, "units": 96, "group": 512}), "intel-xe", 6, {}),
    # https://github.com/ProjectPhysX/OpenCL-Benchmark/issues/10
    (gpu(INTEL, "Intel(R) Arc(TM) A750 Graphics", UNIT | {"group": 1024}, units=448), "intel-arc", 28, {}),
    # Only the name is from https://github.com/AOSC-Dev/aosc-os-abbs/pull/11403
    (
        gpu(
            INTEL,
            "Intel(R) Arc(TM) B580 Graphics",
            UNIT | {"subgroups": (16, 32), "units": 160, "group": 1024},
        ),
        *("intel-xe2", 20, {}),
    ),
    # Meteor Lake is called Arc, and has no matrix unit. No whole listing was found.
    (
        gpu(INTEL, "Intel(R) Arc(TM) Graphics", {"intel": DP4A, "units": 128, "group": 1024}),
        *("intel-arc", 8, {"matrix_unit": ""}),
    ),
    (gpu(RUSTICL, "AMD Radeon Graphics (radeonsi, renoir, ACO)", units=7), "amd-vega", 7, RADEONSI),
    (gpu(RUSTICL, "AMD Radeon RX 6800 (radeonsi, navi21, LLVM 19.1.7)", units=60), "amd-rdna", 30, RADEONSI),
    (
        gpu(RUSTICL, "AMD Radeon Graphics (radeonsi, gfx1150, LLVM 19.1.7)", units=16),
        "amd-rdna3",
        8,
        RADEONSI,
    ),
    # The name is from https://github.com/NixOS/nixpkgs/pull/204125. Mesa's source counts sub-slices.
    (
        gpu(RUSTICL, "Mesa Intel(R) Xe Graphics (TGL GT2)", {"units": 6, "group": 512}, vendor="Intel"),
        *("intel-xe", 6, MESA | {"language": "CL3.0", "subgroup_blocks": False, "byte_dot": "khr"}),
    ),
    # No listing was found for Panfrost. These answers follow Mesa's source.
    (
        gpu(RUSTICL, "Mali-G610 (Panfrost)", {"vendor": "Arm", "units": 4, "group": 256, "c_features": ""}),
        *("mali-g610", 4, MESA_BOARD),
    ),
    # https://github.com/radxa-docs/docs, in dragon/q6a/system-config/opencl.md
    (gpu(RUSTICL, "FD643", vendor="Qualcomm", units=9999, c_features=""), "adreno-6xx", 4, MESA_BOARD),
    # https://github.com/bbaranoff/OrangePi5-OpenCL, in clinfo.txt
    (
        gpu(
            {"platform": "ARM Platform", "vendor": "ARM", "units": 4, "group": 1024, "local_type": GLOBAL},
            "Mali-LODX r0p0",
            c="OpenCL C 2.0 v1.g6p0-01eac0.efb75e2978d783a80fe78be1bfb0efc1",
            extensions="cl_khr_fp16 cl_khr_subgroups cl_arm_integer_dot_product_accumulate_int8",
            images=1,
            texels=65536,
        ),
        *("mali-g610", 4, {}),
    ),
    # Pieced together from three Adrenos: https://github.com/Oblomov/clinfo/issues/92,
    # https://github.com/CodeLinaro/llama.cpp/pull/17 and https://github.com/BOINC/boinc/issues/3613
    (
        gpu(
            {"platform": "QUALCOMM Snapdragon(TM)", "vendor": "QUALCOMM", "images": 1, "texels": 1 << 27},
            "QUALCOMM Adreno(TM) 750",
            {"units": 6, "group": 1024},
            c="OpenCL C 3.0 Adreno(TM) 750",
            extensions="cl_khr_fp16 cl_khr_integer_dot_product cl_khr_subgroups cl_qcom_dot_product8",
        ),
        *("adreno-6xx", 6, {"language": "CL3.0", "byte_dot": "khr"}),
    ),
    # https://github.com/hughperkins/coriander/issues/3
    (
        gpu(
            {"platform": "PowerVR Rogue", "vendor": "Imagination Technologies", "c": "OpenCL C 1.2 "},
            "PowerVR Rogue G6230",
            {"units": 1, "group": 128},
            profile="EMBEDDED_PROFILE",
            extensions="cl_khr_spir cles_khr_int64",
        ),
        *("powervr", 1, NO_HALVES | {"has_int64": True}),
    ),
]
CHOOSE_KERNELS = (
    *("family", "max_work_group", "has_half", "has_int64", "has_subgroups", "subgroup_size"),
    *("fast_local_memory", "flush_every", "slow_stride", "registers", "language", "half_sums", "half_dot"),
    *("byte_dot", "matrix_unit", "subgroup_blocks", "image_texels"),
)


@pytest.mark.parametrize(
    ("listing", "name", "units", "unlike"), DEVICES, ids=[row[0].name for row in DEVICES]
)
def test_a_real_device_gets_the_record_of_its_kind(listing, name, units, unlike):
    expected = {field: getattr(RECORDS[name], field) for field in CHOOSE_KERNELS} | unlike
    record = record_of(listing)
    assert {field: record[field] for field in expected} == expected
    assert record["compute_units"] == units


@pytest.mark.parametrize(
    ("listing", "expected"),
    [
        (gpu(ROCM, "gfx1010:xnack-"), (160, False, "", "")),
        (gpu(ROCM, "gfx1250"), (160, False, "", "")),
        (gpu(ROCM, "gfx90c:xnack-", wave=64), (128, False, "", "")),
        (gpu(ROCM, "gfx1100", wave=64), (80, True, "amd-sudot4", "")),
        (gpu(ROCM, "gfx906", wave=64, driver="3075.0 (PAL,HSAIL)"), (128, False, "", "")),
        (gpu(INTEL | UNIT, "Intel(R) Arc(TM) Graphics", intel=DP4A), (64, False, "intel-dp4a", "")),
        (gpu(RUSTICL, "Mesa Intel(R) Graphics (BMG G21)", vendor="Intel"), (128, False, "khr", "")),
        (gpu({"extensions": "cl_qcom_dot_product8"}, "QUALCOMM Adreno(TM)"), (64, False, "qcom", "")),
        (gpu({}, "Unheard of"), (64, False, "", "")),
    ],
)
def test_an_instruction_is_offered_only_to_the_exact_hardware_and_compiler(listing, expected):
    record = record_of(listing)
    assert (record["registers"], record["half_dot"], record["byte_dot"], record["matrix_unit"]) == expected


def nvidia(major, minor, **listed):
    usual = {"platform": "NVIDIA CUDA", "extensions": "cl_nv_device_attribute_query", "c": "OpenCL C 1.2 "}
    return gpu(usual, "NVIDIA GeForce", major=major, minor=minor, **listed)


@pytest.mark.parametrize(
    ("capability", "halves", "byte_dot"),
    [((5, 2), False, ""), ((6, 0), True, ""), ((7, 5), True, "nvidia-dp4a")],
)
def test_nvidia_is_tried_for_halves_that_it_does_not_list(capability, halves, byte_dot):
    expected = {"half_sums": halves, "byte_dot": byte_dot, "registers": 0, "language": "CL1.2"}
    assert expected.items() <= record_of(nvidia(*capability)).items()


def test_a_later_language_is_used_only_where_its_trial_passed():
    listing = gpu(ROCM, "gfx1030")
    assert {trial.feature: trial.language for trial in feature_trials(listing)}["has_subgroups"] == "CL2.0"
    passed, failed = (capabilities_of(listing, {"has_subgroups": outcome}) for outcome in (True, False))
    assert build_options(passed.language) == "-cl-std=CL2.0 -cl-uniform-work-group-size -w"
    assert build_options(failed.language) == "-cl-std=CL1.2 -w"


def test_execution_units_do_not_rank_a_small_gpu_above_a_large_one():
    small = gpu(INTEL | UNIT, "Intel(R) Arc(TM) A380 Graphics", units=128, mhz=2450)
    assert rank_of(nvidia(8, 6, units=46, mhz=1725)) < rank_of(small)
