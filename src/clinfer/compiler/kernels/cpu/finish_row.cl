{# The epilogue for one `row` of one `panel`, whose vectors are at `results`. A loop is less to write and to build. #}
{% from "cpu/tiles.cl" import each %}
const int first_vector = panel * {{ vectors }};
{% if whole_panels %}
{{ each("j", vectors) }} {
    const int vector = first_vector + j;
    {{ holes.finish("row", "vector", width, ["results[j]"]) }}
}
{% else %}
for (int vector = first_vector; vector < min(first_vector + {{ vectors }}, {{ size(holes.columns // width) }}); ++vector) {
    {{ holes.finish("row", "vector", width, ["results[vector - first_vector]"]) }}
}
{% endif %}
{% if tail_width < width %}
const {{ holes.sum_type }}* const singles = (const {{ holes.sum_type }}*)results;
const int end = min((first_vector + {{ vectors }}) * {{ width }}, {{ size(holes.columns) }}) / {{ tail_width }};
for (int part = {{ size(holes.columns // width * (width // tail_width)) }}; part < end; ++part) {
    const int place = part - first_vector * {{ width // tail_width }};
    {{ holes.finish("row", "part", tail_width, ["vload%d(place, singles)" % tail_width if tail_width > 1 else "singles[place]"]) }}
}
{% endif %}
