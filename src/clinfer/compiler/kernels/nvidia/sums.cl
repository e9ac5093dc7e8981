{# How a tile's sums are made on the tensor cores, and what becomes of them. It is imported with the context. #}
{% import "nvidia/ptx.cl" as ptx %}
{% set S = holes.sum_type %}
{% set blocks = warp_columns // 8 %}
{% macro place_runs(first, band, lower) %}
const {{ index }} row = first_row + {{ band * warps_down * 16 + lower * 8 }} + warp_row + lane / 4;
const int column = first_column + warp_column + lane % 4 * 8 + {{ first * 32 }};
{% endmacro %}

{# One step by warpgroups, from the stage that starts so many times 16 bytes into local memory. Unless it `adds`, it starts the sums. #}
{# A warp waits to start its later products, so what it has to do `meanwhile` comes after the first two. #}
{% macro start_products(stage_start, team_start, adds, meanwhile="") %}
{{ ptx.late("wgmma.fence.sync.aligned") }}
{% for quarter in range(quarters) %}
{% set start = "%s + %d" % (stage_start, quarter * 2) %}
{% for band in range(bands) %}
{{ ptx.warpgroup_multiply("sums[%d]" % band, blocks, ptx.tile_descriptor("%s + %s + %d" % (start, team_start, band * warps_down * 128)), ptx.tile_descriptor("%s + %d" % (start, rows * 8)), S == "int", "1" if quarter else adds) }}
{% endfor %}
{{ meanwhile if quarter == [1, quarters - 1] | min }}
{% endfor %}
{{ ptx.late("wgmma.commit_group.sync.aligned") }}
{% endmacro %}

{% macro await_products() %}
{{ ptx.await_products() }}
{% for band in range(bands) %}
{{ ptx.hold("sums[%d]" % band, blocks, S == "int") }}
{% endfor %}
{% endmacro %}

{% macro fetch_early() %}
{% if fetches_epilogue %}
// What the epilogue reads makes its way from memory beside the operands.
{% for run in runs %}
{% set first = loop.index0 %}
{% for band in range(bands) %}
{% for lower in range(2) %}
{{ holes.fetch_early(place_runs(first, band, lower), "row", "column", 8, run, (band, lower)) }}
{% endfor %}
{% endfor %}
{% endfor %}
{% endif %}
{% endmacro %}

{% macro finish() %}
{% if splits > 1 %}
// {{ splits }} work-groups share the depth. The last to arrive adds up their sums, in a fixed order, and finishes.
{% set fours = bands * blocks %}
__global {{ S }}4* const shares = (__global {{ S }}4*){{ shares }} + ({{ index }})tile * {{ splits * fours * threads }} + thread;
#pragma unroll
for (int n = 0; n < {{ fours }}; ++n) {
    const {{ S }}* const four = sums[n / {{ blocks }}][n % {{ blocks }}];
    shares[(split * {{ fours }} + n) * {{ threads }}] = ({{ S }}4)(four[0], four[1], four[2], four[3]);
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
        float share[4];
        {{ S }}* const four = sums[n / {{ blocks }}][n % {{ blocks }}];
        asm volatile("ld.global.cg.v4.f32 { %0, %1, %2, %3}, [%4];" : "=f"(share[0]), "=f"(share[1]), "=f"(share[2]), "=f"(share[3]) : "l"(shares + (other * {{ fours }} + n) * {{ threads }}));
        #pragma unroll
        for (int part = 0; part < 4; ++part) four[part] = other ? four[part] + as_{{ S }}(share[part]) : as_{{ S }}(share[part]);
    }
}
{% endif %}
{% if patches %}
__local float* const patch = (__local float*)memory;
barrier(CLK_LOCAL_MEM_FENCE);
{% endif %}

{# What a column's rows share stays in registers between them. So where no test parts the rows, a run of each goes in turn. #}
{% for some in (runs | batch(1) if whole_tiles else [runs]) %}
{% set first = loop.index0 %}
{% for band in range(bands) %}
{% for lower in range(2) %}
{
    {{ place_runs(first, band, lower) }}
    {% for run in range(first, first + some | length) %}
    const {{ S }}8 run{{ run }} = ({{ S }}8)({% for n in range(8) %}sums[{{ band }}][{{ run * 4 + n // 2 }}][{{ lower * 2 + n % 2 }}]{{ ");" if loop.last else ", " }}{% endfor %}

    {% endfor %}
    if ({{ "1" if whole_tiles else "row < " ~ size(holes.rows) }}) {
        {{ holes.finish_runs("row", "column", some, 8, 32, columns, (band, lower)) }}
    }
}
{% endfor %}
{% endfor %}
{% endfor %}
{% if patches %}
{{ patches.slide(threads) }}
{% endif %}
{% endmacro %}
