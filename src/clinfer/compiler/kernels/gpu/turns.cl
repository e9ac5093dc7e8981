{# The caller's statements for each list of sums in turn. Where registers are few
   this stays a loop: a compiler would mingle the turns, and spill. A scalar condition would become a branch,
   for whose sake Intel's compiler copies every sum at each step of the product. #}
{% macro in_turn(c_type, sums, as_loop) %}
#pragma unroll{{ " 1" if as_loop }}
for (int turn = 0; turn < {{ sums | length }}; ++turn) {
    {% set runs = [] %}
    {% for n in range(sums[0] | length) %}
    {% set _ = runs.append("run%d" % n) %}
    const {{ c_type }} run{{ n }} = {% for list in sums %}{{ "(%s)(turn) == %d ? %s : " % (c_type | replace("float", "int"), loop.index0, list[n]) if not loop.last else list[n] }}{% endfor %};
    {% endfor %}
    {{ caller(runs) }}
}
{% endmacro %}
{% macro unrolled(name, count) %}
#pragma unroll
for (int {{ name }} = 0; {{ name }} < {{ count }}; ++{{ name }})
{%- endmacro %}
