"""Tiny kernels with known answers. A feature counts only when its kernel builds, runs and is right."""

import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from clinfer import host
from clinfer.device.byte_dots import BYTE_DOTS
from clinfer.device.probe.listing import Listing


@dataclass(frozen=True)
class Trial:
    feature: str  # the field of Capabilities that it decides
    source: str
    inputs: tuple[bytes, ...]
    expected: bytes  # of the kernel's last argument
    items: int
    group: int | None = None
    exact_architecture: bool = False
    value: int | str = True
    language: str = "CL1.2"

    @property
    def is_plain(self) -> bool:
        """It may share a program with the others: it needs no options, and is not expected to be refused."""
        return self.language == "CL1.2" and self.feature != "local_memory"


def _packed(code: str, values: Iterable[float]) -> bytes:
    return b"".join(struct.pack(code, value) for value in values)


def _per_item(feature: str, statement: str, expected: Iterable[float], prelude: str = "") -> Trial:
    source = f"""{prelude}
__kernel void probe(__global const float* input, __global float* output) {{
    int item = get_global_id(0);
    {statement}
}}"""
    return Trial(feature, source, (_packed("f", range(32)),), _packed("f", expected), items=32)


def basic_trial() -> Trial:
    statement = "output[item] = fmax(input[item] * 3.0f, 6.0f) + item;"
    return _per_item("works", statement, (max(3 * item, 6) + item for item in range(32)))


def feature_trials(listing: Listing) -> Iterator[Trial]:
    """Riskiest last, since a fault can spoil the context. Of several for one feature, the first wins."""
    if listing.has("cl_khr_fp16") or listing.compute_capability >= 53:  # NVIDIA doesn't announce it
        yield _per_item(
            "has_half",
            "half2 pair = (half2)((half)input[item], (half)input[2]); pair = pair * pair + pair;"
            " output[item] = (float)pair.x + (float)pair.y;",
            (item * item + item + 6 for item in range(32)),
            "#pragma OPENCL EXTENSION cl_khr_fp16 : enable",
        )
    if listing.kind == "cpu" and listing.platform != "rusticl":  # whose SPIR-V writer ends the process
        statement = "__builtin_prefetch(input + item); output[item] = input[item] + 1.0f;"
        yield _per_item("has_prefetch", statement, range(1, 33))
    if listing.subgroup_language:
        trial = _per_item(
            "has_subgroups",
            "output[item] = sub_group_reduce_add(input[2]) - 2.0f * get_sub_group_size() + item;",
            range(32),
            "#ifdef cl_khr_subgroups\n#pragma OPENCL EXTENSION cl_khr_subgroups : enable\n#endif",
        )
        yield replace(trial, language=listing.subgroup_language)
    if listing.kind == "cpu" and listing.platform != "rusticl" and (name := host.byte_dot()):
        yield _byte_dot_trial(name, listing.vector_width)
    if listing.compute_capability >= 70:
        yield Trial("ptx", _SHUFFLE, (), _packed("I", (lane ^ 5 for lane in range(32))), 32, 32)
    if listing.compute_capability >= 80:
        yield _product_trial("tensor_cores", _MMA, rows=16, items=32)
    if limit := _SHARED_MEMORY_KB.get(listing.compute_capability):
        # The driver keeps a few bytes for itself, and alignment rounds those up.
        yield from (_local_memory_trial(size << 10) for size in (limit, limit - 1, limit - 3))
    if listing.compute_capability >= 70:
        units = listing.compute_units
        yield Trial("chains", _MEETING, (bytes(4),), _packed("I", [units] * units), 512 * units, 512)
    if listing.compute_capability == 90:
        yield _product_trial("warpgroup_mma", _WGMMA, rows=64, items=384)
        yield _tensor_map_trial()


# What one work-group can address, by compute capability. NVIDIA's OpenCL reports 48 KB for all.
_SHARED_MEMORY_KB = {70: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99}

_SHUFFLE = """
__kernel void probe(__global uint* output) {
    uint lane = get_local_id(0), other;
    asm volatile("shfl.sync.bfly.b32 %0, %1, 5, 31, 0xffffffff;" : "=r"(other) : "r"(lane));
    asm volatile("fence.acq_rel.gpu;" ::: "memory");
    output[lane] = other;
}"""

# A work-group of a chain's largest size for each unit, and each waits for all. A wait that runs out shows.
_MEETING = """
__kernel __attribute__((reqd_work_group_size(512, 1, 1)))
void probe(__global uint* arrived, __global uint* output) {
    uint seen = 0;
    if (get_local_id(0)) return;
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" :: "l"(arrived) : "memory");
    for (int looks = 0; seen < get_num_groups(0) && looks < 1 << 18; ++looks)
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(arrived) : "memory");
    output[get_group_id(0)] = seen;
}"""

# Both products multiply left[rows][16] by right[8][16] transposed, in half precision.
_MMA = """
__kernel __attribute__((reqd_work_group_size(32, 1, 1)))
void probe(__global const ushort* left, __global const uint* right, __global float* output) {
    __local uchar tile[512] __attribute__((aligned(128)));
    uint base = (uint)(size_t)tile, lane = get_local_id(0), a0, a1, a2, a3;
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                 :: "r"(base + lane * 16), "l"(left + lane * 8) : "memory");
    asm volatile("cp.async.commit_group;" ::: "memory");
    asm volatile("cp.async.wait_group 0;" ::: "memory");
    barrier(CLK_LOCAL_MEM_FENCE);
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(a0), "=r"(a1), "=r"(a2), "=r"(a3) : "r"(base + lane % 16 * 32 + lane / 16 * 16));
    uint b0 = right[lane / 4 * 8 + lane % 4], b1 = right[lane / 4 * 8 + lane % 4 + 4];
    float c0 = 0, c1 = 0, c2 = 0, c3 = 0;
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                 "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                 : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)
                 : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
    output += lane * 2;
    output[0] = c0; output[1] = c1; output[64] = c2; output[65] = c3;
}"""

# Rows are 128 bytes apart, with their 16-byte chunks swizzled. Three warpgroups each do all of it, since
# that many must launch, whatever the driver says.
_WGMMA = """
#define DESCRIPTOR(address) ((ulong)(((address) & 0x3FFFF) >> 4) | (1ul << 16) | (64ul << 32) | (1ul << 62))
__kernel __attribute__((reqd_work_group_size(384, 1, 1)))
void probe(__global const ushort* left, __global const ushort* right, __global float* output) {
    __local uchar tile[72 * 128] __attribute__((aligned(1024)));
    uint base = (uint)(size_t)tile, item = get_local_id(0) % 128, row = item / 2;
    uint place = base + row * 128 + ((item % 2) ^ (row % 8)) * 16;
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(place), "l"(left + item * 8) : "memory");
    if (row < 8)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                     :: "r"(place + 8192), "l"(right + item * 8) : "memory");
    asm volatile("cp.async.commit_group;" ::: "memory");
    asm volatile("cp.async.wait_group 0;" ::: "memory");
    asm volatile("//LATE fence.proxy.async;" ::: "memory");
    barrier(CLK_LOCAL_MEM_FENCE);
    float c0 = 0, c1 = 0, c2 = 0, c3 = 0;
    asm volatile("//LATE wgmma.fence.sync.aligned;" : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3) :: "memory");
    asm volatile("//LATE wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0,%1,%2,%3},%4,%5,1,1,1,0,0;"
                 : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)
                 : "l"(DESCRIPTOR(base)), "l"(DESCRIPTOR(base + 8192)) : "memory");
    asm volatile("//LATE wgmma.commit_group.sync.aligned;" ::: "memory");
    asm volatile("//LATE wgmma.wait_group.sync.aligned 0;"
                 : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3) :: "memory");
    output += item / 32 * 128 + item % 32 * 2;
    output[0] = c0; output[1] = c1; output[64] = c2; output[65] = c3;
}"""

# Two rows of 32 bytes, 48 apart, into a tile of two by 128. Some assemblers count that pitch in sixteens.
_TENSOR_MAP = """
#define SET(field, value) "//LATE tensormap.replace.tile." field " [%0], " value ";\\n"
#define SET32(field, value) SET(field ".shared::cta.b1024.b32", value)
__kernel __attribute__((reqd_work_group_size(32, 1, 1)))
void probe(__global const uchar* matrix, __global uint* map, __global uint* output) {
    __local uint tile[128] __attribute__((aligned(1024)));
    uint base = (uint)(size_t)tile, lane = get_local_id(0);
    tile[64 + lane] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (lane == 0)
        asm volatile(SET("global_address.shared::cta.b1024.b64", "%1")
                     SET("global_stride.shared::cta.b1024.b64", "0, %2") SET32("rank", "1")
                     SET32("global_dim", "0, 32") SET32("global_dim", "1, 2") SET32("box_dim", "0, 128")
                     SET32("box_dim", "1, 2") SET32("element_stride", "0, 1") SET32("element_stride", "1, 1")
                     SET32("elemtype", "0") SET32("swizzle_mode", "3")
                     "//LATE mbarrier.init.shared::cta.b64 [%0 + 128], 1; fence.proxy.async;"
                     :: "r"(base + 256), "l"(matrix), "l"(48ul) : "memory");
    barrier(CLK_LOCAL_MEM_FENCE);
    asm volatile("//LATE tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu"
                 ".sync.aligned [%0], [%1], 128; fence.proxy.tensormap::generic.acquire.gpu [%0], 128;"
                 "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;"
                 :: "l"(map), "r"(base + 256) : "memory");
    if (lane == 0)
        asm volatile("//LATE mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0 + 384], 256;"
                     "cp.async.bulk.tensor.2d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
                     " [%0], [%1, {%2, %2}], [%0 + 384];" :: "r"(base), "l"(map), "r"(0) : "memory");
    uint landed = 0;
    for (int look = 0; look < 1000 && !landed; ++look)
        asm volatile("//LATE { .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0;"
                     "selp.u32 %0, 1, 0, p; }" : "+r"(landed) : "r"(base + 384) : "memory");
    vstore2(vload2(lane, tile), lane, output);
}"""


def _tensor_map_trial() -> Trial:
    matrix = bytes(range(1, 129)) * 8
    tile = matrix[:32] + bytes(96) + matrix[64:80] + matrix[48:64] + bytes(96)  # the second row is swizzled
    return Trial("tensor_maps", _TENSOR_MAP, (matrix, bytes(128)), tile, 32, 32, exact_architecture=True)


def _product_trial(feature: str, source: str, *, rows: int, items: int) -> Trial:
    left = [(7 * index + index // 16) % 11 - 5 for index in range(rows * 16)]
    right = [(5 * index + index // 16) % 13 - 6 for index in range(8 * 16)]
    product = (
        sum(left[row * 16 + depth] * right[column * 16 + depth] for depth in range(16))
        for row in range(rows)
        for column in range(8)
    )
    inputs = (_packed("e", left), _packed("e", right))
    return Trial(feature, source, inputs, _packed("f", product), items, items, "//LATE " in source)


def _byte_dot_trial(name: str, width: int) -> Trial:
    """With sums that a saturating instruction would cut short."""
    dot, left, right = (
        BYTE_DOTS[name],
        (255, 254, 3, 200),
        [(37 * index + 128) % 256 - 128 for index in range(4 * width)],
    )
    right[:2] = -128, -128
    source = f"""{dot.function("add_dots", width)}
__kernel __attribute__((reqd_work_group_size(1, 1, 1), vec_type_hint(float16)))
void probe(__global const uint* left, __global const int* right, __global int* output) {{
    vstore{width}(add_dots((int{width})(7), *left, vload{width}(0, right)), 0, output);
}}"""
    numbers = struct.unpack("4b", bytes(left)) if dot.signed_only else left
    sums = (
        7 + sum(a * b for a, b in zip(numbers, right[at:], strict=False)) for at in range(0, 4 * width, 4)
    )
    return Trial("byte_dot", source, (bytes(left), _packed("b", right)), _packed("i", sums), 1, 1, value=name)


def _local_memory_trial(size: int) -> Trial:
    """Many groups fill the whole array with values of their own, and each item sums what another wrote."""
    words, items, groups = size // 4, 128, 512
    source = f"""
__kernel __attribute__((reqd_work_group_size({items}, 1, 1))) void probe(__global uint* output) {{
    __local uint tile[{words}] __attribute__((aligned(1024)));
    uint item = get_local_id(0), sum = 0;
    for (uint word = item; word < {words}; word += {items}) tile[word] = word + get_group_id(0);
    barrier(CLK_LOCAL_MEM_FENCE);
    for (uint word = {items - 1} - item; word < {words}; word += {items}) sum += tile[word];
    output[get_global_id(0)] = sum;
}}"""
    sums = [sum(range(items - 1 - item, words, items)) for item in range(items)]
    expected = _packed("I", (total + group * (words // items) for group in range(groups) for total in sums))
    return Trial("local_memory", source, (), expected, items * groups, items, value=size)
