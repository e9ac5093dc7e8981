{# The parts that every register tile has. Its sums are the variables sum<row>_<vector>. #}

{% macro each_sum(statement, rows, vectors) %}
{% for i in range(rows) %}
{% for j in range(vectors) %}{{ statement.format(i=i, j=j, sum="sum%d_%d" % (i, j)) }}{{ ";" if loop.last else ", " }}{% endfor %}

{% endfor %}
{% endmacro %}

{% macro declare_sums(V, start, rows, vectors) %}
{% for line in each_sum("{sum} = " ~ start, rows, vectors).splitlines() %}
{{ V }} {{ line }}
{% endfor %}
{% endmacro %}

{# A loop over a short array. Only an optimising build writes it out, so a rough one has less to compile. #}
{% macro each(name, count) %}
#pragma unroll
for (int {{ name }} = 0; {{ name }} < {{ count }}; ++{{ name }})
{%- endmacro %}

{# A tile's sums can't wait to be written out by the compiler, which then keeps two copies of each, and spills. #}
{% macro over_tile(statement, count) %}
#ifdef ROUGH
for (int n = 0; n < {{ count }}; ++n) {{ statement.format(n="n") }};
#else
{% for n in range(count) %}{{ statement.format(n=n) }}{{ ";" if loop.last else ", " }}{% endfor +%}
#endif
{%- endmacro %}

{# One step along the depth: a scalar for each row, times the same vectors. #}
{% macro multiply(V, scalar, vector, rows, vectors) %}
{% for j in range(vectors) %}
const {{ V }} vector{{ j }} = {{ vector.format(j=j) }};
{% endfor %}
{% for i in range(rows) %}
const {{ V }} scalar{{ i }} = {{ scalar.format(i=i) }};
{% for j in range(vectors) %}sum{{ i }}_{{ j }} += scalar{{ i }} * vector{{ j }}{{ ";" if loop.last else ", " }}{% endfor %}

{% endfor %}
{% endmacro %}

{# Leaves the total of each of the array's vectors in a lane of `sum0`. #}
{% macro add_across(array, width) %}
{% set V = "float" ~ width %}
{{ V }} {% for n in range(width) %}sum{{ n }} = {{ array }}[{{ n }}]{{ ";" if loop.last else ", " }}{% endfor +%}
{% for round in range(1, width.bit_length()) %}
{% for n in range(width // 2 ** round) %}
sum{{ n }} = ({{ V }})(sum{{ 2 * n }}.even, sum{{ 2 * n + 1 }}.even) + ({{ V }})(sum{{ 2 * n }}.odd, sum{{ 2 * n + 1 }}.odd);
{% endfor %}
{% endfor %}
{% endmacro %}

{# Joins a vector's lanes in pairs, until the first holds them all. #}
{% macro over_lanes(vector, joined, width) %}
{% for _ in range(1, width.bit_length()) %}
{{ vector }}.lo = {{ vector }}.hi = {{ joined.format(vector ~ ".even", vector ~ ".odd") }};
{% endfor %}
{% endmacro %}
