{% from "gpu/turns.cl" import in_turn %}
// A subgroup multiplies 16 rows, one in each lane, by {{ columns }} columns. It reads the weights in blocks, a column in each lane.
// Any lane's register can be an operand for all of them, so nothing passes through local memory.
{% set T = "half" if in_half else math.line %}
{% macro part(word, number, is_left=false) -%}
{{ "%s(%s).s%d" % (helper("as_halves"), word, number) if in_half else math.lines(word)[number] if is_left or T == "float" else word }}
{%- endmacro %}
{% if device.twins %}
const int lane = get_local_id(0) % 16;
const {{ index }} tile = get_global_id(0) / 16;
{% else %}
const int lane = get_sub_group_local_id();
const {{ index }} tile = sub_group_broadcast(({{ index }})get_group_id(0) * get_num_sub_groups() + get_sub_group_id(), 0);  // so known to be uniform
{% endif %}
if (tile >= {{ size(holes.batches * row_tiles * column_tiles) }}) return;
const {{ index }} batch = tile / {{ size(row_tiles * column_tiles) }};
const {{ index }} wanted = tile / {{ size(column_tiles) }} % {{ size(row_tiles) }} * 16 + lane, row = min(wanted, ({{ index }}){{ size(holes.rows - 1) }});
const int column = tile % {{ size(column_tiles) }} * {{ columns }};
__global const uint* right = (__global const uint*){{ holes.packed }} + batch * {{ size(4 * words * right_pitch) }} + column;
{{ index }} offset{% for bound in range(holes.bounds) %}, row_bound{{ bound }}{% endfor %};
{{ holes.locate_row("row", "offset", "row_bound{}") }}
{{ math.sum }}4 {{ sums | join(" = 0, ") }} = 0;
#pragma unroll 1
for (int tap = 0; tap < {{ size(taps) }}; ++tap) {
    {{ index }} shift{% for bound in range(holes.bounds) %}, tap_bound{{ bound }}{% endfor %};
    {{ holes.locate_depth("tap", holes.channels, "shift", "tap_bound{}") }}
    const int inside = {{ holes.inside("row_bound{}", "tap_bound{}") }};
    #pragma unroll 1
    for (int channel = 0; channel < {{ size(holes.channels) }}; channel += {{ chunks * chunk }}, right += {{ size(16 * chunks * right_pitch) }}) {
        {% for n in range(chunks) %}
        const {{ math.word }}4 left{{ n }} = inside ? {{ load_left("offset + shift + channel + %d" % (n * chunk)) }} : ({{ math.word }}4)(0);
        {% endfor %}
        {% for block in range(columns // 16) %}
        {
            {% if in_half %}
            half4 part0 = 0, part1 = 0, part2 = 0, part3 = 0;
            {% endif %}
            {% for word in range(4 * chunks) %}
            {% set place = "right + %s" % size(4 * word * right_pitch + 16 * block) %}
            {% if not device.twins %}
            const {{ math.word }} word{{ word }} = as_{{ math.word }}(intel_sub_group_block_read({{ place }}));
            {% endif %}
            {% for number in range(2 if in_half else math.lines_a_word) %}
            {% for four in range(4) %}
            {% set rights -%}
            ({{ T }}4)(
                {%- for owner in range(4 * four, 4 * four + 4) %}
                {%- if device.twins %}{{ part("as_%s((%s)[%d])" % (math.word, place, owner), number) }}
                {%- else %}sub_group_broadcast({{ part("word%d" % word, number) }}, {{ owner }})
                {%- endif %}{{ ")" if loop.last else ", " }}
                {%- endfor %}
            {%- endset %}
            {% set left = part("left%d.s%d" % (word // 4, word % 4), number, true) %}
            {
                const {{ T }}4 rights = {{ rights }};
                {{ math.fused("part%d" % four, "(half4)(%s)" % left, "rights") if in_half else math.add(sums[4 * block + four], left, "rights") }}
            }
            {% endfor %}
            {% endfor %}
            {% endfor %}
            {% for four in range(4 * in_half) %}
            {{ sums[4 * block + four] }} += (float4)({% for n in range(4) %}(float)part{{ four }}.s{{ n }}{{ ");" if loop.last else ", " }}{% endfor %}

            {% endfor %}
        }
        {% endfor %}
    }
}
{{ math.check(sums) }}
if (row != wanted) return;
{% call(runs) in_turn(math.sum ~ "4", sums | batch(1) | list, true) %}
const int first = column + 4 * turn;
{{ holes.finish_runs("row", "first", runs, 4, 4, columns) }}
{% endcall %}
