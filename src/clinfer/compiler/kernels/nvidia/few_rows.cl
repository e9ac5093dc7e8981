// A work-group multiplies {{ rows }} rows by {{ columns }} columns, and its {{ warps }} warps share the depth in turns of 128. The weights are the tensor
// cores' left operand: a lane reads 32 of a column straight into registers, {{ ahead }} turns ahead, and takes the same 32 of a row.
{% import "nvidia/ptx.cl" as ptx %}
{% import "nvidia/pieces.cl" as pieces %}
{% set I = rows // 8 %}
{% set J = columns // 16 %}
{% set bits = holes.product.format.bits %}
{% set chunks = holes.depth // 8 %}
{% set turns = (chunks + 15) // 16 %}
{% set whole = chunks % (16 * warps * ahead) == 0 %}
{% macro fetch(slot, turn, eight) %}
{
    const int column = min(first_column + ({{ eight }}) * 8 + lane / 4, {{ padded_columns - 1 }});
    {% if bits %}
    const int piece = min(({{ turn }}) * 4 + lane % 4, {{ chunks // 4 - 1 }});
    {{ pieces.load(holes, "(%s) * %d + %s" % (slot, 2 * J, eight), "piece", "column", padded_columns, helper("read_once", "uint", 4)) }}
    {% else %}
    const int place = column & ~30 | column << 2 & 24 | column >> 2 & 6;
    #pragma unroll
    for (int n = 0; n < 4; ++n) {
        const size_t step = min(({{ turn }}) * 2 + n / 2, {{ (chunks + 7) // 8 - 1 }});
        halves[({{ slot }}) * {{ 2 * J }} + {{ eight }}][n] = {{ helper("read_once", "uint", 4) }}((__global const uint4*){{ holes.packed }} + (step * {{ padded_columns }} + place) * 8 + (n % 2 * 4 + lane % 4 ^ place % 8));
    }
    {% endif %}
}
{% endmacro %}
{{ local("float", "shares", local_memory // 4, local_memory, 16) }}
const int thread = get_local_id(0), warp = (uint)thread / 32 % {{ warps }}, lane = (uint)thread % 32;
const {{ index }} batch = 0, first_row = get_group_id(0) % {{ size(row_tiles) }} * {{ rows }};
const int first_column = get_group_id(0) / {{ size(row_tiles) }} * {{ columns }};
{% if bits %}
{{ pieces.declare(holes, 2 * J * ahead) }}
{% else %}
uint4 halves[{{ 2 * J * ahead }}][4];
{% endif %}
#pragma unroll
for (int n = 0; n < {{ 2 * J * ahead }}; ++n) {
    const int slot = n / {{ 2 * J }}, eight = n % {{ 2 * J }};
    {{ fetch("slot", "warp + slot * %d" % warps, "eight") }}
}
{{ index }} shift, offset[{{ I }}];
{{ holes.locate_depth("0", holes.channels, "shift", "") }}
#pragma unroll
for (int i = 0; i < {{ I }}; ++i) {
    const {{ index }} row = min(first_row + i * 8 + lane / 4, ({{ index }}){{ size(holes.rows - 1) }});
    {% if staged_pitch %}
    offset[i] = (row - first_row) * {{ staged_pitch }};
    {% else %}
    {{ holes.locate_row("row", "offset[i]", "") }}
    {% endif %}
}
float sums[{{ I }}][{{ J }}][4];
#pragma unroll
for (int n = 0; n < {{ I * J * 4 }}; ++n) sums[n / {{ J * 4 }}][n / 4 % {{ J }}][n % 4] = 0.0f;
{% macro read_left(turn, target) %}
#pragma unroll
for (int n = 0; n < {{ I * 4 }}; ++n) {
    const int chunk = ({{ turn }}) * 16 + {{ "lane % 4 * 4 + n % 4" if bits else "n % 4 * 4 + lane % 4" }};
    {{ target }}[n / 4][n % 4] = chunk >= {{ chunks }} ? (uint4)(0) : {{ "staged[offset[n / 4] + chunk]" if staged_pitch else "((__global const uint4*)(%s + (offset[n / 4] + shift)))[chunk]" % holes.left }};
}
{% endmacro %}
{{ staging() if staged_pitch else await_inputs() }}
uint4 left[{{ I }}][4], next[{{ I }}][4];
{{ read_left("warp", "next") }}

#pragma unroll 1
for (int first = warp; first < {{ turns }}; first += {{ warps * ahead }})
#pragma unroll
for (int slot = 0; slot < {{ ahead }}; ++slot) {
    const int turn = first + slot * {{ warps }};
    {% if not whole %}
    if (turn >= {{ turns }}) break;
    {% endif %}
    #pragma unroll
    for (int n = 0; n < {{ I * 4 }}; ++n) left[n / 4][n % 4] = next[n / 4][n % 4];
    {{ read_left("turn + %d" % warps, "next") }}
    #pragma unroll
    for (int j = 0; j < {{ J }}; ++j) {
        uint upper[16], lower[16];
        {% for name in ("upper", "lower") %}
        {% set own = "slot * %d + 2 * j + %d" % (2 * J, loop.index0) %}
        {% if bits %}
        {{ pieces.widen(holes, helper, own, name) }}
        {% else %}
        {% for n in range(16) %}{{ name }}[{{ n }}] = halves[{{ own }}][{{ n // 4 }}].s{{ n % 4 }}{{ ";" if loop.last else ", " }}{% endfor %}

        {% endif %}
        {% endfor %}
        {% for n in range(8) %}
        {
            const uint weights[4] = {upper[{{ 2 * n }}], lower[{{ 2 * n }}], upper[{{ 2 * n + 1 }}], lower[{{ 2 * n + 1 }}]};
            {% for i in range(I) %}
            {{ ptx.multiply("sums[%d][j]" % i, "weights", "left[%d][%d].s%d" % (i, n // 2, n % 2 * 2), "left[%d][%d].s%d" % (i, n // 2, n % 2 * 2 + 1)) }}
            {% endfor %}
        }
        {% endfor %}
        if ({{ "turn + %d < %d" % (warps * ahead, turns) if warps * ahead < turns else 0 }}) {
            {{ fetch("slot", "turn + %d" % (warps * ahead), "2 * j") }}
            {{ fetch("slot", "turn + %d" % (warps * ahead), "2 * j + 1") }}
        }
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
