{% from "cpu/tiles.cl" import declare_sums, each_sum, multiply %}
{% set V = sum_type ~ width %}
// Takes a tile of {{ rows }} x {{ vectors }} vectors of sums so many steps along the depth, in registers.
__attribute__((always_inline)) void add_steps({{ V }}* tile, {{ left }}** lefts, size_t stride, {{ weights }}* weights, size_t steps, __global const char* ahead, int pace) {
    {{ declare_sums(V, "tile[{i} * %d + {j}]" % vectors, rows, vectors) }}
    {% for i in range(rows) %}
    {{ left }}* const left{{ i }} = lefts[{{ i }}];
    {% endfor %}
    #pragma nounroll
    for (size_t step = 0; step < steps; step += {{ unroll }}, weights += {{ unroll * width * vectors }}, ahead += pace) {
        {% for line in range(fetched_lines) %}
        __builtin_prefetch(ahead + {{ 64 * line }}, 0, 2);
        {% endfor %}
        {% for turn in range(unroll) %}
        {% for part in passes %}
        {
            {{ multiply(V, part.scalar.format("left{i}[(step + %d) * stride]" % turn), part.vector.format("vload%s%d(%d + {j}, weights)" % ("_half" * weights.endswith("half"), width, turn * vectors)), rows, vectors, part.scalar_type, part.add) }}
        }
        {% endfor %}
        {% endfor %}
    }
    {{ each_sum("tile[{i} * %d + {j}] = {sum}" % vectors, rows, vectors) }}
}
