// The matrix instruction's twin. The lanes lay A and B out in local memory, and each works out its own part of D.
{{ instruction.sums }} multiply({{ instruction.a }} a, {{ instruction.b }} b, {{ instruction.sums }} sums, __local ushort* swapped) {
    const int lane = get_local_id(0) % {{ unit.lanes }};
    __local ushort* const left = swapped + get_local_id(0) / {{ unit.owners }} * {{ (unit.m + unit.n) * unit.k }};
    __local ushort* const right = left + {{ unit.m * unit.k }};
    {{ instruction.places("lane", unit.a, "a_m", "a_k") }}
    {{ instruction.places("lane", unit.b, "b_k", "b_n") }}
    {{ instruction.places("lane", unit.d, "d_m", "d_n") }}
    {% macro element(words, count, e, is_signed) -%}
    {% set word = words ~ (".s%d" % (e // unit.per_word) if count > 1 else "") %}
    {{ "as_ushort2" if unit.per_word == 2 else "as_char4" if is_signed else "as_uchar4" }}({{ word }}).s{{ e % unit.per_word }}
    {%- endmacro %}
    {% for e in range(unit.a_length) %}
    left[(a_m + {{ unit.a(0, e)[0] }}) * {{ unit.k }} + a_k + {{ unit.a(0, e)[1] }}] = {{ element("a", instruction.a_words, e, true) | trim }};
    {% endfor %}
    {% for e in range(unit.b_length) %}
    right[(b_n + {{ unit.b(0, e)[1] }}) * {{ unit.k }} + b_k + {{ unit.b(0, e)[0] }}] = {{ element("b", instruction.b_words, e, unit.signed_only) | trim }};
    {% endfor %}
    barrier(CLK_LOCAL_MEM_FENCE);
    {% set read = "vload_half4(four, (__local const half*)%s)" if unit.per_word == 2 else "convert_int4(vload4(four, (__local const short*)%s))" %}
    for (int four = 0; four < {{ unit.k // 4 }}; ++four) {
        {{ "float4" if unit.per_word == 2 else "int4" }} terms;
        {% for e in range(unit.d_length) %}
        terms = {{ read % ("left + (d_m + %d) * %d" % (unit.d(0, e)[0], unit.k)) }} * {{ read % ("right + (d_n + %d) * %d" % (unit.d(0, e)[1], unit.k)) }};
        sums.s{{ e }} += terms.x + terms.y + terms.z + terms.w;
        {% endfor %}
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    return sums;
}
