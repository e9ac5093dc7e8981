// Non-maximum suppression for one class of one image, by one work-item. Boxes leave a heap best first, a vector
// at a time, and meet every earlier pick. INT_MIN is the key of a box whose score is too low.
{% set V, M = "float" ~ width, "int" ~ width %}
{% macro precedes(first, second) -%}
(keys[{{ first }}] > keys[{{ second }}] || (keys[{{ first }}] == keys[{{ second }}] && {{ first }} < {{ second }}))
{%- endmacro %}
{% from "routines/heap.cl" import sink %}
const {{ index }} row = get_group_id(0);
__global const float* corners = {{ corners }} + row / {{ size(classes) }} * {{ size(count) }} * 4;
__global const int* keys = {{ keys }} + row * {{ size(count) }};
__global int* heap = {{ scratch }} + row * {{ size(count) }};
__global int* picks = {{ picks }} + row * {{ size(limit) }};
int end = 0, rank = 0;
for (int box = 0; box < {{ size(count) }}; box++)
if (keys[box] != INT_MIN) heap[end++] = box;
for (int parent = end / 2 - 1; parent >= 0; parent--) {
const int moving = heap[parent];
{{ sink("parent", "end", precedes) }}
}
while (end && rank < {{ size(limit) }}) {
int boxes[{{ width }}], gone[{{ width }}];
float sides[4][{{ width }}];
for (int lane = 0; lane < {{ width }}; lane++) {
boxes[lane] = heap[0], gone[lane] = -!end;
for (int side = 0; side < 4; side++) sides[side][lane] = corners[4 * ({{ index }})heap[0] + side];
if (end && --end) {
const int moving = heap[end];
{{ sink(0, "end", precedes) }}
}
}
const {{ V }} left = vload{{ width }}(0, sides[0]), top = vload{{ width }}(0, sides[1]);
const {{ V }} right = vload{{ width }}(0, sides[2]), bottom = vload{{ width }}(0, sides[3]);
const {{ V }} area = (right - left) * (bottom - top);
{{ M }} dropped = vload{{ width }}(0, gone);
// Once they have met all the picks so far, the first that is left is the next pick.
for (int met = 0, lane = 0; !all(dropped); met++) {
if (met == rank) {
vstore{{ width }}(dropped, 0, gone);
while (lane < {{ width }} && gone[lane]) lane++;
if (lane == {{ width }} || rank == {{ size(limit) }}) break;
picks[rank++] = boxes[lane++];
}
const float4 pick = vload4(picks[met], corners);
if (!any((right > pick.x) & (left < pick.z) & (bottom > pick.y) & (top < pick.w))) continue;
const float pick_area = (pick.z - pick.x) * (pick.w - pick.y);
const {{ V }} across = fmax(fmin(right, pick.z) - fmax(left, pick.x), 0.0f);
const {{ V }} down = fmax(fmin(bottom, pick.w) - fmax(top, pick.y), 0.0f);
const {{ V }} common = across * down;
dropped |= common / (area + pick_area - common) > {{ threshold }}[0];
}
}
for (; rank < {{ size(limit) }}; rank++) picks[rank] = -1;
