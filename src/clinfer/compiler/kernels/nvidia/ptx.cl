{# The PTX instructions that the tensor-core kernels use. Local memory is addressed by 32-bit offsets. #}

{# Copy 16 bytes to local memory in the background, or write zeros there and read nothing. #}
{% macro copy(target, source, wanted=none, reused=false, policy=none) -%}
{% set is_masked = wanted not in (none, "1") %}
{% set operands = [("r", target), ("l", source)] + [("r", wanted ~ " ? 16 : 0")] * is_masked + [("l", policy)] * (policy is not none) %}
asm volatile("cp.async.{{ 'ca' if reused else 'cg' }}.shared.global{{ '.L2::cache_hint' if policy }} [%0], [%1], 16{% for n in range(2, operands | length) %}, %{{ n }}{% endfor %};" :: {% for kind, value in operands %}"{{ kind }}"({{ value }}){{ ", " if not loop.last }}{% endfor %} : "memory");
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

{# The same with the left operand in registers, and a right one whose rows run along the columns of the sums. #}
{% macro warpgroup_multiply_registers(sums, blocks, left, right) -%}
asm volatile("//LATE wgmma.mma_async.sync.aligned.m64n{{ 8 * blocks }}k16.f32.f16.f16 { {% for n in range(4 * blocks) %}%{{ n }}{{ ", " if not loop.last }}{% endfor %} }, { {% for n in range(4) %}%{{ 4 * blocks + n }}{{ ", " if not loop.last }}{% endfor %} }, %{{ 4 * blocks + 4 }}, 1, 1, 1, 1;" : {{ sums_of(sums, blocks) }} : {% for n in range(4) %}"r"({{ left }}[{{ n }}]), {% endfor %}"l"({{ right }}) : "memory");
{%- endmacro %}

{# Starts the caller's products, and waits for their sums. #}
{% macro warpgroup_products(sums, blocks) -%}
{{ hold(sums, blocks) }}
{{ late("wgmma.fence.sync.aligned") }}
{{ caller() }}
{{ late("wgmma.commit_group.sync.aligned") }}
{{ late("wgmma.wait_group.sync.aligned 0") }}
{{ hold(sums, blocks) }}
{% endmacro %}

{% macro tile_descriptor(address) -%}
(ulong)((({{ address }}) & 0x3FFFF) >> 4) | 1ul << 16 | 64ul << 32 | 1ul << 62
{%- endmacro %}

{% macro late(instruction) -%}
asm volatile("//LATE {{ instruction }};" ::: "memory");
{%- endmacro %}

{# Keeps the compiler from using sums before this point. #}
{% macro hold(sums, blocks, exact=false) -%}
asm volatile("" : {{ sums_of(sums, blocks, exact) }} :: "memory");
{%- endmacro %}
