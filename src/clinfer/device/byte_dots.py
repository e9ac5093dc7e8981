"""Instructions that add four products of bytes to a 32-bit sum, exactly. None of them saturates."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ByteDot:
    """Of `sums`, the unsigned bytes of the word `left`, and the signed ones of `right`.

    On a CPU `sums` and `right` are vectors of ints, `{n}` long and of `{bits}` bits.
    """

    statement: str
    declarations: str = ""
    signed_only: bool = False  # `left` is signed too, so a kernel takes 128 from each of its bytes

    def function(self, name: str, width: int = 1) -> str:
        names = {"n": width if width > 1 else "", "bytes": 4 * width, "bits": 32 * width}
        heading = f"int{{n}} {name}(int{{n}} sums, uint left, int{{n}} right)"
        return "\n".join([self.declarations, heading, "{{", self.statement, "}}"]).format_map(names)


# LLVM 22 changed this intrinsic's operands from words to bytes, and the wrong ones end the process.
_VNNI = """#if __clang_major__ < 22
typedef int{n} bytes{bytes};
#else
typedef char bytes{bytes} __attribute__((ext_vector_type({bytes})));
#endif
int{n} vpdpbusd{n}(int{n}, bytes{bytes}, bytes{bytes}) __asm("llvm.x86.avx512.vpdpbusd.{bits}");"""

BYTE_DOTS = {
    "x86-vnni": ByteDot(
        "return vpdpbusd{n}(sums, __builtin_astype((uint{n})(left), bytes{bytes}), "
        "__builtin_astype(right, bytes{bytes}));",
        _VNNI,
    ),
    "arm-sdot": ByteDot(
        "return sdot(sums, as_char16((uint4)(left)), as_char16(right));",
        'int4 sdot(int4, char16, char16) __asm("llvm.aarch64.neon.sdot.v4i32.v16i8");',
        signed_only=True,
    ),
    "nvidia-dp4a": ByteDot(
        'asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sums) : "r"(left), "r"(right));\nreturn sums;'
    ),
    "amd-sdot4": ByteDot(
        "return __builtin_amdgcn_sdot4(as_int(left), right, sums, false);", signed_only=True
    ),
    "amd-sudot4": ByteDot("return __builtin_amdgcn_sudot4(false, as_int(left), true, right, sums, false);"),
    # Most GPUs have no instruction for mixed signs.
    "khr": ByteDot("return sums + dot(as_char4(left), as_char4(right));", signed_only=True),
    # Intel's compiler shows Khronos's function only to some versions of the language, and this one to all.
    "intel-dp4a": ByteDot(
        "return __builtin_IB_dp4a_us(sums, as_int(left), right);", "int __builtin_IB_dp4a_us(int, int, int);"
    ),
    "arm": ByteDot(
        "return arm_dot_acc(as_char4(left), as_char4(right), sums);",
        "#pragma OPENCL EXTENSION cl_arm_integer_dot_product_accumulate_int8 : enable",
        signed_only=True,
    ),
    "qcom": ByteDot(
        "return qcom_dot8_acc(as_uint(right), left, sums);",
        "#pragma OPENCL EXTENSION cl_qcom_dot_product8 : enable",
    ),
}


def plain(signed_only: bool) -> ByteDot:
    """For a GPU that has none, and as the twin of those that it lacks."""
    terms = f"convert_int4(as_{'char' if signed_only else 'uchar'}4(left)) * convert_int4(as_char4(right))"
    return ByteDot(
        f"const int4 terms = {terms};\nreturn sums + terms.x + terms.y + terms.z + terms.w;", "", signed_only
    )
