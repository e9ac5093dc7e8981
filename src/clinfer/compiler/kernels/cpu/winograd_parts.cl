{# What all layers have in common. These are not inlined, so a program of several layers compiles them once. #}
{% from "cpu/tiles.cl" import declare_sums, each_sum, multiply %}
{% set V = "float" ~ width %}
{% set C = "float" ~ channel_width %}
{% macro transform(T, combinations, lines, source, target, energy="") %}
#pragma nounroll
for (int line = 0; line < {{ lines }}; ++line) {
    {% for i in range(6) %}
    const {{ T }} term{{ i }} = {{ source.format(i=i) }};
    {% endfor %}
    {% if energy %}
    {{ energy }} += {% for i in range(6) %}term{{ i }} * term{{ i }}{{ ";" if loop.last else " + " }}{% endfor %}

    {% endif %}
    {% for combination in combinations %}
    {{ target.format(i=loop.index0) }} = {{ combination }};
    {% endfor %}
}
{% endmacro %}
{% macro across_lanes(vector) %}({% for lane in range(channel_width) %}{{ vector }}.s{{ "%x" % lane }}{{ " + " if not loop.last }}{% endfor %}){% endmacro %}
// Gives whether the patch is too uneven for the transforms. The image has so many more results down and across.
__attribute__((noinline)) bool transform_patch(__global const float* pixels[6][6], size_t vectors, {{ C }}* restrict points, int down, int across) {
    {{ C }} energies = 0.0f, middle[4] = {0.0f, 0.0f, 0.0f, 0.0f};
    #pragma nounroll
    for (size_t vector = 0; vector < vectors; ++vector) {
        {{ C }} halfway[6][6];
        {{ transform(C, of_patch, 6, "vload%d(vector, pixels[{i}][line])" % channel_width, "halfway[{i}][line]", "energies") }}
        {{ transform(C, of_patch, 6, "halfway[line][{i}]", "points[(line * 6 + {i}) * (vectors + 1) + vector]") }}
        {% for i in range(4) %}
        const {{ C }} middle{{ i }} = vload{{ channel_width }}(vector, pixels[{{ 2 + i // 2 }}][{{ 2 + i % 2 }}]);
        middle[{{ i }}] += middle{{ i }} * middle{{ i }};
        {% endfor %}
    }
    // Each result must read a fair share of the patch's energy. Each reads one of the four middle pixels.
    const float energy = {{ across_lanes("energies") }}, fair = energy * 0x1p-16f;
    bool is_uneven = !(energy < INFINITY);
    #pragma nounroll
    for (int quarter = 0; quarter < 4; ++quarter) {
        if (is_uneven || any(middle[quarter] >= fair)) continue;
        for (int y = quarter / 2 * 2; y < min(quarter / 2 * 2 + 2, down); ++y) {
            for (int x = quarter % 2 * 2; x < min(quarter % 2 * 2 + 2, across); ++x) {
                {{ C }} read = 0.0f;
                #pragma nounroll
                for (size_t part = 0; part < 9 * vectors; ++part) {
                    const {{ C }} term = vload{{ channel_width }}(part / 9, pixels[y + part % 9 / 3][x + part % 3]);
                    read += term * term;
                }
                is_uneven |= {{ across_lanes("read") }} < fair;
            }
        }
    }
    return is_uneven;
}

__attribute__((noinline)) void transform_sums(const {{ V }}* restrict sums, {{ V }}* restrict square) {
    #pragma nounroll
    for (int vector = 0; vector < {{ vectors }}; ++vector) {
        {{ V }} halfway[4][6];
        {{ transform(V, of_sums, 6, "sums[({i} * 6 + line) * %d + vector]" % vectors, "halfway[{i}][line]") }}
        {{ transform(V, of_sums, 4, "halfway[line][{i}]", "square[(line * 4 + {i}) * %d + vector]" % vectors) }}
    }
}

__attribute__((noinline)) void sum_directly(__global const float* pixels[6][6], size_t channels, __global const float* filters, size_t tap_stride, {{ V }}* square) {
    #pragma nounroll
    for (int y = 0; y < 4; ++y) {
        {{ declare_sums(V, "0.0f", 4, vectors) }}
        #pragma nounroll
        for (int tap = 0; tap < 9; ++tap) {
            __global const float* weights = filters + tap * tap_stride;
            #pragma nounroll
            for (size_t step = 0; step < channels; ++step, weights += {{ width * vectors }}) {
                {{ multiply(V, "pixels[y + tap / 3][{i} + tap % 3][step]", "vload%d({j}, weights)" % width, 4, vectors) }}
            }
        }
        {{ each_sum("square[(y * 4 + {i}) * %d + {j}] = {sum}" % vectors, 4, vectors) }}
    }
}
