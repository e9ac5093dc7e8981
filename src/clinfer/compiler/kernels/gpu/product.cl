{% from "gpu/turns.cl" import in_turn %}
// A work-group multiplies {{ rows }} rows by {{ columns }} columns, {{ depth }} lines at a time, through two local buffers in turn.
// A work-item keeps {{ item_rows }} x {{ item_columns }} sums, in fours that lie apart so that neighbours read neighbouring local memory.
{% if slices > 1 %}
// The matrix is too small to fill the device that way, so {{ slices }} slices of the work-group share the depth.
{% endif %}
{% set across = columns // item_columns %}
{% set down = rows // item_rows %}
{% set left_fours = depth // 4 * chunk_pitch // 4 %}
{% set stage = left_fours + depth * columns // 4 %}
{% set chunks = depth // math.lines_a_word // 4 %}
{% set left_loads = (rows * chunks + threads - 1) // threads %}
{% set right_loads = (columns * step_words // 4 + threads - 1) // threads %}
{% set left_step = threads // chunks %}
{% set right_step = threads // (columns // 4) %}
{% macro fetch(step) %}
{
    const int chunk = ({{ step }}) * {{ chunks }} + left_chunk;
    {{ index }} shift{% for bound in range(holes.bounds) %}, tap_bound{{ bound }}{% endfor %};
    {{ holes.locate_depth("chunk", chunk, "shift", "tap_bound{}") }}
    #pragma unroll
    for (int i = 0; i < {{ left_loads }}; ++i) {
        const int inside = {{ "" if whole_steps else "chunk < %s && " % size(holes.depth // chunk) }}{{ holes.inside("row_bound{}[i]", "tap_bound{}") }};
        next_left[i] = inside ? {{ load_left("offset[i] + shift") }} : ({{ math.word }}4)(0);
    }
    #pragma unroll
    for (int i = 0; i < {{ right_loads }}; ++i) {
        const int word = ({{ step }}) * {{ step_words }} + right_word + i * {{ right_step }};
        next_right[i] = {{ "" if whole_steps and right_step <= step_words else "word >= %s ? (%s4)(0) : " % (size(words), right_word_type) }}{{ load_right("right + (%s)word * %s" % (index, size(right_pitch))) }};
    }
}
{% endmacro %}
{% macro stash(buffer, step) %}
#pragma unroll
for (int i = 0; i < {{ left_loads }}; ++i) {
    __local {{ math.line }}* const place = (__local {{ math.line }}*)({{ buffer }}) + left_chunk * {{ chunk_pitch * math.lines_a_word }} + left_row + i * {{ left_step }};
    {% if left_step > rows %}
    if (left_row < {{ rows }})
    {% endif %}
    {
        {% for word in range(4) %}
        {% for value in math.lines("next_left[i].s%d" % word) %}
        {% set line = word * math.lines_a_word + loop.index0 %}
        place[{{ line // 4 * chunk_pitch + line % 4 * rows }}] = {{ value }};
        {% endfor %}
        {% endfor %}
    }
}
#pragma unroll
for (int i = 0; i < {{ right_loads }}; ++i) {
    {% if right_step > step_words %}
    if (right_word < {{ step_words }})
    {% endif %}
    {
        __local {{ math.line }}4* const place = {{ buffer }} + {{ left_fours }} + right_place + i * {{ threads * right_lines }};
        {% if format.bits %}
        float4 scale, zero;
        {{ holes.factors("((%s) * %d + right_word + i * %d) / %d" % (step, step_words, right_step, holes.product.factors.size // right_lines), "first_column / 4 + thread %% %d" % (columns // 4), 4, "scale", "zero") }}
        {% for shift in codes.shifts(format) %}
        place[{{ loop.index0 * columns // 4 }}] = ({{ codes.raised("next_right[i]", shift, format, 4) }} - (zero + {{ 2 ** format.bits }}.0f)) * scale;
        {% endfor %}
        {% else %}
        {% for value in math.lines_of_four("next_right[i]") %}
        place[{{ loop.index0 * columns // 4 }}] = {{ value }};
        {% endfor %}
        {% endif %}
    }
}
{% endmacro %}
{{ local(math.line ~ "4", "tiles", local_memory // 16, local_memory) }}
const int thread = get_local_id(0);
const {{ index }} group = get_group_id(0), batch = group / {{ size(row_tiles * column_tiles) }};
const {{ index }} first_row = group / {{ size(column_tiles) }} % {{ size(row_tiles) }} * {{ rows }};
const int first_column = group % {{ size(column_tiles) }} * {{ columns }};

{% set side_by_side = [chunks, 8] | min %}
const int left_chunk = thread % {{ side_by_side }} + thread / {{ side_by_side * left_step }} * {{ side_by_side }};
const int left_row = thread / {{ side_by_side }} % {{ left_step }}, right_word = thread / {{ columns // 4 }};
const int right_place = thread{{ ' + right_word * %d' % (columns // 4 * (right_lines - 1)) if right_lines > 1 }};
{{ index }} offset[{{ left_loads }}]{% for bound in range(holes.bounds) %}, row_bound{{ bound }}[{{ left_loads }}]{% endfor %};
#pragma unroll
for (int i = 0; i < {{ left_loads }}; ++i) {
    {% if patches %}
    {{ holes.locate_tile_row("first_row", "(left_row + i * %d) %% %d" % (left_step, rows), rows, "offset[i]", "row_bound{}[i]") }}
    {% else %}
    const {{ index }} row = min(first_row + left_row + i * {{ left_step }}, ({{ index }}){{ size(holes.rows - 1) }});
    {{ holes.locate_row("row", "offset[i]", "row_bound{}[i]") }}
    {% endif %}
}
{{ right_type }} const right = {{ first_right }} + batch * {{ size(words * right_pitch) }}
    + min(first_column / 4 + thread % {{ columns // 4 }}, {{ size(right_pitch - 1) }});

{% if across % 8 == 0 and down % 4 == 0 %}
// Each 32 neighbours take 8 x 4 tiles, which asks the least of local memory.
const int x = thread % 8 + thread / 32 % {{ across // 8 }} * 8, y = thread / 8 % 4 + thread / {{ across * 4 }} % {{ down // 4 }} * 4;
{% else %}
const int x = thread % {{ across }}, y = thread / {{ across }} % {{ down }};
{% endif %}
const int slice = thread / {{ across * down }};
{{ math.word }}4 next_left[{{ left_loads }}];
{{ right_word_type }}4 next_right[{{ right_loads }}];
{% for i in range(item_rows) %}
{{ math.sum }}4 {% for j in range(item_columns // 4) %}sum{{ i }}_{{ j }} = {{ math.nothing }}{{ ";" if loop.last else ", " }}{% endfor %}

{% endfor %}
{{ await_inputs() }}
{{ fetch(0) }}
{{ stash("tiles", 0) }}
barrier(CLK_LOCAL_MEM_FENCE);
{% if device.registers %}
#pragma unroll 1
{% endif %}
for (int step = 0; step < {{ size(steps) }}; ++step) {
    const int more = step < {{ size(steps - 1) }};
    if (more) {{ fetch("step + 1") }}
    __local const {{ math.line }}4* const left_tile = tiles + step % 2 * {{ stage }} + slice * {{ left_fours // slices }} + y;
    __local const {{ math.line }}4* const right_tile = tiles + step % 2 * {{ stage }} + {{ left_fours }} + slice * {{ depth // slices * columns // 4 }} + x;
    {% set stretch = [lines // slices, math.most_lines] | min %}
    #pragma unroll 1
    for (int first = 0; first < {{ lines // slices // 4 }}; first += {{ stretch // 4 }}) {
    {{ math.begin(sums | sum(start=[])) }}
    #pragma unroll{{ " 1" if device.registers }}
    for (int own = 0; own < {{ stretch // 4 }}; ++own)
    #pragma unroll {{ unrolled }}
    for (int line = 0; line < 4; ++line) {
        const int four = first + own;
        {% for i in range(item_rows // 4) %}
        const {{ math.line }}4 left{{ i }} = left_tile[four * {{ chunk_pitch // 4 }} + line * {{ rows // 4 }} + {{ i * down }}];
        {% endfor %}
        {% for j in range(item_columns // 4) %}
        const {{ math.line }}4 right{{ j }} = right_tile[(four * 4 + line) * {{ columns // 4 }} + {{ j * across }}];
        {% endfor %}
        {% for i in range(item_rows) %}
        {% for j in range(item_columns // 4) %}
        {{ math.add(sums[i][j], "left%d.s%d" % (i // 4, i % 4), "right%d" % j) }}
        {% endfor %}
        {% endfor %}
    }
    {{ math.end(sums | sum(start=[]), stretch) }}
    }
    if (more) {
        {{ stash("tiles + (step + 1) %% 2 * %d" % stage, "step + 1") }}
    }
    barrier(CLK_LOCAL_MEM_FENCE);
}
{{ math.check(sums | sum(start=[])) }}
{% if patches %}
__local float* const patch = (__local float*)tiles + {{ (slices > 1) * slices * rows * columns }};
{% endif %}

{% if slices > 1 %}
__local {{ math.sum }}4* const shares = (__local {{ math.sum }}4*)tiles;
{% for i in range(item_rows) %}
{% for j in range(item_columns // 4) %}
shares[(slice * {{ rows }} + (y + {{ i // 4 * down }}) * 4 + {{ i % 4 }}) * {{ columns // 4 }} + x + {{ j * across }}] = sum{{ i }}_{{ j }};
{% endfor %}
{% endfor %}
barrier(CLK_LOCAL_MEM_FENCE);
for (int four = thread; four < {{ rows * columns // 4 }}; four += {{ threads }}) {
    {{ math.sum }}4 sum = 0;
    #pragma unroll {{ 2 if device.registers else slices }}
    for (int other = 0; other < {{ slices }}; ++other) sum += shares[other * {{ rows * columns // 4 }} + four];
    const {{ index }} row = first_row + four / {{ columns // 4 }};
    const int column = first_column + four % {{ columns // 4 }} * 4;
    if (row < {{ size(holes.rows) }}) {
        {{ holes.finish_runs("row", "column", ["sum"], 4, columns, columns) }}
    }
}
{% else %}
const int column = first_column + x * 4;
{% call(runs) in_turn(math.sum ~ "4", sums, few_registers) %}
const {{ index }} row = first_row + (y + turn / 4 * {{ down }}) * 4 + turn % 4;
if ({{ "1" if whole_tiles else "row < " ~ size(holes.rows) }}) {
    {{ holes.finish_runs("row", "column", runs, 4, across * 4, columns) }}
}
{% endcall %}
{% endif %}
{% if patches %}
{{ patches.slide(threads) }}
{% endif %}
