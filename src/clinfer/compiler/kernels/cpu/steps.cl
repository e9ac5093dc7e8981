{% from "cpu/tiles.cl" import declare_sums, each_sum %}
{% set V = sum_type ~ width %}
{% set whole = "vload_half%d({}, weights)" % width if weights.endswith("half") else "((%s%d*)weights)[{}]" % (weights, width) %}
{% macro take_vectors(turns) %}
{% for turn in turns %}
const {{ V }} {% for j in range(vectors) %}vector{{ turn }}_{{ j }} = {{ whole.format(turn * vectors + j) }}{{ ";" if loop.last else ", " }}{% endfor +%}
{% endfor %}
{% endmacro %}
{% macro add_to_row(i, turns, place, total) %}
const {{ term.scalar_type }} {% for turn in turns %}scalar{{ turn }}_{{ i }} = {{ term.scalar.format("left%d[%s]" % (i, place.format(turn))) }}{{ ";" if loop.last else ", " }}{% endfor +%}
{% for j in range(vectors) %}
{% set sum = namespace(so_far=total.format(i=i, j=j)) %}
{% for turn in turns %}
{% set sum.so_far = term.added.format(sum=sum.so_far, scalar="scalar%d_%d" % (turn, i), vector="vector%d_%d" % (turn, j)) %}
{% endfor %}
{{ total.format(i=i, j=j) }} = {{ sum.so_far }};
{% endfor %}
{% endmacro %}
{% set parameters = "%s* tile, %s** lefts, size_t stride, %s* weights, size_t steps" % (V, left, weights) %}
#ifdef ROUGH
// Without optimising, each variable lies in memory, so a sum takes several terms in one statement.
// It serves tiles of any height.
void add_steps_roughly({{ parameters }}, int rows) {
    {% set strided = " * stride" * (not is_dense) %}
    {{ left }}** const end = lefts + rows;
    for (size_t step = 0; step < steps; step += {{ rough_unroll }}, weights += {{ rough_unroll * width * vectors }}) {
        {{ take_vectors(range(rough_unroll)) }}
        {{ V }}* sums = tile;
        for ({{ left }}** row = lefts; row < end; ++row, sums += {{ vectors }}) {
            {{ left }}* const left0 = *row + step{{ strided }};
            {{ add_to_row(0, range(rough_unroll), "{}" ~ strided, "sums[{j}]") }}
        }
    }
}
#endif

// Takes a tile of {{ rows }} x {{ vectors }} vectors of sums so many steps along the depth, in registers.
__attribute__(({{ "noinline" if stands_apart else "always_inline" }})) void add_steps({{ parameters }}, __global const char* ahead, int pace) {
    #ifdef ROUGH
    add_steps_roughly(tile, lefts, stride, weights, steps, {{ rows }});
    #else
    {{ declare_sums(V, "tile[{i} * %d + {j}]" % vectors, rows, vectors) }}
    {% for i in range(rows) %}
    {{ left }}* left{{ i }} = lefts[{{ i }}];
    {% endfor %}

    #pragma nounroll
    for (size_t step = 0; step < steps; step += {{ unroll }}, weights += {{ unroll * width * vectors }}, ahead += pace) {
        {% for line in range(fetched_lines) %}
        __builtin_prefetch(ahead + {{ 64 * line }}, 0, 2);
        {% endfor %}
        {% for turn in range(unroll) %}
        {{ take_vectors([turn]) }}
        {% for i in range(rows) %}
        {{ add_to_row(i, [turn], "(step + {}) * stride", "sum{i}_{j}") }}
        {% endfor %}
        {% endfor %}
    }
    {{ each_sum("tile[{i} * %d + {j}] = {sum}" % vectors, rows, vectors) }}
    #endif
}
