// One sequence in one direction, by a work-group. At each step its items share out the product of the
// state with the recurrent weights, meet at a barrier, and share out the update of the state.
{% macro each_unit() -%}
for (int unit = lane; unit < hidden; unit += {{ lanes }})
{%- endmacro %}
{% macro multiply(state, first, end) %}
barrier(CLK_GLOBAL_MEM_FENCE);
for (int column = {{ first }} * hidden + lane * {{ vector }}; column < {{ end }} * hidden; column += {{ lanes * vector }}) {
{% if vector > 1 %}
{{ type }}{{ vector }} sum = vload{{ vector }}(0, bias + column);
for (int unit = 0; unit < hidden; unit++) sum += {{ state }}[unit] * vload{{ vector }}(0, weights + unit * width + column);
vstore{{ vector }}(sum, 0, sums + column);
{% else %}
{{ type }} sum = bias[column];
for (int unit = 0; unit < hidden; unit++) sum += {{ state }}[unit] * weights[unit * width + column];
sums[column] = sum;
{% endif %}
}
barrier(CLK_GLOBAL_MEM_FENCE);
{%- endmacro %}
{% macro gate(activation, number, extra="", factor="") -%}
{% set total = "driven[%d * hidden + unit] + %ssums[%d * hidden + unit]%s" % (number, factor, number, extra) %}
activation{{ activation }}(way, {{ "fmin(fmax(%s, -%s), %s)" % (total, clip, clip) if clip else total }})
{%- endmacro %}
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
state[unit] = {{ first_h }}[row * hidden + unit];
cell[unit] = {{ first_c }}[row * hidden + unit];
}
for (int step = 0; step < length; step++) {
const {{ index }} time = {{ 1 if direction == "reverse" else "way" }} ? length - 1 - step : step;
__global const {{ type }}* driven = {{ driven }} + ((time * {{ size(batch) }} + item) * {{ ways }} + way) * width;
{% if cell == "GRU" and not linear_before_reset %}
{{ multiply("state", 0, 2) }}
{{ each_unit() }} cell[unit] = {{ gate(0, 1) }} * state[unit];
{{ multiply("cell", 2, 3) }}
{% else %}
{{ multiply("state", 0, {"RNN": 1, "GRU": 3, "LSTM": 4}[cell]) }}
{% endif %}
{{ each_unit() }} {
{% if cell == "LSTM" %}
const {{ type }} admit = {{ gate(0, 0, " + peepholes[unit] * cell[unit]") }};
const {{ type }} keep = {{ "1 - admit" if input_forget else gate(0, 2, " + peepholes[2 * hidden + unit] * cell[unit]") }};
cell[unit] = keep * cell[unit] + admit * {{ gate(1, 3) }};
state[unit] = {{ gate(0, 1, " + peepholes[hidden + unit] * cell[unit]") }} * activation2(way, cell[unit]);
{% elif cell == "GRU" %}
const {{ type }} keep = {{ gate(0, 0) }};
const {{ type }} reset = {{ gate(0, 1) if linear_before_reset else 1 }};
state[unit] = keep * state[unit] + (1 - keep) * {{ gate(1, 2, "", "reset * ") }};
{% else %}
state[unit] = {{ gate(0, 0) }};
{% endif %}
{{ history }}[(time * {{ ways }} * {{ size(batch) }} + row) * hidden + unit] = state[unit];
}
}
for ({{ index }} time = length; time < {{ size(steps) }}; time++) {
{{ each_unit() }} {{ history }}[(time * {{ ways }} * {{ size(batch) }} + row) * hidden + unit] = 0;
}
