// A work-item takes one query of one head, with features in the vector lanes. Keys go by {{ width }} at a time,
// whose products are added across their lanes together, which leaves a vector of scores.
{% from "cpu/tiles.cl" import add_across, over_lanes %}
{% set V, exp = "float" ~ width, helper("exp", "float", width) %}
{% set deep, wide = holes.depth // width, holes.columns // width %}
const {{ index }} batch = get_group_id(0) / {{ size(holes.rows) }};
const int row = get_group_id(0) % {{ size(holes.rows) }};
{{ holes.point("query", "row", "__global const float* query") }}
{{ V }} mixed[{{ wide }}] = {0}, total = 0.0f;
float greatest = -MAXFLOAT;

#pragma nounroll
for (int first = 0; first < {{ size(holes.keys) }}; first += {{ width }}) {
    const int keys = min({{ width }}, {{ size(holes.keys) }} - first);
    {{ V }} products[{{ width }}];
    #pragma nounroll
    for (int lane = 0; lane < {{ width }}; ++lane) {
        const int position = first + min(lane, keys - 1);
        {{ holes.point("key", "position", "__global const float* key") }}
        products[lane] = {% for n in range(deep) %}vload{{ width }}({{ n }}, query) * vload{{ width }}({{ n }}, key){{ ";" if loop.last else " + " }}{% endfor +%}
    }
    {{ add_across("products", width) }}
    {{ holes.score_last_keys("row", "first", width, "sum0") }}
    {{ V }} top = sum0 > greatest ? sum0 : greatest;
    {{ over_lanes("top", "{0} > {1} ? {0} : {1}", width) }}
    const {{ V }} fade = {{ exp }}(({{ V }})(greatest - top.s0));
    const {{ V }} weights = (int{{ width }})({{ range(width) | join(", ") }}) < keys ? {{ exp }}(sum0 - top.s0) : 0.0f;
    greatest = top.s0, total = total * fade + weights;
    #pragma unroll
    for (int n = 0; n < {{ wide }}; ++n) mixed[n] *= fade;
    #pragma nounroll
    for (int lane = 0; lane < keys; ++lane) {
        const int position = first + lane;
        {{ holes.point("value", "position", "__global const float* value") }}
        #pragma unroll
        for (int n = 0; n < {{ wide }}; ++n) mixed[n] += ((const float*)&weights)[lane] * vload{{ width }}(n, value);
    }
}

{{ over_lanes("total", "{0} + {1}", width) }}
const float scale = {{ holes.scale("float", "total.s0", "greatest") }};
{{ holes.log_total("total.s0", "greatest") }}
for (int vector = 0; vector < {{ wide }}; ++vector) {
    {{ holes.finish("row", "vector", width, ["mixed[vector] * scale"]) }}
}
