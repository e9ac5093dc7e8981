"""What a driver says about each of its devices."""

import re
import sys
from collections.abc import Callable
from ctypes import c_void_p
from dataclasses import dataclass

from clinfer import host
from clinfer.device.probe.vendor import Platform, as_text

_CPU, _GPU = 2, 4


@dataclass(frozen=True)
class Listing:
    platform_index: int
    device_index: int
    platform: str
    platform_version: str
    name: str
    vendor: str
    driver: str
    profile: str
    extensions: str
    uuid: str
    kind: str
    compute_units: int
    clock_mhz: int
    memory_bytes: int
    max_allocation: int
    local_memory: int
    dedicated_local_memory: bool
    max_work_group: int
    native_float_width: int
    shares_host_memory: bool
    compute_capability: int  # NVIDIA's, as 90 for 9.0; 0 on other devices
    subgroup_language: str = ""  # the version of OpenCL C that shows its subgroups, if it lists any
    image_texels: int = 0  # in an image that is a view of a buffer
    wave_width: int = 0  # from AMD's driver
    smallest_subgroup: int = 0  # from Intel's
    intel_features: int = 0

    @property
    def vector_width(self) -> int:
        """Of a CPU. A runtime may be built, or told, to use narrower registers than the host's."""
        return min(host.vector_width(), self.native_float_width if self.native_float_width >= 4 else 16)

    def has(self, extension: str) -> bool:
        return extension in self.extensions.split()


def read_listing(platform: Platform, device: c_void_p, platform_index: int, device_index: int) -> Listing:
    def answer(question: int) -> bytes:
        return platform.query("clGetDeviceInfo", device, question)

    def number(question: int) -> int:
        return int.from_bytes(answer(question), sys.byteorder)

    def sizes(question: int) -> list[int]:
        return memoryview(answer(question)).cast("P").tolist()

    extensions = as_text(answer(0x1030))
    device_type = number(0x1000)
    kind = "cpu" if device_type & _CPU else "gpu" if device_type & _GPU else "accelerator"
    nvidia = "cl_nv_device_attribute_query" in extensions
    return Listing(
        platform_index=platform_index,
        device_index=device_index,
        platform=as_text(platform.query("clGetPlatformInfo", platform.handle, 0x0902)),
        platform_version=as_text(platform.query("clGetPlatformInfo", platform.handle, 0x0901)),
        name=as_text(answer(0x102B)),
        vendor=as_text(answer(0x102C)),
        driver=as_text(answer(0x102D)),
        profile=as_text(answer(0x102E)),
        extensions=extensions,
        uuid=answer(0x106A).hex() if "cl_khr_device_uuid" in extensions else "",
        kind=kind,
        compute_units=max(1, number(0x1002)),
        clock_mhz=number(0x100C),
        memory_bytes=number(0x101F),
        max_allocation=number(0x1010),
        local_memory=number(0x1023),
        dedicated_local_memory=number(0x1022) == 1,
        max_work_group=min([number(0x1004), *sizes(0x1005)[:1]]),
        native_float_width=number(0x103A),
        shares_host_memory=bool(number(0x1035)),
        compute_capability=10 * number(0x4000) + number(0x4001) if nvidia else 0,
        subgroup_language=_subgroup_language(extensions, answer, plain=kind == "cpu" or nvidia),
        image_texels=number(0x1040) if number(0x1016) else 0,
        wave_width=number(0x4043) if "cl_amd_device_attribute_query" in extensions else 0,
        smallest_subgroup=min(sizes(0x4108), default=0) if "cl_intel_required_sub" in extensions else 0,
        intel_features=number(0x4256) if "cl_intel_device_attribute_query" in extensions else 0,
    )


def _subgroup_language(extensions: str, answer: Callable[[int], bytes], *, plain: bool) -> str:
    """Khronos's subgroups are hidden below OpenCL C 2.0, and Intel's are not. `plain` stays at 1.2 anyway."""
    listed = extensions.split()
    if "cl_intel_subgroups" in listed or (plain and "cl_khr_subgroups" in listed):
        return "CL1.2"
    if plain:
        return ""
    if b"__opencl_c_subgroups\0" in answer(0x106F):  # rusticl has the feature, and not the extension
        return "CL3.0"
    version = re.match(r"OpenCL C (\d\.\d)", as_text(answer(0x103D)))
    return f"CL{version[1]}" if version and "cl_khr_subgroups" in listed else ""
