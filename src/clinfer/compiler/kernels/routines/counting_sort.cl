{# Four launches. A bin is a place in the data, and one more has the updates that go nowhere. Those lie first
   in the order, and after their count comes that of the slots that have been allotted. #}
{% macro bin_of(item) %}
const int row = {{ places }}[{{ item }}];
const int bin = row < 0 ? {{ size(bins) }} : ({{ item }} / {{ size(count * inner) }} * {{ size(length) }} + row) * {{ size(inner) }} + {{ item }} % {{ size(inner) }};
{% endmacro %}
const int item = get_global_id(0);
{% if step == "tally" %}
// Each update draws a ticket at its bin, in whatever order they come.
if (item >= {{ size(total) }}) return;
{{ bin_of("item") }}
{{ tickets }}[item] = atomic_inc({{ counts }} + bin);
{% elif step == "allot" %}
// Each bin gets a stretch of the order. Which one makes no difference to any sum, so nothing is scanned.
{{ local("int", "taken", 1, 4) }}
if (get_local_id(0) == 0) taken[0] = 0;
barrier(CLK_LOCAL_MEM_FENCE);
const int own = atomic_add(taken, item < {{ size(bins) }} ? {{ counts }}[item] : 0);
barrier(CLK_LOCAL_MEM_FENCE);
if (get_local_id(0) == 0) taken[0] = {{ counts }}[{{ size(bins) }}] + atomic_add({{ counts }} + {{ size(bins + 1) }}, taken[0]);
barrier(CLK_LOCAL_MEM_FENCE);
if (item < {{ size(bins) }}) {{ firsts }}[item] = taken[0] + own;
{% elif step == "deal" %}
// Each update joins its bin's stretch, where its ticket says.
if (item >= {{ size(total) }}) return;
{{ bin_of("item") }}
{{ dealt }}[(row < 0 ? 0 : {{ firsts }}[bin]) + {{ tickets }}[item]] = item;
{% else %}
// Each update counts those of its bin that come before it. For a hub that would take too long, so the work-group
// in which its stretch starts sorts it. A hub is longer than a work-group, so at most one starts there.
{{ local("int", "hub", 2, 8) }}
const int lane = get_local_id(0);
if (lane == 0) hub[0] = hub[1] = 0;
barrier(CLK_LOCAL_MEM_FENCE);
if (item < {{ size(total) }}) {
const int own = {{ dealt }}[item];
{{ bin_of("own") }}
const int first = row < 0 ? 0 : {{ firsts }}[bin], length = {{ counts }}[bin];
if (row < 0) {
{{ order }}[item] = 0;
} else if (length <= {{ largest_counted }}) {
int rank = first;
#pragma unroll 8
for (int other = first; other < first + length; other++) rank += {{ dealt }}[other] < own;
{{ order }}[rank] = own / {{ size(inner) }} % {{ size(count) }};
} else if (item == first) {
hub[0] = first, hub[1] = length;
}
}
barrier(CLK_LOCAL_MEM_FENCE);
__global int* const held = {{ order }} + hub[0];
const int length = hub[1];
#pragma unroll 4
for (int place = lane; place < length; place += {{ lanes }}) held[place] = {{ dealt }}[hub[0] + place] / {{ size(inner) }} % {{ size(count) }};
barrier(CLK_GLOBAL_MEM_FENCE);
{% from "routines/bitonic.cl" import sort %}
{{ sort("length", "int", "{0} > {1}", lanes, 8 if not few_registers else 2, "GLOBAL") }}
{% endif %}
