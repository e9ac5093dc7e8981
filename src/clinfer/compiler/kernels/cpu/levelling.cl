{% from "cpu/tiles.cl" import over_lanes %}
#ifndef ROUGH
// Brings a row to the size of the weights, by a power of two. Gives what undoes that, and the sum of the row's unwanted terms.
// The first is 0 for a row of zeros, and NaN for one that can't be crossed. A `later` row is fetched meanwhile.
float2 level_row(float16* levelled, __global const float* row, int vectors, __global const float* later) {
    float16 energy = 0.0f, unwanted = 0.0f;
    int16 bits = 0;
    #pragma nounroll
    for (int n = 0; n < vectors; n += 2) {
        const float16 even = vload16(n, row), odd = vload16(n + 1, row);
        {% if fetches %}
        __builtin_prefetch(later + 16 * n), __builtin_prefetch(later + 16 * n + 16);
        {% endif %}
        energy += even * even + odd * odd, bits |= as_int16(even) | as_int16(odd);
        unwanted += even * even.s123456789abcdeff - odd * odd.s123456789abcdeff;
    }
    {{ over_lanes("energy", "{} + {}", 16) }}
    const bool is_ordinary = energy.s0 > 0x1p-80f && energy.s0 < 0x1p80f;
    const float wanted = {{ size * 2 ** 0.5 }}f / sqrt(energy.s0 / (16 * vectors));
    const float scale = is_ordinary ? as_float(as_uint(wanted) & 0x7f800000u) : 0.0f;
    #pragma unroll 2
    for (int n = 0; n < vectors; ++n) levelled[n] = vload16(n, row) * scale;
    if (!is_ordinary) return (float2)(any(bits << 1 != 0) ? NAN : 0.0f, 0.0f);
    return (float2)(1.0f / scale, (unwanted.s0 + unwanted.s3 + unwanted.s6 + unwanted.s9 + unwanted.sc) * scale * scale);
}
#endif
