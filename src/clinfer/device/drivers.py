"""Find the OpenCL drivers' libraries, without loading any."""

import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from clinfer.host import read_text

SYSTEM_VENDORS = "/etc/OpenCL/vendors"
NVIDIA_LIBRARY = "libnvidia-opencl.so.1"
SYSTEM_LOADER = "libOpenCL.so.1"
NO_ICD = "no .icd file"
# Often installed with no .icd file: by NVIDIA's container runtime, and on ARM boards.
_UNREGISTERED = (NVIDIA_LIBRARY, "libmali.so.1", "libmali.so", "libPVROCL.so.1", "libOpenCL_adreno.so.1")
_LIBRARY_FOLDERS = (
    f"/usr/lib/{getattr(sys.implementation, '_multiarch', '')}",
    "/usr/lib64",
    "/usr/lib",
    "/lib",
    "/usr/local/nvidia/lib64",
    "/run/opengl-driver/lib",
    "/vendor/lib64",
)


@dataclass(frozen=True)
class Driver:
    library: str  # what to load: the file, or the name as it was given if no such file was found
    origin: str  # the .icd file or variable that names it, or how else it was found

    @property
    def identity(self) -> str:
        """Changes when the file is replaced."""
        try:
            status = os.stat(self.library)
        except OSError:
            return self.library
        return f"{os.path.realpath(self.library)} {status.st_size} {status.st_mtime_ns}"


def find_drivers() -> list[Driver]:
    """Every driver worth a try, each once, in the order in which they were named."""
    found: dict[str, Driver] = {}
    for name, origin in _simulator() or _named_libraries():
        driver = Driver(find_library(name) or name, origin)
        found.setdefault(driver.identity, driver)
    return list(found.values())


def find_system_loader() -> Driver | None:
    """The system's libOpenCL, which on some boards is the vendor's driver or the only way to it."""
    if _simulator() or _vendors_chosen():
        return None
    library = find_library(SYSTEM_LOADER) or find_library("libOpenCL.so")
    return Driver(library, "the system's loader") if library else None


def icd_files() -> list[Path]:
    """The .icd files in force, by the rules of the usual loaders."""
    chosen = os.environ.get("OCL_ICD_VENDORS", "")
    system = Path(os.environ.get("OPENCL_VENDOR_PATH") or SYSTEM_VENDORS)
    if chosen.endswith(".icd") and not os.path.isdir(chosen):
        return [system / chosen if os.path.exists(system / chosen) else Path(chosen)]
    folders = [Path(chosen) if chosen else system]
    if not _vendors_chosen():
        # Conda's drivers, and those of pyopencl's own extras.
        if Path(sys.prefix, "conda-meta").is_dir():
            folders.append(Path(sys.prefix, "etc/OpenCL/vendors"))
        if (package := importlib.util.find_spec("pyopencl")) and package.origin:
            folders.append(Path(package.origin).with_name(".libs"))
    readable = [folder for folder in folders if os.access(folder, os.R_OK | os.X_OK)]
    return [file for folder in readable for file in sorted(folder.glob("*.icd"))]


def icd_library(icd: Path) -> str:
    """The library that an .icd file names; empty if it can't be read."""
    name = read_text(icd).removeprefix("\ufeff").partition("\n")[0].partition("\0")[0].strip()
    beside = icd.parent / name
    return str(beside) if name and os.path.isfile(beside) else name


def find_library(name: str) -> str | None:
    """The file that the dynamic linker would load for this name."""
    if "/" in name:
        return os.path.abspath(name) if os.path.isfile(name) else None
    searched = [folder for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder]
    candidates = [
        *(os.path.join(folder, name) for folder in searched),
        *_in_linker_cache(name),
        *(os.path.join(folder, name) for folder in _LIBRARY_FOLDERS),
    ]
    native = _architecture(sys.executable)
    return next(
        (path for path in candidates if os.path.isfile(path) and native in (b"", _architecture(path))), None
    )


def embedded_runtime() -> str | None:
    """Intel's CPU runtime from the `cpu` extra. The .icd file that comes with it names a wrong path."""
    usual = os.path.join(sys.prefix, "lib", "libintelocl.so")
    if os.path.isfile(usual):
        return usual
    from importlib import metadata

    try:
        files = metadata.files("intel-opencl-rt") or []
    except metadata.PackageNotFoundError:
        return None
    return next((os.path.normpath(file.locate()) for file in files if file.name == "libintelocl.so"), None)


def _named_libraries() -> Iterator[tuple[str, str]]:
    for variable in ("CLINFER_DRIVERS", "OCL_ICD_FILENAMES"):
        yield from ((name, variable) for name in os.environ.get(variable, "").split(":") if name)
        if os.environ.get("CLINFER_DRIVERS"):
            return
    chosen = os.environ.get("OCL_ICD_VENDORS", "")
    if ".so" in os.path.basename(chosen) and not os.path.isdir(chosen) and not chosen.endswith(".icd"):
        yield chosen, "OCL_ICD_VENDORS"
    yield from ((name, str(icd)) for icd in icd_files() if (name := icd_library(icd)))
    if not _vendors_chosen():
        yield from ((name, NO_ICD) for name in _UNREGISTERED if find_library(name))
    if runtime := embedded_runtime():
        yield runtime, "the cpu extra"


def _vendors_chosen() -> bool:
    """Whether the user has said which system drivers to use, so that no others are looked for."""
    return any(map(os.environ.get, ("CLINFER_DRIVERS", "OCL_ICD_VENDORS", "OPENCL_VENDOR_PATH")))


def _simulator() -> list[tuple[str, str]]:
    """`oclgrind python ...` replaces every OpenCL function, so no other driver can be reached."""
    preloaded = re.split(r"[: ]", os.environ.get("LD_PRELOAD", ""))
    return [(name, "LD_PRELOAD") for name in preloaded if "liboclgrind-rt" in name][:1]


def _in_linker_cache(name: str) -> Iterator[str]:
    try:
        strings = Path("/etc/ld.so.cache").read_bytes()
    except OSError:
        return
    for match in re.finditer(re.escape(b"/" + os.fsencode(name) + b"\0"), strings):
        yield os.fsdecode(strings[strings.rfind(b"\0", 0, match.start()) + 1 : match.end() - 1])


def _architecture(path: str) -> bytes:
    """An ELF file's word size and machine: a 32-bit twin of a driver is often installed too."""
    try:
        with open(path, "rb") as file:
            header = file.read(20)
    except OSError:
        return b""
    return header[4:5] + header[18:20] if header.startswith(b"\x7fELF") else b""
