{% from "cpu/tiles.cl" import declare_sums, each_sum, multiply %}
{% macro plain(term) %}
{
    {{ multiply("float16", "left[{i} * pitch + %s]" % term, "weights[(%s) * %d + {j}]" % (term, vectors), tile_rows, vectors) }}
}
{% endmacro %}
#ifndef ROUGH
// Takes a tile of {{ tile_rows }} x {{ vectors }} vectors of sums along the depth. Two terms in three are crossed, which keeps the adders as busy as
// the multipliers. Signs take turns, or the unwanted terms would pile up where all inputs are positive.
__attribute__((always_inline)) void add_crossed_steps(float16* tile, const float* left, size_t pitch, int depth, __global const float16* weights, __global const char* ahead, int pace) {
    {{ declare_sums("float16", "tile[{i} * %d + {j}]" % vectors, tile_rows, vectors) }}
    #pragma nounroll
    for (int done = 0; done < depth; done += 32) {
        {% for sign in "+-" %}
        #pragma nounroll
        for (size_t n = 0; n < 15; n += 3) {
            {% if fetches %}
            __builtin_prefetch(ahead, 0, 2), __builtin_prefetch(ahead + pace, 0, 2), ahead += 2 * pace;
            {% endif %}
            {% for j in range(vectors) %}
            const float16 first{{ j }} = weights[n * {{ vectors }} + {{ j }}], second{{ j }} = weights[(n + 1) * {{ vectors }} + {{ j }}];
            {% endfor %}
            {% for i in range(tile_rows) %}
            const float16 early{{ i }} = left[{{ i }} * pitch + n], late{{ i }} = left[{{ i }} * pitch + n + 1];
            {% for j in range(vectors) %}sum{{ i }}_{{ j }} += (early{{ i }} {{ sign }} second{{ j }}) * (first{{ j }} {{ sign }} late{{ i }}){{ ";" if loop.last else ", " }}{% endfor +%}
            {% endfor %}
            {{ plain("n + 2") }}
        }
        {{ plain(15) }}
        left += 16, weights += {{ 16 * vectors }};
        {% endfor %}
    }
    {{ each_sum("tile[{i} * %d + {j}] = {sum}" % vectors, tile_rows, vectors) }}
}
#endif
