import dataclasses
import pickle
import shutil
import warnings

import pytest

from clinfer import ClinferError, ClinferWarning
from clinfer.device import drivers, verdicts
from clinfer.device.discovery import candidates, devices, select_device
from clinfer.device.drivers import Driver
from clinfer.device.probe import process, survey
from clinfer.device.probe.survey import Listed, Survey
from clinfer.device.records import RECORDS
from tests.device.rig import compile_driver, forwarding_library, listing, run_python


@pytest.fixture
def only_cpu(cpu_device, monkeypatch):
    monkeypatch.setenv("CLINFER_DRIVERS", cpu_device.library)
    monkeypatch.delenv("CLINFER_DEVICE", raising=False)
    return cpu_device


def ranked(*listings):
    listed = [Listed(Driver(f"driver{index}", ""), (found,), None) for index, found in enumerate(listings)]
    return [found.name for _, found in candidates(listed)]


def test_gpus_rank_first_then_the_faster_cpu_runtime_and_software_renderers_last():
    assert ranked(
        listing("llvmpipe (LLVM 15)", "rusticl"),
        listing("pocl", "Portable Computing Language", kind="cpu", compute_units=64),
        listing("intel", "Intel(R) OpenCL", kind="cpu"),
        listing("integrated", shares_host_memory=True, compute_units=96),
        listing("card under rusticl", "rusticl"),
        listing("card"),
    ) == ["card", "card under rusticl", "integrated", "intel", "pocl", "llvmpipe (LLVM 15)"]


def test_one_gpu_listed_twice_counts_once_but_twins_count_twice():
    assert len(ranked(listing("H100"), listing("H100", platform_index=1))) == 1
    assert len(ranked(listing("H100"), listing("H100", device_index=1))) == 2


def test_a_device_is_chosen_by_kind_index_or_part_of_a_name(only_cpu):
    for spec in ("cpu", "CPU", 0, "0", only_cpu.name[1:-1], only_cpu.platform.upper(), only_cpu):
        assert select_device(spec) == only_cpu


@pytest.mark.parametrize("spec", ["gpu", "no such thing", "", 1, -1, 1.5, True, "9" * 5000])
def test_a_device_that_is_not_there_is_refused(only_cpu, spec):
    with pytest.raises(ClinferError, match=r"Choose from 0: |must be"):
        select_device(spec)


def test_auto_says_so_when_it_lands_on_a_cpu_unless_the_variable_chose_it(only_cpu, monkeypatch):
    with pytest.warns(ClinferWarning, match="runs on the CPU"):
        select_device("auto")
    monkeypatch.setenv("CLINFER_DEVICE", "cpu")
    with warnings.catch_warnings(action="error"):
        assert select_device("auto") == only_cpu
    monkeypatch.setenv("CLINFER_DEVICE", "gpu")
    with pytest.raises(ClinferError, match="CLINFER_DEVICE=gpu"):
        select_device("auto")


def test_with_no_driver_the_message_names_what_to_install(monkeypatch):
    monkeypatch.setenv("CLINFER_DRIVERS", "/nowhere/libgone.so")
    assert devices() == []
    with pytest.raises(ClinferError, match="pocl-opencl-icd"):
        select_device("auto")


def test_a_driver_that_crashes_in_the_process_that_was_to_be_kept_is_reported(tmp_path):
    library, kept = compile_driver(tmp_path / "libcrashes.so", "ABORT_BUILD"), []
    with process.Nursery() as nursery:
        report = nursery.run_and_give_up(survey._TRY_DEVICE, (library, 0, 0), 60, kept.append)
    assert report["failure"] == "crash" and not kept


def test_a_warm_choice_starts_no_process(only_cpu, monkeypatch):
    select_device("cpu")
    monkeypatch.setattr(process.Nursery, "run", None)
    assert select_device("cpu") == only_cpu


def test_listing_devices_loads_neither_a_driver_nor_pyopencl():
    assert (
        run_python("""
        import os, sys
        from clinfer.device.discovery import devices
        libraries = [os.path.realpath(device.library) for device in devices()]
        maps = open("/proc/self/maps").read()
        print(bool(libraries), any(library in maps for library in libraries), "pyopencl" in sys.modules)
    """)
        == "True False False"
    )


def test_only_the_driver_in_use_is_loaded_and_the_environment_is_left_alone(cpu_device, pocl_device):
    if cpu_device == pocl_device:
        pytest.skip("needs two CPU runtimes")
    assert (
        run_python("""
        import os
        from tests.device.rig import add_on
        print(add_on("cpu"), "libpocl" in open("/proc/self/maps").read(), add_on("pocl"))
        assert "OCL_ICD_VENDORS" not in os.environ
    """)
        == "42 False 42"
    )


def test_a_program_that_uses_pyopencl_itself_still_sees_every_platform(pocl_device):
    assert pocl_device.platform in run_python("""
        import pyopencl
        from tests.device.rig import add_on
        assert add_on("cpu") == 42
        print(pyopencl.get_platforms())
    """)


def test_broken_drivers_are_passed_over_even_though_they_list_gpus(cpu_device, tmp_path):
    faults = ["ABORT_LISTING", "HANG_LISTING", "ABORT_BUILD"]
    for fault in faults:
        (tmp_path / f"{fault}.icd").write_text(compile_driver(tmp_path / f"{fault}.so", fault))
    (tmp_path / "sound.icd").write_text(cpu_device.library)
    code = "from tests.device.rig import add_on; print(add_on('auto'))"
    assert run_python(code, OCL_ICD_VENDORS=tmp_path, CLINFER_PROBE_TIMEOUT=10) == "42"


@pytest.mark.parametrize(
    ("fault", "stage"),
    [("ABORT_BUILD", "crash"), ("HANG_BUILD", "hang"), ("REFUSE_BUILD", "build"), ("WRONG_ANSWER", "run")],
)
def test_a_probe_tells_how_a_device_failed(tmp_path, monkeypatch, fault, stage):
    monkeypatch.setenv("CLINFER_DRIVERS", compile_driver(tmp_path / "libfaulty.so", fault))
    found = candidates(Survey().list_drivers())
    (tried,) = Survey(seconds=1 if stage == "hang" else None).try_devices(found)
    assert tried.failure.stage == stage


def test_a_replaced_driver_is_probed_again(cpu_device, tmp_path, monkeypatch):
    monkeypatch.setenv("CLINFER_DRIVERS", forwarding_library(tmp_path / "libdriver.so", cpu_device))
    assert [device.name for device in devices()] == [cpu_device.name]
    compile_driver(tmp_path / "libdriver.so", "ABORT_LISTING")
    assert devices() == []


@pytest.mark.parametrize("name", ["libnvidia-opencl.so.1", "libOpenCL.so.1"])
def test_a_driver_with_no_icd_file_or_behind_the_system_loader_is_used(cpu_device, tmp_path, name):
    forwarding_library(tmp_path / name, cpu_device)
    code = f"""
        from clinfer.device import discovery, drivers
        drivers.icd_files = list
        drivers.embedded_runtime = lambda: None
        drivers._UNREGISTERED = [name for name in drivers._UNREGISTERED if name == {name!r}]
        from tests.device.rig import add_on
        print(add_on("cpu"), discovery.select_device("cpu").library)
    """
    assert run_python(code, LD_LIBRARY_PATH=tmp_path, OCL_ICD_FILENAMES="") == f"42 {tmp_path / name}"


@pytest.mark.parametrize("text", ["{}", "{}\n", "{}\r\n", "  {}  \n\n", "{}\n# a remark\n", "\ufeff{}\r\n"])
def test_an_icd_file_is_read_however_it_was_typed(tmp_path, text):
    (tmp_path / "vendor.icd").write_bytes(text.format("/opt/libvendor.so").encode())
    assert drivers.icd_library(tmp_path / "vendor.icd") == "/opt/libvendor.so"


def test_the_fingerprint_follows_the_record_and_survives_pickling(cpu_device):
    restricted = [cpu_device.restricted(record) for record in RECORDS.values()]
    assert len({device.fingerprint for device in [cpu_device, *restricted]}) == len(RECORDS) + 1
    assert pickle.loads(pickle.dumps(restricted[0])).fingerprint == restricted[0].fingerprint
    with pytest.raises(dataclasses.FrozenInstanceError):
        cpu_device.name = "other"


def test_variants_that_failed_are_avoided_from_then_on(only_cpu, tmp_path, monkeypatch):
    monkeypatch.setenv("CLINFER_CACHE_DIR", str(tmp_path))
    verdicts.store(only_cpu.identity, ["second", "first"])
    assert select_device("cpu").capabilities.avoided_variants == ("first", "second")
    assert select_device("cpu").fingerprint != only_cpu.fingerprint


def test_oclgrind_is_the_device_when_it_wraps_the_process(tmp_path):
    if not shutil.which("oclgrind"):
        pytest.skip("needs Oclgrind")
    code = """
        from clinfer.device.discovery import devices
        from tests.device.rig import add_on
        print(add_on("cpu"), [device.platform for device in devices()])
    """
    log = tmp_path / "log"
    assert run_python(code, under=["oclgrind", "--data-races", "--log", str(log)]) == "42 ['Oclgrind']"
    assert log.read_text() == ""


def test_llvmpipe_works_but_is_no_gpu():
    library = drivers.find_library("libRusticlOpenCL.so.1") or pytest.skip("needs rusticl")
    code = "from tests.device.rig import add_on; print(add_on('cpu'))"
    assert run_python(code, CLINFER_DRIVERS=library, RUSTICL_ENABLE="llvmpipe") == "42"


@pytest.mark.nvidia
def test_an_nvidia_gpu_ranks_first_and_passes_the_trials_of_its_generation(nvidia_device):
    record, generation = nvidia_device.capabilities, nvidia_device.listing.compute_capability
    assert devices()[0] == nvidia_device
    assert (record.ptx, record.tensor_cores) == (generation >= 70, generation >= 80)
    assert record.warpgroup_mma == (generation == 90)
    assert record.tensor_maps == (generation == 90)
    assert generation != 90 or record.local_memory >= 224 << 10


def test_the_system_loader_is_not_asked_for_a_named_device_that_a_driver_lists(cpu_device, monkeypatch):
    asked = []
    monkeypatch.setattr("clinfer.device.probe.survey.find_system_loader", lambda: asked.append(True))
    assert select_device(cpu_device.platform).platform == cpu_device.platform
    assert not asked
    Survey().list_drivers(lambda _: False)
    assert asked
