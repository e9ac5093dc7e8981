"""AMD's and Intel's own compilers, which need no GPU: clang with ROCm's device library, and ocloc."""

import functools
import glob
import json
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from clinfer import host
from clinfer.device import cache
from clinfer.device.probe.vendor import build_options
from clinfer.device.records import RECORDS
from clinfer.errors import ClinferError
from clinfer.threads import Threads
from clinfer.tools import vendor_reports
from clinfer.tools.vendor_reports import Report

FOLDER_VARIABLE = "CLINFER_VENDOR_COMPILERS"
ARCHITECTURES = {
    "amd-vega": "gfx90c",
    "amd-rdna": "gfx1030",
    "amd-rdna3": "gfx1100",
    "amd-rdna4": "gfx1201",
    "amd-cdna3": "gfx942",
    "intel-gen9": "skl",
    "intel-xe": "tgllp",
    "intel-arc": "acm-g10",
    "intel-xe2": "pvc",  # the nearest that ocloc 22 knows: the same registers and matrix unit
}
_OLDEST_CLANG = 19
_PATIENCE_S = 600
_KIND = "reports"


class NoCompiler(ClinferError):
    """The target's compiler is not on this machine."""


@dataclass(frozen=True)
class Compiler:
    program: Path
    libraries: Path  # ROCm's bitcode, or the folder that may hold libocloc
    version: str


def compiler_for(target: str) -> Compiler:
    if target not in ARCHITECTURES:
        raise NoCompiler(f"No compiler for {target} runs without its device.")
    find = _find_clang if _is_amd(target) else _find_ocloc
    found = find(os.environ.get(FOLDER_VARIABLE, ""), os.environ.get("PATH", ""))
    if found is None:
        wanted = (
            f"clang {_OLDEST_CLANG} or later with ROCm's device library"
            if _is_amd(target)
            else "Intel's ocloc"
        )
        raise NoCompiler(
            f"The compiler for {target} is not installed. Install {wanted}, "
            f"or name its folder in {FOLDER_VARIABLE}."
        )
    return found


def compile_for(target: str, source: str, options: str | None = None) -> Report:
    """With the options that the target's device would get, unless others are given."""
    compiler, options = compiler_for(target), options or build_options(RECORDS[target].language)
    key = cache.cache_key(_own_digest(), compiler.version, ARCHITECTURES[target], options, source)
    if (stored := cache.read(_KIND, key)) is not None:
        return Report(**json.loads(bytes(stored)))
    with tempfile.TemporaryDirectory(prefix="clinfer-") as name:
        if error := _run(target, source, options, Path(name)):
            return Report(error)  # not kept: the machine may have been at fault
        output = Path(name, "output").read_bytes()
    if _is_amd(target):
        report = vendor_reports.read_amd(output.decode(errors="replace"), ARCHITECTURES[target])
    else:
        report = vendor_reports.read_intel(output, ARCHITECTURES[target])
    if not report.lanes:
        report = replace(report, error="The program has no kernel.")
    cache.write(_KIND, key, [json.dumps(asdict(report)).encode()])
    return report


def compile_each(
    target: str, sources: Sequence[str], progress: Callable[[int, int], None] | None = None
) -> dict[str, Report]:
    """On all cores."""
    distinct, reports = list(dict.fromkeys(sources)), {}
    with Threads(host.usable_cores(), "clinfer-build") as pool:
        for source, report in zip(
            distinct, pool.map(functools.partial(compile_for, target), distinct), strict=True
        ):
            reports[source] = report
            if progress:
                progress(len(reports), len(distinct))
    return reports


def assembly_of(target: str, source: str, options: str | None = None) -> str:
    with tempfile.TemporaryDirectory(prefix="clinfer-") as name:
        folder, dump = Path(name), {"IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": name}
        if error := _run(target, source, options or build_options(RECORDS[target].language), folder, **dump):
            raise ClinferError(f"The program doesn't compile for {target}:\n{error}")
        if _is_amd(target):
            return (folder / "output").read_text()
        # Each attempt and each width is dumped. Whichever came last has the widths that the binary names.
        lanes = vendor_reports.read_intel((folder / "output").read_bytes(), ARCHITECTURES[target]).lanes
        dumps = sorted(folder.glob("*.asm"), key=lambda path: (f"simd{lanes}_" in path.name, len(path.name)))
        last = {path.name.rpartition("entry")[2]: path for path in dumps}
        return "\n".join(path.read_text() for _, path in sorted(last.items()))


def _run(target: str, source: str, options: str, folder: Path, **variables: str) -> str:
    """Writes `output` in the folder, or gives the compiler's complaint."""
    compiler = compiler_for(target)
    (folder / "program.cl").write_bytes(source.encode())
    if _is_amd(target):
        arguments = ["-x", "cl", *options.split(), "-target", "amdgcn-amd-amdhsa", "-O3", "-S", "program.cl"]
        arguments += [f"-mcpu={ARCHITECTURES[target]}", f"--rocm-device-lib-path={compiler.libraries}"]
        arguments += ["-fno-crash-diagnostics", "-o", "output"]
    else:
        if RECORDS[target].matrix_unit:  # the driver defines this, and ocloc 22 forgets to
            options += " -Dcl_intel_subgroup_matrix_multiply_accumulate"
        arguments = ["compile", "-file", "program.cl", "-device", ARCHITECTURES[target], "-options", options]
        arguments += ["--format", "zebin", "-exclude_ir", "-output", "output", "-output_no_suffix"]
        paths = filter(None, [str(compiler.libraries), os.environ.get("LD_LIBRARY_PATH")])
        variables["LD_LIBRARY_PATH"] = os.pathsep.join(paths)
    try:
        finished = subprocess.run(
            [compiler.program, *arguments],
            cwd=folder,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=_PATIENCE_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"{compiler.program.name} gave no answer: {error}"
    for written in folder.glob("output.bin"):  # a later ocloc adds the suffix whatever it is told
        written.rename(folder / "output")
    if finished.returncode == 0 and (folder / "output").exists():
        return ""
    said = finished.stdout.decode(errors="replace").strip()[:4000]
    return said or f"{compiler.program.name} ended with status {finished.returncode}."


def _is_amd(target: str) -> bool:
    return target.startswith("amd")


@functools.cache
def _find_clang(folder: str, search_path: str) -> Compiler | None:
    roots = [*_within(folder, "rocm"), os.environ.get("ROCM_PATH", "/opt/rocm")]
    places = (
        "lib/amdgcn/bitcode",
        "amdgcn/bitcode",
        "lib*/*/amdgcn/bitcode",
        "lib*/*/lib/clang/*/amdgcn/bitcode",
    )
    libraries = [
        path for root in (*roots, "/usr") for place in places for path in _matches(root, f"{place}/ocml.bc")
    ]
    folders = [f"{root}/{place}" for root in roots for place in ("llvm/bin", "bin")]
    for place in (*folders, *search_path.split(os.pathsep)) if libraries else ():
        for program in _matches(place, "clang") + _matches(place, "clang-[0-9][0-9]"):
            version = _first_line(program, "--version")
            if (major := re.search(r"clang version (\d+)", version)) and int(major[1]) >= _OLDEST_CLANG:
                library = cache.cache_key(libraries[0].read_bytes())[:8]
                return Compiler(program, libraries[0].parent, f"{version}, device library {library}")
    return None


@functools.cache
def _find_ocloc(folder: str, search_path: str) -> Compiler | None:
    for place in (*_within(folder, "intel/usr/bin"), *search_path.split(os.pathsep)):
        for program in _matches(place, "ocloc") + _matches(place, "ocloc-[0-9]*"):
            root = program.resolve().parents[1]
            own = _matches(root, "lib*/libocloc.so") + _matches(root, "lib/*/libocloc.so")
            # Old releases can't be asked for a version, and most of the work is IGC's.
            parts = own + [
                path
                for prefix in (root, "/usr/local", "/usr")
                for pattern in ("lib*/libigc.so.*", "lib/*/libigc.so.*")
                for path in _matches(prefix, pattern)
            ]
            names = dict.fromkeys(f"{path.resolve().name} of {path.stat().st_size} bytes" for path in parts)
            return Compiler(program, own[0].parent if own else root / "lib", ", ".join(["ocloc", *names]))
    return None


def _within(folder: str, part: str) -> list[str]:
    return [str(Path(folder, part).expanduser().absolute())] if folder else []


def _matches(folder: str | Path, pattern: str) -> list[Path]:
    """The files, with the highest version first."""
    names = glob.glob(pattern, root_dir=folder) if folder else []
    return [path.absolute() for name in sorted(names, reverse=True) if (path := Path(folder, name)).is_file()]


def _first_line(*command: str | Path) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout.partition("\n")[0]
    except (OSError, subprocess.TimeoutExpired):
        return ""


@functools.cache
def _own_digest() -> str:
    return cache.cache_key(Path(__file__).read_bytes(), Path(vendor_reports.__file__).read_bytes())
