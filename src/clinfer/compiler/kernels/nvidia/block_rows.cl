// A work-group multiplies {{ rows }} rows by {{ columns }} columns of codes, and its {{ warps }} warps share the depth. The weights are the tensor cores'
// left operand: a lane reads 32 neighbouring codes, widens them in registers, and takes the same 32 of a row.
{% import "nvidia/ptx.cl" as ptx %}
{% import "nvidia/pieces.cl" as pieces %}
{% set I = rows // 8 %}
{% set J = columns // 16 %}
{% set all_pieces = holes.depth // 32 %}
{% macro fetch(slot, piece) %}
{
    const int own_piece = min({{ piece }}, {{ all_pieces - 1 }}), column = min(first_column + ({{ slot }}) * 8 + lane / 4, {{ padded_columns - 1 }});
    {{ pieces.load(holes, slot, "own_piece", "column", padded_columns) }}
}
{% endmacro %}
{{ local("float", "shares", local_memory // 4, local_memory, 16) }}
const int thread = get_local_id(0), warp = thread / 32, lane = thread % 32;
const {{ index }} batch = 0, first_row = get_group_id(0) % {{ size(row_tiles) }} * {{ rows }};
const int first_column = get_group_id(0) / {{ size(row_tiles) }} * {{ columns }};
{{ pieces.declare(holes, 2 * J) }}
#pragma unroll
for (int j = 0; j < {{ 2 * J }}; ++j) {{ fetch("j", "warp * 4 + lane % 4") }}
{{ index }} shift, offset[{{ I }}];
{{ holes.locate_depth("0", holes.channels, "shift", "") }}
#pragma unroll
for (int i = 0; i < {{ I }}; ++i) {
    const {{ index }} row = min(first_row + i * 8 + lane / 4, ({{ index }}){{ size(holes.rows - 1) }});
    {{ holes.locate_row("row", "offset[i]", "") }}
}
float sums[{{ I }}][{{ J }}][4];
#pragma unroll
for (int n = 0; n < {{ I * J * 4 }}; ++n) sums[n / {{ J * 4 }}][n / 4 % {{ J }}][n % 4] = 0.0f;

#pragma unroll 1
for (int first = warp * 4; first < {{ all_pieces }}; first += {{ warps * 4 }}) {
    const int piece = first + lane % 4;
    uint4 left[{{ I }}][4];
    #pragma unroll
    for (int n = 0; n < {{ I * 4 }}; ++n) {
        left[n / 4][n % 4] = {{ "piece >= %d ? (uint4)(0) : " % all_pieces if all_pieces % 4 }}((__global const uint4*)({{ holes.left }} + (offset[n / 4] + shift + piece * 32)))[n % 4];
    }
    #pragma unroll
    for (int j = 0; j < {{ J }}; ++j) {
        uint upper[16], lower[16];
        {{ pieces.widen(holes, helper, "2 * j", "upper") }}
        {{ pieces.widen(holes, helper, "2 * j + 1", "lower") }}
        if (first + {{ warps * 4 }} < {{ all_pieces }}) {
            {{ fetch("2 * j", "piece + %d" % (warps * 4)) }}
            {{ fetch("2 * j + 1", "piece + %d" % (warps * 4)) }}
        }
        {% for n in range(8) %}
        {
            const uint weights[4] = {upper[{{ 2 * n }}], lower[{{ 2 * n }}], upper[{{ 2 * n + 1 }}], lower[{{ 2 * n + 1 }}]};
            {% for i in range(I) %}
            {{ ptx.multiply("sums[%d][j]" % i, "weights", "left[%d][%d].s%d" % (i, n // 2, n % 2 * 2), "left[%d][%d].s%d" % (i, n // 2, n % 2 * 2 + 1)) }}
            {% endfor %}
        }
        {% endfor %}
    }
}

#pragma unroll
for (int n = 0; n < {{ I * J * 4 }}; ++n) {
    const int i = n / {{ J * 4 }}, j = n / 4 % {{ J }};
    shares[(warp * {{ rows }} + i * 8 + lane % 4 * 2 + n % 2) * {{ columns + 4 }} + j * 16 + n / 2 % 2 * 8 + lane / 4] = sums[i][j][n % 4];
}
barrier(CLK_LOCAL_MEM_FENCE);
for (int four = thread; four < {{ rows * columns // 4 }}; four += {{ 32 * warps }}) {
    const {{ index }} row = first_row + four / {{ columns // 4 }};
    const int column = first_column + four % {{ columns // 4 }} * 4;
    if (row < {{ size(holes.rows) }}) {
        float4 sum = 0.0f;
        #pragma unroll
        for (int other = 0; other < {{ warps }}; ++other) sum += ((__local const float4*)shares)[(other * {{ rows }} + four / {{ columns // 4 }}) * {{ columns // 4 + 1 }} + four % {{ columns // 4 }}];
        {{ holes.finish_runs("row", "column", ["sum"], 4, 4, columns) }}
    }
}
