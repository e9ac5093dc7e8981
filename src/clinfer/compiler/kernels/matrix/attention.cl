{% from "gpu/turns.cl" import in_turn %}
// A work-group takes {{ rows }} queries of one head, and passes the keys by in tiles of {{ keys }}, keeping a running softmax.
// Keys and values lie in local memory as the matrix unit takes weights. A lane's scores and sums all belong to one query.
{% set depth_blocks = (holes.depth + unit.k - 1) // unit.k %}
{% set key_blocks = keys // unit.m %}
{% set feature_blocks = features // unit.m %}
{% set sharers = unit.lanes // unit.n %}
{% set own = unit.d_length %}
{# An operand for the unit, with zeros for what lies past the last key or feature. #}
{% macro gather(name, target, position, feature, positions, length) %}
{% set elements = unit.b_length if name == "query" else unit.a_length %}
{# Whole words, where they can be: a compiler gives each half that is read apart a register. #}
{% set step = 1 if runs[name] | rejectattr("is_in_words") | list else 2 %}
{% set scalar = "uint" if step == 2 else "ushort" %}
{
    {{ vector(scalar, elements // step) }} bits = 0;
    __global const half* from;
    {% for run in runs[name] %}
    if ({{ position }} + {{ run.position }} < {{ size(positions) }} && {{ feature }} + {{ run.feature }} < {{ length }}) {
        const int position = {{ position }} + {{ run.position }};
        {{ holes.point(name, "position", "from") }}
        bits.s{% for element in run.elements[::step] %}{{ "%x" % (element // step) }}{% endfor %} = *(__global const {{ vector(scalar, run.elements | length // step) }}*)(from + {{ feature }} + {{ run.feature }});
    }
    {% endfor %}
    {{ target }} = as_{{ vector("uint", elements // 2) }}(bits);
}
{% endmacro %}
{# Intel's compiler unrolls too late to keep an array in registers, so loops over them are written out. #}
{% macro each(name, count, is_loop=false) %}
{% if is_loop %}
#pragma unroll 1
for (int {{ name }} = 0; {{ name }} < {{ count }}{{ ' + zero' if not device.twins }}; ++{{ name }}) {
    {{ caller() }}
}
{% else %}
{% for number in range(count) %}
{
    const int {{ name }} = {{ number }};
    {{ caller() }}
}
{% endfor %}
{% endif %}
{% endmacro %}
{% macro across_lanes(name, combine) %}
exchange[thread] = {{ name }};
barrier(CLK_LOCAL_MEM_FENCE);
{{ name }} = exchange[thread - lane + own_row];
{% for other in range(1, sharers) %}
{{ name }} = {{ combine % (name, "exchange[thread - lane + own_row + %d]" % (other * unit.n)) }};
{% endfor %}
{% endmacro %}
{% set key_slots = depth_blocks * key_blocks * unit.owners %}
{% set value_slots = keys // unit.k * feature_blocks * unit.owners %}
{{ local(instruction.a, "key_tile", key_slots, 2 * unit.a_length * key_slots) }}
{{ local(instruction.a, "value_tile", value_slots, 2 * unit.a_length * value_slots) }}
{% if sharers > 1 %}
{{ local("float", "exchange", threads, 4 * threads) }}
{% endif %}
{% if unit.copies > 1 %}
{{ local("uint4", "shared_weights", threads * key_blocks, 16 * threads * key_blocks) }}
{% endif %}
{{ instruction.opening() }}
{{ instruction.places("lane", unit.b, "own_depth", "own_row") }}
{{ instruction.places("lane", unit.weight, "a_m", "a_k") }}
const {{ index }} batch = get_group_id(0) / {{ size(strips * parts) }};
const int wanted = get_group_id(0) / {{ parts }} % {{ size(strips) }} * {{ rows }} + subgroup * {{ unit.n }} + own_row;
const int row = min(wanted, {{ size(holes.rows - 1) }}), first_feature = get_group_id(0) % {{ parts }} * {{ features }};
const int first_own = lane / {{ unit.n }} * {{ own }};

{% set read_query = gather("query", "queries[block]" if holds_queries else "query", "row", "block * %d + own_depth" % unit.k, holes.rows, holes.depth) %}
{% if holds_queries %}
{{ instruction.b }} queries[{{ depth_blocks }}];
{% call each("block", depth_blocks) %}{{ read_query }}{% endcall %}
{% endif %}
float greatest = -MAXFLOAT, total = 0.0f;
{{ instruction.sums }} mixed[{{ feature_blocks }}];
{% call each("j", feature_blocks) %}mixed[j] = 0.0f;{% endcall %}
#pragma unroll 1
for (int first_key = 0; first_key < {{ size(holes.keys) }}; first_key += {{ keys }}) {
    // A compiler that knew this to be 0 would work out addresses and queries beforehand, and run out of registers.
    const int zero = first_key * ((int)get_num_groups(1) - 1), owner = lane % {{ unit.owners }} + zero;
    #pragma unroll 1
    for (int block = thread / {{ unit.owners }} + zero; block < {{ key_slots // unit.owners }}; block += {{ threads // unit.owners }})
    {{ gather("key", "key_tile[block * %d + owner]" % unit.owners, "first_key + block %% %d * %d + a_m" % (key_blocks, unit.m), "block / %d * %d + a_k" % (key_blocks, unit.k), holes.keys, holes.depth) }}
    #pragma unroll 1
    for (int block = thread / {{ unit.owners }} + zero; block < {{ value_slots // unit.owners }}; block += {{ threads // unit.owners }})
    {{ gather("value", "value_tile[block * %d + owner]" % unit.owners, "first_key + block / %d * %d + a_k" % (feature_blocks, unit.k), "first_feature + block %% %d * %d + a_m" % (feature_blocks, unit.m), holes.keys, holes.columns) }}
    barrier(CLK_LOCAL_MEM_FENCE);

    {{ instruction.sums }} dots[{{ key_blocks }}];
    {% call each("j", key_blocks) %}dots[j] = 0.0f;{% endcall %}
    {% call each("block", depth_blocks, device.twins or not holds_queries) %}
        {% if holds_queries %}
        const {{ instruction.b }} query = queries[block];
        {% else %}
        {{ instruction.b }} query;
        {{ read_query }}
        {% endif %}
        {% call each("j", key_blocks, device.twins) %}{{ instruction.multiply("dots[j]", "key_tile[(block * %d + j) * %d + owner]" % (key_blocks, unit.owners), "query") }}{% endcall %}
    {% endcall %}

    float scores[{{ key_blocks * own }}], top = greatest;
    {% call each("j", key_blocks) %}{% for e in range(own) %}scores[j * {{ own }} + {{ e }}] = dots[j].s{{ e }}{{ ";" if loop.last else ", " }}{% endfor %}{% endcall %}

    {% call each("n", key_blocks * own) %}
        const int wanted_key = first_key + n / {{ own }} * {{ unit.m }} + first_own + n % {{ own }}, key = {{ "wanted_key" if holes.keys % keys == 0 else "min(wanted_key, %s)" % size(holes.keys - 1) }};
        float score = scores[n];
        {{ holes.score("row", "key", 1, "score") }}
        top = fmax(top, scores[n] = key == wanted_key ? score : -INFINITY);
    {% endcall %}
    {% if sharers > 1 %}
    {{ across_lanes("top", "fmax(%s, %s)") }}
    {% endif %}
    const float fade = native_exp(greatest - top);
    greatest = top;
    total *= fade;
    uint pairs[{{ key_blocks * own // 2 }}];
    {% call each("n", key_blocks * own // 2) %}
        const float low = native_exp(scores[2 * n] - top), high = native_exp(scores[2 * n + 1] - top);
        total += low + high;
        pairs[n] = {{ helper("pack_halves") }}(low, high);
    {% endcall %}
    {% call each("j", feature_blocks) %}mixed[j] *= fade;{% endcall %}
    {% if unit.copies > 1 %}
    // Each copy of B needs the other's weights too.
    {% call each("j", key_blocks) %}shared_weights[j * {{ threads }} + thread] = (uint4)(pairs[4 * j], pairs[4 * j + 1], pairs[4 * j + 2], pairs[4 * j + 3]);{% endcall %}
    barrier(CLK_LOCAL_MEM_FENCE);
    {% endif %}

    {% call each("block", keys // unit.k, device.twins) %}
        {% if unit.copies > 1 %}
        __local const uint4* const first = shared_weights + block * {{ threads }} + thread - lane + own_row;
        const uint8 weights = (uint8)(first[0], first[{{ unit.n }}]);
        {% else %}
        const {{ instruction.b }} weights = ({{ instruction.b }})({% for n in range(instruction.b_words) %}pairs[block * {{ instruction.b_words }} + {{ n }}]{{ ");" if loop.last else ", " }}{% endfor %}

        {% endif %}
        {% call each("j", feature_blocks, device.twins) %}{{ instruction.multiply("mixed[j]", "value_tile[(block * %d + j) * %d + owner]" % (feature_blocks, unit.owners), "weights") }}{% endcall %}
    {% endcall %}
    barrier(CLK_LOCAL_MEM_FENCE);
}

{% if sharers > 1 %}
{{ across_lanes("total", "%s + %s") }}
{% endif %}
const float scale = {{ holes.scale("float", "total", "greatest") }};
if (row != wanted) return;
{{ holes.log_total("total", "greatest") }}
{% call(runs) in_turn(instruction.sums, each_sum, few_registers) %}
const int column = first_feature + first_own + turn * {{ unit.m }};
const {{ instruction.sums }} run = {{ runs[0] }} * scale;
{{ holes.finish_runs("row", "column", ["run"], own, features, features) }}
{% endcall %}
