// A work-item multiplies {{ item_rows }} rows by four columns of weights, which it reads straight into registers.
{% if slices > 1 %}
// {{ slices }} slices of the work-group share the depth, {{ piece }} weights at a time.
{% endif %}
{% from "gpu/turns.cl" import in_turn %}
{% set I = range(item_rows) %}
{% set per_word = format.codes_a_word if format.bits else math.per_word %}
{% set step = per_word if format.bits else 4 * per_word %}
{% set space = "__local" if staging else "__global" %}
{% set flat_sums = sums | sum(start=[]) %}
{# A shared address plus a 32-bit count of bytes costs AMD's GPUs one instruction, and a 64-bit sum two or three. #}
{% macro load(type, start, count) %}*({{ type }}*)(({{ type.split()[0] }} const char*)({{ start }}) + ({{ byte_count }})({{ count }})){% endmacro %}
const int thread = get_local_id(0), slice = thread / {{ across }};
const {{ index }} batch = 0, first_row = get_group_id(0) % {{ size(row_tiles) }} * {{ item_rows }};
const int four = get_group_id(0) / {{ size(row_tiles) }} * {{ across }} + thread % {{ across }}, column = 4 * four;
const {{ byte_count }} own_four = min(four, {{ right_pitch - 1 }});
{{ staging or "" }}
{{ index }} shift;
{{ holes.locate_depth("0", holes.channels, "shift", "") }}
{% for i in I %}
const {{ index }} row{{ i }} = min(first_row + {{ i }}, ({{ index }}){{ size(holes.rows - 1) }}){{ " - first_row" if staging }};
{{ index }} offset{{ i }};
{{ holes.locate_row("row%d" % i, "offset%d" % i, "") }}
{{ space }} const {{ math.word }}* const start{{ i }} = ({{ space }} const {{ math.word }}*){{ holes.left }} + (offset{{ i }} + shift) / {{ math.per_word }};
float4 {{ sums[i][0] }} = 0.0f;
{% endfor %}
#pragma unroll {{ 1 if device.registers or format.bits or item_rows > 1 else 2 }}
for (uint line = slice * {{ piece }}; line < {{ holes.depth }}; line += {{ slices * piece }}) {
    {% if format.bits %}
    float4 scale, zero;
    {{ holes.factors("line / %d" % holes.product.factors.size, "four", 4, "scale", "zero") }}
    zero += {{ 2 ** format.bits }}.0f;
    {% if item_rows == 1 %}
    // The zero point and the scale go onto the piece's sum, not onto each weight.
    float4 piece_sum = 0.0f;
    float left_sum = 0.0f;
    {% endif %}
    {% endif %}
    {{ math.begin(flat_sums) }}
    {{ byte_count }} own_right = (own_four + ({{ byte_count }})(line / {{ per_word }}) * {{ right_pitch }}) * 16, own_left = line * {{ 4 // math.per_word }};
    #pragma unroll{{ " 1" if device.registers }}
    for (int part = 0; part < {{ piece }}; part += {{ step }}, own_right += {{ step // per_word * right_pitch * 16 }}, own_left += {{ 4 * step // math.per_word }}) {
        {% for n in range(step // per_word) %}
        {% set place = "own_right + %d" % (n * right_pitch * 16) %}
        const {{ right_word_type }}4 words{{ n }} = {{ load_right("(int)((%s) / 16)" % place) if right_type == "int" else load(right_type[:-1], first_right, place) }};
        {% endfor %}
        {% for first in range(0, step, 4) if format.bits %}
        {
            {% for i in I %}
            {% set shared = "start%d + %d" % (i, first // math.per_word) %}
            {% if math.per_word == 1 %}
            const float4 left{{ i }} = {{ load(space ~ " const float4", shared, "own_left") }};
            {% else %}
            const uint2 pairs{{ i }} = {{ load(space ~ " const uint2", shared, "own_left") }};
            const float4 left{{ i }} = (float4)({{ helper("unpack_halves") }}(pairs{{ i }}.x), {{ helper("unpack_halves") }}(pairs{{ i }}.y));
            {% endif %}
            {% endfor %}
            {% for n in range(4) if item_rows == 1 %}
            {{ math.add("piece_sum", "left0.s%d" % n, codes.raised("words0", codes.shifts(format)[first + n], format, 4)) }}
            left_sum += left0.s{{ n }};
            {% endfor %}
            {% for n in range(4) if item_rows > 1 %}
            const float4 weights{{ n }} = ({{ codes.raised("words0", codes.shifts(format)[first + n], format, 4) }} - zero) * scale;
            {% for i in I %}
            {{ math.add(sums[i][0], "left%d.s%d" % (i, n), "weights%d" % n) }}
            {% endfor %}
            {% endfor %}
        }
        {% else %}
        {% for i in I %}
        const {{ math.word }}4 left{{ i }} = {{ load("%s const %s4" % (space, math.word), "start%d" % i, "own_left") }};
        {% endfor %}
        {% for n in range(4) %}
        {% for rights in math.lines_of_four("words%d" % n) %}
        {% set number = loop.index0 %}
        {
            const {{ math.line }}4 weights = {{ rights }};
            {% for i in I %}
            {{ math.add(sums[i][0], math.lines("left%d.s%d" % (i, n))[number], "weights") }}
            {% endfor %}
        }
        {% endfor %}
        {% endfor %}
        {% endfor %}
    }
    {% if format.bits and item_rows == 1 %}
    {{ sums[0][0] }} += (piece_sum - zero * left_sum) * scale;
    {% endif %}
    {{ math.end(flat_sums, piece // math.per_word) }}
}
{{ math.check(flat_sums) }}
{% if slices > 1 %}
{{ local("float4", "shares", item_rows * across * slices, 16 * item_rows * across * slices) }}
{% for i in I %}
shares[{{ i * across * slices }} + thread] = {{ sums[i][0] }};
{% endfor %}
barrier(CLK_LOCAL_MEM_FENCE);
{% set left_over = slices if slices <= 16 else 8 %}
{% if left_over < slices %}
for (int own = slice; own < {{ item_rows * left_over }}; own += {{ slices }}) {
    __local float4* const share = shares + (own / {{ left_over }} * {{ slices }} + own % {{ left_over }}) * {{ across }} + thread % {{ across }};
    float4 sum = 0.0f;
    #pragma unroll {{ 2 if device.registers else 16 }}
    for (int other = 0; other < {{ slices }}; other += {{ left_over }}) sum += share[other * {{ across }}];
    *share = sum;
}
barrier(CLK_LOCAL_MEM_FENCE);
{% endif %}
for (int i = slice; i < {{ item_rows }}; i += {{ slices }}) {
    float4 sum = 0.0f;
    #pragma unroll {{ 2 if device.registers else 16 }}
    for (int other = 0; other < {{ left_over }}; ++other) sum += shares[(i * {{ slices }} + other) * {{ across }} + thread % {{ across }}];
    const {{ index }} row = first_row + i;
    if (row < {{ size(holes.rows) }}) {
        {{ holes.finish_runs("row", "column", ["sum"], 4, 4, 4 * across) }}
    }
}
{% else %}
{% call(runs) in_turn("float4", sums, few_registers) %}
const {{ index }} row = first_row + turn;
if (row < {{ size(holes.rows) }}) {
    {{ holes.finish_runs("row", "column", runs, 4, 4, 4 * across) }}
}
{% endcall %}
{% endif %}
