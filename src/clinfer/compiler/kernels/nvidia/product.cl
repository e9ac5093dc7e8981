{% import "nvidia/ptx.cl" as ptx %}
// A work-group multiplies {{ rows }} rows by {{ columns }} columns on the tensor cores, 64 deep at a time, while the next tiles are
// copied into {{ stages }} stages of local memory. Packing has swizzled the weights, and ordered their columns so that each
// work-item ends with runs of 8 neighbouring results.
{% set stage_bytes = (rows + columns) * 128 %}
{% set left_loads = rows * 8 // threads %}
{% set row_step = threads // 8 %}
{% set blocks = warp_columns // 8 %}
{% set ahead = stages - 1 - lag %}
{% macro fetch_left(step, stage) %}
{
    const int chunk = (first_step + {{ step }}) * 8 + thread % 8;
    {{ index }} shift{% for bound in range(holes.bounds) %}, tap_bound{{ bound }}{% endfor %};
    {% if uniform_taps %}
    const int whole_step = first_step + {{ step }};
    {{ holes.locate_depth("whole_step", 64, "shift", "tap_bound{}") }}
    shift += thread % 8 * 8;
    {% else %}
    {{ holes.locate_depth("chunk", 8, "shift", "tap_bound{}") }}
    {% endif %}
    const uint target = tiles + ({{ stage }}) * {{ stage_bytes }};
    {% set in_depth = "" if whole_steps else "chunk < %s && " % size(holes.depth // 8) %}
    {% if quarters < 4 %}
    if (chunk < {{ 2 * quarters }})
    {% endif %}
    {
        {% for i in range(left_loads) %}
        {{ ptx.copy("target + left_place + %d" % (i * row_step * 128), "%s + (offset[%d] + shift)" % (holes.left, i), in_depth ~ ("" if whole_tiles else "%d < rows_left && " % (i * row_step)) ~ holes.inside("row_bound{}[%d]" % i, "tap_bound{}"), reuses_rows) }}
        {% endfor %}
    }
}
{% endmacro %}
{% macro fetch_weights(step, stage) %}
{
    const uint target = tiles + ({{ stage }}) * {{ stage_bytes }};
    __global const half* const weights = right + ({{ index }})(first_step + {{ step }}) * {{ size(padded_columns * 64) }};
    {% for i in range((columns * 8 + threads - 1) // threads) %}
    {% if (i + 1) * threads > columns * 8 %}
    if (thread < {{ columns * 8 - i * threads }})
    {% endif %}
    {{ ptx.copy("target + %d + thread * 16" % (rows * 128 + i * threads * 16), "weights + %d" % (i * threads * 8), none if whole_panels else "first_column + thread / 8 + %d < %s" % (i * row_step, size(padded_columns))) }}
    {% endfor %}
}
{% endmacro %}
{% macro fetch(step, stage) %}
{
    {{ fetch_left(step, stage) }}
    {{ fetch_weights(step, stage) }}
}
{% endmacro %}
{{ local("uchar", "memory", stages * stage_bytes, stages * stage_bytes, 1024) }}
const uint tiles = (uint)(size_t)memory;
const int thread = get_local_id(0), warp = thread / 32, lane = thread % 32;
const int warp_row = warp % {{ warps_down }} * 16, warp_column = warp / {{ warps_down }} * {{ warp_columns }};
const uint left_place = thread / 8 * 128 + (thread % 8 ^ thread / 8 % 8) * 16, split = get_group_id(0) % {{ splits }};
const int first_step = split * {{ size(steps) }} / {{ splits }}, steps = (split + 1) * {{ size(steps) }} / {{ splits }} - first_step;
uint tile = get_group_id(0) / {{ splits }};
{{ index }} offset[{{ left_loads }}]{% for bound in range(holes.bounds) %}, row_bound{{ bound }}[{{ left_loads }}]{% endfor %};
__global const half* right;
{% if not whole_tiles %}
int rows_left;  // rows past the end are not read: copies of one row would all queue at one slice of the cache
{% endif %}
{% macro place_tile() %}
const {{ index }} batch = tile / {{ size(row_tiles * column_tiles) }};
const {{ index }} first_row = tile / {{ size(column_tiles) }} % {{ size(row_tiles) }} * {{ rows }};
const int first_column = tile % {{ size(column_tiles) }} * {{ columns }};
{% endmacro %}
{% set early = stages if all_in_stages else ahead %}
{% macro start_tile() %}
{
    {{ place_tile() }}
    {% if not whole_tiles %}
    rows_left = min({{ size(holes.rows) }} - first_row, ({{ index }}){{ rows }}) - thread / 8;
    {% endif %}
    #pragma unroll
    for (int i = 0; i < {{ left_loads }}; ++i) {
        const {{ index }} row = min(first_row + thread / 8 + i * {{ row_step }}, ({{ index }}){{ size(holes.rows - 1) }});
        {{ holes.locate_row("row", "offset[i]", "row_bound{}[i]") }}
    }
    right = {{ holes.packed }} + batch * {{ size(steps * padded_columns * 64) }} + first_column * 64 + thread * 8;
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
}
{% endmacro %}
{{ start_tile() }}
{% if resident_groups %}
while (tile < {{ size(tile_count) }}) {
{% endif %}
{{ place_tile() }}
float sums[{{ bands }}][{{ blocks }}][4];
#pragma unroll
for (int n = 0; n < {{ bands * blocks * 4 }}; ++n) sums[n / {{ blocks * 4 }}][n / 4 % {{ blocks }}][n % 4] = 0.0f;

{% macro multiply(pending) %}
{{ ptx.await_copies(pending) }}
{% if warpgroups %}
{{ ptx.late("fence.proxy.async.shared::cta") }}
{% endif %}
barrier(CLK_LOCAL_MEM_FENCE);
const uint left_tile = tiles + stage * {{ stage_bytes }}, right_tile = left_tile + {{ rows * 128 }};
{% if warpgroups %}
const ulong left = {{ ptx.tile_descriptor("left_tile + warp / 4 * 8192") }};
const ulong weights = {{ ptx.tile_descriptor("right_tile") }};
{{ ptx.late("wgmma.fence.sync.aligned") }}
{% for quarter in range(quarters) %}
{% for band in range(bands) %}
{{ ptx.warpgroup_multiply("sums[%d]" % band, blocks, "left + %d" % (band * warps_down * 128 + quarter * 2), "weights + %d" % (quarter * 2)) }}
{% endfor %}
{% endfor %}
{{ ptx.late("wgmma.commit_group.sync.aligned") }}
{{ caller() }}
{% else %}
{{ caller() }}
#pragma unroll
for (int quarter = 0; quarter < {{ quarters }}; ++quarter) {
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
            {{ ptx.multiply("sums[band][block]", "left[band]", "weights[0]", "weights[1]") }}
            {{ ptx.multiply("sums[band][block + 1]", "left[band]", "weights[2]", "weights[3]") }}
        }
    }
}
{% endif %}
{% endmacro %}
{% if all_in_stages %}
{% for step in range(stages) %}
{
    const int stage = {{ step }};
    {% call multiply(stages - 1 - step) %}{% endcall %}
}
{% endfor %}
{% else %}
for (int step = 0, stage = 0, free = {{ ahead }}; step < steps; ++step) {
    {% call multiply(ahead - 1) %}
    if (step + {{ ahead }} < steps) {{ fetch("step + %d" % ahead, "free") }}
    {{ ptx.commit_copies() }}
    {% endcall %}
    {% if warpgroups %}
    {{ ptx.late("wgmma.wait_group.sync.aligned %d" % lag) }}
    {% endif %}
    stage = stage == {{ stages - 1 }} ? 0 : stage + 1;
    free = free == {{ stages - 1 }} ? 0 : free + 1;
}
{% endif %}
{% if warpgroups %}
{{ ptx.late("wgmma.wait_group.sync.aligned 0") }}
{% for band in range(bands) %}
{{ ptx.hold("sums[%d]" % band, blocks) }}
{% endfor %}
{% endif %}

{% if splits > 1 %}
// {{ splits }} work-groups share the depth. The last to arrive adds up their sums, in a fixed order, and finishes.
{% set fours = bands * blocks %}
__global float4* const shares = (__global float4*){{ shares }} + ({{ index }})tile * {{ splits * fours * threads }} + thread;
#pragma unroll
for (int n = 0; n < {{ fours }}; ++n) {
    const float* const four = sums[n / {{ blocks }}][n % {{ blocks }}];
    shares[(split * {{ fours }} + n) * {{ threads }}] = (float4)(four[0], four[1], four[2], four[3]);
}
barrier(CLK_GLOBAL_MEM_FENCE);
volatile __local uint* const earlier = (volatile __local uint*)memory;
if (thread == 0) {
    uint count;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], {{ splits - 1 }};" : "=r"(count) : "l"({{ arrivals }} + tile) : "memory");
    *earlier = count;
}
barrier(CLK_LOCAL_MEM_FENCE);
if (*earlier != {{ splits - 1 }}) return;
#pragma unroll
for (int other = 0; other < {{ splits }}; ++other) {
    #pragma unroll
    for (int n = 0; n < {{ fours }}; ++n) {
        float share[4], *const four = sums[n / {{ blocks }}][n % {{ blocks }}];
        asm volatile("ld.global.cg.v4.f32 { %0, %1, %2, %3}, [%4];" : "=f"(share[0]), "=f"(share[1]), "=f"(share[2]), "=f"(share[3]) : "l"(shares + (other * {{ fours }} + n) * {{ threads }}));
        #pragma unroll
        for (int part = 0; part < 4; ++part) four[part] = other ? four[part] + share[part] : share[part];
    }
}
{% endif %}
{% if resident_groups %}
// The work-group stays for another tile, whose first operands arrive while this one is finished.
tile += {{ resident_groups }};
barrier(CLK_LOCAL_MEM_FENCE);
if (tile < {{ size(tile_count) }}) {{ start_tile() }}
{% endif %}

const int column = first_column + warp_column + lane % 4 * 8;
{% for band in range(bands) %}
{% for lower in range(2) %}
{
    const {{ index }} row = first_row + {{ band * warps_down * 16 + lower * 8 }} + warp_row + lane / 4;
    {% for run in range(blocks // 4) %}
    const float8 run{{ run }} = (float8)({% for n in range(8) %}sums[{{ band }}][{{ run * 4 + n // 2 }}][{{ lower * 2 + n % 2 }}]{{ ");" if loop.last else ", " }}{% endfor %}

    {% endfor %}
    if ({{ "1" if whole_tiles else "row < " ~ size(holes.rows) }}) {
        {{ holes.finish_runs("row", "column", runs, 8, 32, columns) }}
    }
}
{% endfor %}
{% endfor %}
{% if resident_groups %}
}
{% endif %}
