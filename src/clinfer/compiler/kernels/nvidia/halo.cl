{% import "nvidia/ptx.cl" as ptx %}
{% import "nvidia/sums.cl" as tile_sums with context %}
{% set S = holes.sum_type %}
{% set exact = S == "int" %}
{% set blocks = columns // 8 %}
{% set own_steps = steps // splits %}
{% set chunks = holes.channels // per_chunk // splits %}
{% set sharing = 8 if chunks % 8 == 0 else 4 if chunks % 4 == 0 else 2 %}
{% set pitch = 16 * (chunks + 1) %}
{# Arithmetic between a lone warp's products would set their pace, so all are written out, or else all of one tap. #}
{% set turns = halo.plane.taps if chunks % 16 == 0 else 1 %}
{% set pairs = halo.plane.taps * chunks // 2 // turns %}
{% set loads = (halo.pixels * sharing + threads - 1) // threads %}
// A work-group convolves {{ rows }} pixels into {{ columns }} channels on the tensor cores. It copies the {{ halo.pixels }} pixels that their windows
// cover only once, padding and all, and each tap reads them at another offset. The weights stream through {{ stages }} stages.
{% set is_resident = own_steps <= stages %}
{# A signal tells of so many steps' weights. #}
{% set together = own_steps if is_resident else 2 %}
{% set signals = stages // together %}
{% macro fetch_weights(first, slot) %}
if (thread == 0 && {{ first }} < {{ own_steps }}) {
    const uint signal = landed + ({{ slot }}) * 8, count = min({{ together }}, {{ own_steps }} - ({{ first }}));
    const uint bytes = {{ columns if whole_panels else "min(%d, %s - first_column)" % (columns, size(padded_columns)) }} * 128;
    {{ ptx.expect_bytes("signal", "count * bytes") }}
    #pragma nounroll
    for (uint n = 0; n < count; ++n) {
        const uint own = {{ first }} + n, step = {{ "own" if splits == 1 else "(own / %d * %d + split) * %d + own %% %d" % (chunks // 8, splits, chunks // 8, chunks // 8) }};
        {{ ptx.copy_bulk("tiles + ((%s) * %d + n) * %d" % (slot, together, columns * 128), "right + (%s)step * %s" % (index, size(padded_columns * 8)), "bytes", "signal", "soon_evicted" if chained else none) }}
    }
}
{% endmacro %}
{% macro read_pixels(step) %}
{% for pair in range(4 * step, [4 * step + 4, pairs] | min) %}
{% for band in range(bands) %}
{{ ptx.load_matrices("left[%d][%d]" % (pair % 8, band), "corner[%d] + reach * %d + %d" % (band, pitch, halo.plane.reach_of(pair // (chunks // 2)) * pitch + pair % (chunks // 2) * 32)) }}
{% endfor %}
{% endfor %}
{% endmacro %}
{{ local("uchar", "memory", local_memory, local_memory, 1024) }}
{% if most_registers %}
asm volatile("//HEAD .maxnreg {{ most_registers }}");
{% endif %}
const uint tiles = (uint)(size_t)memory, pixels = tiles + {{ stages * columns * 128 }};
const int thread = get_local_id(0), lane = thread % 32, warp_row = thread / 32 * 16, warp_column = 0;
const uint split = get_group_id(0) % {{ splits }}, tile = get_group_id(0) / {{ splits }};
const {{ index }} batch = tile / {{ size(row_tiles * column_tiles) }};
const {{ index }} first_row = tile / {{ size(column_tiles) }} % {{ size(row_tiles) }} * {{ rows }};
const int first_column = tile % {{ size(column_tiles) }} * {{ columns }};
__global const uint4* const right = (__global const uint4*){{ holes.packed }} + batch * {{ size(steps * padded_columns * 8) }} + first_column * 8;
{% if chained %}
{{ ptx.evict_first("soon_evicted") }}
{% endif %}
{{ ptx.signals("landed", signals, "tiles + %d" % local_memory) }}
#pragma nounroll
for (int slot = 0; slot < {{ signals }}; ++slot) {{ fetch_weights("slot * %d" % together, "slot") }}

{{ halo.find_corner("first_row", "const %s first_pixel" % index) }}
{{ index }} offset[{{ loads }}];
bool is_inside[{{ loads }}];
#pragma unroll
for (int i = 0; i < {{ loads }}; ++i) {
    const {{ index }} pixel = first_pixel + thread / {{ sharing }} + i * {{ threads // sharing }};
    {{ halo.locate("pixel", "offset[i]", "is_inside[i]") }}
    offset[i] += (split * {{ chunks }} + thread % {{ sharing }}) * {{ per_chunk }};
}
uint corner[{{ bands }}];
#pragma unroll
for (int band = 0; band < {{ bands }}; ++band) {
    const {{ index }} row = min(first_row + band * {{ warps_down * 16 }} + warp_row + lane % 16, ({{ index }}){{ size(holes.rows - 1) }});
    {{ halo.find_corner("row", "const %s pixel" % index) }}
    corner[band] = pixels + (pixel - first_pixel) * {{ pitch }} + lane / 16 * 16;
}
{{ await_inputs() }}
#pragma unroll
for (int i = 0; i < {{ loads }}; ++i) {
    const int own = thread / {{ sharing }} + i * {{ threads // sharing }};
    if (i < {{ loads - 1 }} || own < {{ halo.pixels }}) {
        #pragma unroll
        for (int chunk = 0; chunk < {{ chunks }}; chunk += {{ sharing }}) {
            {{ ptx.copy("pixels + own * %d + (thread %% %d + chunk) * 16" % (pitch, sharing), "%s + offset[i] + chunk * %d" % (holes.left, per_chunk), "is_inside[i]") }}
        }
    }
}
{{ ptx.commit_copies() }}
{{ tile_sums.fetch_early() }}
{{ S }} sums[{{ bands }}][{{ blocks }}][4];
#pragma unroll
for (int n = 0; n < {{ bands * blocks * 4 }}; ++n) sums[n / {{ blocks * 4 }}][n / 4 % {{ blocks }}][n % 4] = 0;
{% for band in range(bands) %}
{{ ptx.hold("sums[%d]" % band, blocks, exact) }}
{% endfor %}
{{ ptx.await_signal("landed", 0) }}
{{ ptx.await_copies(0) }}
barrier(CLK_LOCAL_MEM_FENCE);

// One step's pixels are read into registers while the products of the step before still use theirs.
uint left[8][{{ bands }}][4], reach = 0, slot = 0, phase = 0;
{{ read_pixels(0) }}
#pragma nounroll
for (int turn = 0; turn < {{ turns }}; ++turn) {
    const int first = turn * {{ own_steps // turns }};
    {% for step in range(own_steps // turns) %}
    {{ ptx.late("wgmma.fence.sync.aligned") }}
    {% for pair in range(4 * step, [4 * step + 4, pairs] | min) %}
    {% set stage = "first + %d" % step if is_resident else "slot * 2 + %d" % (step % 2) %}
    {% for band in range(bands) %}
    {{ ptx.warpgroup_multiply_registers("sums[%d]" % band, blocks, "left[%d][%d]" % (pair % 8, band), ptx.tile_descriptor("tiles / 16 + (%s) * %d + %d" % (stage, columns * 8, pair % 4 * 2)), exact) }}
    {% endfor %}
    {% endfor %}
    {{ ptx.late("wgmma.commit_group.sync.aligned") }}
    {% if turns > 1 or not loop.last %}
    {{ ptx.late("wgmma.wait_group.sync.aligned 1") }}
    {% if loop.last %}
    const int tap = min(turn + 1, {{ turns - 1 }});
    {{ halo.find_reach("tap", "reach") }}
    {% endif %}
    {{ read_pixels(0 if loop.last else step + 1) }}
    {% if not is_resident and step % 2 == 0 %}
    if (first + {{ step }} > 0 && first + {{ step + stages - 2 }} < {{ own_steps }}) {
        barrier(CLK_LOCAL_MEM_FENCE);
        {{ fetch_weights("first + %d" % (step + stages - 2), "slot ? slot - 1 : %d" % (signals - 1)) }}
    }
    {% elif not is_resident %}
    slot = slot == {{ signals - 1 }} ? 0 : slot + 1;
    phase ^= slot == 0;
    if (first + {{ step + 1 }} < {{ own_steps }}) {{ ptx.await_signal("landed + slot * 8", "phase") }}
    {% endif %}
    {% endif %}
    {% endfor %}
}
{% if chained %}
{{ "barrier(CLK_LOCAL_MEM_FENCE);" if not is_resident }}
{{ ptx.end_signals("landed", signals) }}
{% endif %}
{{ tile_sums.await_products() }}
{{ tile_sums.finish() }}
