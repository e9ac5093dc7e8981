// A work-item multiplies {{ item_rows }} rows by four columns of weights, which it reads straight into registers.
{% if slices > 1 %}
// {{ slices }} slices of the work-group share the depth, {{ piece }} weights at a time.
{% endif %}
{% from "gpu/turns.cl" import in_turn %}
{% set I = range(item_rows) %}
{% set per_word = format.codes_a_word if format.bits else math.per_word %}
{% set step = per_word if format.bits else 4 * per_word %}
const int thread = get_local_id(0), slice = thread / {{ across }};
const {{ index }} batch = 0, first_row = get_group_id(0) % {{ size(row_tiles) }} * {{ item_rows }};
const int four = get_group_id(0) / {{ size(row_tiles) }} * {{ across }} + thread % {{ across }}, column = 4 * four;
{{ right_type }} const right = {{ first_right }} + min(four, {{ right_pitch - 1 }});
{% set space = "__local" if staging else "__global" %}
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
for (int line = slice * {{ piece }}; line < {{ holes.depth }}; line += {{ slices * piece }}) {
    {% if format.bits %}
    float4 scale, zero;
    {{ holes.factors("line / %d" % holes.product.factors.size, "four", 4, "scale", "zero") }}
    zero += {{ 2 ** format.bits }}.0f;
    {% endif %}
    #pragma unroll{{ " 1" if device.registers }}
    for (int part = 0; part < {{ piece }}; part += {{ step }}) {
        {% for n in range(step // per_word) %}
        const {{ right_word_type }}4 words{{ n }} = {{ load_right("right + (%s)((uint)(line + part) / %d + %d) * %d" % (index, per_word, n, right_pitch)) }};
        {% endfor %}
        {% for first in range(0, step, 4) %}
        {
            {% set place = "(uint)(line + part) / %d + %d" % (math.per_word, first // math.per_word) %}
            {% for i in I %}
            {% if math.per_word == 1 %}
            const float4 left{{ i }} = *({{ space }} const float4*)(start{{ i }} + {{ place }});
            {% else %}
            const uint2 pairs{{ i }} = *({{ space }} const uint2*)(start{{ i }} + {{ place }});
            const float4 left{{ i }} = (float4)({{ helper("unpack_halves") }}(pairs{{ i }}.x), {{ helper("unpack_halves") }}(pairs{{ i }}.y));
            {% endif %}
            {% endfor %}
            {% for part in range(4) %}
            {% set words, within = "words%d" % ((first + part) // per_word), (first + part) % per_word %}
            const float4 weights{{ part }} = {{ "(%s - zero) * scale" % codes.raised(words, codes.shifts(format)[within], format, 4) if format.bits else math.lines_of_four(words)[within] }};
            {% for i in I %}
            {{ math.add(sums[i][0], "left%d.s%d" % (i, part), "weights%d" % part) }}
            {% endfor %}
            {% endfor %}
        }
        {% endfor %}
    }
}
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
