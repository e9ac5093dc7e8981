"""What the operating system says about GPUs, read from a tree that need not be the real root."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from clinfer.host import read_text

_PCI_VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}
_BOARD_DRIVERS = {
    "panfrost": "Mali",
    "panthor": "Mali",
    "mali": "Mali",
    "msm": "Adreno",
    "msm_dpu": "Adreno",
    "adreno": "Adreno",
    "v3d": "VideoCore",
    "pvrsrvkm": "PowerVR",
}


@dataclass(frozen=True)
class Gpu:
    vendor: str  # NVIDIA, AMD, Intel, Mali, Adreno, VideoCore or PowerVR
    kernel_driver: str = ""
    pci_device: int = 0


@dataclass(frozen=True)
class System:
    root: Path = Path("/")
    environment: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    groups: tuple[int, ...] = field(default_factory=lambda: (os.getegid(), *os.getgroups()))

    def path(self, name: str) -> Path:
        return self.root / name.lstrip("/")

    def read(self, name: str) -> str:
        return read_text(self.path(name))

    def find(self, *patterns: str) -> list[str]:
        """The absolute names, as the system itself would spell them, that match any pattern."""
        found = (path for pattern in patterns for path in self.root.glob(pattern.lstrip("/")))
        return sorted(f"/{path.relative_to(self.root)}" for path in found)

    def can_open(self, node: str) -> bool:
        """By opening it: access lists and a container's rules both overrule the permission bits."""
        try:
            os.close(os.open(self.path(node), os.O_RDWR | os.O_NONBLOCK))
        except OSError as error:
            return not isinstance(error, PermissionError)
        return True

    def group_of(self, node: str) -> tuple[int, str]:
        """The number and name of the node's group. The name is the number where it has none."""
        number = self.path(node).stat().st_gid
        match = re.search(rf"^([^:\n]+):[^:\n]*:{number}:", self.read("/etc/group"), re.MULTILINE)
        return number, match[1] if match else str(number)

    @cached_property
    def release(self) -> dict[str, str]:
        text = self.read("/etc/os-release") or self.read("/usr/lib/os-release")
        pairs = (line.partition("=") for line in text.splitlines())
        return {name.strip(): value.strip().strip("\"'") for name, _, value in pairs}

    @cached_property
    def in_container(self) -> bool:
        return bool(
            self.find("/.dockerenv", "/run/.containerenv")
            or self.environment.keys() & {"container", "KUBERNETES_SERVICE_HOST"}
            or re.search(r"docker|kubepods|containerd|lxc", self.read("/proc/1/cgroup"))
        )

    @cached_property
    def in_wsl(self) -> bool:
        return bool(self.find("/dev/dxg")) or "microsoft" in self.read("/proc/sys/kernel/osrelease").lower()

    @cached_property
    def gpus(self) -> tuple[Gpu, ...]:
        """The GPUs for which some OpenCL driver exists; like ones count once."""
        # The PCI bus shows a GPU that has no display function, or whose kernel driver isn't loaded.
        devices = self.find("/sys/bus/pci/devices/*")
        on_bus = [folder for folder in devices if self.read(f"{folder}/class").startswith("0x03")]
        folders = [*self.find("/sys/class/drm/*/device"), *on_bus]
        found = [gpu for folder in folders if (gpu := self._gpu_at(folder))]
        hints = {"NVIDIA": ("/dev/nvidia[0-9]*", "/proc/driver/nvidia/gpus/*"), "Mali": ("/dev/mali[0-9]",)}
        for vendor, patterns in hints.items():
            if self.find(*patterns) and all(gpu.vendor != vendor for gpu in found):
                found.append(Gpu(vendor, vendor.lower()))
        return tuple(dict.fromkeys(found))

    def _gpu_at(self, folder: str) -> Gpu | None:
        named = re.search(r"^DRIVER=(.*)$", self.read(f"{folder}/uevent"), re.MULTILINE)
        link = self.path(f"{folder}/driver")
        driver = link.readlink().name if link.is_symlink() else named[1] if named else ""
        vendor = _PCI_VENDORS.get(self.read(f"{folder}/vendor")) or _BOARD_DRIVERS.get(driver)
        number = re.fullmatch(r"0x[0-9a-fA-F]+", self.read(f"{folder}/device"))
        return Gpu(vendor, driver, int(number[0], 16) if number else 0) if vendor else None
