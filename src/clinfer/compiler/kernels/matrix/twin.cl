// The matrix instruction's twin. The lanes lay A and B out in local memory, and each works out its own part of D.
{{ instruction.sums }} multiply({{ instruction.a }} a, {{ instruction.b }} b, {{ instruction.sums }} sums, __local ushort* swapped) {
    const int lane = get_local_id(0) % {{ unit.lanes }};
    __local ushort* const left = swapped + get_local_id(0) / {{ unit.owners }} * {{ (unit.m + unit.n) * unit.k }};
    __local ushort* const right = left + {{ unit.m * unit.k }};
    {{ instruction.places("lane", unit.a, "a_m", "a_k") }}
    {{ instruction.places("lane", unit.b, "b_k", "b_n") }}
    {{ instruction.places("lane", unit.d, "d_m", "d_n") }}
    {% for e in range(unit.a_length) %}
    left[(a_m + {{ unit.a(0, e)[0] }}) * {{ unit.k }} + a_k + {{ unit.a(0, e)[1] }}] = as_ushort{{ unit.a_length }}(a).s{{ "%x" % e }};
    {% endfor %}
    {% for e in range(unit.b_length) %}
    right[(b_n + {{ unit.b(0, e)[1] }}) * {{ unit.k }} + b_k + {{ unit.b(0, e)[0] }}] = as_ushort{{ unit.b_length }}(b).s{{ "%x" % e }};
    {% endfor %}
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int four = 0; four < {{ unit.k // 4 }}; ++four) {
        {% for e in range(unit.d_length) %}
        sums.s{{ e }} += dot(vload_half4(four, (__local const half*)left + (d_m + {{ unit.d(0, e)[0] }}) * {{ unit.k }}), vload_half4(four, (__local const half*)right + (d_n + {{ unit.d(0, e)[1] }}) * {{ unit.k }}));
        {% endfor %}
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    return sums;
}
