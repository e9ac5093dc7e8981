import json
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks import targets
from benchmarks.engines import portable_record
from benchmarks.target_rules import Kernel, Listing, misses
from benchmarks.target_sources import camera_kernels
from clinfer.tools.source_folders import save_sources
from clinfer.tools.vendor_reports import Report
from clinfer.vision.kernels import source
from tests.small_models import NVIDIA
from tests.tools.test_vendor_compilers import installed

PRODUCT = Kernel("one", "tiles", "product", ["dense"], 1000, 16)
SOUND = Report(lanes=16, waves=6, multiply_add_share=0.7)


@pytest.mark.parametrize(
    ("target", "change", "words"),
    [
        ("amd-rdna", {"error": "note\nerror: no"}, "doesn't compile: error: no"),
        ("intel-xe", {"spilled_bytes": 4}, "spills 4 bytes"),
        ("intel-xe", {"lanes": 8}, "8 lanes, not 16"),
        ("intel-arc", {"matrix_instructions": 1}, "16 lanes, not 8"),
        ("amd-rdna3", {"waves": 5}, "5 waves, not 6"),
        ("amd-vega", {"waves": 1}, "1 waves, not 2"),
        ("amd-vega", {"multiply_add_share": 0.69}, "69.0% multiply-adds"),
    ],
)
def test_each_target_can_be_missed(target, change, words):
    assert misses([PRODUCT], {"one": SOUND}, target, "fp32") == []
    (miss,) = misses([PRODUCT, PRODUCT], {"one": replace(SOUND, **change)}, target, "fp32")
    assert words in miss and "`tiles` (dense)" in miss


@pytest.mark.parametrize(
    ("flops", "rows", "count"), [(52, 16, 0), (53, 16, 1), (9999, 15, 0), (9999, None, 0)]
)
def test_the_units_share_is_by_arithmetic(flops, rows, count):
    kernels = [PRODUCT, replace(PRODUCT, source="other", flops=flops, rows=rows)]
    reports = {"one": replace(SOUND, matrix_instructions=8), "other": SOUND}
    assert len(misses(kernels, reports, "amd-rdna3", "fp16")) == count


def test_saved_sources_are_enough_to_compile_and_a_missing_plan_is_a_miss(tmp_path, capsys):
    listing = Listing("bert", installed("amd-rdna"), "fp32")
    (path,) = save_sources(
        listing.folder(tmp_path), ["__kernel void one(__global int* a) { *a = 1; }"], "CL2.0"
    )
    listing.file(tmp_path).write_text(json.dumps([vars(PRODUCT) | {"source": path.name}]))
    common = [
        "--step",
        "compile",
        "--sources",
        str(tmp_path),
        "--targets",
        "amd-rdna",
        "--precisions",
        "fp32",
    ]
    assert targets.main([*common, "--models", "bert"]) == 0
    assert "| `amd-rdna` | gfx1030 | 1 | 0 | 0 | 32 | 16 |" in capsys.readouterr().out
    assert targets.main([*common, "--models", "bert", "vit"]) == 1
    assert "MISSED vit, amd-rdna, fp32: no plan was saved" in capsys.readouterr().out


def test_the_camera_sweep_reaches_every_file_that_a_gpu_builds():
    texts = "".join(kernel.source for kernel in camera_kernels("amd-rdna", "fp16"))
    files = Path(source.__file__).parent.glob("*.cl")
    assert [file.name for file in files if source.kernel_source(file.name) not in texts] == [
        "resample_tiles.cl"
    ]


def test_the_portable_record_keeps_only_documented_opencl():
    plain = portable_record(replace(NVIDIA, chains=True, half_sums=False))
    assert not (plain.ptx or plain.tensor_cores or plain.warpgroup_mma or plain.chains)
    assert plain.half_sums and plain.local_memory < 48 << 10
