{% from "gpu/turns.cl" import in_turn %}
// A work-item multiplies {{ item_rows }} rows by {{ item_columns }} columns straight from global memory. It suits GPUs whose local
// memory is no faster than their cache. Neighbouring work-items share rows, and read neighbouring weights.
{% set J = range(item_columns // 4) %}
const {{ index }} item = get_global_id(0);
if (item >= {{ size(holes.batches * row_tiles * column_tiles) }}) return;
const {{ index }} batch = item / {{ size(row_tiles * column_tiles) }};
const {{ index }} first_row = item / {{ size(column_tiles) }} % {{ size(row_tiles) }} * {{ item_rows }};
const int column = item % {{ size(column_tiles) }} * {{ item_columns }};
{{ right_type }} right = {{ first_right }} + batch * {{ size(words * right_pitch) }} + column / 4;
{% for i in range(item_rows) %}
const {{ index }} row{{ i }} = min(first_row + {{ i }}, ({{ index }}){{ size(holes.rows - 1) }});
{{ index }} offset{{ i }}{% for bound in range(holes.bounds) %}, row{{ i }}_bound{{ bound }}{% endfor %};
{{ holes.locate_row("row%d" % i, "offset%d" % i, "row%d_bound{}" % i) }}
{{ math.sum }}4 {% for j in J %}sum{{ i }}_{{ j }} = 0{{ ";" if loop.last else ", " }}{% endfor %}

{% endfor %}
{% if device.registers %}
#pragma unroll 1
{% endif %}
for (int tap = 0; tap < {{ size(taps) }}; ++tap) {
    {{ index }} shift{% for bound in range(holes.bounds) %}, tap_bound{{ bound }}{% endfor %};
    {{ holes.locate_depth("tap", holes.channels, "shift", "tap_bound{}") }}
    {% for i in range(item_rows) %}
    const int inside{{ i }} = {{ holes.inside("row%d_bound{}" % i, "tap_bound{}") }};
    {% endfor %}
    {% if stretch %}
    #pragma unroll 1
    for (int first = 0; first < {{ size(holes.channels) }}; first += {{ stretch }}) {
    {{ math.begin(sums | sum(start=[])) }}
    {% endif %}
    {% if device.registers %}
    #pragma unroll 1
    {% endif %}
    for (int channel = {{ "first; channel < min(first + %d, %s)" % (stretch, size(holes.channels)) if stretch else "0; channel < " ~ size(holes.channels) }}; channel += {{ chunk }}, right += {{ size(4 * right_pitch) }}) {
        {% for i in range(item_rows) %}
        const {{ math.word }}4 left{{ i }} = inside{{ i }} ? {{ load_left("offset%d + shift + channel" % i) }} : ({{ math.word }}4)(0);
        {% endfor %}
        {% for word in range(4) %}
        {% for j in J %}
        const {{ math.word }}4 right{{ word }}_{{ j }} = {{ load_right("right + %s" % size(word * right_pitch + j)) }};
        {% for rights in math.lines_of_four("right%d_%d" % (word, j)) %}
        {% set line = loop.index0 %}
        {% for i in range(item_rows) %}
        {{ math.add(sums[i][j], math.lines("left%d.s%d" % (i, word))[line], rights) }}
        {% endfor %}
        {% endfor %}
        {% endfor %}
        {% endfor %}
    }
    {% if stretch %}
    {{ math.end(sums | sum(start=[]), most_lines) }}
    }
    {% endif %}
}
{{ math.check(sums | sum(start=[])) }}
{% call(runs) in_turn(math.sum ~ "4", sums, few_registers) %}
const {{ index }} row = first_row + turn;
if (row < {{ size(holes.rows) }}) {
    {{ holes.finish_runs("row", "column", runs, 4, 4, item_columns) }}
}
{% endcall %}
