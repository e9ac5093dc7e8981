// A work-group multiplies {{ rows }} rows by {{ columns }} columns, and its {{ warps }} warps share the depth in turns of 128. The weights are the tensor
// cores' left operand: a lane reads 32 of a column straight into registers, {{ ahead }} turns ahead, and takes the same 32 of a row.
{% import "nvidia/ptx.cl" as ptx %}
{% import "nvidia/pieces.cl" as pieces %}
{% set I = rows // 8 %}
{% set J = columns // 16 %}
{% set bits = holes.product.format.bits %}
{% if bits %}
// Codes are multiplied as they come, raised to be halves. Each block's sums then get its zero point and scale.
{% set factors = holes.product.factors %}
{% set span = 128 if factors.size % 128 == 0 else 64 if factors.size % 64 == 0 else 32 if factors.size % 32 == 0 else 16 %}
{% set parts = 2 if span == 16 else 1 %}
{% set common_zero = factors.zero.op == "const" %}
{% endif %}
{% set own_left = "left[slot %% %d]" % left_ahead %}
{% set chunks = holes.depth // 8 %}
{% set steps = (chunks + 7) // 8 %}
{% set turns = (chunks + 15) // 16 %}
{% set step_bytes = 8 * (bits or 16) %}
{% from "gpu/turns.cl" import unrolled %}
{% macro place_of(column) %}{{ column if bits else "({0} & ~30 | {0} << 2 & 24 | {0} >> 2 & 6)".format(column) }}{% endmacro %}
{% macro fetch_weights(turn, eight) %}
{
    const int own = {{ eight }}, column = {{ "first_column + own * 8 + lane / 4" if padded_columns % columns == 0 else "min(first_column + own * 8 + lane / 4, %d)" % (padded_columns - 1) }};
    {{ unrolled("step", 2) }} {
        const uint own_step = {{ "(%s) * 2 + step" % turn if steps % 2 == 0 else "min((%s) * 2 + step, %d)" % (turn, steps - 1) }};
        __global const uchar* const line = (__global const uchar*){{ holes.packed }} + (size_t)own_step * {{ padded_columns * step_bytes }} + {{ place_of("column") }} * {{ step_bytes }};
        {% if bits %}
        const uint{{ bits // 2 if bits > 2 }} words = {{ helper("read_once", "uint", bits // 2) }}((__global const uint{{ bits // 2 if bits > 2 }}*)line + lane % 4);
        {{ pieces.spread("words", "codes[slot][own][step]", bits // 2) }}
        {% else %}
        {{ unrolled("n", 2) }} halves[slot][own][step * 2 + n] = {{ helper("read_once", "uint", 4) }}((__global const uint4*)line + (n * 4 + lane % 4 ^ {{ place_of("column") }} % 8));
        {% endif %}
    }
    {% for part in range(parts if bits else 0) %}
    {{ pieces.load_factors(holes, "(slot * %d + own) * %d + %d" % (2 * J, parts, part), "(%s) * 8 + %s" % (turn, 0 if span == 128 else "lane %% 4 * 2 + %d" % part), "column") }}
    {% endfor %}
}
{% endmacro %}
{% macro fetch_left(turn) %}
{{ unrolled("n", I * 4) }} {
    const int chunk = ({{ turn }}) * 16 + n % 4 * 4 + lane % 4;
    {{ own_left }}[n / 4][n % 4] = {{ "chunk >= %d ? (uint4)(0) : " % chunks if chunks % 16 }}{{ "staged[offset[n / 4] + chunk]" if staged_pitch else "((__global const uint4*)(%s + (offset[n / 4] + shift)))[chunk]" % holes.left }};
}
{% endmacro %}
{% macro each_first_turn() %}
{{ unrolled("slot", ahead) }} {
    const int turn = warp + slot * {{ warps }};
    if ({{ 1 if warps * ahead <= turns else "turn < %d" % turns }}) {
        {{ caller() }}
    }
}
{% endmacro %}
{% macro factor(name, piece, part, eight) -%}
{% set own = "%ss[(slot * %d + %s) * %d + %d]" % (name, 2 * J, eight, parts, part) %}
{{ holes.factor(name, own if span == 128 else "%s(%s, lane & 28 | %d)" % (helper("of_lane"), own, piece)) }}
{%- endmacro %}
{{ local("float", "shares", local_memory // 4, local_memory, 16) }}
const int thread = get_local_id(0), warp = (uint)thread / 32 % {{ warps }}, lane = (uint)thread % 32;
const {{ index }} batch = 0, first_row = get_group_id(0) % {{ size(row_tiles) }} * {{ rows }};
const int first_column = (get_group_id(0) / {{ size(row_tiles) }} & 0xffffff) * {{ columns }};
{% if bits %}
uint codes[{{ ahead }}][{{ 2 * J }}][2][{{ bits // 2 }}]{{ cleared }}, scales[{{ ahead * 2 * J * parts }}]{{ cleared }}, zeros[{{ ahead * 2 * J * parts }}]{{ cleared }};
{% else %}
uint4 halves[{{ ahead }}][{{ 2 * J }}][4]{{ cleared }};
{% endif %}
uint4 left[{{ left_ahead }}][{{ I }}][4]{{ cleared }};
{% call each_first_turn() %}
{{ unrolled("eight", 2 * J) }} {{ fetch_weights("turn", "eight") }}
{% endcall %}
{{ index }} shift, offset[{{ I }}];
{{ holes.locate_depth("0", holes.channels, "shift", "") }}
{{ unrolled("i", I) }} {
    const {{ index }} row = min(first_row + i * 8 + lane / 4, ({{ index }}){{ size(holes.rows - 1) }});
    {% if staged_pitch %}
    offset[i] = (row - first_row) * {{ staged_pitch }};
    {% else %}
    {{ holes.locate_row("row", "offset[i]", "") }}
    {% endif %}
}
float sums[{{ I }}][{{ J }}][4] = {0};
{{ staging() if staged_pitch else await_inputs() }}
{% if not staged_pitch %}
{% call each_first_turn() %}
if (slot < {{ left_ahead }}) {
{{ fetch_left("turn") }}
}
{% endcall %}
{% endif %}

#pragma unroll 1
for (int first = warp; first < {{ turns }}; first += {{ warps * ahead }})
{{ unrolled("slot", ahead) }} {
    const int turn = first + slot * {{ warps }}, next = turn + {{ warps * ahead }};
    {% if turns % (warps * ahead) %}
    if (turn >= {{ turns }}) break;
    {% endif %}
    {% if staged_pitch %}
    {{ fetch_left("turn") }}
    {% endif %}
    {% if bits %}
    {% for start in range(0, 128, span) %}
    {% set own_pieces = range(start // 32, (start + span + 31) // 32) %}
    {% macro multiply(sums, weights, piece, later) %}
    {% for i in range(I) %}
    {% set words = "%s%s[%d][%d].s" % ("lane %% 4 / 2 != %d ? 0 : " % (start // 16 % 2) if span == 16 else "", own_left, i, piece) %}
    {{ ptx.multiply("%s[%d]" % (sums, i), weights, words ~ 2 * later, words ~ (2 * later + 1)) }}
    {% endfor %}
    {% endmacro %}
    {
        float excess[{{ I }}][4] = {0}, totals[{{ I }}][4] = {0};
        {% for piece in own_pieces %}
        {% for later in range(2) %}
        {
            {% for n in range(2) %}
            {% set less = "-%d.0f" % pieces.RAISED[(2 * later + n) * bits % 8 // 4] ~ (" - " ~ holes.factor("zero", "") if common_zero else "") %}
            const uint less{{ n }} = {{ helper("pack_halves") }}({{ less }}, {{ less }});
            {% endfor %}
            const uint less[4] = {less0, less0, less1, less1}, ones[4] = {0x3c003c00u, 0x3c003c00u, 0x3c003c00u, 0x3c003c00u};
            {{ multiply("excess", "less", piece, later) }}
            {{ "" if common_zero else multiply("totals", "ones", piece, later) }}
        }
        {% endfor %}
        {% endfor %}
        {{ unrolled("j", J) }} {
            float block[{{ I }}][4], scale[2];
            {{ unrolled("lower", 2) }} {
                scale[lower] = {{ factor("scale", start // 32, start // 16 % parts, "2 * j + lower") }};
                const float zero = {{ "0.0f" if common_zero else factor("zero", start // 32, start // 16 % parts, "2 * j + lower") }};
                {{ unrolled("n", 2 * I) }} block[n / 2][lower * 2 + n % 2] = excess[n / 2][lower * 2 + n % 2]{{ "" if common_zero else " - zero * totals[n / 2][n % 2]" }};
            }
            {% for piece in own_pieces %}
            {% for later in range(2) %}
            {
                const uint weights[4] = { {% for n in range(4) %}{{ pieces.raised_pair(helper, "codes[slot][2 * j + %d][%d]" % (n % 2, piece // 2), bits, piece % 2 * 4 + 2 * later + n // 2) }}{{ ", " if not loop.last }}{% endfor %} };
                {{ multiply("block", "weights", piece, later) }}
            }
            {% endfor %}
            {% endfor %}
            {{ unrolled("n", 4 * I) }} sums[n / 4][j][n % 4] += scale[n / 2 % 2] * block[n / 4][n % 4];
        }
    }
    {% endfor %}
    {% else %}
    {% for n in range(8) %}
    {{ unrolled("j", J) }} {
        const uint weights[4] = { {% for part in range(4) %}halves[slot][2 * j + {{ part % 2 }}][{{ n // 2 }}].s{{ n % 2 * 2 + part // 2 }}{{ ", " if not loop.last }}{% endfor %} };
        {{ unrolled("i", I) }} {{ ptx.multiply("sums[i][j]", "weights", "%s[i][%d].s%d" % (own_left, n // 2, n % 2 * 2), "%s[i][%d].s%d" % (own_left, n // 2, n % 2 * 2 + 1)) }}
    }
    {% endfor %}
    {% endif %}
    {% if warps * left_ahead < turns and not staged_pitch %}
    if (turn + {{ warps * left_ahead }} < {{ turns }}) {
        {{ fetch_left("turn + %d" % (warps * left_ahead)) }}
    }
    {% endif %}
    {% if warps * ahead < turns %}
    if (next < {{ turns }}) {
        {{ unrolled("eight", 2 * J) }} {{ fetch_weights("next", "eight") }}
    }
    {% endif %}
}

{{ unrolled("n", I * J * 4) }} {
    const int i = n / {{ J * 4 }}, j = n / 4 % {{ J }};
    shares[(warp * {{ rows }} + i * 8 + lane % 4 * 2 + n % 2) * {{ columns + 4 }} + j * 16 + n / 2 % 2 * 8 + lane / 4] = sums[i][j][n % 4];
}
barrier(CLK_LOCAL_MEM_FENCE);
for (int four = thread; four < {{ rows * columns // 4 }}; four += {{ 32 * warps }}) {
    const {{ index }} row = first_row + four / {{ columns // 4 }};
    const int column = first_column + four % {{ columns // 4 }} * 4;
    if (row < {{ size(holes.rows) }}) {
        float4 sum = 0.0f;
        {{ unrolled("other", warps) }} sum += ((__local const float4*)shares)[(other * {{ rows }} + four / {{ columns // 4 }}) * {{ columns // 4 + 1 }} + four % {{ columns // 4 }}];
        {{ holes.finish_runs("row", "column", ["sum"], 4, 4, columns) }}
    }
}
