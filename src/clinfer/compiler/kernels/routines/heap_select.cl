// The positions of a row's least keys, in order. One work-item keeps the best so far in a heap whose root
// is the worst of them, so most keys cost one comparison.
{% macro key(position) %}{{ keys.at("row + " ~ position) }}{% endmacro %}
{% macro follows(first, second) -%}
({{ key(first) }} > {{ key(second) }} || ({{ key(first) }} == {{ key(second) }} && {{ first }} > {{ second }}))
{%- endmacro %}
{% macro sink(start, end) %}
int hole = {{ start }};
for (int child = 2 * hole + 1; child < {{ end }}; child = 2 * hole + 1) {
if (child + 1 < {{ end }} && {{ follows("heap[child + 1]", "heap[child]") }}) child++;
if ({{ follows("moving", "heap[child]") }}) break;
heap[hole] = heap[child];
hole = child;
}
heap[hole] = moving;
{%- endmacro %}
const {{ index }} row = get_group_id(0) * {{ size(length) }};
__global int* heap = {{ result }} + get_group_id(0) * {{ size(count) }};
if ({{ size(count) }} == 0) return;
for (int moving = {{ size(count) }} - 1; moving >= 0; moving--) {
{{ sink("moving", size(count)) }}
}
for (int moving = {{ size(count) }}; moving < {{ size(length) }}; moving++) {
if ({{ key("moving") }} >= {{ key("heap[0]") }}) continue;
{{ sink(0, size(count)) }}
}
for (int end = {{ size(count) }} - 1; end > 0; end--) {
const int moving = heap[end];
heap[end] = heap[0];
{{ sink(0, "end") }}
}
