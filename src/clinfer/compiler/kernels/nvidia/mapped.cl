{% import "nvidia/ptx.cl" as ptx %}
{% import "nvidia/operands.cl" as operands with context %}
{% import "nvidia/sums.cl" as tile_sums with context %}
{% set S = holes.sum_type %}
{% set blocks = warp_columns // 8 %}
{% set stage_bytes = operands.stage_bytes %}
{% set start, pitch = holes.product.dense_left %}
{% set item_size = 16 // per_chunk %}
{% set copier_registers = 40 if teams == 2 else 56 %}
{% set copied_steps = "min(steps, 3)" %}
// Four warps copy operands into {{ stages }} stages of local memory, tile after tile. {{ teams }} teams of four multiply {{ rows }} rows by {{ columns }} columns
// on the tensor cores, {{ "each a tile of its own, so that one stores its results while the other multiplies" if alternate else "together" }}. They meet only through signals.
{% macro next_stage() %}
stage = stage == {{ stages - 1 }} ? 0 : stage + 1;
phase ^= stage == 0;
{% endmacro %}
{{ local("uchar", "memory", local_memory, local_memory, 1024) }}
asm volatile("//HEAD .maxnreg {{ most_registers }}");
const uint tiles = (uint)(size_t)memory;
const int thread = get_local_id(0), lane = thread % 32, first_step = 0, steps = {{ size(steps) }};
{{ ptx.team("role", threads) }}
{{ ptx.signals("landed", 2 * stages + 2, "tiles + %d" % local_memory, "thread < %d ? 1 : %d" % (stages, warps_down)) }}
const uint freed = landed + {{ 8 * stages }}, turns = freed + {{ 8 * stages }};
if (role == 0) {
    {{ ptx.late("setmaxnreg.dec.sync.aligned.u32 %d" % copier_registers) }}
    {{ operands.declare() }}
    uint tile = get_group_id(0), stage = 0, phase = 1;
    int step = 0;
    // The first steps don't wait for the copy engine to get its map of the left operand.
    {{ operands.locate_tile() }}
    #pragma nounroll
    for (; step < {{ copied_steps }}; ++step) {
        {{ operands.fetch_left("step", "stage") }}
        {{ ptx.signal_copies("landed + stage * 8") }}
        asm volatile("bar.sync 1, 128;" ::: "memory");
        {{ operands.fetch_weights("step", "stage") }}
        {{ next_stage() }}
    }
    if (thread < 32) {
        __global int* const map = {{ maps }} + 32 * get_group_id(0);
        {{ ptx.map_matrix("map", "tiles + %d" % (local_memory - 384), "%s + %s" % (holes.left, size(start)), size(holes.rows), size(holes.depth * item_size), "(ulong)%s * %d" % (size(pitch), item_size), rows) }}
        for (; thread == 0 && tile < {{ size(tile_count) }}; tile += {{ resident_groups }}, step = 0) {
            {{ operands.locate_tile() }}
            {{ operands.place_tile() }}
            #pragma nounroll
            for (; step < steps; ++step) {
                {{ ptx.await_signal("freed + stage * 8", "phase") }}
                {{ operands.fetch_weights("step", "stage", rows * 128) }}
                {{ ptx.copy_tile("tiles + stage * %d" % stage_bytes, "map", "step * 128", "first_row", "landed + stage * 8") }}
                {{ next_stage() }}
            }
        }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    return;
}
{{ ptx.late("setmaxnreg.inc.sync.aligned.u32 %d" % ((most_registers * (teams + 1) - copier_registers) // teams // 8 * 8)) }}
const uint team = role - 1;
const int warp_row = (thread / 32 - 4) % {{ warps_down }} * 16, warp_column = 0;
{% if tables %}
// The epilogue would wait for each of a column's constants in turn, so every warp fetches them before its products.
__local float* const tables = (__local float*)(memory + {{ stages * stage_bytes }}) + (thread / 32 - 4) * {{ table_room }};
{% endif %}
for (uint earlier = {{ "team" if alternate else 0 }}, tile; (tile = get_group_id(0) + earlier * {{ resident_groups }}) < {{ size(tile_count) }}; earlier += {{ teams if alternate else 1 }}) {
    {{ operands.place_tile() }}
    {% for table in tables %}
    {{ ptx.meet_in_warp() if loop.first }}
    {% set first = loop.index0 * columns %}
    for (int own = lane * 4; own < {{ columns }}; own += 128) {
        {{ ptx.copy("(uint)(size_t)(tables + %d + own)" % first, table ~ " + first_column + own", "first_column + own < " ~ size(holes.columns)) }}
    }
    {% endfor %}
    {{ S }} sums[{{ bands }}][{{ blocks }}][4];
    uint stage = earlier * steps % {{ stages }}, phase = earlier * steps / {{ stages }} % 2, previous = 0;
    {% if alternate %}
    {{ ptx.await_signal("turns + team * 8", "(earlier - 1) / 2 % 2") }}
    {% endif %}
    #pragma nounroll
    for (int step = 0; step < steps; ++step) {
        {{ ptx.await_signal("landed + stage * 8", "phase") }}
        if (!earlier && step < {{ copied_steps }}) {{ ptx.late("fence.proxy.async.shared::cta") }}
        {{ tile_sums.start_products("tiles / 16 + stage * %d" % (stage_bytes // 16), 0 if alternate else "team * 512", "step") }}
        {{ ptx.late("wgmma.wait_group.sync.aligned 1") }}
        if (step && lane == 0) {{ ptx.arrive("freed + previous * 8") }}
        previous = stage;
        {{ next_stage() }}
    }
    {% if alternate %}
    if (lane == 0) {{ ptx.arrive("turns + (team ^ 1) * 8") }}
    {% endif %}
    {{ tile_sums.await_products() }}
    if (lane == 0) {{ ptx.arrive("freed + previous * 8") }}
    {% if tables %}
    asm volatile("cp.async.wait_all;" ::: "memory");
    {{ ptx.meet_in_warp() }}
    {% endif %}
    {{ tile_sums.finish() }}
}
