// A work-group multiplies {{ rows }} rows by {{ columns }} columns, {{ depth }} deep at a time, through two local buffers in turn.
// A work-item keeps {{ item_rows }} x {{ item_columns }} sums, in fours that lie apart so that neighbours read neighbouring local memory.
{% if slices > 1 %}
// The matrix is too small to fill the device that way, so {{ slices }} slices of the work-group share the depth.
{% endif %}
{% set across = columns // item_columns %}
{% set down = rows // item_rows %}
{% set left_fours = depth // 4 * chunk_pitch // 4 %}
{% set stage = left_fours + depth * columns // 4 %}
{% set left_loads = (rows * depth // 4 + threads - 1) // threads %}
{% set right_loads = (columns * depth // 4 + threads - 1) // threads %}
{% set left_step = threads // (depth // 4) %}
{% set right_step = threads // (columns // 4) %}
{% macro fetch(step) %}
{
    const int chunk = ({{ step }}) * {{ depth // 4 }} + left_chunk;
    {{ index }} shift{% for bound in range(holes.bounds) %}, tap_bound{{ bound }}{% endfor %};
    {{ holes.locate_depth("chunk", 4, "shift", "tap_bound{}") }}
    #pragma unroll
    for (int i = 0; i < {{ left_loads }}; ++i) {
        const int inside = {{ "" if whole_steps else "chunk < %s && " % size(holes.depth // 4) }}{{ holes.inside("row_bound{}[i]", "tap_bound{}") }};
        next_left[i] = inside ? {{ load(holes.left ~ " + (offset[i] + shift)") }} : (float4)(0.0f);
    }
    #pragma unroll
    for (int i = 0; i < {{ right_loads }}; ++i) {
        const int line = ({{ step }}) * {{ depth }} + right_line + i * {{ right_step }};
        next_right[i] = {{ "" if whole_steps and right_step <= depth else "line >= %s ? (float4)(0.0f) : " % size(holes.depth) }}{{ load("right + (%s)line * %s" % (index, size(padded_columns))) }};
    }
}
{% endmacro %}
{% macro stash(buffer) %}
#pragma unroll
for (int i = 0; i < {{ left_loads }}; ++i) {
    __local float* const place = (__local float*)({{ buffer }}) + left_chunk * {{ chunk_pitch }} + left_row + i * {{ left_step }};
    {% if left_step > rows %}
    if (left_row < {{ rows }})
    {% endif %}
    place[0] = next_left[i].x, place[{{ rows }}] = next_left[i].y, place[{{ 2 * rows }}] = next_left[i].z, place[{{ 3 * rows }}] = next_left[i].w;
}
#pragma unroll
for (int i = 0; i < {{ right_loads }}; ++i) {
    {% if right_step > depth %}
    if (right_line < {{ depth }})
    {% endif %}
    ({{ buffer }})[{{ left_fours }} + thread + i * {{ threads }}] = next_right[i];
}
{% endmacro %}
{{ local("float4", "tiles", local_memory // 16, local_memory) }}
const int thread = get_local_id(0);
const {{ index }} group = get_group_id(0), batch = group / {{ size(row_tiles * column_tiles) }};
const {{ index }} first_row = group / {{ size(column_tiles) }} % {{ size(row_tiles) }} * {{ rows }};
const int first_column = group % {{ size(column_tiles) }} * {{ columns }};

{% set side_by_side = [depth // 4, 8] | min %}
const int left_chunk = thread % {{ side_by_side }} + thread / {{ side_by_side * left_step }} * {{ side_by_side }};
const int left_row = thread / {{ side_by_side }} % {{ left_step }}, right_line = thread / {{ columns // 4 }};
{{ index }} offset[{{ left_loads }}]{% for bound in range(holes.bounds) %}, row_bound{{ bound }}[{{ left_loads }}]{% endfor %};
#pragma unroll
for (int i = 0; i < {{ left_loads }}; ++i) {
    const {{ index }} row = min(first_row + left_row + i * {{ left_step }}, ({{ index }}){{ size(holes.rows - 1) }});
    {{ holes.locate_row("row", "offset[i]", "row_bound{}[i]") }}
}
__global const {{ stored }}* const right = {{ holes.packed }} + batch * {{ size(holes.depth * padded_columns) }}
    + min(first_column + thread % {{ columns // 4 }} * 4, {{ size(padded_columns - 4) }});

{% if across % 8 == 0 and down % 4 == 0 %}
// Each 32 neighbours take 8 x 4 tiles, which asks the least of local memory.
const int x = thread % 8 + thread / 32 % {{ across // 8 }} * 8, y = thread / 8 % 4 + thread / {{ across * 4 }} % {{ down // 4 }} * 4;
{% else %}
const int x = thread % {{ across }}, y = thread / {{ across }} % {{ down }};
{% endif %}
const int slice = thread / {{ across * down }};
float4 next_left[{{ left_loads }}], next_right[{{ right_loads }}];
{% for i in range(item_rows) %}
float4 {% for j in range(item_columns // 4) %}sum{{ i }}_{{ j }} = 0.0f{{ ";" if loop.last else ", " }}{% endfor %}

{% endfor %}
{{ await_inputs() }}
{{ fetch(0) }}
{{ stash("tiles") }}
barrier(CLK_LOCAL_MEM_FENCE);
for (int step = 0; step < {{ size(steps) }}; ++step) {
    const int more = step < {{ size(steps - 1) }};
    if (more) {{ fetch("step + 1") }}
    __local const float4* const left_tile = tiles + step % 2 * {{ stage }} + slice * {{ left_fours // slices }} + y;
    __local const float4* const right_tile = tiles + step % 2 * {{ stage }} + {{ left_fours }} + slice * {{ depth // slices * columns // 4 }} + x;
    #pragma unroll
    for (int line = 0; line < {{ depth // slices }}; ++line) {
        {% for i in range(item_rows // 4) %}
        const float4 left{{ i }} = left_tile[line / 4 * {{ chunk_pitch // 4 }} + line % 4 * {{ rows // 4 }} + {{ i * down }}];
        {% endfor %}
        {% for j in range(item_columns // 4) %}
        const float4 right{{ j }} = right_tile[line * {{ columns // 4 }} + {{ j * across }}];
        {% endfor %}
        {% for i in range(item_rows) %}
        {% for j in range(item_columns // 4) %}sum{{ i }}_{{ j }} += left{{ i // 4 }}.s{{ i % 4 }} * right{{ j }}{{ ";" if loop.last else ", " }}{% endfor %}

        {% endfor %}
    }
    if (more) {
        {{ stash("tiles + (step + 1) %% 2 * %d" % stage) }}
    }
    barrier(CLK_LOCAL_MEM_FENCE);
}

{% if slices > 1 %}
{% for i in range(item_rows) %}
{% for j in range(item_columns // 4) %}
tiles[(slice * {{ rows }} + (y + {{ i // 4 * down }}) * 4 + {{ i % 4 }}) * {{ columns // 4 }} + x + {{ j * across }}] = sum{{ i }}_{{ j }};
{% endfor %}
{% endfor %}
barrier(CLK_LOCAL_MEM_FENCE);
for (int four = thread; four < {{ rows * columns // 4 }}; four += {{ threads }}) {
    float4 sum = 0.0f;
    #pragma unroll
    for (int other = 0; other < {{ slices }}; ++other) sum += tiles[other * {{ rows * columns // 4 }} + four];
    const {{ index }} row = first_row + four / {{ columns // 4 }};
    const int column = first_column + four % {{ columns // 4 }} * 4;
    if (row < {{ size(holes.rows) }}) {
        {{ holes.finish_runs("row", "column", ["sum"], 4, columns, columns) }}
    }
}
{% else %}
const int column = first_column + x * 4;
{% for i in range(item_rows) %}
{
    const {{ index }} row = first_row + (y + {{ i // 4 * down }}) * 4 + {{ i % 4 }};
    if ({{ "1" if whole_tiles else "row < " ~ size(holes.rows) }}) {
        {{ holes.finish_runs("row", "column", sums[i], 4, across * 4, columns) }}
    }
}
{% endfor %}
{% endif %}
