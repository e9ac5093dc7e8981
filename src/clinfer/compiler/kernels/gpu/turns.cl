{# The caller's statements for each list of sums in turn, under the first list's names. Where registers are few
   this stays a loop: a compiler would mingle the turns, and spill. #}
{% macro in_turn(sums, as_loop) %}
#pragma unroll{{ " 1" if as_loop }}
for (int turn = 0; turn < {{ sums | length }}; ++turn) {
    {{ caller() }}
    {% for later in sums[1:] %}
    {% set earlier = sums[loop.index0] %}
    {% for name in later %}{{ earlier[loop.index0] }} = {{ name }}{{ ";" if loop.last else ", " }}{% endfor %}

    {% endfor %}
}
{% endmacro %}
