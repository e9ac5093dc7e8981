// One sequence in one direction, by a work-group. At each step its items share out the product of the
// state with the recurrent weights, meet at a barrier, and share out the update of the state.
{% macro each_unit() -%}
for (int unit = lane * {{ vector }}; unit < hidden; unit += {{ lanes * vector }})
{%- endmacro %}
{% macro get(array, place="unit") -%}
{{ "vload%d(0, %s + %s)" % (vector, array, place) if vector > 1 else "%s[%s]" % (array, place) }}
{%- endmacro %}
{% macro put(array, value, place="unit") -%}
{{ "vstore%d((%s)(%s), 0, %s + %s)" % (vector, V, value, array, place) if vector > 1 else "%s[%s] = %s" % (array, place, value) }};
{%- endmacro %}
{% macro multiply(state, first, end) %}
{% set each_column = "for (int column = %d * hidden + lane * %d; column < %d * hidden; column += %d)" % (first, vector, end, lanes * vector) %}
{% if lanes == 1 %}
// A few whole rows at a time, so that the weights stream past in the order in which they lie.
{{ each_column }} {{ put("sums", get("bias", "column"), "column") }}
for (int unit = 0; unit < hidden; unit += {{ rows }}) {
{% for row in range(rows) %}
const {{ type }} factor{{ row }} = {{ state }}[unit + {{ row }}];
{% endfor %}
{{ each_column }} {
{{ V }} sum = {{ get("sums", "column") }};
{% for row in range(rows) %}
sum += factor{{ row }} * {{ get("weights", "(unit + %d) * width + column" % row) }};
{% endfor %}
{{ put("sums", "sum", "column") }}
}
}
{% else %}
barrier(CLK_GLOBAL_MEM_FENCE);
{{ each_column }} {
{{ type }} sum = bias[column];
for (int unit = 0; unit < hidden; unit++) sum += {{ state }}[unit] * weights[unit * width + column];
sums[column] = sum;
}
barrier(CLK_GLOBAL_MEM_FENCE);
{% endif %}
{%- endmacro %}
{% macro gate(activation, number, extra="", factor="") -%}
{% set place = "%d * hidden + unit" % number %}
{% set total = get("driven", place) ~ " + " ~ factor ~ get("sums", place) ~ extra %}
activation{{ activation }}(way, {{ "fmin(fmax(%s, (%s)-%s), (%s)%s)" % (total, V, clip, V, clip) if clip else total }})
{%- endmacro %}
{% macro peep(number, at) %} + {{ get("peepholes", "%d * hidden + unit" % number) }} * {{ at }}{% endmacro %}
{% set in_history = "(time * %d * %s + row) * hidden + unit" % (ways, size(batch)) %}
const int lane = get_local_id(0), hidden = {{ size(hidden) }}, width = {{ size(width) }};
const {{ index }} row = get_group_id(0), item = row % {{ size(batch) }};
const int way = row / {{ size(batch) }}, length = {{ lengths }}[item];
__global const {{ type }}* weights = {{ weights }} + way * hidden * width;
__global const {{ type }}* bias = {{ bias }} + way * width;
__global const {{ type }}* peepholes = {{ peepholes }} + way * 3 * hidden;
__global {{ type }}* state = {{ last_h }} + row * hidden;
__global {{ type }}* cell = {{ last_c }} + row * hidden;
__global {{ type }}* sums = {{ sums }} + row * width;
{{ each_unit() }} {
{{ put("state", get(first_h, "row * hidden + unit")) }}
{{ put("cell", get(first_c, "row * hidden + unit")) }}
}
for (int step = 0; step < length; step++) {
const {{ index }} time = {{ 1 if direction == "reverse" else "way" }} ? length - 1 - step : step;
__global const {{ type }}* driven = {{ driven }} + ((time * {{ size(batch) }} + item) * {{ ways }} + way) * width;
{% if cell == "GRU" and not linear_before_reset %}
{{ multiply("state", 0, 2) }}
{{ each_unit() }} {{ put("cell", gate(0, 1) ~ " * " ~ get("state")) }}
{{ multiply("cell", 2, 3) }}
{% else %}
{{ multiply("state", 0, {"RNN": 1, "GRU": 3, "LSTM": 4}[cell]) }}
{% endif %}
{{ each_unit() }} {
{% if cell == "LSTM" %}
const {{ V }} before = {{ get("cell") }}, admit = {{ gate(0, 0, peep(0, "before")) }};
const {{ V }} keep = {{ "1 - admit" if input_forget else gate(0, 2, peep(2, "before")) }};
const {{ V }} after = keep * before + admit * {{ gate(1, 3) }};
const {{ V }} result = {{ gate(0, 1, peep(1, "after")) }} * activation2(way, after);
{{ put("cell", "after") }}
{% elif cell == "GRU" %}
const {{ V }} keep = {{ gate(0, 0) }};
const {{ V }} reset = {{ gate(0, 1) if linear_before_reset else 1 }};
const {{ V }} result = keep * {{ get("state") }} + (1 - keep) * {{ gate(1, 2, "", "reset * ") }};
{% else %}
const {{ V }} result = {{ gate(0, 0) }};
{% endif %}
{{ put("state", "result") }}
{{ put(history, "result", in_history) }}
}
}
for ({{ index }} time = length; time < {{ size(steps) }}; time++) {
{{ each_unit() }} {{ put(history, 0, in_history) }}
}
