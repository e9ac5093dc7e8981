{# Puts `moving` into `heap`, at `start` or below. `above(first, second)` says which is nearer the root. #}
{% macro sink(start, end, above) %}
int hole = {{ start }};
for (int child = 2 * hole + 1; child < {{ end }}; child = 2 * hole + 1) {
if (child + 1 < {{ end }} && {{ above("heap[child + 1]", "heap[child]") }}) child++;
if ({{ above("moving", "heap[child]") }}) break;
heap[hole] = heap[child];
hole = child;
}
heap[hole] = moving;
{%- endmacro %}
