{% import "nvidia/ptx.cl" as ptx %}
{% import "nvidia/operands.cl" as operands with context %}
{% import "nvidia/sums.cl" as tile_sums with context %}
{% set S = holes.sum_type %}
{% set exact = S == "int" %}
// A work-group multiplies {{ rows }} rows by {{ columns }} columns on the tensor cores, {{ 8 * per_chunk }} deep at a time, while the next tiles are
// copied into {{ stages }} stages of local memory. Packing has swizzled the weights, and ordered their columns so that each
// work-item ends with runs of 8 neighbouring results.
{% set stage_bytes = operands.stage_bytes %}
{% set blocks = warp_columns // 8 %}
{% set ahead = stages - 1 - lag %}
{{ local("uchar", "memory", local_memory, local_memory, 1024) }}
{% if most_registers %}
asm volatile("//HEAD .maxnreg {{ most_registers }}");  // or an epilogue may take the room of a second work-group
{% endif %}
const uint tiles = (uint)(size_t)memory;
const int thread = get_local_id(0), warp = thread / 32, lane = thread % 32;
const int warp_row = warp % {{ warps_down }} * 16, warp_column = warp / {{ warps_down }} * {{ warp_columns }};
const uint split = get_group_id(0) % {{ splits }};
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
{{ operands.declare() }}
{# Copies run ahead of the products, and on into the work-group's next tile. #}
{% macro fetch_next(stage) %}
if (steps > 0 && fetched_tile < {{ size(tile_count) }}) {
    {{ operands.fetch("fetched_step", stage) }}
    if (++fetched_step >= steps) {
        const uint tile = min(fetched_tile += {{ resident_groups }}, (uint){{ size(tile_count - 1) }});
        fetched_step = 0;
        {{ operands.locate_tile() }}
    }
}
{{ ptx.commit_copies() }}
{% endmacro %}
{{ operands.locate_tile() }}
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
for (int step = 0; step < {{ early }}; ++step) if (step < steps) {{ operands.fetch_weights("step", "step") }}
{% endif %}
{{ await_inputs() }}
#pragma unroll
for (int step = 0; step < {{ early }}; ++step) {
    if (step < steps) {{ (operands.fetch_left if early_weights else operands.fetch)("step", "step") }}
    {{ ptx.commit_copies() }}
}
{% endif %}
{{ operands.place_tile() }}
{{ tile_sums.fetch_early() }}
{{ S }} sums[{{ bands }}][{{ blocks }}][4]{{ cleared }};
{% if not first_step_clears %}
#pragma unroll
for (int n = 0; n < {{ bands * blocks * 4 }}; ++n) sums[n / {{ blocks * 4 }}][n / 4 % {{ blocks }}][n % 4] = 0;
{% endif %}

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
{{ tile_sums.start_products("tiles / 16 + %s * %d" % (stage, stage_bytes // 16), "team * 512", step if first_step_clears else "1", meanwhile) }}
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
if (step + {{ ahead }} < steps) {{ operands.fetch("step + %d" % ahead, "free") }}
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
{{ tile_sums.await_products() }}
{% endif %}

{{ tile_sums.finish() }}
{% if resident_groups %}
}
{% endif %}
