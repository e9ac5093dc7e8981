// One sequence in one direction, by a work-group. At each step its items share out the product of
// the state with the recurrent weights, meet at a barrier, and share out the update of the state.
{% import "routines/cells.cl" as cells %}
{% set each_unit = "for (int unit = lane; unit < hidden; unit += %d)" % lanes %}
{% set wait = "barrier(CLK_GLOBAL_MEM_FENCE);" * (lanes > 1) %}
{% macro read(array, place, is_half) %}{{ "vload_half(%s, %s)" % (place, array) if is_half else "%s[%s]" % (array, place) }}{% endmacro %}
{% macro multiply(factors, first, end) %}
{{ wait }}
for (int column = {{ first }} * hidden + lane; column < {{ end }} * hidden; column += {{ lanes }}) {
    {{ type }} sum = {{ bias }}[way * width + column];
    for (int unit = 0; unit < hidden; unit++) sum += {{ factors }}[unit] * {{ read(weights, "(way * hidden + unit) * width + column", in_halves) }};
    sums[column] = sum;
}
{{ wait }}
{% endmacro %}
{% macro driven_at(gate) %}{{ read(driven, "first_driven + %d * hidden + unit" % gate, driven_by_halves) }}{% endmacro %}
{% macro sum_at(gate) %}sums[{{ gate }} * hidden + unit]{% endmacro %}
{% macro peephole_at(gate) %}{{ peepholes }}[(way * 3 + {{ gate }}) * hidden + unit]{% endmacro %}
{% set in_history = "%s[(time * %s + row) * hidden + unit]" % (history, size(ways * batch)) %}
const int lane = get_local_id(0), hidden = {{ size(hidden) }}, width = {{ gates }} * hidden, way = get_group_id(0) % {{ ways }};
const {{ index }} item = get_group_id(0) / {{ ways }}, row = way * {{ size(batch) }} + item;
const int length = {{ lengths }}[item];
__global {{ type }}* const state = {{ last_h }} + row * hidden;
__global {{ type }}* const cell = {{ last_c }} + row * hidden;
__global {{ type }}* const sums = {{ sums }} + row * width;
{{ each_unit }} state[unit] = {{ first_h }}[row * hidden + unit], cell[unit] = {{ first_c }}[row * hidden + unit];
for ({{ index }} time = length; time < {{ size(steps) }}; time++) {{ each_unit }} {{ in_history }} = 0;
for (int step = 0; step < length; step++) {
    const {{ index }} time = {{ 1 if options.direction == "reverse" else "way" }} ? length - 1 - step : step;
    const {{ index }} first_driven = ((time * {{ size(batch) }} + item) * {{ ways }} + way) * width;
    {% if resets_first %}
    {{ multiply("state", 0, 2) }}
    {{ each_unit }} cell[unit] = {{ cells.activated(options, type, 0, driven_at(1) ~ " + " ~ sum_at(1)) }} * state[unit];
    {{ multiply("cell", 2, 3) }}
    {% else %}
    {{ multiply("state", 0, gates) }}
    {% endif %}
    {{ each_unit }} {
        {{ cells.update(options, type, driven_at, sum_at, peephole_at, "state[unit]", "cell[unit]") }}
        {{ in_history }} = state[unit] = result{{ ", cell[unit] = after" if options.cell == "LSTM" }};
    }
}
