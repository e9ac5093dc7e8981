{% from "gpu/turns.cl" import in_turn %}
// A subgroup multiplies {{ rows }} rows by {{ columns }} columns on the matrix unit, and {{ down }} x {{ across }} of them share the rows through two local
// buffers in turn. Weights come straight from global memory, where they were packed for the lanes, ahead of their use.
{% if slices > 1 %}
// The matrix is too small to fill the device that way, so {{ slices }} slices of the work-group share the depth.
{% endif %}
{% set tall = rows * down %}
{% set I = rows // unit.n %}
{% set J = columns // unit.m %}
{% set stage = tall * (chunks + 1) %}
{% set row_step = threads // chunks %}
{% macro fetch(step) %}
{
    const int chunk = ({{ step }}) * {{ chunks }} + thread % {{ chunks }};
    {{ index }} shift{% for bound in range(holes.bounds) %}, tap_bound{{ bound }}{% endfor %};
    {{ holes.locate_depth("chunk", 4 * unit.per_word, "shift", "tap_bound{}") }}
    #pragma unroll
    for (int i = 0; i < {{ left_loads }}; ++i) {
        const int inside = {{ "" if whole_steps else "chunk < %s && " % size(holes.depth // (4 * unit.per_word)) }}{{ holes.inside("row_bound{}[i]", "tap_bound{}") }};
        next[i] = inside ? *(__global const uint4*)({{ holes.left }} + (offset[i] + shift)) : (uint4)(0);
    }
}
{% endmacro %}
{% macro stash(step) %}
{% if row_step > tall %}
if (thread < {{ tall * chunks }})
{% endif %}
{
    #pragma unroll
    for (int i = 0; i < {{ left_loads }}; ++i) tiles[({{ step }}) % 2 * {{ stage }} + thread + thread / {{ chunks }} + i * {{ row_step * (chunks + 1) }}] = {{ centred("next[i]") }};
}
{% endmacro %}
{% macro fetch_weights(step, block) %}
{
    const int deep = (({{ step }} + ({{ block }}) / {{ blocks }}) * {{ slices }} + slice) * {{ blocks }} + ({{ block }}) % {{ blocks }};
    #pragma unroll
    for (int j = 0; j < {{ J }}; ++j) {
        const {{ index }} place = ({{ index }})deep * {{ size(column_blocks * unit.owners) }} + min(first_column / {{ unit.m }} + j, {{ size(column_blocks - 1) }}) * {{ unit.owners }};
        weights[block % {{ ahead }}][j] = deep < {{ size(depth_blocks) }} ? right[place] : ({{ instruction.a }})(0);
    }
}
{% endmacro %}
{{ local("uint4", "tiles", local_memory // 16, local_memory, 32) }}
{{ instruction.opening() }}
{{ instruction.places("lane", unit.b, "own_depth", "own_row") }}
const {{ index }} group = get_group_id(0), batch = group / {{ size(row_tiles * column_tiles) }};
const {{ index }} first_row = group / {{ size(column_tiles) }} % {{ size(row_tiles) }} * {{ tall }};
const int first_column = (group % {{ size(column_tiles) }} * {{ across }} + subgroup % {{ across }}) * {{ columns }};
const int tile_row = subgroup / {{ across }} % {{ down }} * {{ rows }} + own_row, slice = {{ "subgroup / %d" % (across * down) if slices > 1 else 0 }};

{{ index }} offset[{{ left_loads }}]{% for bound in range(holes.bounds) %}, row_bound{{ bound }}[{{ left_loads }}]{% endfor %};
#pragma unroll
for (int i = 0; i < {{ left_loads }}; ++i) {
    const {{ index }} row = min(first_row + thread / {{ chunks }} + i * {{ row_step }}, ({{ index }}){{ size(holes.rows - 1) }});
    {{ holes.locate_row("row", "offset[i]", "row_bound{}[i]") }}
}
__global const {{ instruction.a }}* const right = (__global const {{ instruction.a }}*){{ holes.packed }} + batch * {{ size(depth_blocks * column_blocks * unit.owners) }} + lane % {{ unit.owners }};
uint4 next[{{ left_loads }}];
{{ instruction.a }} weights[{{ ahead }}][{{ J }}];
{{ instruction.sums }} sums[{{ I }}][{{ J }}];
#pragma unroll
for (int n = 0; n < {{ I * J }}; ++n) sums[n / {{ J }}][n % {{ J }}] = 0;
#pragma unroll
for (int block = 0; block < {{ ahead }}; ++block) {{ fetch_weights(0, "block") }}
{{ fetch(0) }}
{{ stash(0) }}
barrier(CLK_LOCAL_MEM_FENCE);
#pragma unroll 1
for (int step = 0; step < {{ size(steps) }}; ++step) {
    const int more = step < {{ size(steps - 1) }};
    if (more) {{ fetch("step + 1") }}
    __local const uint* const tile = (__local const uint*)(tiles + step % 2 * {{ stage }} + tile_row * {{ chunks + 1 }}) + (slice * {{ blocks * unit.k }} + own_depth) / {{ unit.per_word }};
    {{ instruction.unroll }}
    for (int block = 0; block < {{ blocks }}; ++block) {
        {{ instruction.unroll }}
        for (int i = 0; i < {{ I }}; ++i) {
            __local const uint* const words = tile + i * {{ unit.n * (chunks + 1) * 4 }} + block * {{ unit.k // unit.per_word }};
            {% if instruction.b_words > 4 %}
            const uint8 left = (uint8)(((__local const uint4*)words)[0], ((__local const uint4*)words)[1]);
            {% else %}
            const {{ instruction.b }} left = *(__local const {{ instruction.b }}*)words;
            {% endif %}
            {{ instruction.unroll }}
            for (int j = 0; j < {{ J }}; ++j) {{ instruction.multiply("sums[i][j]", "weights[block %% %d][j]" % ahead, "left") }}
        }
        {{ fetch_weights("step", "block + %d" % ahead) }}
    }
    if (more) {
        {{ stash("step + 1") }}
    }
    barrier(CLK_LOCAL_MEM_FENCE);
}

{% if slices > 1 %}
{% set sharers = threads // slices %}
__local {{ instruction.sums }}* const shares = (__local {{ instruction.sums }}*)tiles + thread % {{ sharers }};
#pragma unroll
for (int n = 0; n < {{ I * J }}; ++n) shares[(slice * {{ I * J }} + n) * {{ sharers }}] = sums[n / {{ J }}][n % {{ J }}];
barrier(CLK_LOCAL_MEM_FENCE);
for (int n = slice; n < {{ I * J }}; n += {{ slices }}) {
    {{ instruction.sums }} sum = 0;
    #pragma unroll 2
    for (int other = 0; other < {{ slices }}; ++other) sum += shares[(other * {{ I * J }} + n) * {{ sharers }}];
    const {{ index }} row = first_row + tile_row + n / {{ J }} * {{ unit.n }};
    const int column = first_column + n % {{ J }} * {{ unit.m }} + lane / {{ unit.n }} * {{ unit.d_length }};
    if (row < {{ size(holes.rows) }}) {
        {{ holes.finish_runs("row", "column", ["sum"], unit.d_length, columns * across, columns * across) }}
    }
}
{% else %}
{% call(runs) in_turn(instruction.sums, each_sum, few_registers) %}
const {{ index }} row = first_row + tile_row + turn / {{ J }} * {{ unit.n }};
const int column = first_column + turn % {{ J }} * {{ unit.m }} + lane / {{ unit.n }} * {{ unit.d_length }};
if (row < {{ size(holes.rows) }}) {
    {{ holes.finish_runs("row", "column", runs, unit.d_length, unit.m, columns * across) }}
}
{% endcall %}
{% endif %}
