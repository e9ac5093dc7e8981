{% from "cpu/tiles.cl" import declare_sums, each_sum %}
{% set V, U = "float" ~ width, "uint" ~ width %}
{% set across = panels * vectors %}
{% set own = "own[row{i} * %d + {j}]" % across %}
#ifndef ROUGH
// A bit for each of the next {{ piece }} numbers that is not zero. Only `count` are read.
ulong nonzeros_of(__global const float* left, int count) {
    const {{ U }} bits = ({{ U }})({% for lane in range(width) %}{{ 2 ** lane }}{{ ", " if not loop.last }}{% endfor %});
    {{ U }} low = 0, high = 0;
    {% for first in range(0, piece, width) %}
    if ({{ first }} < count) {{ "low" if first < 32 else "high" }} |= as_{{ U }}(vload{{ width }}({{ loop.index0 }}, left) != 0.0f) & bits << {{ first % 32 }};
    {% endfor %}
    const {{ U }} both{{ width }} = ({{ U }})(low.lo | low.hi, high.lo | high.hi);
    {% for lanes in (8, 4, 2) if lanes < width %}
    const uint{{ lanes }} both{{ lanes }} = both{{ 2 * lanes }}.even | both{{ 2 * lanes }}.odd;
    {% endfor %}
    return upsample(both2.y, both2.x);
}

// It judges by a piece of every fifth row.
__attribute__((noinline)) bool has_many_zeros(__global const float** lefts, int rows, int steps) {
    int nonzeros = 0, sampled = 0;
    #pragma nounroll
    for (int row = rows / 2 % 5, first = 0; row < rows; row += 5, first = first + {{ piece }} < steps ? first + {{ piece }} : 0) {
        nonzeros += popcount(nonzeros_of(lefts[row] + first, steps - first));
        sampled += min(steps - first, {{ piece }});
    }
    return 100 * nonzeros <= {{ densest }} * sampled;
}

// Takes each row's sums for {{ panels }} panels so many steps along the depth, but for the steps where the row has a zero.
// Rows share no step, so each term loads its weights, and those of {{ piece }} steps stay in the nearest cache meanwhile.
// With `totals`, the sums end by joining those.
{% if together > 1 %}
// Few sums would wait for each other, so two rows go side by side. One that runs out of terms adds a zero's meanwhile.
{% endif %}
__attribute__((noinline)) void add_nonzeros({{ V }}* sums, bool is_first, {{ V }}* totals, __global const float** lefts, int rows, __global const {{ V }}* weights, size_t panel_pitch, int steps) {
    #pragma nounroll
    for (int first = 0; first < steps; first += {{ piece }}, weights += {{ piece * vectors }}, is_first = false) {
        {% if has_prefetch %}
        // The rows fetch the next piece's weights between them. One alone would fetch what it doesn't need.
        __global const {{ V }}* ahead = weights + min(steps - first, {{ piece }}) * {{ vectors }};
        const int pace = rows == 1 ? 0 : ({{ piece * vectors * width // 16 }} + rows - 1) / rows;
        {% endif %}
        {% for n in range(together) %}
        ulong later{{ n }} = nonzeros_of(lefts[min({{ n }}, rows - 1)] + first, steps - first);
        {% endfor %}
        #pragma nounroll
        for (int row = 0; row < rows; row += {{ together }}) {
            {% for n in range(together) %}
            const int row{{ n }} = min(row + {{ n }}, rows - 1);
            __global const float* const left{{ n }} = lefts[row{{ n }}] + first;
            ulong terms{{ n }} = later{{ n }};
            {% if together > 1 %}
            const ulong zeros{{ n }} = ~terms{{ n }};
            {% endif %}
            later{{ n }} = nonzeros_of(lefts[min(row + {{ together + n }}, rows - 1)] + first, steps - first);
            {% if has_prefetch %}
            {% for line in range(0, piece, 16) %}__builtin_prefetch(lefts[min(row + {{ 4 + n }}, rows - 1)] + first + {{ line }}){{ ";" if loop.last else ", " }}{% endfor +%}
            {% endif %}
            {% endfor %}
            {% if has_prefetch %}
            #pragma nounroll
            for (int line = 0; line < {{ together }} * pace; ++line, ahead += {{ 16 // width }}) {
                {% for panel in range(panels) %}__builtin_prefetch(ahead + {{ panel }} * panel_pitch, 0, 2){{ ";" if loop.last else ", " }}{% endfor +%}
            }
            {% endif %}
            {{ V }}* own = sums;
            {{ declare_sums(V, "0.0f", together, across) }}
            if (!is_first) {
                {{ each_sum("{sum} = " ~ own, together, across) }}
            }
            #pragma nounroll
            while (terms0{{ " | terms1" if together > 1 }}) {
                {% for n in range(together) %}
                const ulong rest{{ n }} = {{ "terms{0} ? terms{0} : zeros{0}".format(n) if together > 1 else "terms0" }};
                const size_t step{{ n }} = popcount(~rest{{ n }} & (rest{{ n }} - 1));
                terms{{ n }} &= terms{{ n }} - 1;
                const {{ V }} scalar{{ n }} = left{{ n }}[step{{ n }}];
                __global const {{ V }}* const line{{ n }} = weights + step{{ n }} * {{ vectors }};
                {% for j in range(across) %}
                sum{{ n }}_{{ j }} = scalar{{ n }} * line{{ n }}[{{ j // vectors }} * panel_pitch + {{ j % vectors }}] + sum{{ n }}_{{ j }};
                {% endfor %}
                {% endfor %}
            }
            if (totals && first + {{ piece }} >= steps) {
                own = totals;
                {{ each_sum("{sum} += " ~ own, together, across) }}
            }
            {{ each_sum(own ~ " = {sum}", together, across) }}
        }
    }
}
#endif
