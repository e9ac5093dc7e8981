"""Each known cause, on a made-up system tree."""

import os
from dataclasses import dataclass
from pathlib import Path

import pytest

from clinfer.assess.doctor.container import missing_compose_lines
from clinfer.assess.doctor.diagnosis import explain
from clinfer.assess.doctor.evidence import Evidence, Outcome
from clinfer.assess.doctor.system import System
from clinfer.device.drivers import NO_ICD, Driver
from clinfer.device.probe.survey import Failure, Listed, Tried
from tests.device.rig import listing

RENDER_NODE = {"/dev/dri/renderD128": ""}
CONTAINER = {"/.dockerenv": ""}
NVIDIA_MODULE = {
    "/proc/driver/nvidia/version": "NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.14  Thu Feb 22",
    "/dev/nvidiactl": "",
    "/dev/nvidia0": "",
}
NVIDIA = NVIDIA_MODULE | {"/dev/nvidia-uvm": ""}
GEFORCE = listing("NVIDIA GeForce RTX 3060", "NVIDIA CUDA")


@dataclass(frozen=True)
class LockedSystem(System):
    """As a user outside the nodes' group sees it. Tests often run as root, who can open anything."""

    def can_open(self, node):
        return False

    def group_of(self, node):
        return 109, "render"


def card(driver, vendor="", device="0x7480"):
    folder = "/sys/class/drm/card0/device"
    pci = {f"{folder}/vendor": f"{vendor}\n", f"{folder}/device": f"{device}\n"} if vendor else {}
    return {f"{folder}/uevent": f"DRIVER={driver}\n", **pci}


RADEON = card("amdgpu", "0x1002") | RENDER_NODE | {"/dev/kfd": ""}


def driver(library, *listings, origin="/etc/OpenCL/vendors/vendor.icd"):
    return Listed(Driver(str(library), origin), listings, None)


CPU = driver("libpocl.so", listing("a CPU", "Portable Computing Language", kind="cpu"))
RUSTICL = driver("libRusticlOpenCL.so.1")


@pytest.fixture
def machine(tmp_path):
    def make(files, *listed, release="ID=debian", variables=(), failure=None, kind=System, **evidence):
        for name, text in {"/etc/os-release": release, **files}.items():
            path = tmp_path / name.lstrip("/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        outcomes = tuple(
            Outcome(entry.driver, found, Tried(failure if entry is not CPU else None))
            for entry in listed
            for found in entry.listings
        )
        system = kind(tmp_path, dict(variables), groups=(1000,))
        return Evidence(system, listed=listed, outcomes=outcomes, **evidence)

    return make


def fixes(evidence):
    return {finding.code: "\n".join(finding.fix) for finding in explain(evidence)}


def test_a_sound_machine_has_no_findings(machine):
    assert fixes(machine(NVIDIA, driver("libnvidia-opencl.so.1", GEFORCE), CPU)) == {}


@pytest.mark.parametrize(
    ("files", "advice"), [({}, "lspci"), (card("ast", "0x1a03"), "lspci"), (CONTAINER, "--gpus all")]
)
def test_a_machine_with_no_gpu_or_only_its_console_is_told_why_it_runs_on_the_cpu(machine, files, advice):
    (finding,) = explain(machine(files, CPU, RUSTICL))
    assert (finding.code, finding.severity) == ("no-gpu", "note")
    assert "no GPU" in finding.summary and "a CPU" in finding.summary and advice in finding.fix[0]


@pytest.mark.parametrize(
    ("files", "release", "command"),
    [
        (NVIDIA, "ID=debian", "sudo apt install nvidia-opencl-icd"),
        (NVIDIA, 'ID=linuxmint\nID_LIKE="ubuntu debian"', "sudo apt install libnvidia-compute-550"),
        (NVIDIA, "ID=manjaro\nID_LIKE=arch", "sudo pacman -S opencl-nvidia"),
        (RADEON, "ID=ubuntu\nID_LIKE=debian", "sudo apt install mesa-opencl-icd"),
        (RADEON, "ID=alpine", "sudo apk add mesa-rusticl"),
        (
            card("i915", "0x8086", "0x46a6"),
            'ID="rocky"\nID_LIKE="rhel centos"',
            "dnf install intel-compute-runtime",
        ),
        (card("xe", "0x8086", "0xe20b"), 'ID_LIKE="opensuse suse"', "zypper install intel-opencl"),
        (card("v3d"), "ID=raspbian\nID_LIKE=debian", "RUSTICL_ENABLE=v3d"),
        (card("i915", "0x8086", "0x46a6"), "ID=unheard-of", "Install Intel's compute runtime"),
    ],
)
def test_a_gpu_with_no_driver_gets_the_command_of_its_distribution(machine, files, release, command):
    found = fixes(machine(files, release=release))
    assert found.keys() == {"no-driver", "gpu-driver-missing"}
    assert command in found["gpu-driver-missing"]


def test_a_gpu_with_no_kernel_driver_is_seen_on_the_bus(machine):
    folder = "/sys/bus/pci/devices/0000:01:00.0"
    files = {f"{folder}/class": "0x030200", f"{folder}/vendor": "0x10de"}
    found = fixes(
        machine(files, driver("libnvidia-opencl.so.1"), CPU, variables={"CUDA_VISIBLE_DEVICES": ""})
    )
    assert found.keys() == {"gpu-not-listed", "cpu-chosen"}
    assert "CUDA_VISIBLE_DEVICES" in found["gpu-not-listed"]


def test_an_icd_file_that_names_nothing_or_cannot_be_read(machine, tmp_path, monkeypatch):
    evidence = machine({"/vendor.icd": ""}, CPU, icds=(tmp_path / "vendor.icd",))
    assert "Reinstall" in fixes(evidence)["icd-unreadable"]
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    assert "chmod a+r" in fixes(evidence)["icd-unreadable"]


def test_nvidia_in_a_container_with_no_icd_file(machine):
    found = fixes(
        machine(NVIDIA | CONTAINER, driver("/usr/lib/libnvidia-opencl.so.1", GEFORCE, origin=NO_ICD))
    )
    assert found["no-icd"].endswith("echo libnvidia-opencl.so.1 | tee /etc/OpenCL/vendors/nvidia.icd")


def test_nvidia_that_cannot_build_is_blamed_on_nvvm_only_if_it_is_missing(machine):
    nvidia, failure = driver("/usr/lib/libnvidia-opencl.so.1", GEFORCE), Failure("build", "error -11")
    assert "libnvidia-nvvm4" in fixes(machine(NVIDIA, nvidia, failure=failure))["nvidia-nvvm-missing"]
    present = machine({"/usr/lib/libnvidia-nvvm.so.4": ""}, nvidia, failure=failure)
    assert fixes(present).keys() == {"device-broken", "no-device"}


@pytest.mark.parametrize(("version", "differs"), [("550.54.14", False), ("580.65.06", True)])
def test_nvidias_library_is_compared_with_its_kernel_module(machine, tmp_path, version, differs):
    library = tmp_path / "libnvidia-opencl.so.1"
    library.symlink_to(f"libnvidia-opencl.so.{version}")
    assert ("nvidia-version-mismatch" in fixes(machine(NVIDIA, driver(library)))) == differs


def test_nvidia_without_its_uvm_module(machine):
    found = fixes(machine(NVIDIA_MODULE, driver("libnvidia-opencl.so.1")))
    assert "modprobe nvidia_uvm" in found["nvidia-uvm-missing"]


def test_a_node_of_another_group(machine):
    found = fixes(machine(RADEON, driver("libamdocl64.so"), CPU, kind=LockedSystem))
    assert found.keys() == {"no-permission", "cpu-chosen"}
    assert "usermod -aG render" in found["no-permission"]


def test_a_nodes_group_is_named_from_the_systems_own_table(machine):
    system = machine(
        RENDER_NODE | {"/etc/group": f"other:x:65000:\nrender:x:{os.getegid()}:someone\n"}
    ).system
    assert system.group_of("/dev/dri/renderD128") == (os.getegid(), "render")


@pytest.mark.parametrize(
    ("files", "variables", "setting"),
    [
        (RADEON, {}, "radeonsi"),
        (RADEON, {"RUSTICL_ENABLE": "1"}, "radeonsi"),
        (card("panthor"), {"RUSTICL_ENABLE": "llvmpipe"}, "llvmpipe,panfrost"),
        (card("i915", "0x8086", "0x46a6"), {}, "iris"),
        (card("msm"), {}, "freedreno"),
    ],
)
def test_rusticl_is_given_the_name_of_the_gpus_driver(machine, files, variables, setting):
    found = fixes(machine(files, RUSTICL, CPU, variables=variables))
    assert found.keys() == {"rusticl-disabled", "cpu-chosen"}
    assert found["rusticl-disabled"] == f"export RUSTICL_ENABLE={setting}"


def test_clover_is_to_be_replaced(machine):
    clover = driver("libMesaOpenCL.so.1", listing("AMD Radeon", "Clover"))
    assert "vendor.icd.off" in fixes(machine(RADEON, clover, failure=Failure("crash", "Aborted")))["clover"]


@pytest.mark.parametrize(
    ("files", "library", "code", "remedy"),
    [
        (card("i915", "0x8086", "0x5917"), "libigdrcl.so", "intel-legacy", "legacy1"),
        (card("amdgpu", "0x1002", "0x67df"), "libamdocl64.so", "amd-polaris", "radeonsi"),
        (card("panthor"), "libmali.so.1", "mali-kernel-driver", "panfrost"),
        (card("mali"), "libmali.so.1", "mali-node-missing", "mali_kbase"),
        ({"/dev/mali0": ""}, "libmali.so.1", "mali-firmware-missing", "mali_csffw.bin"),
        ({"/dev/mali0": ""}, "libother.so", "gpu-driver-missing", "CLINFER_DRIVERS"),
    ],
)
def test_hardware_that_needs_a_particular_driver(machine, files, library, code, remedy):
    found = fixes(machine(files | RENDER_NODE, driver(library), CPU))
    assert found.keys() == {code, "cpu-chosen"}
    assert remedy in found[code]


def test_the_wrong_loader(machine):
    files = {
        "/conda/conda-meta/history": "",
        "/conda/lib/libOpenCL.so.1": "",
        "/etc/OpenCL/vendors/a.icd": "",
    }
    platforms = {"system": frozenset({"one", "two"}), "pyopencl": frozenset({"one"})}
    found = fixes(machine(files, CPU, python_prefix="/conda", loader_platforms=platforms))
    assert found.keys() == {"conda-loader", "wrong-loader", "no-gpu"}


def test_wsl(machine):
    assert fixes(machine({"/dev/dxg": ""}, CPU)).keys() == {"wsl"}


def test_llvmpipe_is_not_taken_for_the_gpu(machine):
    software = driver("libRusticlOpenCL.so.1", listing("llvmpipe", "rusticl"))
    assert "cpu-chosen" in fixes(machine(RADEON, software, variables={"RUSTICL_ENABLE": "llvmpipe"}))


def service_of(evidence):
    yaml = pytest.importorskip("yaml")
    return yaml.safe_load(missing_compose_lines(evidence, Path("/cache/clinfer")))["services"]["app"]


def test_a_container_without_its_gpu_gets_devices_group_variables_and_a_volume(machine):
    evidence = machine(card("amdgpu", "0x1002") | CONTAINER, RUSTICL, CPU)
    assert "gpu-not-passed-in" in fixes(evidence)
    assert service_of(evidence) == {
        "devices": ["/dev/dri", "/dev/kfd"],
        "group_add": ["${GPU_GROUP}"],
        "environment": ["RUSTICL_ENABLE=radeonsi"],
        "volumes": ["clinfer-cache:/cache/clinfer"],
    }


def test_a_container_that_has_the_node_gets_its_groups_number(machine):
    evidence = machine(RADEON | CONTAINER, driver("libamdocl64.so"), kind=LockedSystem)
    assert service_of(evidence)["group_add"] == ["109"]


def test_a_container_on_an_nvidia_host_gets_a_reservation(machine):
    service = service_of(machine(card("nvidia", "0x10de") | CONTAINER, CPU))
    assert service["deploy"]["resources"]["reservations"]["devices"][0]["driver"] == "nvidia"
    assert service["environment"] == ["NVIDIA_DRIVER_CAPABILITIES=compute,utility"]


@pytest.mark.parametrize(("file_system", "complete"), [("ext4", True), ("tmpfs", False)])
def test_a_container_with_a_lasting_cache_lacks_nothing(machine, file_system, complete):
    mounts = f"1 0 0:1 / / rw - overlay overlay rw\n2 1 8:1 /data /cache rw - {file_system} /dev/sda rw"
    evidence = machine(CONTAINER | {"/proc/self/mountinfo": mounts}, CPU)
    assert (missing_compose_lines(evidence, Path("/cache/clinfer")) == "") == complete
