{# How a tile's operands get to local memory, by the first `copiers` work-items. It is imported with the context. #}
{% import "nvidia/ptx.cl" as ptx %}
{% import "nvidia/pieces.cl" as pieces %}
{% set stage_bytes = (rows + columns) * 128 %}
{% set factor_parts = format.bits and (1 if holes.product.factors.size % 64 == 0 else 2) %}
{% set own_pieces = (2 * columns + copiers - 1) // copiers %}
{# So many work-items copy a row's 16-byte chunks. #}
{% set sharing = [8 if quarters > 2 else 2 * quarters, copiers // rows] | max %}
{% set left_loads = rows * sharing // copiers %}
{% set row_step = copiers // sharing %}

{% macro declare() %}
const uint left_place = thread / {{ sharing }} * 128 + (thread % {{ sharing }} ^ thread / {{ sharing }} % 8) * 16;
{{ index }} offset[{{ left_loads }}]{% for bound in range(holes.bounds) %}, row_bound{{ bound }}[{{ left_loads }}]{% endfor %};
int tile_column;
{% if format.bits %}
uint codes[{{ own_pieces }}][{{ format.bits }}], scales[{{ own_pieces * factor_parts }}], zeros[{{ own_pieces * factor_parts }}];
{% else %}
__global const uint4* right;
{% if chained %}
{{ ptx.evict_first("soon_evicted") }}
{% endif %}
{% endif %}
{% if not whole_tiles %}
int rows_left;  // rows past the end are not read: copies of one row would all queue at one slice of the cache
{% endif %}
{% endmacro %}

{% macro place_tile() %}
const uint placed = {{ size(tile_count - 1) ~ " - " if backwards }}tile;
const {{ index }} batch = placed / {{ size(row_tiles * column_tiles) }};
{% if band > 1 %}
// Tiles go down a band of rows before they go across, so those at work together share more of what they read.
const uint own_tile = placed % {{ size(row_tiles * column_tiles) }}, in_band = own_tile % {{ size(band * column_tiles) }};
const uint top = own_tile / {{ size(band * column_tiles) }} * {{ band }}, height = min({{ size(row_tiles) }} - top, {{ band }}u);
const {{ index }} first_row = (top + in_band % height) * {{ rows }};
const int first_column = in_band / height * {{ columns }};
{% else %}
const {{ index }} first_row = placed / {{ size(column_tiles) }} % {{ size(row_tiles) }} * {{ rows }};
const int first_column = placed % {{ size(column_tiles) }} * {{ columns }};
{% endif %}
{% endmacro %}

{% macro locate_tile() %}
{
    {{ place_tile() }}
    {% if not whole_tiles %}
    rows_left = min({{ size(holes.rows) }} - first_row, ({{ index }}){{ rows }}) - thread / {{ sharing }};
    {% endif %}
    #pragma unroll
    for (int i = 0; i < {{ left_loads }}; ++i) {
        {{ holes.locate_tile_row("first_row", "thread / %d + i * %d" % (sharing, row_step), rows, "offset[i]", "row_bound{}[i]") }}
    }
    tile_column = first_column;
    {% if format.bits %}
    {{ fetch_codes(0) }}
    {% else %}
    right = (__global const uint4*){{ holes.packed }} + batch * {{ size(steps * padded_columns * 8) }} + first_column * 8{{ " + thread" if not bulk }};
    {% endif %}
}
{% endmacro %}

{% macro fetch_left(step, stage) %}
{
    const int chunk = (first_step + {{ step }}) * 8 + thread % {{ sharing }};
    {{ index }} shift{% for bound in range(holes.bounds) %}, tap_bound{{ bound }}{% endfor %};
    {% if uniform_taps %}
    const int whole_step = first_step + {{ step }};
    {{ holes.locate_depth("whole_step", 8 * per_chunk, "shift", "tap_bound{}") }}
    shift += thread % {{ sharing }} * {{ per_chunk }};
    {% else %}
    {{ holes.locate_depth("chunk", per_chunk, "shift", "tap_bound{}") }}
    {% endif %}
    const uint target = tiles + ({{ stage }}) * {{ stage_bytes }};
    {% set in_depth = "" if whole_steps else "chunk < %s && " % size(holes.depth // per_chunk) %}
    {% if 2 * quarters < sharing %}
    if (chunk < {{ 2 * quarters }})
    {% endif %}
    {
        {% for i in range(left_loads) %}
        {{ ptx.copy("target + left_place + %d" % (i * row_step * 128), "%s + (offset[%d] + shift)" % (holes.left, i), in_depth ~ ("" if whole_tiles else "%d < rows_left && " % (i * row_step)) ~ holes.inside("row_bound{}[%d]" % i, "tap_bound{}"), reuses_rows) }}
        {% endfor %}
    }
}
{% endmacro %}

{% macro fetch_codes(step) %}
#pragma unroll
for (int i = 0; i < {{ own_pieces }}; ++i) {
    const int place = thread / 2 + i * {{ copiers // 2 }}, own_step = first_step + {{ step }};
    const int column = min(tile_column + (place & ~30 | place << 2 & 24 | place >> 2 & 6), {{ padded_columns - 1 }});
    const uint{{ format.bits }} words = ((__global const uint{{ format.bits }}*){{ holes.packed }})[((size_t)own_step * {{ padded_columns }} + column) * 2 + thread % 2];
    {{ pieces.spread("words", "codes[i]", format.bits) }}
    {% for part in range(factor_parts) %}
    {{ pieces.load_factors(holes, "i * %d + %d" % (factor_parts, part), "own_step * 4 + %d + thread %% 2" % (2 * part), "column") }}
    {% endfor %}
}
{% endmacro %}

{% macro fetch_weights(step, stage, other_bytes=0) %}
{% if format.bits %}
{
    // These codes were read a step ago, and are widened on their way to local memory.
    #pragma unroll
    for (int i = 0; i < {{ own_pieces }}; ++i) {
        const int place = thread / 2 + i * {{ copiers // 2 }};
        uint pairs[16];
        {% for part in range(factor_parts) %}
        {
            {% set slot = "s[i * %d + %d]" % (factor_parts, part) %}
            const float scale = {{ holes.factor("scale", "scale" ~ slot) }}, zero = {{ holes.factor("zero", "zero" ~ slot) }};
            {% for pair in range(16) if pair // 4 % factor_parts == part %}
            {% set raised = "zero + %d.0f" % pieces.RAISED[pair * format.bits % 8 // 4] %}
            pairs[{{ pair }}] = {{ helper("widen_pair") }}({{ pieces.raised_pair(helper, "codes[i]", format.bits, pair) }}, {{ helper("pack_halves") }}({{ raised }}, {{ raised }}), {{ helper("pack_halves") }}(scale, scale));
            {% endfor %}
        }
        {% endfor %}
        __local uint4* const line = (__local uint4*)(memory + ({{ stage }}) * {{ stage_bytes }} + {{ rows * 128 }}) + place * 8;
        {% if 2 * columns % copiers %}
        if (place < {{ columns }})
        {% endif %}
        #pragma unroll
        for (int n = 0; n < 4; ++n) line[(n % 2 * 4 + thread % 2 * 2 + n / 2) ^ place % 8] = (uint4)(pairs[4 * n], pairs[4 * n + 1], pairs[4 * n + 2], pairs[4 * n + 3]);
    }
    if ({{ step }} + 1 < steps) {
        {{ fetch_codes(step ~ " + 1") }}
    }
}
{% elif bulk %}
if (thread == 0) {
    const uint signal = landed + ({{ stage }}) * 8, bytes = {{ columns if whole_panels else "min(%d, %s - tile_column)" % (columns, size(padded_columns)) }} * 128;
    {{ ptx.expect_bytes("signal", "bytes + %d" % other_bytes if other_bytes else "bytes") }}
    {{ ptx.copy_bulk("tiles + (%s) * %d + %d" % (stage, stage_bytes, rows * 128), "right + (%s)(first_step + %s) * %s" % (index, step, size(padded_columns * 8)), "bytes", "signal") }}
}
{% else %}
{
    uint target = tiles + ({{ stage }}) * {{ stage_bytes }} + {{ rows * 128 }} + thread * 16;
    {{ ptx.in_one_piece("target") if chained }}
    __global const uint4* const weights = right + ({{ index }})(first_step + {{ step }}) * {{ size(padded_columns * 8) }};
    {% for i in range((columns * 8 + copiers - 1) // copiers) %}
    {% if (i + 1) * copiers > columns * 8 %}
    if (thread < {{ columns * 8 - i * copiers }})
    {% endif %}
    {{ ptx.copy("target + %d" % (i * copiers * 16), "weights + %d" % (i * copiers), none if whole_panels else "tile_column + thread / 8 + %d < %s" % (i * copiers // 8, size(padded_columns)), policy="soon_evicted" if chained else none) }}
    {% endfor %}
}
{% endif %}
{% endmacro %}

{% macro fetch(step, stage) %}
{
    {{ fetch_left(step, stage) }}
    {{ fetch_weights(step, stage) }}
}
{% endmacro %}
