// {{ parts }} work-groups share up to {{ sequences }} sequences in one direction, each with {{ units }} units. Their work-items cut the depth of the
// states' product with the weights into {{ slices }} slices, and then update a unit of a sequence each.
{% if stepwise %}
// A launch is one step, which finds the states in the history.
{% else %}
// The weights stay in registers. States go round through words that were marked as missing, so each is its own signal.
{% endif %}
{% import "routines/cells.cl" as cells %}
{% import "nvidia/ptx.cl" as ptx %}
{% set per_chunk = 8 if on_cores else 4 %}
{% set chunks = slices * depth // per_chunk %}
{% set pitch = chunks + (4 - chunks) % 8 %}
{% set line = gates * units + 4 %}
{% set own_cells = (sequences * units + threads - 1) // threads %}
{% set sent = parts * units // per_chunk %}
{% from "gpu/turns.cl" import unrolled %}
{% macro each_cell() %}
{{ unrolled("own", own_cells) }} {
    const int member = (thread + own * {{ threads }}) / {{ units }}, unit = first_unit + thread % {{ units }};
    const {{ index }} item = first_item + member, row = way * {{ size(batch) }} + item;
    if (member < members) {
        {{ caller() }}
    }
}
{% endmacro %}
{% macro is_real(unit="unit") %}{{ 1 if parts * units == hidden else "%s < %d" % (unit, hidden) }}{% endmacro %}
{% macro time_of(step, length="length[own]") %}({{ 1 if options.direction == "reverse" else "way" }} && {{ step }} < {{ length }} ? {{ length }} - 1 - ({{ step }}) : {{ step }}){% endmacro %}
{% macro in_history(time, row, unit) %}{{ history }}[(({{ index }}){{ time }} * {{ size(ways * batch) }} + {{ row }}) * {{ hidden }} + {{ unit }}]{% endmacro %}
{% macro halved(value) %}(ushort){{ helper("pack_halves") }}({{ value }}, 0.0f){% endmacro %}
{% macro keep(member, unit, value) %}
{% if on_cores %}
((__local ushort*)states)[{{ member }} * {{ 8 * pitch }} + {{ unit }}] = {{ halved(value) }};
{% else %}
((__local float*)states)[{{ member }} * {{ 4 * pitch }} + {{ unit }}] = {{ value }};
{% endif %}
{% endmacro %}
{# The depth and the unit count from the work-item's first, so that an unrolled loop needs one address. #}
{% macro weight(k, gate, unit=0) -%}
{% set at = "(%s) * %d + %s * %d + %s" % (k, gates * hidden, gate, hidden, unit) %}
{% set read = "((__global const ushort*)own_weights)[%s]" if on_cores else "vload_half(%s, own_weights)" if in_halves else "own_weights[%s]" %}
({{ 1 if slices * depth == hidden else "first_k + %s < %d" % (k, hidden) }} && {{ is_real("first_unit + place + %s" % unit) }} ? {{ read % at }} : 0)
{%- endmacro %}
{% set coming_at = (helper("unpack_halves") ~ "(coming[own][{}]).x" if driven_by_halves else "as_float(coming[own][{}])").format %}
{# As bits, since to convert them would be to wait. #}
{% macro read_driven(step) %}
{{ unrolled("gate", gates) }} coming[own][gate] = {{ is_real() }} && {{ step }} < length[own] ? ((__global const {{ "ushort" if driven_by_halves else "uint" }}*){{ driven }})[(({{ time_of(step) }} * {{ size(batch) }} + item) * {{ ways }} + way) * {{ gates * hidden }} + gate * {{ hidden }} + unit] : 0;
{% endmacro %}
{{ local("uint4", "states", sequences * pitch, 16 * sequences * pitch) }}
{{ local("float", "shares", slices * sequences * line, 4 * slices * sequences * line) }}
const int thread = get_local_id(0), first_unit = get_group_id(0) % {{ parts }} * {{ units }};
const int team = get_group_id(0) / {{ parts }} % {{ size(teams) }};
const int launch = {{ "get_group_id(0) / %s" % size(parts * teams) if stepwise else 0 }}, first_step = launch / {{ 1 + resets_first }};
const int end_step = {{ "min(first_step + 1, %s)" % size(steps) if stepwise else size(steps) }};
{% if on_cores %}
const int lane = thread % 32, slice = thread / 32 / {{ units // 16 }}, place = thread / 32 % {{ units // 16 }} * 16 + lane / 4;
const int first_k = slice * {{ depth }} + lane % 4 * 8;
{% else %}
const int slice = thread / {{ units }}, place = thread % {{ units }}, first_k = slice * 4;
{% endif %}
{% if exchange %}
bool is_stalled = false;
{% endif %}
{% if teams == jobs %}
const int job = team;
{% else %}
for (int job = team; job < {{ size(jobs) }}; job += {{ size(teams) }})
{% endif %}
{
    const int way = job % {{ ways }};
    const {{ index }} first_item = job / {{ ways }} * {{ size(share) }};
    const int members = min(({{ index }}){{ size(share) }}, {{ size(batch) }} - first_item);
    __global const {{ "half" if in_halves else "float" }}* const own_weights = {{ weights }} + ((way * {{ hidden }} + first_k) * {{ gates * hidden }} + first_unit + place);
    {% if on_cores %}
    uint held[{{ depth // 16 }}][{{ gates }}][4];
    {{ unrolled("n", depth // 16 * gates * 4) }} {
        const int sixteen = n / {{ gates * 4 }}, gate = n / 4 % {{ gates }}, unit = n % 2 * 8;
        const int k = sixteen / 2 * 32 + sixteen % 2 * 4 + n / 2 % 2 * 2;
        held[sixteen][gate][n % 4] = {{ weight("k", "gate", "unit") }} | (uint){{ weight("k + 1", "gate", "unit") }} << 16;
    }
    {% elif not stepwise %}
    float held[{{ depth }}][{{ gates }}];
    {{ unrolled("n", depth * gates) }} {
        const int k = n / {{ 4 * gates }} * {{ 4 * slices }} + n / {{ gates }} % 4;
        held[n / {{ gates }}][n % {{ gates }}] = {{ weight("k", "n %% %d" % gates) }};
    }
    {% endif %}
    for (int at = thread; at < {{ sequences * slices * depth }}; at += {{ threads }}) {
        const int member = at / {{ slices * depth }}, unit = at % {{ slices * depth }};
        const {{ index }} item = first_item + member, row = way * {{ size(batch) }} + item;
        float value = 0.0f;
        if (member < members && unit < {{ hidden }}) value = first_step ? {{ in_history(time_of("first_step - 1", "%s[item]" % lengths), "row", "unit") }} : {{ first_h }}[row * {{ hidden }} + unit];
        {% if resets_first %}
        if (member < members && unit < {{ hidden }} && launch % 2 && first_step < end_step) value = {{ sums }}[(row * 3 + 1) * {{ hidden }} + unit];
        {% endif %}
        {{ watch("value") }}
        {{ keep("member", "unit", "value") }}
    }
    int length[{{ own_cells }}];
    uint coming[{{ own_cells }}][{{ gates }}];
    float state[{{ own_cells }}], cell[{{ own_cells }}], offset[{{ gates }}], peephole[3];
    {
        const int unit = min(first_unit + thread % {{ units }}, {{ hidden - 1 }});
        {{ unrolled("gate", gates) }} offset[gate] = {{ bias }}[(way * {{ gates }} + gate) * {{ hidden }} + unit];
        {{ unrolled("gate", 3) }} peephole[gate] = {{ peepholes }}[(way * 3 + gate) * {{ hidden }} + unit];
    }
    {% call each_cell() %}
    length[own] = {{ lengths }}[item];
    state[own] = {{ is_real() }} ? (first_step ? {{ last_h }} : {{ first_h }})[row * {{ hidden }} + unit] : 0.0f;
    cell[own] = {{ is_real() }} ? (first_step ? {{ last_c }} : {{ first_c }})[row * {{ hidden }} + unit] : 0.0f;
    {{ read_driven("first_step") }}
    {% endcall %}

    #pragma unroll 1
    for (int step = first_step; step < end_step; ++step) {
        barrier(CLK_LOCAL_MEM_FENCE);
        {% if on_cores %}
        for (int first = 0; first < {{ 8 if sequences == 8 else "members" }}; first += 8) {
            float sums[{{ gates }}][4] = {0};
            {{ unrolled("k", depth // 32) }} {
                const uint4 own = states[(first + lane / 4) * {{ pitch }} + slice * {{ depth // 8 }} + k * 4 + lane % 4];
                {{ unrolled("gate", gates) }} {{ ptx.multiply("sums[gate]", "held[2 * k][gate]", "own.s0", "own.s1") }}
                {{ unrolled("gate", gates) }} {{ ptx.multiply("sums[gate]", "held[2 * k + 1][gate]", "own.s2", "own.s3") }}
            }
            {{ unrolled("n", 4 * gates) }} shares[(slice * {{ sequences }} + first + lane % 4 * 2 + n % 2) * {{ line }} + n / 4 * {{ units }} + place + n / 2 % 2 * 8] = sums[n / 4][n % 4];
        }
        {% else %}
        float sums[{{ sequences }}][{{ gates }}] = {0};
        #pragma unroll{{ " 1" if stepwise }}
        for (int k = 0; k < {{ depth // 4 }}; ++k) {
            float four[4][{{ gates }}];
            {{ unrolled("n", 4 * gates) }} four[n / {{ gates }}][n % {{ gates }}] = {{ weight("k * %d + n / %d" % (4 * slices, gates), "n %% %d" % gates) if stepwise else "held[4 * k + n / %d][n %% %d]" % (gates, gates) }};
            {{ unrolled("member", sequences) }} {
                const float4 own = as_float4(states[member * {{ pitch }} + k * {{ slices }} + slice]);
                {{ unrolled("gate", gates) }} sums[member][gate] = sums[member][gate]{% for n in range(4) %} + own.s{{ n }} * four[{{ n }}][gate]{% endfor %};
            }
        }
        {{ unrolled("n", sequences * gates) }} shares[(slice * {{ sequences }} + n / {{ gates }}) * {{ line }} + n % {{ gates }} * {{ units }} + place] = sums[n / {{ gates }}][n % {{ gates }}];
        {% endif %}
        barrier(CLK_LOCAL_MEM_FENCE);

        {% call each_cell() %}
        float total[{{ gates }}];
        {{ unrolled("gate", gates) }} total[gate] = offset[gate];
        #pragma unroll{{ " 1" if few_registers }}
        for (int other = 0; other < {{ slices }}; ++other) {
            {{ unrolled("gate", gates) }} total[gate] += shares[(other * {{ sequences }} + member) * {{ line }} + gate * {{ units }} + thread % {{ units }}];
        }
        {% if resets_first %}
        // A step is two launches. The first leaves the update gate's sum, and the states once they are reset.
        __global float* const between = {{ sums }} + (row * 3 * {{ hidden }} + min(unit, {{ hidden - 1 }}));
        if (launch % 2 == 0) {
            if ({{ is_real() }}) between[0] = total[0], between[{{ hidden }}] = state[own] * {{ cells.activated(options, "float", 0, coming_at(1) ~ " + total[1]") }};
            continue;
        }
        total[0] = between[0];
        {% endif %}
        {{ cells.update(options, "float", coming_at, "total[{}]".format, "peephole[{}]".format, "state[own]", "cell[own]") }}
        const bool runs = {{ is_real() }} && step < length[own];
        if (runs) state[own] = result{{ ", cell[own] = after" if options.cell == "LSTM" }};
        {% if exchange %}
        const {{ index }} sent = (({{ index }})step * {{ size(ways * batch) }} + row) * {{ parts * units }} + unit;
        {% if on_cores %}
        asm volatile("st.relaxed.gpu.global.u16 [%0], %1;" :: "l"((__global ushort*){{ exchange }} + sent), "h"({{ halved("state[own]") }}) : "memory");
        {% else %}
        asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" :: "l"({{ exchange }} + sent), "r"(min(as_uint(state[own]), 0xfffffffeu)) : "memory");
        {% endif %}
        {% elif not stepwise %}
        {{ keep("member", "unit", "state[own]") }}
        {% endif %}
        {{ watch("state[own]") }}
        if ({{ is_real() }}) {{ in_history(time_of("step"), "row", "unit") }} = runs ? result : 0.0f;
        {% if not stepwise %}
        {{ read_driven("step + 1") }}
        {% endif %}
        {% endcall %}
        {% if exchange %}
        {% set own_chunks = (sequences * sent + threads - 1) // threads %}
        if (step + 1 < end_step) {
            __global const uint4* const from = (__global const uint4*){{ exchange }} + (({{ index }})step * {{ size(ways * batch) }} + way * {{ size(batch) }} + first_item) * {{ sent }} + thread;
            uint4 got[{{ own_chunks }}];
            bool is_missing[{{ own_chunks }}];
            {{ unrolled("n", own_chunks) }} got[n] = 0xffffffffu, is_missing[n] = thread + n * {{ threads }} < members * {{ sent }};
            for (uint looks = 1, waits = 1; waits; ++looks) {
                {{ unrolled("n", own_chunks) }} {
                    uint a = got[n].x, b = got[n].y, c = got[n].z, d = got[n].w;
                    if (is_missing[n]) asm volatile("ld.relaxed.gpu.global.v4.u32 { %0, %1, %2, %3}, [%4];" : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "l"(from + n * {{ threads }}) : "memory");
                    got[n] = (uint4)(a, b, c, d);
                }
                waits = 0;
                {{ unrolled("n", own_chunks) }} {
                    {% if on_cores %}
                    const uint4 full = (got[n] & 0x7fff7fffu) + 0x10001u & got[n];
                    waits |= is_missing[n] &= ((full.x | full.y | full.z | full.w) & 0x80008000u) != 0;
                    {% else %}
                    waits |= is_missing[n] &= max(max(got[n].x, got[n].y), max(got[n].z, got[n].w)) == 0xffffffffu;
                    {% endif %}
                }
                is_stalled = is_stalled || {{ helper("gives_up", "uint") }}(looks, status, {{ stall }});
                waits &= !is_stalled;
            }
            {{ unrolled("n", own_chunks) }} {
                const int at = thread + n * {{ threads }};
                if (at < members * {{ sent }}) states[at / {{ sent }} * {{ pitch }} + at % {{ sent }}] = got[n];
            }
        }
        {% endif %}
    }
    {% call each_cell() %}
    if ({{ is_real() }}) {{ last_h }}[row * {{ hidden }} + unit] = state[own], {{ last_c }}[row * {{ hidden }} + unit] = cell[own];
    {% endcall %}
    barrier(CLK_LOCAL_MEM_FENCE);
}
