// A work-item multiplies {{ item_rows }} rows by {{ item_columns }} columns straight from global memory. It suits GPUs whose local
// memory is no faster than their cache. Neighbouring work-items share rows, and read neighbouring weights.
{% set J = range(item_columns // 4) %}
const {{ index }} item = get_global_id(0);
if (item >= {{ size(holes.batches * row_tiles * column_tiles) }}) return;
const {{ index }} batch = item / {{ size(row_tiles * column_tiles) }};
const {{ index }} first_row = item / {{ size(column_tiles) }} % {{ size(row_tiles) }} * {{ item_rows }};
const int column = item % {{ size(column_tiles) }} * {{ item_columns }};
__global const {{ stored }}* right = {{ holes.packed }} + batch * {{ size(holes.depth * padded_columns) }} + column;
{% for i in range(item_rows) %}
const {{ index }} row{{ i }} = min(first_row + {{ i }}, ({{ index }}){{ size(holes.rows - 1) }});
{{ index }} offset{{ i }}{% for bound in range(holes.bounds) %}, row{{ i }}_bound{{ bound }}{% endfor %};
{{ holes.locate_row("row%d" % i, "offset%d" % i, "row%d_bound{}" % i) }}
float4 {% for j in J %}sum{{ i }}_{{ j }} = 0.0f{{ ";" if loop.last else ", " }}{% endfor %}

{% endfor %}
for (int tap = 0; tap < {{ size(taps) }}; ++tap) {
    {{ index }} shift{% for bound in range(holes.bounds) %}, tap_bound{{ bound }}{% endfor %};
    {{ holes.locate_depth("tap", holes.channels, "shift", "tap_bound{}") }}
    {% for i in range(item_rows) %}
    const int inside{{ i }} = {{ holes.inside("row%d_bound{}" % i, "tap_bound{}") }};
    {% endfor %}
    for (int channel = 0; channel < {{ size(holes.channels) }}; channel += 4, right += {{ size(4 * padded_columns) }}) {
        {% for line in range(4) %}
        const {{ V }} {% for j in J %}right{{ line }}_{{ j }} = {{ load("right + %s" % size(line * padded_columns + 4 * j)) }}{{ ";" if loop.last else ", " }}{% endfor %}

        {% endfor %}
        {% for i in range(item_rows) %}
        const {{ V }} left{{ i }} = inside{{ i }} ? {{ load("%s + (offset%d + shift + channel)" % (holes.left, i)) }} : ({{ V }})(0);
        {% for j in J %}
        {% if V == "half4" %}
        sum{{ i }}_{{ j }} += convert_float4({% for line in range(4) %}left{{ i }}.s{{ line }} * right{{ line }}_{{ j }}{{ ");" if loop.last else " + " }}{% endfor %}

        {% else %}
        {% for line in range(4) %}sum{{ i }}_{{ j }} += left{{ i }}.s{{ line }} * right{{ line }}_{{ j }}{{ ";" if loop.last else ", " }}{% endfor %}

        {% endif %}
        {% endfor %}
        {% endfor %}
    }
}
{% for i in range(item_rows) %}
if (first_row + {{ i }} == row{{ i }}) {
    {% if overflowed %}
    if (!all(isfinite({{ sums[i] | join(" + ") }}))) {{ overflowed }}
    {% endif %}
    {{ holes.finish_runs("row%d" % i, "column", sums[i], 4, 4, item_columns) }}
}
{% endfor %}
