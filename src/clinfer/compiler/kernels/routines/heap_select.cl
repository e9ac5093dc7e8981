// The positions of a row's least keys, in order. One work-item keeps the best so far in a heap whose root
// is the worst of them, so most keys cost one comparison.
{% macro key(position) %}{{ keys.at("row + " ~ position) }}{% endmacro %}
{% macro digit(position) %}((int)({{ key(position) }} >> shift) & 255) ^ sign{% endmacro %}
{% macro follows(first, second) -%}
({{ key(first) }} > {{ key(second) }} || ({{ key(first) }} == {{ key(second) }} && {{ first }} > {{ second }}))
{%- endmacro %}
{% from "routines/heap.cl" import sink %}
const {{ index }} row = get_group_id(0) * {{ size(length) }};
__global int* heap = {{ result }} + get_group_id(0) * {{ size(count) }};
if ({{ size(count) }} == 0) return;
if ({{ size(count) }} >= 64 && {{ size(count) }} > {{ size(length) }} / 32) {
// So many are found sooner by sorting the whole row, a byte at a time from the lowest.
__global int *from = {{ scratch }} + 2 * (size_t)row, *to = from + {{ size(length) }};
for (int place = 0; place < {{ size(length) }}; place++) from[place] = place;
for (int shift = 0; shift < {{ 8 * key_bytes }}; shift += 8) {
const int sign = shift == {{ 8 * key_bytes - 8 }} ? 128 : 0;
int starts[256] = {0};
for (int place = 0; place < {{ size(length) }}; place++) starts[{{ digit("place") }}]++;
if (starts[{{ digit("0") }}] == {{ size(length) }}) continue;
for (int digit = 255, end = {{ size(length) }}; digit >= 0; digit--) starts[digit] = end -= starts[digit];
for (int place = 0; place < {{ size(length) }}; place++) to[starts[{{ digit("from[place]") }}]++] = from[place];
__global int* const spare = from;
from = to, to = spare;
}
for (int place = 0; place < {{ size(count) }}; place++) heap[place] = from[place];
return;
}
for (int moving = {{ size(count) }} - 1; moving >= 0; moving--) {
{{ sink("moving", size(count), follows) }}
}
for (int moving = {{ size(count) }}; moving < {{ size(length) }}; moving++) {
if ({{ key("moving") }} >= {{ key("heap[0]") }}) continue;
{{ sink(0, size(count), follows) }}
}
for (int end = {{ size(count) }} - 1; end > 0; end--) {
const int moving = heap[end];
heap[end] = heap[0];
{{ sink(0, "end", follows) }}
}
