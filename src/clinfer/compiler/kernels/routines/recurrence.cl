// Up to {{ together }} sequences in one direction, by a work-group. At each step its items share out the product of
// the states with the recurrent weights, meet at a barrier, and share out the update of the states.
{% import "routines/cells.cl" as cells %}
{% macro each_unit() -%}
for (int unit = lane * {{ vector }}; unit < hidden; unit += {{ lanes * vector }})
{%- endmacro %}
{% macro get(array, place="unit") -%}
{{ "vload%d(0, %s + %s)" % (vector, array, place) if vector > 1 else "%s[%s]" % (array, place) }}
{%- endmacro %}
{% macro put(array, value, place="unit") -%}
{{ "vstore%d((%s)(%s), 0, %s + %s)" % (vector, V, value, array, place) if vector > 1 else "%s[%s] = %s" % (array, place, value) }};
{%- endmacro %}
{% macro each_sequence(running=True) %}
for (int member = 0; member < members; member++) {
const {{ index }} item = first_item + member, row = first_row + member;
const int length = {{ lengths }}[item];
__global {{ type }}* state = {{ last_h }} + row * hidden;
__global {{ type }}* cell = {{ last_c }} + row * hidden;
{% if running %}
if (step >= length) continue;
const {{ index }} time = {{ 1 if options.direction == "reverse" else "way" }} ? length - 1 - step : step;
__global const {{ "half" if driven_by_halves else type }}* driven = {{ driven }} + ((time * {{ size(batch) }} + item) * {{ ways }} + way) * width;
__global const {{ type }}* sums = {{ sums }} + row * width;
{% endif %}
{{ caller() }}
}
{%- endmacro %}
{% macro stream(states, each_column, count) %}
{% set M, rows = range(count), lines[count] %}
{% for m in M %}
{# Those past the last repeat it. Each sum is read before any is written, so that does no harm. #}
const {{ index }} row{{ m }} = first_row + min({{ m }}, members - 1);
__global {{ type }}* sums{{ m }} = {{ sums }} + row{{ m }} * width;
{{ each_column }} {{ put("sums%d" % m, get("bias", "column"), "column") }}
{% endfor %}
for (int walked = 0; walked < hidden; walked += {{ rows }}) {
const int unit = step & 1 ? hidden - {{ rows }} - walked : walked;
{% for m in M %}
const {{ V }} {% for row in range(rows) %}factor{{ m }}_{{ row }} = {{ states }}[row{{ m }} * hidden + unit + {{ row }}]{{ ";" if loop.last else ", " }}{% endfor +%}
{% endfor %}
{{ each_column }} {
{% for m in M %}
{{ V }} sum{{ m }} = {{ get("sums%d" % m, "column") }};
{% endfor %}
{% for row in range(rows) %}
const {{ V }} line{{ row }} = {{ get("weights", "(unit + %d) * width + column" % row) }};
{% for m in M %}sum{{ m }} += factor{{ m }}_{{ row }} * line{{ row }}{{ ";" if loop.last else ", " }}{% endfor +%}
{% endfor %}
{% for m in M %}
{{ put("sums%d" % m, "sum%d" % m, "column") }}
{% endfor %}
}
}
{%- endmacro %}
{% macro multiply(states, first, end) %}
{% set each_column = "for (int column = %d * hidden + lane * %d; column < %d * hidden; column += %d)" % (first, vector, end, lanes * vector) %}
{% if lanes == 1 %}
// A few whole rows at a time, so that the weights stream past in the order in which they lie.
// Every other step walks backwards, and so starts on those that are still in the cache.
{% for count in lines %}
{{ "else " if not loop.first }}{{ "if (members <= %d) " % count if not loop.last }}{
{{ stream(states, each_column, count) }}
}
{% endfor %}
{% else %}
barrier(CLK_GLOBAL_MEM_FENCE);
{{ each_column }} {
{{ type }} sum = bias[column];
for (int unit = 0; unit < hidden; unit++) sum += {{ states }}[first_row * hidden + unit] * {{ "vload_half(unit * width + column, weights)" if in_halves else "weights[unit * width + column]" }};
{{ sums }}[first_row * width + column] = sum;
}
barrier(CLK_GLOBAL_MEM_FENCE);
{% endif %}
{%- endmacro %}
{% macro driven_at(gate) %}{{ "vload_half(%d * hidden + unit, driven)" % gate if driven_by_halves else get("driven", "%d * hidden + unit" % gate) }}{% endmacro %}
{% macro sum_at(gate) %}{{ get("sums", "%d * hidden + unit" % gate) }}{% endmacro %}
{% macro peephole_at(gate) %}{{ get("peepholes", "%d * hidden + unit" % gate) }}{% endmacro %}
{% set in_history = "(time * %d * %s + row) * hidden + unit" % (ways, size(batch)) %}
const int lane = get_local_id(0), hidden = {{ size(hidden) }}, width = {{ size(width) }};
const int way = get_group_id(0) / {{ size(parts) }};
const {{ index }} first_item = get_group_id(0) % {{ size(parts) }} * {{ size(share) }};
const {{ index }} first_row = way * {{ size(batch) }} + first_item;
const int members = {{ 1 if together == 1 else "min((%s)%s, %s - first_item)" % (index, size(share), size(batch)) }};
__global const {{ "half" if in_halves else type }}* weights = {{ weights }} + way * hidden * width;
__global const {{ type }}* bias = {{ bias }} + way * width;
__global const {{ type }}* peepholes = {{ peepholes }} + way * 3 * hidden;
int longest = 0;
{% call each_sequence(False) %}
longest = max(longest, length);
{{ each_unit() }} {
{{ put("state", get(first_h, "row * hidden + unit")) }}
{{ put("cell", get(first_c, "row * hidden + unit")) }}
}
for ({{ index }} time = length; time < {{ size(steps) }}; time++) {
{{ each_unit() }} {{ put(history, 0, in_history) }}
}
{% endcall +%}
for (int step = 0; step < longest; step++) {
{% if resets_first %}
{{ multiply(last_h, 0, 2) }}
{% call each_sequence() %}
{{ each_unit() }} {{ put("cell", cells.activated(options, V, 0, driven_at(1) ~ " + " ~ sum_at(1)) ~ " * " ~ get("state")) }}
{% endcall +%}
{{ multiply(last_c, 2, 3) }}
{% else %}
{{ multiply(last_h, 0, gates) }}
{% endif %}
{% call each_sequence() %}
{{ each_unit() }} {
{{ cells.update(options, V, driven_at, sum_at, peephole_at, get("state"), get("cell")) }}
{% if options.cell == "LSTM" %}
{{ put("cell", "after") }}
{% endif %}
{{ put("state", "result") }}
{{ put(history, "result", in_history) }}
}
{% endcall +%}
}
