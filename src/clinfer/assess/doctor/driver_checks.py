"""Faults of the loader, its .icd files and the drivers that they name."""

import os
import re
import shlex
from collections.abc import Iterator

from clinfer.assess.doctor.evidence import Evidence, Finding, Outcome, is_gpu_of
from clinfer.assess.doctor.packages import as_root, install_command
from clinfer.assess.doctor.system import System
from clinfer.device.drivers import NO_ICD, SYSTEM_VENDORS, Driver, icd_library
from clinfer.errors import install_extra


def check_drivers(evidence: Evidence) -> Iterator[Finding]:
    yield from _registration(evidence)
    yield from _loading(evidence)
    yield from (_broken_device(evidence, outcome) for outcome in evidence.outcomes if outcome.tried.failure)
    yield from _loaders(evidence)


def _cpu_runtime_fix(system: System) -> tuple[str, ...]:
    pocl = install_command(system, "pocl")
    return (install_extra("cpu"), f"or: {pocl}") if os.uname().machine == "x86_64" else (pocl,)


def _registration(evidence: Evidence) -> Iterator[Finding]:
    system, sudo = evidence.system, as_root(evidence.system)
    for icd in evidence.icds:
        if not icd_library(icd):
            forbidden = icd.is_file() and not os.access(icd, os.R_OK)
            state = "can't be read by this user" if forbidden else "names no library"
            fix = f"{sudo}chmod a+r {shlex.quote(str(icd))}" if forbidden else "Reinstall it, or remove it."
            yield Finding("icd-unreadable", "error", f"{icd} {state}.", (fix,))
    for entry in evidence.listed:
        if entry.driver.origin == NO_ICD and entry.failure is None:
            library = os.path.basename(entry.driver.library)
            icd_name = "nvidia" if "nvidia" in library else library.removeprefix("lib").partition(".")[0]
            yield Finding(
                "no-icd",
                "note",
                f"{library} loads, but no .icd file names it. clinfer finds it; other programs won't.",
                (
                    f"{sudo}mkdir -p {SYSTEM_VENDORS}",
                    f"echo {shlex.quote(library)} | {sudo}tee {SYSTEM_VENDORS}/{icd_name}.icd",
                ),
            )
    chosen = [name for name in ("OCL_ICD_VENDORS", "OPENCL_VENDOR_PATH") if system.environment.get(name)]
    if chosen and not evidence.icds and all(entry.driver.origin != chosen[0] for entry in evidence.listed):
        yield Finding(
            "empty-vendors-folder",
            "warning",
            f"{chosen[0]} is {system.environment[chosen[0]]}, which holds no .icd file. "
            f"It hides every driver registered in {SYSTEM_VENDORS}.",
            (f"unset {chosen[0]}",),
        )
    if not evidence.listed:
        summary = "No OpenCL driver is registered: no .icd file names one. A CPU runtime works anywhere."
        yield Finding("no-driver", "error", summary, _cpu_runtime_fix(system))
    elif not evidence.working:
        summary = "No OpenCL device works. A CPU runtime will do until the GPU's driver is mended."
        yield Finding("no-device", "error", summary, _cpu_runtime_fix(system))


def _loading(evidence: Evidence) -> Iterator[Finding]:
    for entry in evidence.listed:
        if entry.failure is None:
            continue
        driver, detail = entry.driver, entry.failure.detail
        named = f"{driver.library} ({driver.origin})"
        removal = _removal(evidence.system, driver)
        absent = re.match(r"(.+?): cannot open shared object file: No such file", detail)
        if entry.failure.stage != "load":
            yield Finding(
                f"driver-{entry.failure.stage}",
                "error",
                f"{named} {'hangs' if entry.failure.stage == 'hang' else 'crashes'} while listing devices: "
                f"{detail}. clinfer avoids it, but it takes down any program that loads every driver.",
                ("Update or reinstall the driver, or stop it from being loaded:", removal),
            )
        elif absent and absent[1] != driver.library:
            yield Finding(
                "dependency-missing",
                "error",
                f"{named} needs {absent[1]}, which is missing: {detail}",
                (
                    f"Install the package that has {absent[1]}. To see all that are missing:",
                    f"ldd {shlex.quote(driver.library)}",
                ),
            )
        else:
            code, state = ("library-missing", "is missing") if absent else ("library-broken", "won't load")
            fix = ("Reinstall the driver, or stop it from being looked for:", removal)
            yield Finding(code, "error", f"{named} {state}: {detail}", fix)
    if evidence.conflict:
        names = " and ".join(driver.library for driver in evidence.conflict)
        yield Finding(
            "drivers-conflict",
            "warning",
            f"{names} each work alone, but fail in one process, often over two versions of LLVM. "
            "clinfer loads only the one it uses; other programs load them all.",
            ("Keep the one you need, for example:", _removal(evidence.system, evidence.conflict[-1])),
        )


def _removal(system: System, driver: Driver) -> str:
    if driver.origin.endswith(".icd"):
        return f"{as_root(system)}mv {shlex.quote(driver.origin)} {shlex.quote(driver.origin + '.off')}"
    if driver.origin.isupper():
        return f"Take {driver.library} out of {driver.origin}."
    return f"Uninstall the package that has {driver.library}."


def _broken_device(evidence: Evidence, outcome: Outcome) -> Finding:
    system, listing, failure = evidence.system, outcome.listing, outcome.tried.failure
    assert failure is not None
    deed = {
        "context": "can't be opened",
        "build": "can't build a test kernel",
        "run": "can't run a test kernel correctly",
        "crash": "crashes on a test kernel",
        "hang": "hangs on a test kernel",
    }[failure.stage]
    detail = " ".join(failure.detail.split())[:600].rstrip(".")
    summary = f"{listing.name} ({listing.platform}) is listed, but {deed}: {detail}."
    if is_gpu_of(listing, "NVIDIA") and failure.stage == "build" and not _has_nvvm(system, outcome.driver):
        fix = (
            "Update the NVIDIA Container Toolkit on the host: older ones don't pass libnvidia-nvvm in."
            if system.in_container
            else install_command(system, "nvvm")
        )
        return Finding("nvidia-nvvm-missing", "error", f"{summary} libnvidia-nvvm is missing.", (fix,))
    if listing.platform == "Clover":
        fixes = ("Use rusticl, which replaces it:", install_command(system, "rusticl"))
        summary += " Mesa has given Clover up."
        return Finding("clover", "error", summary, (*fixes, _removal(system, outcome.driver)))
    if listing.platform == "Portable Computing Language" and failure.stage != "context":
        summary += " The usual cause is a PoCL whose LLVM is older than this CPU, or that has no linker."
        from_wheel = "pyopencl/.libs" in outcome.driver.library
        uninstall = ("pip uninstall pocl-binary-distribution",) if from_wheel else ()
        has_another = any(other.kind == "cpu" for other in evidence.working)
        other_way = ("Update PoCL, or go on with the CPU runtime that works.",)
        remedy = other_way if has_another else _cpu_runtime_fix(system)
        return Finding("pocl-cannot-build", "error", summary, (*uninstall, *remedy))
    advice = (
        "Check that no other program holds all its memory, or holds it in exclusive mode."
        if failure.stage == "context"
        else "Update or reinstall its driver."
    )
    return Finding("device-broken", "error", summary, (advice,))


def _has_nvvm(system: System, driver: Driver) -> bool:
    folders = (os.path.dirname(os.path.realpath(driver.library)), "/usr/lib", "/usr/lib/*", "/usr/lib64")
    return bool(system.find(*(f"{folder}/libnvidia-nvvm.so*" for folder in folders)))


def _loaders(evidence: Evidence) -> Iterator[Finding]:
    system, prefix = evidence.system, evidence.python_prefix
    own_vendors = f"{prefix}/etc/OpenCL/vendors"
    if (
        system.find(f"{prefix}/conda-meta")
        and system.find(f"{prefix}/lib/libOpenCL.so*")
        and system.find(f"{SYSTEM_VENDORS}/*.icd")
        and not system.find(f"{own_vendors}/*")
    ):
        yield Finding(
            "conda-loader",
            "note",
            f"Conda's OpenCL loader looks only in {own_vendors}, which is empty. "
            "clinfer finds the system's drivers; other programs in this environment won't.",
            ("conda install -c conda-forge ocl-icd-system",),
        )
    seen = evidence.loader_platforms
    if seen and (unseen := seen["system"] - seen["pyopencl"]):
        yield Finding(
            "wrong-loader",
            "note",
            f"pyopencl's loader doesn't see {', '.join(sorted(unseen))}, which the system's loader does. "
            "clinfer isn't affected; your own pyopencl code is.",
            (f"export OCL_ICD_VENDORS={SYSTEM_VENDORS}", "or: pip install --no-binary pyopencl pyopencl"),
        )
