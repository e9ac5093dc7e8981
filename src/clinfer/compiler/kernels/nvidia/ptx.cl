{# The PTX instructions that the tensor-core kernels use. Local memory is addressed by 32-bit offsets. #}

{# Copy 4, 8 or 16 bytes to local memory in the background, or write zeros there and read nothing. #}
{% macro copy(target, source, wanted=none, reused=false, policy=none, bytes=16) -%}
{% set is_masked = wanted not in (none, "1") %}
{% set operands = [("r", target), ("l", source)] + [("r", "%s ? %d : 0" % (wanted, bytes))] * is_masked + [("l", policy)] * (policy is not none) %}
asm volatile("cp.async.{{ 'ca' if reused or bytes < 16 else 'cg' }}.shared.global{{ '.L2::cache_hint' if policy }} [%0], [%1], {{ bytes }}{% for n in range(2, operands | length) %}, %{{ n }}{% endfor %};" :: {% for kind, value in operands %}"{{ kind }}"({{ value }}){{ ", " if not loop.last }}{% endfor %} : "memory");
{%- endmacro %}

{# Declares a policy for a chain's weights, which would else push its code out of the cache. #}
{% macro evict_first(name) %}
ulong {{ name }};
asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"({{ name }}));
{% endmacro %}

{# For the target of a copy with a policy. CUDA 13's assembler makes that illegal if it can split off a part that a warp shares. #}
{% macro in_one_piece(address) -%}
asm("and.b32 %0, %0, 0xffffff;" : "+r"({{ address }}));
{%- endmacro %}

{% macro commit_copies() -%}
asm volatile("cp.async.commit_group;" ::: "memory");
{%- endmacro %}

{% macro await_copies(pending) -%}
asm volatile("cp.async.wait_group {{ pending }};" ::: "memory");
{%- endmacro %}

{# Four 8 x 8 matrices of halves. Each lane gives the address of one of their rows. #}
{% macro load_matrices(words, address, transposed=false) -%}
asm volatile("ldmatrix.sync.aligned.m8n8.x4{{ '.trans' if transposed }}.shared.b16 { %0, %1, %2, %3}, [%4];" : {% for n in range(4) %}"=r"({{ words }}[{{ n }}]){{ ", " if not loop.last }}{% endfor %} : "r"({{ address }}) : "memory");
{%- endmacro %}

{# 16 x 8 sums. Lane l holds columns 2 (l % 4) and the next, of rows l / 4 and 8 below. #}
{% macro multiply(sums, left, right_low, right_high, exact=false) -%}
asm volatile("mma.sync.aligned.{{ 'm16n8k32.row.col.s32.u8.s8.s32' if exact else 'm16n8k16.row.col.f32.f16.f16.f32' }} { %0, %1, %2, %3}, { %4, %5, %6, %7}, { %8, %9}, { %0, %1, %2, %3};" : {% for n in range(4) %}"+{{ 'r' if exact else 'f' }}"({{ sums }}[{{ n }}]){{ ", " if not loop.last }}{% endfor %} : {% for n in range(4) %}"r"({{ left }}[{{ n }}]), {% endfor %}"r"({{ right_low }}), "r"({{ right_high }}));
{%- endmacro %}

{# What follows assembles only for sm_90a, so it stays a comment until the program is loaded again. #}
{% macro sums_of(sums, blocks, exact=false) -%}
{% for n in range(4 * blocks) %}"+{{ 'r' if exact else 'f' }}"({{ sums }}[{{ n // 4 }}][{{ n % 4 }}]){{ ", " if not loop.last }}{% endfor %}
{%- endmacro %}

{# 64 x 8 blocks sums, by four warps, from tiles in local memory with 128-byte swizzled rows. Unless it `adds`, it starts them. #}
{% macro warpgroup_multiply(sums, blocks, left, right, exact=false, adds="1") -%}
asm volatile("//LATE { .reg .pred p; setp.ne.b32 p, %{{ 4 * blocks + 2 }}, 0; wgmma.mma_async.sync.aligned.m64n{{ 8 * blocks }}{{ 'k32.s32.u8.s8' if exact else 'k16.f32.f16.f16' }} { {% for n in range(4 * blocks) %}%{{ n }}{{ ", " if not loop.last }}{% endfor %} }, %{{ 4 * blocks }}, %{{ 4 * blocks + 1 }}, p{{ "" if exact else ", 1, 1, 0, 0" }}; }" : {{ sums_of(sums, blocks, exact) }} : "l"({{ left }}), "l"({{ right }}), "r"({{ adds }}) : "memory");
{%- endmacro %}

{# The same with the left operand in registers. A `transposed` right one has its rows along the columns of the sums. #}
{% macro warpgroup_multiply_registers(sums, blocks, left, right, exact=false, transposed=false) -%}
asm volatile("//LATE wgmma.mma_async.sync.aligned.m64n{{ 8 * blocks }}{{ 'k32.s32.u8.s8' if exact else 'k16.f32.f16.f16' }} { {% for n in range(4 * blocks) %}%{{ n }}{{ ", " if not loop.last }}{% endfor %} }, { {% for n in range(4) %}%{{ 4 * blocks + n }}{{ ", " if not loop.last }}{% endfor %} }, %{{ 4 * blocks + 4 }}, 1{{ "" if exact else ", 1, 1, %d" % transposed }};" : {{ sums_of(sums, blocks, exact) }} : {% for n in range(4) %}"r"({{ left }}[{{ n }}]), {% endfor %}"l"({{ right }}) : "memory");
{%- endmacro %}

{# The assembler may move a conversion of the sums to before the wait, but moves nothing past a profiler's event. #}
{% macro await_products() -%}
{{ late("wgmma.wait_group.sync.aligned 0; pmevent 0") }}
{%- endmacro %}

{# Starts the caller's products, and waits for their sums. #}
{% macro warpgroup_products(sums, blocks, meanwhile="") -%}
{{ hold(sums, blocks) }}
{{ late("wgmma.fence.sync.aligned") }}
{{ caller() }}
{{ late("wgmma.commit_group.sync.aligned") }}
{{ meanwhile }}
{{ await_products() }}
{{ hold(sums, blocks) }}
{% endmacro %}

{# Declares `count` signals, 8 bytes apart, that end at `end`. Each goes off after so many arrivals, and then serves again. #}
{% macro signals(name, count, end, arrivals="1") %}
const uint {{ name }} = {{ end }} - {{ 8 * count }};
if (get_local_id(0) < {{ count }}) asm volatile("//LATE mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"({{ name }} + 8 * (uint)get_local_id(0)), "r"({{ arrivals }}) : "memory");
{{ late("fence.proxy.async.shared::cta") }}
barrier(CLK_LOCAL_MEM_FENCE);
{% endmacro %}

{# A chain's next member takes the same local memory. A barrier must have followed the last wait for them. #}
{% macro end_signals(name, count) -%}
if (get_local_id(0) < {{ count }}) asm volatile("//LATE mbarrier.inval.shared::cta.b64 [%0];" :: "r"({{ name }} + 8 * (uint)get_local_id(0)) : "memory");
{%- endmacro %}

{% macro meet_in_warp() -%}
asm volatile("bar.warp.sync -1;" ::: "memory");
{%- endmacro %}

{% macro arrive(signal) -%}
asm volatile("//LATE mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"({{ signal }}) : "memory");
{%- endmacro %}

{# The signal also waits for this work-item's copies so far. That must be said before its last arrival. #}
{% macro signal_copies(signal) -%}
asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" :: "r"({{ signal }}) : "memory");
{%- endmacro %}

{# One work-item says how much a signal is to wait for, and has the copy engine bring that to local memory. #}
{% macro expect_bytes(signal, bytes) -%}
asm volatile("//LATE mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"({{ signal }}), "r"({{ bytes }}) : "memory");
{%- endmacro %}

{% macro copy_bulk(target, source, bytes, signal, policy=none) -%}
asm volatile("//LATE cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes{{ '.L2::cache_hint' if policy }} [%0], [%1], %2, [%3]{{ ', %4' if policy }};" :: "r"({{ target }}), "l"({{ source }}), "r"({{ bytes }}), "r"({{ signal }}){{ ', "l"(%s)' % policy if policy }} : "memory");
{%- endmacro %}

{# A warp describes a matrix of bytes to the copy engine, for swizzled tiles 128 wide. It drafts the map in 128 bytes of local memory. #}
{% macro map_matrix(map, draft, start, rows, width, pitch, tile_rows) %}
asm volatile("st.shared.b32 [%0], 0;" :: "r"({{ draft }} + 4 * lane) : "memory");
{{ meet_in_warp() }}
if (lane == 0) {
    {% for field, value in [("global_address.shared::cta.b1024.b64 [%0]", start), ("global_stride.shared::cta.b1024.b64 [%0], 0", pitch)] %}
    asm volatile("//LATE tensormap.replace.tile.{{ field }}, %1;" :: "r"({{ draft }}), "l"((ulong)({{ value }})) : "memory");
    {% endfor %}
    {% for extent in (width, rows) %}
    asm volatile("//LATE tensormap.replace.tile.global_dim.shared::cta.b1024.b32 [%0], {{ loop.index0 }}, %1;" :: "r"({{ draft }}), "r"((uint)({{ extent }})) : "memory");
    {% endfor %}
    {% for field, value in [("rank", 1), ("box_dim", "0, 128"), ("box_dim", "1, %d" % tile_rows), ("element_stride", "0, 1"), ("element_stride", "1, 1"), ("elemtype", 0), ("swizzle_mode", 3)] %}
    asm volatile("//LATE tensormap.replace.tile.{{ field }}.shared::cta.b1024.b32 [%0], {{ value }};" :: "r"({{ draft }}) : "memory");
    {% endfor %}
}
{{ meet_in_warp() }}
asm volatile("//LATE tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [%0], [%1], 128;" :: "l"({{ map }}), "r"({{ draft }}) : "memory");
asm volatile("//LATE fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" :: "l"({{ map }}) : "memory");
{{ late("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0") }}  // some assemblers let a copy pass that fence
{% endmacro %}

{# What lies outside the matrix arrives as zeros, and counts as landed. #}
{% macro copy_tile(target, map, byte, row, signal) -%}
asm volatile("//LATE cp.async.bulk.tensor.2d.shared::cluster.global.tile.mbarrier::complete_tx::bytes [%0], [%1, { %2, %3}], [%4];" :: "r"({{ target }}), "l"({{ map }}), "r"({{ byte }}), "r"((int){{ row }}), "r"({{ signal }}) : "memory");
{%- endmacro %}

{# `phase` is odd for a signal's second use, and so on. A copy that never lands ends the kernel. #}
{% macro await_signal(signal, phase) -%}
asm volatile("//LATE { .reg .pred p; .reg .u32 n; mov.u32 n, 0; LOOK: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra.uni LANDED; add.u32 n, n, 1; setp.lt.u32 p, n, 0x100000; @p bra.uni LOOK; trap; LANDED: }" :: "r"({{ signal }}), "r"({{ phase }}) : "memory");
{%- endmacro %}

{# Declares which four warps these are. After a shuffle the compiler knows that their lanes agree, and describes tiles once for all. #}
{% macro team(name, threads) %}
uint {{ name }} = 0;
{% if threads > 128 %}
asm("shfl.sync.idx.b32 %0, %1, 0, 31, -1;" : "=r"({{ name }}) : "r"((uint)get_local_id(0) / 128));
{% endif %}
{% endmacro %}

{# Of a tile that starts so many times 16 bytes into local memory. #}
{% macro tile_descriptor(start) -%}
as_ulong((uint2)({{ start }} + (1 << 16), 64 | 1 << 30))
{%- endmacro %}

{% macro late(instruction) -%}
asm volatile("//LATE {{ instruction }};" ::: "memory");
{%- endmacro %}

{# Keeps the compiler from using sums before this point. #}
{% macro hold(sums, blocks, exact=false) -%}
asm volatile("" : {{ sums_of(sums, blocks, exact) }} :: "memory");
{%- endmacro %}
