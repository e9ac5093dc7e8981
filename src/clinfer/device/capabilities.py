"""What a device can do. Kernel choice reads this record, never a vendor's name."""

from dataclasses import dataclass
from typing import Literal

Family = Literal["cpu", "gpu"]


@dataclass(frozen=True)
class Capabilities:
    family: Family
    compute_units: int
    memory_bytes: int
    max_allocation: int
    local_memory: int
    max_work_group: int
    vector_width: int = 4  # floats in one register of a CPU
    vector_registers: int = 16
    cache_bytes: int = 1 << 20  # the largest cache that a CPU core has to itself
    shares_host_memory: bool = False
    wraps_host_pointers: bool = False  # USE_HOST_PTR shares an array with no copy, reliably
    maps_in_place: bool = False  # a buffer stays at its mapped address, for the host to use while all is idle
    has_half: bool = False
    has_double: bool = False
    has_int64: bool = True
    has_subgroups: bool = False
    subgroup_size: int = 0  # to ask of a compiler that has a choice; 0 leaves it free
    has_prefetch: bool = False  # the compiler has __builtin_prefetch
    fast_local_memory: bool = True  # false where local memory is only cached global memory
    flush_every: int = 0  # launches between flushes; 0 leaves it to the driver
    slow_stride: int = 0  # rows a multiple of this many elements apart thrash the cache; 0 if none do
    registers: int = 0  # of 32 bits, that a work-item may fill and still leave room for others; 0 is plenty
    language: str = "CL1.2"  # the version of OpenCL C under which the compiler shows all of these
    unrolls_all: bool = False  # the compiler unrolls a short loop of known length, whatever it is told
    slow_unions: bool = False  # it keeps them in memory
    launch_flops: int = 0  # the most in one launch, under a watchdog; 0 is any number
    half_sums: bool = False  # a product may add a few terms as halves, which is twice as fast
    half_dot: bool = False  # one instruction adds two products of halves to a float
    byte_dot: str = ""  # the name of one that adds four products of bytes to an integer
    matrix_unit: str = ""  # a row of the compiler's table of them
    subgroup_blocks: bool = False  # subgroups of 16 read blocks, and broadcast at no cost
    image_texels: int = 0  # weights of up to so many times 16 bytes are read faster as an image
    twins: bool = False  # portable code stands in for these instructions, to test the kernels around them
    tile_costs: tuple[tuple[str, float], ...] = ()  # a variant's measured time over its predicted one
    ptx: bool = False  # inline PTX builds: warp shuffles and fences
    tensor_cores: bool = False  # mma.sync, ldmatrix and cp.async
    warpgroup_mma: bool = False  # wgmma, through PTX reloaded for the exact architecture
    tensor_maps: bool = False  # a kernel can describe a matrix to the copy engine
    chains: bool = False  # every unit runs a work-group at once, and those can wait for each other
    avoided_variants: tuple[str, ...] = ()  # kernel variants that failed the self-test here
