{% from "cpu/tiles.cl" import declare_sums, each_sum %}
{% set V = sum_type ~ width %}
{% set whole = "vload_half%d({}, weights)" % width if weights.endswith("half") else "((%s%d*)weights)[{}]" % (weights, width) %}
{% macro terms(turns, passes, place) %}
{% set parts = product(turns, passes) | list %}
{% for turn, part in parts %}
{% set n = loop.index0 %}
const {{ V }} {% for j in range(vectors) %}vector{{ n }}_{{ j }} = {{ part.vector.format(whole.format(turn * vectors + j)) }}{{ ";" if loop.last else ", " }}{% endfor +%}
{% endfor %}
{% for i in range(rows) %}
const {{ passes[0].scalar_type }} {% for turn, part in parts %}scalar{{ loop.index0 }}_{{ i }} = {{ part.scalar.format("left%d[%s]" % (i, place.format(turn))) }}{{ ";" if loop.last else ", " }}{% endfor +%}
{% for j in range(vectors) %}
{% set sum = namespace(so_far="sum%d_%d" % (i, j)) %}
{% for _, part in parts %}
{% set sum.so_far = part.added.format(sum=sum.so_far, scalar="scalar%d_%d" % (loop.index0, i), vector="vector%d_%d" % (loop.index0, j)) %}
{% endfor %}
sum{{ i }}_{{ j }} = {{ sum.so_far }};
{% endfor %}
{% endfor %}
{% endmacro %}
{% macro take_tile() %}
{{ declare_sums(V, "tile[{i} * %d + {j}]" % vectors, rows, vectors) }}
{% for i in range(rows) %}
{{ left }}* left{{ i }} = lefts[{{ i }}];
{% endfor %}
{% endmacro %}
{% set parameters = "%s* tile, %s** lefts, size_t stride, %s* weights, size_t steps" % (V, left, weights) %}
{% set leave_tile = each_sum("tile[{i} * %d + {j}] = {sum}" % vectors, rows, vectors) %}
#ifdef ROUGH
// Without optimising, each variable lies in memory, so a sum takes several terms in one statement.
void add_steps_roughly({{ parameters }}) {
    {{ take_tile() }}
    for (size_t step = 0; step < steps; step += {{ rough_unroll }}, weights += {{ rough_unroll * width * vectors }}) {
        {{ terms(range(rough_unroll), passes, "{}" ~ " * stride" * (not is_dense)) }}
        {% for i in range(rows) %}left{{ i }} += {{ rough_unroll }}{{ " * stride" * (not is_dense) }}{{ ";" if loop.last else ", " }}{% endfor +%}
    }
    {{ leave_tile }}
}
#endif

// Takes a tile of {{ rows }} x {{ vectors }} vectors of sums so many steps along the depth, in registers.
__attribute__((always_inline)) void add_steps({{ parameters }}, __global const char* ahead, int pace) {
    #ifdef ROUGH
    add_steps_roughly(tile, lefts, stride, weights, steps);
    #else
    {{ take_tile() }}
    #pragma nounroll
    for (size_t step = 0; step < steps; step += {{ unroll }}, weights += {{ unroll * width * vectors }}, ahead += pace) {
        {% for line in range(fetched_lines) %}
        __builtin_prefetch(ahead + {{ 64 * line }}, 0, 2);
        {% endfor %}
        {% for turn in range(unroll) %}
        {% for part in passes %}
        {
            {{ terms([turn], [part], "(step + {}) * stride") }}
        }
        {% endfor %}
        {% endfor %}
    }
    {{ leave_tile }}
    #endif
}
