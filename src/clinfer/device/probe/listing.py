"""What a driver says about each of its devices."""

import sys
from ctypes import c_void_p
from dataclasses import dataclass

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

    def has(self, extension: str) -> bool:
        return extension in self.extensions.split()


def read_listing(platform: Platform, device: c_void_p, platform_index: int, device_index: int) -> Listing:
    def answer(question: int) -> bytes:
        return platform.query("clGetDeviceInfo", device, question)

    def number(question: int) -> int:
        return int.from_bytes(answer(question), sys.byteorder)

    extensions = as_text(answer(0x1030))
    device_type = number(0x1000)
    first_axis_limit = memoryview(answer(0x1005)).cast("P")[:1]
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
        kind="cpu" if device_type & _CPU else "gpu" if device_type & _GPU else "accelerator",
        compute_units=max(1, number(0x1002)),
        clock_mhz=number(0x100C),
        memory_bytes=number(0x101F),
        max_allocation=number(0x1010),
        local_memory=number(0x1023),
        dedicated_local_memory=number(0x1022) == 1,
        max_work_group=min([number(0x1004), *first_axis_limit]),
        native_float_width=number(0x103A),
        shares_host_memory=bool(number(0x1035)),
        compute_capability=10 * number(0x4000) + number(0x4001) if nvidia else 0,
    )
