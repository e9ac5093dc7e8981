{# A step is 64 weights of one column, as codes. Each quarter of its words holds eight from either half of it. #}

{# Statements that give `scales[slot]` and `zeros[slot]` the bits of those of one weight, at a multiple of 16. #}
{% macro load_factors(holes, slot, sixteen, column) %}
{% for name in ("scale", "zero") %}
{{ holes.fetch_factor(name, "(uint)(%s) / %d" % (sixteen, holes.product.factors.size // 16), column, "%ss[%s]" % (name, slot)) }}
{% endfor %}
{% endmacro %}

{# A pair of codes as halves, each `RAISED` above its value. A byte's upper code stays where it is, which saves a shift. #}
{% set RAISED = 1024, 64 %}
{% macro raised_pair(helper, words, bits, pair) -%}
{% set upper = pair * bits % 8 // 4 %}
{{ helper("raise_pair") }}({{ words }}[{{ pair * bits // 16 }}] >> {{ pair * bits % 16 - 4 * upper }}, {{ "%#x" % ((2 ** bits - 1) * 16 ** upper * 65537) }}u, {{ "0x54005400u" if upper else "0x64006400u" }})
{%- endmacro %}

{% macro spread(vector, words, count) %}
{% for n in range(count) %}{{ words }}[{{ n }}] = {{ vector }}{{ ".s%d" % n if count > 1 }}{{ ";" if loop.last else ", " }}{% endfor +%}
{% endmacro %}
