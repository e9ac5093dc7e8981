{% macro activated(options, V, activation, total) -%}
activation{{ activation }}(way, {{ "fmin(fmax(%s, (%s)-%s), (%s)%s)" % (total, V, options.clip, V, options.clip) if options.clip else total }})
{%- endmacro %}

{# One step of a cell's units, which gives `result`, and an LSTM's `after`. `driven`, `sum` and `peephole` give a gate's share. #}
{% macro update(options, V, driven, sum, peephole, state, before) %}
{% macro gate(activation, number, peeped="", factor="") -%}
{{ activated(options, V, activation, driven(number) ~ " + " ~ factor ~ sum(number) ~ (peeped and " + %s * %s" % (peephole(number), peeped))) }}
{%- endmacro %}
{% if options.cell == "LSTM" %}
const {{ V }} before = {{ before }}, admit = {{ gate(0, 0, "before") }};
const {{ V }} keep = {{ "1 - admit" if options.input_forget else gate(0, 2, "before") }};
const {{ V }} after = keep * before + admit * {{ gate(1, 3) }};
const {{ V }} result = {{ gate(0, 1, "after") }} * activation2(way, after);
{% elif options.cell == "GRU" %}
const {{ V }} keep = {{ gate(0, 0) }};
const {{ V }} reset = {{ gate(0, 1) if options.linear_before_reset else 1 }};
const {{ V }} result = keep * {{ state }} + (1 - keep) * {{ gate(1, 2, "", "reset * ") }};
{% else %}
const {{ V }} result = {{ gate(0, 0) }};
{% endif %}
{% endmacro %}
