{# A piece is 32 weights of one column, as codes: `bits` words, with one scale and zero point, or two of each. #}

{% macro declare(holes, count) %}
uint{{ holes.product.format.bits }} codes[{{ count }}];
uint scales[{{ count }}][2], zeros[{{ count }}][2];
{% endmacro %}

{% macro load(holes, slot, piece, column, padded_columns, read="*") %}
{% set bits = holes.product.format.bits %}
{% set size = holes.product.factors.size %}
{% set place = "(__global const uint%d*)%s + ((size_t)((%s) / 2) * %s + %s) * 2 + (%s) %% 2" % (bits, holes.packed, piece, padded_columns, column, piece) %}
codes[{{ slot }}] = {{ read if bits == 4 else "*" }}({{ place }});
{% for part in range(2 if size < 32 else 1) %}
{% for name in ("scale", "zero") %}
{{ holes.fetch_factor(name, "(%s) * 2 + %d" % (piece, part) if size < 32 else "(%s) / %d" % (piece, size // 32), column, "%ss[%s][%d]" % (name, slot, part)) }}
{% endfor %}
{% endfor %}
{% endmacro %}

{# Gives `target` its 16 pairs of halves. #}
{% macro widen(holes, helper, slot, target) %}
{% set bits = holes.product.format.bits %}
{% set parts = 2 if holes.product.factors.size < 32 else 1 %}
{% for part in range(parts) %}
{
    {% set scale = holes.factor("scale", "scales[%s][%d]" % (slot, part)) %}
    {% set zero = holes.factor("zero", "zeros[%s][%d]" % (slot, part)) ~ " + 1024.0f" %}
    const uint scale = {{ helper("pack_halves") }}({{ scale }}, {{ scale }}), zero = {{ helper("pack_halves") }}({{ zero }}, {{ zero }});
    {% for pair in range(part * 16 // parts, (part + 1) * 16 // parts) %}
    {{ target }}[{{ pair }}] = {{ helper("widen_pair") }}(codes[{{ slot }}].s{{ pair * bits // 16 }} >> {{ pair * bits % 16 }}, {{ "%#x" % ((2 ** bits - 1) * 65537) }}u, zero, scale);
    {% endfor %}
}
{% endfor %}
{% endmacro %}
