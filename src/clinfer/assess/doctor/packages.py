"""What to type to install a driver, for each family of distributions."""

from clinfer.assess.doctor.system import System

_INSTALLERS = {
    "ubuntu": "apt install",
    "debian": "apt install",
    "fedora": "dnf install",
    "arch": "pacman -S",
    "suse": "zypper install",
    "alpine": "apk add",
}
_ALIASES = {"rhel": "fedora", "centos": "fedora", "opensuse": "suse"}

# For each need: what it is, then its packages by distribution. Ubuntu falls back on Debian.
_PACKAGES = {
    "pocl": (
        "PoCL",
        {"debian": "pocl-opencl-icd", "fedora": "pocl", "arch": "pocl", "suse": "pocl", "alpine": "pocl"},
    ),
    "rusticl": (
        "Mesa's rusticl",
        {
            "debian": "mesa-opencl-icd",
            "fedora": "mesa-libOpenCL",
            "arch": "opencl-mesa",
            "suse": "Mesa-libRusticlOpenCL",
            "alpine": "mesa-rusticl",
        },
    ),
    "NVIDIA": (
        "the OpenCL part of NVIDIA's driver",
        {
            "ubuntu": "libnvidia-compute-{branch}",
            "debian": "nvidia-opencl-icd",
            "fedora": "xorg-x11-drv-nvidia-cuda",
            "arch": "opencl-nvidia",
            "suse": "nvidia-compute-G06",
        },
    ),
    "nvvm": (
        "libnvidia-nvvm from NVIDIA's driver",
        {
            "ubuntu": "--reinstall libnvidia-compute-{branch}",
            "debian": "libnvidia-nvvm4",
            "fedora": "xorg-x11-drv-nvidia-cuda-libs",
            "arch": "nvidia-utils",
            "suse": "nvidia-compute-G06",
        },
    ),
    "AMD": (
        "ROCm's OpenCL runtime",
        {"debian": "rocm-opencl-icd", "fedora": "rocm-opencl", "arch": "rocm-opencl-runtime"},
    ),
    "Intel": (
        "Intel's compute runtime",
        {
            "debian": "intel-opencl-icd",
            "fedora": "intel-compute-runtime",
            "arch": "intel-compute-runtime",
            "suse": "intel-opencl",
        },
    ),
}


def install_command(system: System, need: str) -> str:
    description, packages = _PACKAGES[need]
    names = f"{system.release.get('ID', '')} {system.release.get('ID_LIKE', '')}".split()
    for family in (_ALIASES.get(name, name) for name in names):
        if family in packages:
            package = packages[family].format(branch=nvidia_module_version(system).partition(".")[0] or "580")
            return f"{as_root(system)}{_INSTALLERS[family]} {package}"
    return f"Install {description} with your distribution's package manager."


def as_root(system: System) -> str:
    """Images are built as root, and seldom have sudo."""
    return "" if system.in_container else "sudo "


def nvidia_module_version(system: System) -> str:
    first_line = system.read("/proc/driver/nvidia/version").partition("\n")[0]
    return next((word for word in first_line.split() if "." in word and word.replace(".", "").isdigit()), "")
