{# Functions that kernels call, each written for one scalar type T and vector width N. #}

{% macro horner(variable, coefficients) -%}
{% for coefficient in coefficients[:-1] %}{{ coefficient }}f + {{ variable }} * ({% endfor %}{{ coefficients[-1] }}f{{ ")" * (coefficients | length - 1) }}
{%- endmacro %}

{# CPU runtimes call out for exp, or take it lane by lane. Within 2 ulp; results under 2e-38 are 0. #}
{% macro exp(name, T, N, writer) %}
float{{ N }} {{ name }}(float{{ N }} x) {
    const float{{ N }} bounded = 89.0f < x ? (float{{ N }})89.0f : x;
    const float{{ N }} shifted = bounded * 1.44269504f + 12583038.0f;  // its low bits are round(x / ln 2) + 126
    const float{{ N }} halvings = shifted - 12583038.0f;
    const float{{ N }} r = (bounded - halvings * 0.693359375f) + halvings * 2.12194440e-4f;
    const float{{ N }} doubled = {{ horner("r", ["2.0", "2.0", "0.999984636", "0.333342290", "0.083780230", "0.016625048"]) }};
    return x < -86.9f ? (float{{ N }})0.0f : doubled * as_float{{ N }}(as_uint{{ N }}(shifted) << 23);
}
{% endmacro %}

{# Minimax ratios of polynomials, without branches. Some drivers' own tanh gives NaN for large arguments. #}
{% macro odd_ratio(name, N, saturation, above, below) %}
float{{ N }} {{ name }}(float{{ N }} x) {
    const float{{ N }} square = x * x;
    const float{{ N }} above = {{ horner("square", above) }};
    const float{{ N }} below = {{ horner("square", below) }};
    const float{{ N }} sign = as_float{{ N }}((as_uint{{ N }}(x) & 0x80000000u) | 0x3f800000u);
    return square > {{ saturation * saturation }}f ? sign : x * above / below;
}
{% endmacro %}

{# 1 - (1 + growth)^-16, with a minimax growth. Within an ulp near 1, where GELU takes the difference. #}
{% macro erf(name, T, N, writer) %}
float{{ N }} {{ name }}(float{{ N }} x) {
    const float{{ N }} size = fabs(x) > 4.0f ? (float{{ N }})4.0f : fabs(x);
    float{{ N }} growth = size * ({{ horner("size", ["7.052370045e-2", "4.227532408e-2", "9.290471001e-3",
        "1.365271663e-4", "2.595215029e-4", "7.605369772e-5", "-1.750648098e-5", "3.063076712e-6"]) }});
    {% for _ in range(4) %}
    growth *= growth + 2.0f;
    {% endfor %}
    const float{{ N }} rest = 1.0f / (1.0f + growth);
    return copysign(growth > 1.0f ? 1.0f - rest : growth * rest, x);
}
{% endmacro %}

{# As in GELU, where only the absolute error counts, and is under 5e-7. Half as long a chain as erf's. #}
{% macro one_plus_erf(name, T, N, writer) %}
float{{ N }} {{ name }}(float{{ N }} x) {
    const float{{ N }} size = fabs(x) > 4.0f ? (float{{ N }})4.0f : fabs(x);
    const float{{ N }} above = {{ horner("size", ["0.25", "-2.223122125e-2", "-6.459379476e-2", "2.201646567e-2", "-2.046741832e-3"]) }};
    const float{{ N }} below = {{ horner("size", ["1.0", "2.252600278e-1", "5.016916583e-2", "1.182231653e-1", "-1.982477868e-2", "1.149944357e-2"]) }};
    const float{{ N }} root = (4.0f - size) * above / below;  // of erfc
    return x < 0.0f ? root * root : 2.0f - root * root;
}
{% endmacro %}

{% macro tanh(name, T, N, writer) %}
{{ odd_ratio(name, N, 8.0,
    ["1.0", "1.340687521e-1", "3.526401541e-3", "2.112238345e-5", "1.408247895e-8"],
    ["1.0", "4.674019675e-1", "2.599389962e-2", "3.336270298e-4", "8.070638947e-7"]) }}
{% endmacro %}

{# A GPU's division may be 2.5 ulp off, which shows once the quotient is rounded to a whole number. #}
{% macro divide_precisely(name, T, N, writer) %}
float{{ N }} {{ name }}(float{{ N }} a, float{{ N }} b) {
    const float{{ N }} rough = a / b, mended = rough + fma(-rough, b, a) / b;
    return isfinite(mended) && rough != 0.0f ? mended : rough;
}
{% endmacro %}

{# Correctly rounded, from the correctly rounded inverse of a positive number. #}
{% macro divide_by(name, T, N, writer) %}
float{{ N }} {{ name }}(float{{ N }} a, float{{ N }} b, float{{ N }} inverse) {
    const float{{ N }} rough = a * inverse;
    return fabs(rough) < 1e18f ? fma(-fma(rough, b, -a), inverse, rough) : rough;
}
{% endmacro %}

{# Beside 1.5 * 2^23 a float has no fraction, so the sum rounds, ties to even. Conversions are several times slower. #}
{% macro rounded_steps(N, writer) %}
{% if writer.capabilities.family == "cpu" %}
const float{{ N }} above = x > -zero ? x : -zero, raised = (above < 255.0f - zero ? above : 255.0f - zero) + 12582912.0f;
{% else %}
const float{{ N }} raised = fmin(fmax(x, -zero), 255.0f - zero) + 12582912.0f;
{% endif %}
{% endmacro %}

{% macro steps(name, T, N, writer) %}
float{{ N }} {{ name }}(float{{ N }} x, float{{ N }} zero) {
    {{ rounded_steps(N, writer) }}
    return raised - 12582912.0f;
}
{% endmacro %}

{# Intel's CPU runtime calls a function for each saturating conversion. #}
{% macro saturated(name, T, N, writer) %}
int{{ N }} {{ name }}(float{{ N }} x) {
    const float{{ N }} inside = fabs(x) < 0x1p31f ? x : (float{{ N }})(0.0f);
    return x >= 0x1p31f ? (int{{ N }})(INT_MAX) : x <= -0x1p31f ? (int{{ N }})(INT_MIN) : convert_int{{ N }}(inside);
}
{% endmacro %}

{% macro quantise(name, T, N, writer) %}
uchar{{ N }} {{ name }}(float{{ N }} x, float{{ N }} zero) {
    {% if writer.capabilities.tensor_cores and N | int(1) >= 4 %}
    // One instruction converts, saturates and packs two.
    const float{{ N }} codes = (x + 12582912.0f) - (12582912.0f - zero);
    {% for word in range(N | int // 4) %}
    uint word{{ word }} = 0;
    {% for low in (4 * word + 2, 4 * word) %}
    asm("{ .reg .s32 l, h; cvt.rni.s32.f32 l, %1; cvt.rni.s32.f32 h, %2; cvt.pack.sat.u8.s32.b32 %0, h, l, %0; }" : "+r"(word{{ word }}) : "f"(codes.s{{ "%x" % low }}), "f"(codes.s{{ "%x" % (low + 1) }}));
    {% endfor %}
    {% endfor %}
    return as_uchar{{ N }}((uint{{ N | int // 4 if N != "4" }})({% for word in range(N | int // 4) %}word{{ word }}{{ ", " if not loop.last }}{% endfor %}));
    {% else %}
    {{ rounded_steps(N, writer) }}
    return convert_uchar{{ N }}(as_uint{{ N }}(raised) + convert_uint{{ N }}(zero));
    {% endif %}
}
{% endmacro %}

{# Dividing by 0, or the least number by -1, would stop the whole process on a CPU. #}
{% macro div(name, T, N, writer) %}
{{ T }}{{ N }} {{ name }}({{ T }}{{ N }} a, {{ T }}{{ N }} b) {
    const {{ T }}{{ N }} zero = ({{ T }})0, one = ({{ T }})1;
    {% if T[0] == "u" %}
    return b == zero ? zero : a / (b == zero ? one : b);
    {% else %}
    return b == zero ? zero : b == -one ? zero - a : a / (b == zero || b == -one ? one : b);
    {% endif %}
}
{% endmacro %}

{% macro rem(name, T, N, writer) %}
{{ T }}{{ N }} {{ name }}({{ T }}{{ N }} a, {{ T }}{{ N }} b) {
    const {{ T }}{{ N }} zero = ({{ T }})0, one = ({{ T }})1;
    return a % (b == zero{{ "" if T[0] == "u" else " || b == -one" }} ? one : b);
}
{% endmacro %}

{% macro pow(name, T, N, writer) %}
{{ T }}{{ N }} {{ name }}({{ T }}{{ N }} base, {{ T }}{{ N }} exponent) {
    const {{ T }}{{ N }} zero = ({{ T }})0, one = ({{ T }})1;
    {{ T }}{{ N }} result = exponent < zero && base != one && base != zero - one ? zero : one;
    for (int bit = 0; bit < 8 * sizeof({{ T }}) - 1; ++bit) {
        result *= (exponent & one) != zero ? base : one;
        base *= base;
        exponent >>= one;
    }
    return result;
}
{% endmacro %}

{% macro round_to_float16(name, T, N, writer) %}
float{{ N }} {{ name }}(float{{ N }} x) {
    ushort{{ N }} bits;
    vstore_half{{ N }}(x, 0, (half*)&bits);
    return vload_half{{ N }}(0, (const half*)&bits);
}
{% endmacro %}

{% macro round_to_bfloat16(name, T, N, writer) %}
float{{ N }} {{ name }}(float{{ N }} x) {
    const uint{{ N }} bits = as_uint{{ N }}(x);
    return as_float{{ N }}((x != x ? (uint{{ N }})0x7fc00000u : bits + 0x7fffu + (bits >> 16 & 1u)) & 0xffff0000u);
}
{% endmacro %}

{# Grows with a finite size. The sign is shifted out, and the sum takes infinities and NaN round to small numbers. #}
{% macro finite_peak(name, T, N, writer) %}
uint {{ name }}(uint peak, float{{ N }} x) {
    {% for lane in range(N | int(1)) %}
    peak = max(peak, as_uint(x{{ ".s%x" % lane if N }}) * 2u + 0x1000000u);
    {% endfor %}
    return peak;
}
{% endmacro %}

{# NaN is passed over. #}
{% macro widen_range(name, T, N, writer) %}
void {{ name }}(float{{ N }}* extremes, float{{ N }} x) {
    {% if writer.capabilities.family == "cpu" %}
    extremes[0] = x < extremes[0] ? x : extremes[0], extremes[1] = x > extremes[1] ? x : extremes[1];
    {% else %}
    {% for lane in range(N | int(1)) %}
    {% set own = "x.s%x" % lane if N else "x" %}
    extremes[0] = fmin(extremes[0]{{ ".s0" if N }}, {{ own }}), extremes[1] = fmax(extremes[1]{{ ".s0" if N }}, {{ own }});
    {% endfor %}
    {% endif %}
}
{% endmacro %}

{# Most work-items have nothing to add. Where they may, they only look, at a cached value that is at worst too low. #}
{% macro farthest(name, T, N, writer) %}
uint {{ name }}(float{{ N }} extremes) {
    const uint{{ N }} distances = as_uint{{ N }}(extremes) & 0x7fffffffu;
    uint farthest = distances{{ ".s0" if N }};
    {% for lane in range(1, N | int(1)) %}
    farthest = max(farthest, distances.s{{ "%x" % lane }});
    {% endfor %}
    return farthest;
}
{% endmacro %}

{% macro merge_range(name, T, N, writer) %}
void {{ name }}(__global uint* words, uint below, uint above) {
    uint known[2] = {0, 0};
    {% if writer.capabilities.ptx %}
    asm volatile("ld.global.ca.v2.u32 { %0, %1}, [%2];" : "=r"(known[0]), "=r"(known[1]) : "l"(words));
    {% endif %}
    if (below > known[0]) atomic_max(words, below);
    if (above > known[1]) atomic_max(words + 1, above);
}
{% endmacro %}

{# Atomics on one word take turns, so a work-group whose items all get here sends only its own extremes. #}
{% macro merge_ranges(name, T, N, writer) %}
void {{ name }}(__global uint* words, uint below, uint above, volatile __local uint* own) {
    if (get_local_id(0) == 0) own[0] = own[1] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    atomic_max(own, below), atomic_max(own + 1, above);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (get_local_id(0) == 0) {{ writer.helper("merge_range", "uint") }}(words, own[0], own[1]);
}
{% endmacro %}

{# For a 64-bit integer that is held in 32 bits, and whose digits are needed. #}
{% macro within_32_bits(name, T, N, writer) %}
{{ T }} {{ name }}({{ T }} x, __global int* status, int report) {
    if ({{ "x == UINT_MAX" if T == "uint" else "x == INT_MAX || x == INT_MIN" }}) atomic_max(status + 2 * get_global_id(1) + 1, report);
    return x;
}
{% endmacro %}

{# Neighbouring halves move as one word. NVIDIA's compiler has no built-in function for halves, even `as_`. #}
{% macro as_halves(name, T, N, writer) %}
{{ writer.enable_halves() }}
half2 {{ name }}(uint word) {
    {% if writer.capabilities.slow_unions %}
    return as_half2(word);
    {% else %}
    const union { uint word; half2 halves; } both = {word};
    return both.halves;
    {% endif %}
}
{% endmacro %}

{% macro pack_halves(name, T, N, writer) %}
uint {{ name }}(float low, float high) {
    uint word;
    {% if writer.capabilities.tensor_cores %}
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
    {% elif writer.capabilities.ptx %}
    asm("{ .reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }" : "=r"(word) : "f"(low), "f"(high));
    {% elif writer.capabilities.has_half and writer.capabilities.slow_unions %}
    word = as_uint((half2)((half)low, (half)high));{{ writer.enable_halves() }}
    {% elif writer.capabilities.has_half %}
    const union { half2 halves; uint word; } both = {(half2)((half)low, (half)high)};{{ writer.enable_halves() }}
    word = both.word;
    {% else %}
    vstore_half2((float2)(low, high), 0, (half*)&word);
    {% endif %}
    return word;
}
{% endmacro %}

{% macro unpack_halves(name, T, N, writer) %}
float2 {{ name }}(uint word) {
    {% if writer.capabilities.ptx %}
    float low, high;
    asm("{ .reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }" : "=f"(low), "=f"(high) : "r"(word));
    return (float2)(low, high);
    {% elif writer.capabilities.has_half %}
    const half2 halves = {{ writer.helper("as_halves") }}(word);
    return (float2)((float)halves.x, (float)halves.y);
    {% else %}
    return vload_half2(0, (const half*)&word);
    {% endif %}
}
{% endmacro %}

{# Where a device has no fast `fma`, a library works one out. #}
{% macro multiply_add(name, T, N, writer) %}
#ifdef FP_FAST_FMAF
#define {{ name }} fma
#else
#define {{ name }} mad
#endif
{% endmacro %}

{% macro add_half_dots(name, T, N, writer) %}
float4 {{ name }}(float4 sums, uint left, uint4 rights) {
    {% for column in range(4) %}
    {% if writer.capabilities.twins %}
    sums.s{{ column }} += dot({{ writer.helper("unpack_halves") }}(left), {{ writer.helper("unpack_halves") }}(rights.s{{ column }}));
    {% else %}
    sums.s{{ column }} = __builtin_amdgcn_fdot2({{ writer.helper("as_halves") }}(left), {{ writer.helper("as_halves") }}(rights.s{{ column }}), sums.s{{ column }}, false);
    {% endif %}
    {% endfor %}
    return sums;
}
{% endmacro %}

{# The two codes under the mask as halves, less their zero point and times their scale. 0x6400 is 1024, whose last bit is 1. #}
{% macro raise_pair(name, T, N, writer) %}
uint {{ name }}(uint codes, uint mask, uint exponents) {
    uint pair;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(pair) : "r"(codes), "r"(mask), "r"(exponents));
    return pair;
}
{% endmacro %}

{% macro widen_pair(name, T, N, writer) %}
uint {{ name }}(uint pair, uint raised_zero, uint scale) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(raised_zero));
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(scale));
    return pair;
}
{% endmacro %}

{% macro of_lane(name, T, N, writer) %}
uint {{ name }}(uint x, int lane) {
    uint other;
    asm volatile("shfl.sync.idx.b32 %0, %1, %2, 31, 0xffffffff;" : "=r"(other) : "r"(x), "r"(lane));
    return other;
}
{% endmacro %}

{# OpenCL C has no vector of 32 shorts, so 512 bits go in halves. #}
{% macro widened_pairs(name, T, N, writer) %}
int{{ N }} {{ name }}(__global const char* bytes) {
    {% if N == "16" %}
    const int8 words = *(__global const int8*)bytes;
    return (int16)(as_int8(convert_short16(as_char16(words.lo))), as_int8(convert_short16(as_char16(words.hi))));
    {% else %}
    return as_int{{ N }}(convert_short{{ 2 * N | int }}(vload{{ 2 * N | int }}(0, bytes)));
    {% endif %}
}
{% endmacro %}

{% macro dots_of_pairs(name, T, N, writer) %}
{% set half, twice = writer.helper("dots_of_pairs", T, 8) if N == "16", 2 * N | int %}
int{{ N }} {{ name }}(int{{ N }} a, int{{ N }} b) {
    {% if half %}
    return (int16)({{ half }}(a.lo, b.lo), {{ half }}(a.hi, b.hi));
    {% else %}
    const int{{ twice }} terms = convert_int{{ twice }}(as_short{{ twice }}(a)) * convert_int{{ twice }}(as_short{{ twice }}(b));
    return terms.even + terms.odd;
    {% endif %}
}
{% endmacro %}

{# The caches drop it first, and keep what is read again. #}
{% macro read_once(name, T, N, writer) %}
{% set parts = range(N | int(1)) %}
uint{{ N }} {{ name }}(__global const uint{{ N }}* place) {
    uint word[{{ parts | length }}];
    asm volatile("ld.global.cs{{ '.v' ~ N if N }}.u32 { {% for n in parts %}%{{ n }}{{ ', ' if not loop.last }}{% endfor %} }, [%{{ parts | length }}];" : {% for n in parts %}"=r"(word[{{ n }}]){{ ", " if not loop.last }}{% endfor %} : "l"(place));
    return (uint{{ N }})({% for n in parts %}word[{{ n }}]{{ ", " if not loop.last }}{% endfor %});
}
{% endmacro %}

{% macro from_lane(name, T, N, writer) %}
float {{ name }}(float x, int flipped_bits) {
    float other;
    asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, 0xffffffff;" : "=f"(other) : "f"(x), "r"(flipped_bits));
    return other;
}
{% endmacro %}

{# Two lanes each hold half of two runs. The even one is left with the first, so that a row's stores fill whole sectors. #}
{% macro trade_pairs(name, T, N, writer) %}
float4 {{ name }}(float2 first, float2 second) {
    const bool is_odd = get_local_id(0) & 1;
    const float2 given = is_odd ? first : second;
    const float2 taken = (float2)({{ writer.helper("from_lane") }}(given.x, 1), {{ writer.helper("from_lane") }}(given.y, 1));
    return (float4)(is_odd ? taken : first, is_odd ? second : taken);
}
{% endmacro %}

{# The rough ones follow products of halves, whose own error is a hundred times theirs. #}
{% macro rough_exp2(name, T, N, writer) %}
{% if N %}
float{{ N }} {{ name }}(float{{ N }} x) {
    return (float{{ N }})({% for lane in range(N | int) %}{{ writer.helper("rough_exp2") }}(x.s{{ "%x" % lane }}){{ ", " if not loop.last }}{% endfor %});
}
{% else %}
float {{ name }}(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
{% endif %}
{% endmacro %}

{% macro rough_exp(name, T, N, writer) %}
float{{ N }} {{ name }}(float{{ N }} x) {
    return {{ writer.helper("rough_exp2", T, N | int(1)) }}(x * 1.44269504f);
}
{% endmacro %}

{# The polynomial is a minimax log2 of erfc. Within 2e-6. #}
{% macro rough_erf(name, T, N, writer) %}
float{{ N }} {{ name }}(float{{ N }} x) {
    const float{{ N }} size = fabs(x);
    const float{{ N }} power = size * ({{ horner("size", ["-1.62786118", "-9.18696158e-1", "-1.48288424e-1", "2.93017355e-2", "-2.87130543e-3"]) }});
    return as_float{{ N }}(as_uint{{ N }}(1.0f - {{ writer.helper("rough_exp2", T, N | int(1)) }}(power)) | (as_uint{{ N }}(x) & 0x80000000u));
}
{% endmacro %}

{# The same polynomial, with GELU's constants taken into it. #}
{% macro rough_gelu(name, T, N, writer) %}
float{{ N }} {{ name }}(float{{ N }} x) {
    const float{{ N }} size = fabs(x), power = {{ horner("size", ["-1.0", "-1.15107168e+00", "-4.59348079e-01", "-5.24278751e-02", "7.32543388e-03", "-5.07579885e-04"]) }};
    const float{{ N }} tail = {{ writer.helper("rough_exp2", T, N | int(1)) }}(power);
    return x * (x > 0.0f ? 1.0f - tail : tail);
}
{% endmacro %}

{# After a second or so a wait reports a stall and goes on, as do all others who see that. The run is then repeated. #}
{% macro gives_up(name, T, N, writer) %}
bool {{ name }}(uint looks, __global int* status, int stall) {
    if (looks % 4096) return false;
    const int given_up = looks == 1 << {{ 21 if writer.capabilities.ptx else 26 }} ? stall : 0;
    return max(atomic_max(status + 2 * get_global_id(1) + 1, given_up), given_up) >> 24 == stall >> 24;
}
{% endmacro %}

{# How many of a chain's work-groups have finished. What those wrote can then be read. #}
{% macro finished_groups(name, T, N, writer) %}
uint {{ name }}(__global uint* progress) {
    {% if writer.capabilities.ptx %}
    uint done;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(done) : "l"(progress) : "memory");
    return done;
    {% else %}
    return atomic_add(progress, 0);
    {% endif %}
}
{% endmacro %}

{# One work-item watches the count, which it last saw at `done`, and less keenly while the level before has yet to start. #}
{% macro await_groups(name, T, N, writer) %}
void {{ name }}(__global uint* progress, uint done, uint wanted, uint nearly, __global int* status, int stall) {
    if (get_local_id(0) == 0) {
        nearly = min(nearly, wanted - 1);
        for (uint looks = 1; done < wanted && !{{ writer.helper('gives_up', 'uint') }}(looks, status, stall); ++looks) {
            {% if writer.capabilities.ptx %}
            if (done < nearly) {
                asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(done) : "l"(progress) : "memory");
                if ((done = min(done, nearly)) < nearly) asm volatile("nanosleep.u32 500;");
                continue;
            }
            {% endif %}
            done = {{ writer.helper('finished_groups', 'uint') }}(progress);
        }
    }
    barrier(CLK_GLOBAL_MEM_FENCE);
}
{% endmacro %}

{# The last work-group of all leaves the count at 0. #}
{% macro finish_group(name, T, N, writer) %}
void {{ name }}(__global uint* progress, uint groups) {
    barrier(CLK_GLOBAL_MEM_FENCE);
    {% if writer.capabilities.ptx %}
    if (get_local_id(0) == 0) asm volatile("red.release.gpu.global.inc.u32 [%0], %1;" :: "l"(progress), "r"(groups - 1) : "memory");
    {% else %}
    if (get_local_id(0) == 0 && atomic_inc(progress) == groups - 1) atomic_xchg(progress, 0);
    {% endif %}
}
{% endmacro %}

{# One instruction, on every GPU that has the tensor cores' kernels. A comparison and a choice take two or three. #}
{% macro extreme_or_nan(name, N, op) %}
float{{ N }} {{ name }}(float{{ N }} a, float{{ N }} b) {
    float {% for lane in range(N | int(1)) %}lane{{ lane }}{{ ";" if loop.last else ", " }}{% endfor %}

    {% for lane in range(N | int(1)) %}
    {% set part = ".s%x" % lane if N else "" %}
    asm("{{ op }}.NaN.f32 %0, %1, %2;" : "=f"(lane{{ lane }}) : "f"(a{{ part }}), "f"(b{{ part }}));
    {% endfor %}
    return (float{{ N }})({% for lane in range(N | int(1)) %}lane{{ lane }}{{ ", " if not loop.last }}{% endfor %});
}
{% endmacro %}

{% macro max_or_nan(name, T, N, writer) %}{{ extreme_or_nan(name, N, "max") }}{% endmacro %}

{% macro min_or_nan(name, T, N, writer) %}{{ extreme_or_nan(name, N, "min") }}{% endmacro %}

{% macro prefetch_lines(name, T, N, writer) %}
void {{ name }}(__global const uchar* data, int bytes, int item, int items) {
    if (item >= items) return;
    #pragma unroll 1
    for (int at = item * 128; at < bytes; at += items * 128) asm volatile("prefetch.global.L2 [%0];" :: "l"(data + at));
}
{% endmacro %}
