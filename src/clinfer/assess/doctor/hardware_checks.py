"""Why a GPU that the system shows is not a working OpenCL device."""

import os
import re
import shlex
from collections.abc import Iterator

from clinfer.assess.doctor.evidence import Evidence, Finding
from clinfer.assess.doctor.packages import as_root, install_command, nvidia_module_version
from clinfer.assess.doctor.system import Gpu, System
from clinfer.device.describe import kind_of

_VENDOR_LIBRARIES = {
    "NVIDIA": r"nvidia",
    "AMD": r"amdocl",
    "Intel": r"igdrcl",
    "Mali": r"(?i)mali",
    "Adreno": r"adreno",
    "PowerVR": r"PVROCL",
}
# For each kernel driver, the name that RUSTICL_ENABLE takes.
_RUSTICL_NAMES = {
    "amdgpu": "radeonsi",
    "i915": "iris",
    "xe": "iris",
    "panfrost": "panfrost",
    "panthor": "panfrost",
    "msm": "freedreno",
    "msm_dpu": "freedreno",
    "adreno": "freedreno",
    "v3d": "v3d",
    "nouveau": "nouveau",
}
# The high byte of the PCI device numbers from Broadwell to Ice Lake and Jasper Lake.
_INTEL_GEN8_TO_11 = {0x16, 0x22, 0x19, 0x1A, 0x5A, 0x31, 0x59, 0x87, 0x3E, 0x9B, 0x8A, 0x45, 0x4E}
_POLARIS = {*range(0x67C0, 0x6800), *range(0x6980, 0x69A0), 0x6FDF}
_GPU_NODES = ("/dev/dri/renderD*", "/dev/kfd", "/dev/mali[0-9]", "/dev/nvidia[0-9]*", "/dev/nvidiactl")


def check_hardware(evidence: Evidence) -> Iterator[Finding]:
    system = evidence.system
    unusable = [gpu for gpu in system.gpus if not evidence.gpu_works(gpu.vendor)]
    has_working_gpu = any(kind_of(listing) == "gpu" for listing in evidence.working)
    denied = list(_permissions(system)) if unusable or not has_working_gpu else []
    yield from denied
    for gpu in unusable:
        causes = [*_VENDOR_CHECKS[gpu.vendor](evidence, gpu)] if gpu.vendor in _VENDOR_CHECKS else []
        if not causes and not evidence.lists_gpu(gpu.vendor):
            causes = [*_not_passed_in(system, gpu), *_missing_driver(evidence, gpu)]
            if not (causes or denied or rusticl_setting(evidence)):
                causes = [_unexplained(system, gpu)]
        yield from causes
    if not has_working_gpu:
        yield from _rusticl(evidence)
        if system.in_wsl:
            yield Finding(
                "wsl",
                "warning",
                "This is WSL, where a GPU is reached only through /dev/dxg. NVIDIA offers no OpenCL here.",
                (
                    "For an NVIDIA GPU, use Linux itself. For an Intel GPU:",
                    install_command(system, "Intel"),
                ),
            )
        if unusable and evidence.working:
            vendors = " and ".join(dict.fromkeys(gpu.vendor for gpu in unusable))
            yield Finding(
                "cpu-chosen",
                "warning",
                f"This machine has a GPU ({vendors}), but models would run on {evidence.working[0].name}, "
                "which is not one.",
                ("Mend the other findings. To get an error instead of the CPU:", "export CLINFER_DEVICE=gpu"),
            )
        elif evidence.working and not system.in_wsl:
            yield _no_gpu(evidence)
    elif any(gpu.kernel_driver in _RUSTICL_NAMES for gpu in unusable):
        yield from _rusticl(evidence)


def _no_gpu(evidence: Evidence) -> Finding:
    look = (
        "If the host has one, pass it in: --gpus all for NVIDIA's, --device /dev/dri for others."
        if evidence.system.in_container
        else "If this machine has one, see whether `lspci` lists it, and install its kernel driver."
    )
    return Finding(
        "no-gpu",
        "note",
        f"The system shows no GPU that can compute, so models run on {evidence.working[0].name}.",
        (look, "If the CPU is what you want, this ends the warning:", "export CLINFER_DEVICE=cpu"),
    )


def denied_nodes(system: System) -> list[str]:
    return [node for node in system.find(*_GPU_NODES) if not system.can_open(node)]


def absent_nodes(system: System, gpu: Gpu) -> list[str]:
    """The device nodes that this GPU needs and that aren't there."""
    if gpu.vendor == "NVIDIA" and gpu.kernel_driver != "nouveau":
        needed = {"/dev/nvidiactl": "/dev/nvidia[0-9c]*"}
    elif gpu.kernel_driver == "mali":
        needed = {"/dev/mali0": "/dev/mali[0-9]"}
    else:
        needed = {"/dev/dri": "/dev/dri/renderD*"} | ({"/dev/kfd": "/dev/kfd"} if gpu.vendor == "AMD" else {})
    return [node for node, pattern in needed.items() if not system.find(pattern)]


def rusticl_setting(evidence: Evidence) -> str:
    """What RUSTICL_ENABLE should be, if rusticl is installed and the variable leaves out a GPU."""
    idle = [gpu for gpu in evidence.system.gpus if not evidence.lists_gpu(gpu.vendor)]
    needed = [_RUSTICL_NAMES[gpu.kernel_driver] for gpu in idle if gpu.kernel_driver in _RUSTICL_NAMES]
    entries = evidence.system.environment.get("RUSTICL_ENABLE", "").split(",")
    named = [entry for entry in entries if entry[:1].isalpha() and entry not in ("true", "yes", "on")]
    missing = [name for name in needed if all(entry.partition(":")[0] != name for entry in named)]
    return ",".join(dict.fromkeys(named + missing)) if missing and evidence.drivers_named("Rusticl") else ""


def _permissions(system: System) -> Iterator[Finding]:
    for node in denied_nodes(system):
        number, name = system.group_of(node)
        fix: tuple[str, ...]
        if number in system.groups or number == 0:
            reason = "the node's mode, a security policy or a device rule forbids it"
            fix = (
                "Pass the device in with `devices:`, not as a volume."
                if system.in_container
                else f"Give {node} to the group `render` with mode 0660 in a udev rule. "
                "In a systemd service, check PrivateDevices= and DeviceAllow=.",
            )
        else:
            reason = f"it belongs to the group {name} ({number}), and this process is not in that group"
            fix = (
                (f'Add to the service in Compose: group_add: ["{number}"]',)
                if system.in_container
                else (
                    f'sudo usermod -aG {shlex.quote(name)} "$USER"',
                    f"Then log in again. In a systemd service, set SupplementaryGroups={name}.",
                )
            )
        yield Finding("no-permission", "error", f"{node} won't open: {reason}.", fix)


def _not_passed_in(system: System, gpu: Gpu) -> Iterator[Finding]:
    if system.in_container and (nodes := absent_nodes(system, gpu)):
        summary = f"The host has a GPU ({gpu.vendor}), but this container has no {' or '.join(nodes)}."
        yield Finding("gpu-not-passed-in", "error", summary, ("Add the Compose lines of this report.",))


def _missing_driver(evidence: Evidence, gpu: Gpu) -> Iterator[Finding]:
    system = evidence.system
    rusticl_name = _RUSTICL_NAMES.get(gpu.kernel_driver)
    if evidence.drivers_named(_VENDOR_LIBRARIES.get(gpu.vendor, "Rusticl")):
        return
    if rusticl_name and evidence.drivers_named("Rusticl"):
        return
    fix: tuple[str, ...]
    if gpu.vendor == "NVIDIA" and system.in_container:
        fix = ("Start the container with the GPU and NVIDIA_DRIVER_CAPABILITIES=compute,utility.",)
    elif gpu.vendor in ("NVIDIA", "Intel"):
        fix = (install_command(system, gpu.vendor),)
    elif rusticl_name:
        fix = (install_command(system, "rusticl"), f"export RUSTICL_ENABLE={rusticl_name}")
        fix += (f"or: {install_command(system, 'AMD')}",) if gpu.vendor == "AMD" else ()
    elif gpu.vendor == "AMD":
        fix = (install_command(system, "AMD"),)
    else:
        fix = ("Install the OpenCL library from the board's maker, and name it in CLINFER_DRIVERS.",)
    yield Finding(
        "gpu-driver-missing", "error", f"No OpenCL driver is registered for the {gpu.vendor} GPU.", fix
    )


def _unexplained(system: System, gpu: Gpu) -> Finding:
    state = f"kernel driver {gpu.kernel_driver}" if gpu.kernel_driver else "no kernel driver is bound to it"
    hiding = [name for name in system.environment if re.search(r"_VISIBLE_DEVICES$|^ZE_AFFINITY_MASK$", name)]
    fix = [f"Check that {name}={system.environment[name]} includes it." for name in hiding]
    if gpu.vendor in ("NVIDIA", "AMD", "Intel"):
        fix += [
            "Its vendor's driver may be missing, or older than the GPU:",
            install_command(system, gpu.vendor),
        ]
    fix += ["Look for the kernel driver's errors:", "sudo dmesg --level=err,warn"]
    return Finding(
        "gpu-not-listed", "warning", f"No driver lists the {gpu.vendor} GPU ({state}).", tuple(fix)
    )


def _rusticl(evidence: Evidence) -> Iterator[Finding]:
    value = evidence.system.environment.get("RUSTICL_ENABLE")
    state = "unset" if value is None else f"{value!r}, where the name of the GPU's driver belongs"
    summary = f"rusticl is installed but offers no GPU: RUSTICL_ENABLE is {state}."
    if setting := rusticl_setting(evidence):
        yield Finding(
            "rusticl-disabled", "error", summary, (f"export RUSTICL_ENABLE={shlex.quote(setting)}",)
        )
    elif value and any(not entry.listings for entry in evidence.drivers_named("Rusticl")):
        names = sorted({*_RUSTICL_NAMES.values(), "llvmpipe"})
        if not any(name in value for name in names):
            yield Finding("rusticl-disabled", "warning", summary, (f"Set it to one of: {', '.join(names)}.",))


def _nvidia(evidence: Evidence, gpu: Gpu) -> Iterator[Finding]:
    system, module = evidence.system, nvidia_module_version(evidence.system)
    for entry in evidence.drivers_named("nvidia"):
        suffix = re.search(r"\.so\.(\d+\.[\d.]+)$", os.path.realpath(entry.driver.library))
        if suffix and module and suffix[1] != module:
            yield Finding(
                "nvidia-version-mismatch",
                "error",
                f"NVIDIA's library is version {suffix[1]}, but the kernel module in use is {module}.",
                ("Remove NVIDIA's libraries from the image: the container runtime brings the host's own.",)
                if system.in_container
                else ("The driver was updated while in use. Restart to load the new module:", "sudo reboot"),
            )
    if module and system.find("/dev/nvidiactl") and not system.find("/dev/nvidia-uvm"):
        where = ("On the host, before the container starts:",) if system.in_container else ()
        summary = "/dev/nvidia-uvm is missing: the nvidia_uvm kernel module is not loaded."
        fix = (*where, "sudo modprobe nvidia_uvm", "sudo nvidia-modprobe -u -c=0")
        yield Finding("nvidia-uvm-missing", "error", summary, fix)


def _intel(evidence: Evidence, gpu: Gpu) -> Iterator[Finding]:
    if gpu.pci_device >> 8 in _INTEL_GEN8_TO_11 and not _kept_out(evidence.system):
        yield Finding(
            "intel-legacy",
            "error",
            "This Intel GPU is of generation 8 to 11, which Intel's runtime dropped after release 24.35.",
            (
                "Install intel-opencl-icd-legacy1 from release 24.35 of github.com/intel/compute-runtime.",
                f"or, where its version is 24.35 or older: {install_command(evidence.system, 'Intel')}",
            ),
        )


def _amd(evidence: Evidence, gpu: Gpu) -> Iterator[Finding]:
    if gpu.pci_device in _POLARIS and not _kept_out(evidence.system):
        yield Finding(
            "amd-polaris",
            "error",
            "This is a Polaris GPU (Radeon RX 400 or 500). Recent ROCm has dropped it; rusticl runs it.",
            (install_command(evidence.system, "rusticl"), "export RUSTICL_ENABLE=radeonsi"),
        )


def _mali(evidence: Evidence, gpu: Gpu) -> Iterator[Finding]:
    system = evidence.system
    if not evidence.drivers_named(_VENDOR_LIBRARIES["Mali"]):
        return
    if gpu.kernel_driver in ("panthor", "panfrost"):
        yield Finding(
            "mali-kernel-driver",
            "error",
            f"Arm's libmali needs /dev/mali0 from Arm's kernel driver, but {gpu.kernel_driver} has the GPU.",
            (
                "Boot the board maker's kernel, or keep this one and use rusticl:",
                install_command(system, "rusticl"),
                "export RUSTICL_ENABLE=panfrost",
            ),
        )
    elif not system.find("/dev/mali[0-9]"):
        fix = "Add the Compose lines of this report." if system.in_container else "sudo modprobe mali_kbase"
        yield Finding(
            "mali-node-missing", "error", "Arm's libmali needs /dev/mali0, which is missing.", (fix,)
        )
    elif not system.in_container and not system.find("/lib/firmware/mali_csffw*"):
        yield Finding(
            "mali-firmware-missing",
            "warning",
            "/lib/firmware/mali_csffw.bin is missing. Mali-G310, G510, G610, G710 and later need it.",
            (
                "Get the firmware that matches your libmali, then:",
                f"{as_root(system)}cp mali_csffw.bin /lib/firmware/",
            ),
        )


def _kept_out(system: System) -> bool:
    """Whether no driver, of any age, could reach the GPU."""
    return bool(denied_nodes(system)) or (system.in_container and not system.find("/dev/dri/renderD*"))


_VENDOR_CHECKS = {"NVIDIA": _nvidia, "Intel": _intel, "AMD": _amd, "Mali": _mali}
