// A work-item takes all {{ holes.rows }} queries and {{ holes.keys }} keys of one head, with features in the vector lanes. The products of
// {{ width }} keys are added across their lanes together, which leaves a vector of scores.
{% from "cpu/tiles.cl" import add_across, declare_sums, each_sum, multiply, over_lanes %}
{% set V = "float" ~ width %}
{% set rows, vectors, deep, wide = holes.rows, holes.keys // width, holes.depth // width, holes.columns // width %}
const {{ index }} batch = get_group_id(0);
{{ V }} queries[{{ rows }}][{{ deep }}], weights[{{ rows }}][{{ vectors }}], mixed[{{ rows + tile_rows }}][{{ wide }}];
float greatest[{{ rows }}], total[{{ rows }}];
__global const float* values[{{ holes.keys }}];
#pragma nounroll
for (int row = 0; row < {{ rows }}; ++row) {
    {{ holes.point("query", "row", "__global const float* query") }}
    for (int n = 0; n < {{ deep }}; ++n) queries[row][n] = vload{{ width }}(n, query);
}

#pragma nounroll
for (int vector = 0; vector < {{ vectors }}; ++vector) {
    {{ V }} products[{{ rows }}][{{ width }}];
    #pragma nounroll
    for (int lane = 0; lane < {{ width }}; ++lane) {
        const int position = vector * {{ width }} + lane;
        {{ holes.point("key", "position", "__global const float* key") }}
        {
            {{ holes.point("value", "position", "values[position]") }}
        }
        {% for line in range(0, holes.columns * device.has_prefetch, 16) %}
        __builtin_prefetch(values[position] + {{ line }}, 0, 2);
        {% endfor %}
        {% for line in range(0, holes.depth * device.has_prefetch, 16) %}
        __builtin_prefetch(key + {{ 1024 + line }}, 0, 2);
        {% endfor %}
        for (int row = 0; row < {{ rows }}; ++row) {
            products[row][lane] = {% for n in range(deep) %}queries[row][{{ n }}] * vload{{ width }}({{ n }}, key){{ ";" if loop.last else " + " }}{% endfor %}

        }
    }
    #pragma nounroll
    for (int row = 0; row < {{ rows }}; ++row) {
        {{ add_across("products[row]", width) }}
        {{ holes.score_keys("row", "vector", width, "sum0") }}
        weights[row][vector] = sum0;
    }
}

#pragma nounroll
for (int row = 0; row < {{ rows }}; ++row) {
    {{ V }} top = -MAXFLOAT, sum = 0.0f;
    for (int n = 0; n < {{ vectors }}; ++n) top = weights[row][n] > top ? weights[row][n] : top;
    {{ over_lanes("top", "{0} > {1} ? {0} : {1}", width) }}
    for (int n = 0; n < {{ vectors }}; ++n) sum += weights[row][n] = {{ helper("exp", "float", width) }}(weights[row][n] - top.s0);
    {{ over_lanes("sum", "{0} + {1}", width) }}
    greatest[row] = top.s0, total[row] = sum.s0;
}

#pragma nounroll
for (int first = 0; first < {{ rows }}; first += {{ tile_rows }})
#pragma nounroll
for (int vector = 0; vector < {{ wide }}; vector += {{ tile_vectors }}) {
    {{ declare_sums(V, "0.0f", tile_rows, tile_vectors) }}
    #pragma nounroll
    for (int key = 0; key < {{ holes.keys }}; ++key) {
        {{ multiply(V, "((const float*)weights[min(first + {i}, %d)])[key]" % (rows - 1), "vload%d(vector + {j}, values[key])" % width, tile_rows, tile_vectors) }}
    }
    {{ each_sum("mixed[first + {i}][vector + {j}] = {sum}", tile_rows, tile_vectors) }}
}
#pragma nounroll
for (int row = 0; row < {{ rows }}; ++row) {
    const float scale = {{ holes.scale("float", "total[row]", "greatest[row]") }};
    {{ holes.log_total("total[row]", "greatest[row]") }}
    for (int vector = 0; vector < {{ wide }}; ++vector) {
        {{ holes.finish("row", "vector", width, ["mixed[row][vector] * scale"]) }}
    }
}
