{% import "nvidia/ptx.cl" as ptx %}
{% import "nvidia/pieces.cl" as pieces %}
{% import "nvidia/sums.cl" as tile_sums with context %}
{% set S = holes.sum_type %}
{% set exact = S == "int" %}
{% set factor_parts = format.bits and (1 if holes.product.factors.size % 64 == 0 else 2) %}
{% set own_pieces = (2 * columns + threads - 1) // threads %}
// A work-group multiplies {{ rows }} rows by {{ columns }} columns on the tensor cores, {{ 8 * per_chunk }} deep at a time, while the next tiles are
// copied into {{ stages }} stages of local memory. Packing has swizzled the weights, and ordered their columns so that each
// work-item ends with runs of 8 neighbouring results.
{% set stage_bytes = (rows + columns) * 128 %}
{# So many work-items copy a row's 16-byte chunks. #}
{% set sharing = [8 if quarters > 2 else 2 * quarters, threads // rows] | max %}
{% set left_loads = rows * sharing // threads %}
{% set row_step = threads // sharing %}
{% set blocks = warp_columns // 8 %}
{% set ahead = stages - 1 - lag %}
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
    const int place = thread / 2 + i * {{ threads // 2 }}, own_step = first_step + {{ step }};
    const int column = min(tile_column + (place & ~30 | place << 2 & 24 | place >> 2 & 6), {{ padded_columns - 1 }});
    const uint{{ format.bits }} words = ((__global const uint{{ format.bits }}*){{ holes.packed }})[((size_t)own_step * {{ padded_columns }} + column) * 2 + thread % 2];
    {{ pieces.spread("words", "codes[i]", format.bits) }}
    {% for part in range(factor_parts) %}
    {{ pieces.load_factors(holes, "i * %d + %d" % (factor_parts, part), "own_step * 4 + %d + thread %% 2" % (2 * part), "column") }}
    {% endfor %}
}
{% endmacro %}
{% macro fetch_weights(step, stage) %}
{% if format.bits %}
{
    // These codes were read a step ago, and are widened on their way to local memory.
    #pragma unroll
    for (int i = 0; i < {{ own_pieces }}; ++i) {
        const int place = thread / 2 + i * {{ threads // 2 }};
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
        {% if 2 * columns % threads %}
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
    {{ ptx.expect_bytes("signal", "bytes") }}
    {{ ptx.copy_bulk("tiles + (%s) * %d + %d" % (stage, stage_bytes, rows * 128), "right + (%s)(first_step + %s) * %s" % (index, step, size(padded_columns * 8)), "bytes", "signal") }}
}
{% else %}
{
    const uint target = tiles + ({{ stage }}) * {{ stage_bytes }};
    __global const uint4* const weights = right + ({{ index }})(first_step + {{ step }}) * {{ size(padded_columns * 8) }};
    {% for i in range((columns * 8 + threads - 1) // threads) %}
    {% if (i + 1) * threads > columns * 8 %}
    if (thread < {{ columns * 8 - i * threads }})
    {% endif %}
    {{ ptx.copy("target + %d + thread * 16" % (rows * 128 + i * threads * 16), "weights + %d" % (i * threads), none if whole_panels else "tile_column + thread / 8 + %d < %s" % (i * threads // 8, size(padded_columns)), policy="soon_evicted" if chained else none) }}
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
{{ local("uchar", "memory", local_memory, local_memory, 1024) }}
{% if most_registers %}
asm volatile("//HEAD .maxnreg {{ most_registers }}");  // or an epilogue may take the room of a second work-group
{% endif %}
const uint tiles = (uint)(size_t)memory;
const int thread = get_local_id(0), warp = thread / 32, lane = thread % 32;
const int warp_row = warp % {{ warps_down }} * 16, warp_column = warp / {{ warps_down }} * {{ warp_columns }};
const uint left_place = thread / {{ sharing }} * 128 + (thread % {{ sharing }} ^ thread / {{ sharing }} % 8) * 16, split = get_group_id(0) % {{ splits }};
const int first_step = split * {{ size(steps) }} / {{ splits }};
const int steps = {{ stages if all_in_stages else "(split + 1) * %s / %d - first_step" % (size(steps), splits) }};
uint tile = get_group_id(0) / {{ splits }};
{% if warpgroups %}
{{ ptx.team("team", threads) }}
{% endif %}
{% if bulk %}
{{ ptx.signals("landed", stages, "tiles + %d" % local_memory) }}
uint phase = 0;
{% endif %}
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
{# Copies run ahead of the products, and on into the work-group's next tile. #}
{% macro fetch_next(stage) %}
if (steps > 0 && fetched_tile < {{ size(tile_count) }}) {
    {{ fetch("fetched_step", stage) }}
    if (++fetched_step >= steps) {
        const uint tile = min(fetched_tile += {{ resident_groups }}, (uint){{ size(tile_count - 1) }});
        fetched_step = 0;
        {{ locate_tile() }}
    }
}
{{ ptx.commit_copies() }}
{% endmacro %}
{{ locate_tile() }}
{% if resident_groups %}
uint fetched_tile = tile;
int fetched_step = 0, stage = 0, free = {{ ahead }};
#pragma nounroll
for (int early = 0; early < {{ ahead }}; ++early) {
    {{ fetch_next("early") }}
}
for (; tile < {{ size(tile_count) }}; tile += {{ resident_groups }}) {
{% else %}
{% set early = stages if all_in_stages else ahead %}
{% set early_weights = chained and holes.product.packed.source.role == "constant" %}
{% if early_weights %}
#pragma unroll
for (int step = 0; step < {{ early }}; ++step) if (step < steps) {{ fetch_weights("step", "step") }}
{% endif %}
{{ await_inputs() }}
#pragma unroll
for (int step = 0; step < {{ early }}; ++step) {
    if (step < steps) {{ (fetch_left if early_weights else fetch)("step", "step") }}
    {{ ptx.commit_copies() }}
}
{% endif %}
{{ place_tile() }}
{{ tile_sums.fetch_early() }}
{{ S }} sums[{{ bands }}][{{ blocks }}][4];
{% if not first_step_clears %}
#pragma unroll
for (int n = 0; n < {{ bands * blocks * 4 }}; ++n) sums[n / {{ blocks * 4 }}][n / 4 % {{ blocks }}][n % 4] = 0;
{% endif %}

{# A warp waits to start its later products, so what it has to do `meanwhile` comes after the first two. #}
{% macro multiply(step, stage, pending, meanwhile="") %}
{{ ptx.await_copies(pending) }}
{% if warpgroups %}
{{ ptx.late("fence.proxy.async.shared::cta") }}
{% endif %}
{% if bulk %}
{{ ptx.await_signal("landed + stage * 8", "phase") }}
{% endif %}
barrier(CLK_LOCAL_MEM_FENCE);
{% if warpgroups %}
{{ ptx.late("wgmma.fence.sync.aligned") }}
{% for quarter in range(quarters) %}
{% set start = "tiles / 16 + %s * %d + %d" % (stage, stage_bytes // 16, quarter * 2) %}
{% for band in range(bands) %}
{{ ptx.warpgroup_multiply("sums[%d]" % band, blocks, ptx.tile_descriptor("%s + team * 512 + %d" % (start, band * warps_down * 128)), ptx.tile_descriptor("%s + %d" % (start, rows * 8)), exact, step if first_step_clears and not quarter else "1") }}
{% endfor %}
{{ meanwhile if quarter == [1, quarters - 1] | min }}
{% endfor %}
{{ ptx.late("wgmma.commit_group.sync.aligned") }}
{% else %}
{{ meanwhile }}
#pragma unroll
for (int quarter = 0; quarter < {{ quarters }}; ++quarter) {
    const uint left_tile = tiles + {{ stage }} * {{ stage_bytes }}, right_tile = left_tile + {{ rows * 128 }};
    uint left[{{ bands }}][4], weights[4];
    #pragma unroll
    for (int band = 0; band < {{ bands }}; ++band) {
        {{ ptx.load_matrices("left[band]", "left_tile + (band * %d + warp_row + lane %% 16) * 128 + ((quarter * 2 + lane / 16) ^ lane %% 8) * 16" % (warps_down * 16)) }}
    }
    #pragma unroll
    for (int block = 0; block < {{ blocks }}; block += 2) {
        {{ ptx.load_matrices("weights", "right_tile + (warp_column + block * 8 + lane / 16 * 8 + lane % 8) * 128 + ((quarter * 2 + lane / 8 % 2) ^ lane % 8) * 16") }}
        #pragma unroll
        for (int band = 0; band < {{ bands }}; ++band) {
            {{ ptx.multiply("sums[band][block]", "left[band]", "weights[0]", "weights[1]", exact) }}
            {{ ptx.multiply("sums[band][block + 1]", "left[band]", "weights[2]", "weights[3]", exact) }}
        }
    }
}
{% endif %}
{% endmacro %}
{% if all_in_stages %}
{% for step in range(stages) %}
{{ multiply(step, step, stages - 1 - step) }}
{% endfor %}
{% else %}
{% set fetching %}
{% if resident_groups %}
{{ fetch_next("free") }}
{% else %}
if (step + {{ ahead }} < steps) {{ fetch("step + %d" % ahead, "free") }}
{{ ptx.commit_copies() }}
{% endif %}
{% endset %}
{% if resident_groups %}
#pragma nounroll
for (int step = 0; step < steps; ++step) {
{% else %}
for (int step = 0, stage = 0, free = {{ ahead }}; step < steps; ++step) {
{% endif %}
    {{ multiply("step", "stage", ahead - 1, fetching) }}
    {% if warpgroups %}
    {{ ptx.late("wgmma.wait_group.sync.aligned %d" % lag) }}
    {% endif %}
    stage = stage == {{ stages - 1 }} ? 0 : stage + 1;
    {{ "phase ^= stage == 0;" if bulk }}
    free = free == {{ stages - 1 }} ? 0 : free + 1;
}
{% endif %}
{% if warpgroups %}
{{ ptx.late("wgmma.wait_group.sync.aligned 0") }}
{% for band in range(bands) %}
{{ ptx.hold("sums[%d]" % band, blocks, exact) }}
{% endfor %}
{% endif %}

{{ tile_sums.finish() }}
{% if resident_groups %}
}
{% endif %}
