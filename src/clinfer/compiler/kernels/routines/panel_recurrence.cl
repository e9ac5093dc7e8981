// A work-item takes some sequences in one direction, and some panels of {{ vector }} units. A panel's sums stay in registers
// while its weights stream past, and go straight into the cells. The states of the step before are read from the history.
{% if slices > 1 %}
// {{ slices }} work-items share the panels, so a launch is one step.
{% endif %}
{% import "routines/cells.cl" as cells %}
{% set V = "float" ~ (vector if vector > 1 else "") %}
{% macro get(pointer) %}{{ "vload%d(0, %s)" % (vector, pointer) if vector > 1 else "*(%s)" % pointer }}{% endmacro %}
{% macro put(pointer, value) %}{{ "vstore%d((%s)(%s), 0, %s)" % (vector, V, value, pointer) if vector > 1 else "*(%s) = %s" % (pointer, value) }};{% endmacro %}
{% macro time_of(step) %}({{ 1 if options.direction == "reverse" else "way" }} && {{ step }} < length ? length - 1 - ({{ step }}) : {{ step }}){% endmacro %}
{% macro in_history(step) %}{{ history }} + (({{ index }}){{ time_of(step) }} * {{ size(ways * batch) }} + row) * {{ hidden }}{% endmacro %}
{% macro driven_at(gate) %}{{ get("driven + %d" % (gate * hidden)) }}{% endmacro %}
{% macro sum_at(gate) %}totals[member][{{ gate }}]{% endmacro %}
{% macro peephole_at(gate) %}{{ get("%s + (way * 3 + %d) * %d + unit" % (peepholes, gate, hidden)) }}{% endmacro %}
{% macro locate(member) %}
const {{ index }} item = first_item + {{ member }}, row = way * {{ size(batch) }} + item;
const int length = {{ lengths }}[item];
__global const float* const states = step ? {{ in_history("step - 1") }} : {{ first_h }} + row * {{ hidden }};
{% endmacro %}
{% macro multiply(count, own_gates, factors) %}
{% set chains = chains_for(count * own_gates | length) %}
{% for m in range(count) %}
__global const float* left{{ m }};
{
    {{ locate("min(%d, members - 1)" % m) }}
    left{{ m }} = {{ factors }};
}
{% for gate in own_gates %}
{{ V }} sum{{ m }}_{{ gate }}_0 = {{ get("%s + (way * %d + %d) * %d + unit" % (bias, gates, gate, hidden)) }}{% for chain in range(1, chains) %}, sum{{ m }}_{{ gate }}_{{ chain }} = 0.0f{% endfor %};
{% endfor %}
{% endfor %}
#pragma nounroll
for (size_t k = 0; k < {{ hidden }}; k += {{ chains }}) {
    {% for chain in range(chains) %}
    {% for gate in own_gates %}
    const {{ V }} line{{ gate }}_{{ chain }} = {{ get("panel_weights + (k * %d + %d)" % (gates * vector, (chain * gates + gate) * vector)) }};
    {% if device.has_prefetch and count > 1 and gate * vector % 16 == 0 %}
    __builtin_prefetch(panel_weights + (k * {{ gates * vector }} + {{ (chain * gates + gate) * vector + 512 }}));
    {% endif %}
    {% endfor %}
    {% for m in range(count) %}
    {% for gate in own_gates %}sum{{ m }}_{{ gate }}_{{ chain }} += left{{ m }}[k + {{ chain }}] * line{{ gate }}_{{ chain }}{{ ";" if loop.last else ", " }}{% endfor +%}
    {% endfor %}
    {% endfor %}
}
{% for m in range(count) %}
{% for gate in own_gates %}
totals[{{ m }}][{{ gate }}] = sum{{ m }}_{{ gate }}_0{% for chain in range(1, chains) %} + sum{{ m }}_{{ gate }}_{{ chain }}{% endfor %};
{% endfor %}
{% endfor %}
{% endmacro %}
{% macro multiply_members(own_gates, factors) %}
{% for count in counts %}
{{ "else " if not loop.first }}{{ "if (members <= %d) " % count if not loop.last }}{
    {{ multiply(count, own_gates, factors) }}
}
{% endfor %}
{% endmacro %}
{% set phases = 1 + resets_first %}
const int slice = get_group_id(0) % {{ slices }}, way = get_group_id(0) / {{ slices }} % {{ ways }};
const {{ index }} own_first = get_group_id(0) / {{ slices * ways }} % {{ size(parts) }} * {{ size(share) }};
const {{ index }} own_end = min(own_first + {{ size(share) }}, ({{ index }}){{ size(batch) }});
const int first_panel = slice * {{ hidden // vector }} / {{ slices }}, end_panel = (slice + 1) * {{ hidden // vector }} / {{ slices }};
const int first_pass = {{ "get_group_id(0) / %s" % size(slices * ways * parts) if slices > 1 else 0 }};
const int end_pass = {{ "min(first_pass + 1, (int)%s)" % size(steps * phases) if slices > 1 else size(steps * phases) }};
for ({{ index }} item = own_first; item < own_end && first_pass == 0; ++item)
for (int unit = first_panel * {{ vector }}; unit < end_panel * {{ vector }}; unit += {{ vector }}) {
    const {{ index }} place = (way * {{ size(batch) }} + item) * {{ hidden }} + unit;
    {{ put("%s + place" % last_h, get("%s + place" % first_h)) }}
    {{ put("%s + place" % last_c, get("%s + place" % first_c)) }}
}
#pragma nounroll
for (int pass = first_pass; pass < end_pass; ++pass)
#pragma nounroll
for (int walked = first_panel; walked < end_panel; ++walked)
#pragma nounroll
for ({{ index }} first_item = own_first; first_item < own_end; first_item += {{ counts[-1] }}) {
    // Every other pass walks backwards, and so starts on the weights that are still in the cache.
    const int step = pass / {{ phases }}, panel = pass & 1 ? first_panel + end_panel - 1 - walked : walked, unit = panel * {{ vector }};
    const int members = min(own_end - first_item, ({{ index }}){{ counts[-1] }});
    __global const float* const panel_weights = {{ weights }} + (size_t)(way * {{ hidden // vector }} + panel) * {{ hidden * gates * vector }};
    {{ V }} totals[{{ counts[-1] }}][{{ gates }}];
    {% if resets_first %}
    // The first pass of a step leaves the update gate's sum, and the states once they are reset.
    if (pass % 2 == 0) {
        {{ multiply_members([0, 1], "states") }}
    } else {
        {{ multiply_members([2], "%s + (row * 3 + 1) * %d" % (sums, hidden)) }}
    }
    {% else %}
    {{ multiply_members(range(gates), "states") }}
    {% endif %}
    #pragma nounroll
    for (int member = 0; member < members; ++member) {
        {{ locate("member") }}
        __global const float* const driven = {{ driven }} + (({{ time_of("step") }} * {{ size(batch) }} + item) * {{ ways }} + way) * {{ gates * hidden }} + unit;
        __global float* const own_h = {{ last_h }} + row * {{ hidden }} + unit;
        __global float* const own_c = {{ last_c }} + row * {{ hidden }} + unit;
        {% if resets_first %}
        __global float* const between = {{ sums }} + row * {{ 3 * hidden }} + unit;
        if (pass % 2 == 0) {
            {{ put("between", sum_at(0)) }}
            {{ put("between + %d" % hidden, get("own_h") ~ " * " ~ cells.activated(options, V, 0, driven_at(1) ~ " + " ~ sum_at(1))) }}
            continue;
        }
        {{ sum_at(0) }} = {{ get("between") }};
        {% endif %}
        {{ cells.update(options, V, driven_at, sum_at, peephole_at, get("own_h"), get("own_c")) }}
        {{ put(in_history("step") ~ " + unit", "step < length ? result : (%s)(0.0f)" % V) }}
        if (step < length) {
            {{ put("own_h", "result") }}
            {{ put("own_c", "after") if options.cell == "LSTM" }}
        }
    }
}
