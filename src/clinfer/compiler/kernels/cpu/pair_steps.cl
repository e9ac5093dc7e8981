{% from "cpu/tiles.cl" import declare_sums, each_sum %}
{% set V = "int" ~ width %}
{% set piece = 64 %}
// Takes a tile of {{ rows }} x {{ vectors }} vectors of sums so many words along the depth, where no instruction multiplies bytes.
// They are widened to 16 bits, and a pair of their products fits 32. The loop needs every register, so it is a function apart.
// A row of bytes is always one run, so `stride` is 1.
__attribute__((noinline)) void add_steps({{ V }}* tile, __global const uint** lefts, size_t stride, __global const int* words, size_t steps, __global const char* ahead, int pace) {
    __global const char* weights = (__global const char*)words;
    {{ declare_sums(V, "tile[{i} * %d + {j}]" % vectors, rows, vectors) }}
    #pragma nounroll
    for (size_t first = 0; first < steps; first += {{ piece }}) {
        const size_t count = min(steps - first, (size_t){{ piece }});
        int8 pairs[{{ rows }}][{{ piece // 4 }}];
        size_t word = 0;
        #pragma nounroll
        for (; word + 4 <= count; word += 4) {
            {% for i in range(rows) %}
            pairs[{{ i }}][word / 4] = as_int8(convert_short16(as_uchar16(vload4(0, lefts[{{ i }}] + first + word))));
            {% endfor %}
        }
        #pragma nounroll
        for (; word < count; ++word) {
            {% for i in range(rows) %}
            vstore2(as_int2(convert_short4(as_uchar4(lefts[{{ i }}][first + word]))), word, (int*)pairs[{{ i }}]);
            {% endfor %}
        }
        #pragma nounroll
        for (size_t pair = 0; pair < 2 * count; ++pair, weights += {{ 2 * width * vectors }}) {
            {% for j in range(vectors) %}
            const {{ V }} vector{{ j }} = {{ widened_pairs }}(weights + {{ 2 * width * j }});
            {% endfor %}
            {% for i in range(rows) %}
            const {{ V }} scalar{{ i }} = ((const int*)pairs[{{ i }}])[pair];
            {% for j in range(vectors) %}sum{{ i }}_{{ j }} += {{ dots_of_pairs }}(scalar{{ i }}, vector{{ j }}){{ ";" if loop.last else ", " }}{% endfor +%}
            {% endfor %}
        }
    }
    {{ each_sum("tile[{i} * %d + {j}] = {sum}" % vectors, rows, vectors) }}
}
