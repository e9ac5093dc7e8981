// A work-group puts the least keys of one tile of a row in order, with their positions. Ties keep their order.
{% import "routines/bitonic.cl" as bitonic %}
{% macro sort(length) %}
{{ bitonic.sort(length, type ~ 2, "({0}.x > {1}.x) | (({0}.x == {1}.x) & ({0}.y > {1}.y))", lanes, together, "LOCAL") }}
{% endmacro %}
{{ local(type ~ 2, "held", room, 2 * key_bytes * room) }}  // a key and its place
{{ local("int", "taken", 1, 4) }}
const int lane = get_local_id(0), number = get_group_id(0) % {{ size(tiles) }}, first = number * {{ tile }};
const {{ index }} row = get_group_id(0) / {{ size(tiles) }};
const int length = {{ size(count) }} ? min({{ tile }}, (int){{ size(length) }} - first) : 0, wanted = min(length, (int){{ size(count) }});
const {{ type }} greatest = {{ type | upper }}_MAX;
{{ type }} bound = greatest;
int bound_place = {{ -1 if leaves_greatest else "INT_MAX" }};
if (lane == 0) taken[0] = 0;
{% if sifts %}
// Each work-item names its least key. No key beyond the wanted few of those can matter, so most need no sorting.
const int named = length > {{ lanes }} && wanted <= {{ most_sifted }} ? {{ lanes }} : 0;
if (named) {
{{ type }} least = greatest;
int least_place = lane;
#pragma unroll 8
for (int place = lane; place < length; place += {{ lanes }}) {
const {{ type }} key = {{ key("row", "first + place") }};
if (key < least) least = key, least_place = place;
}
held[lane] = ({{ type }}2)(least, least_place);
}
barrier(CLK_LOCAL_MEM_FENCE);
{{ sort("named") }}
if (named) bound = held[wanted - 1].x, bound_place = held[wanted - 1].y;
{% endif %}
barrier(CLK_LOCAL_MEM_FENCE);
#pragma unroll 8
for (int place = lane; place < length; place += {{ lanes }}) {
const {{ type }} key = {{ key("row", "first + place") }};
if (key < bound || (key == bound && place <= bound_place)) held[atomic_inc(taken)] = ({{ type }}2)(key, place);
}
barrier(CLK_LOCAL_MEM_FENCE);
const int end = taken[0];
{{ sort("end") }}
for (int rank = lane; rank < wanted; rank += {{ lanes }}) {
const int place = rank < end ? first + (int)held[rank].y : -1;
{% if run_keys %}
if ({{ size(tiles) }} > 1) {
const {{ index }} to = row * {{ size(kept) }} + number * min({{ tile }}, (int){{ size(count) }}) + rank;
{{ run_keys }}[to] = rank < end ? held[rank].x : greatest;
{{ run_places }}[to] = place;
}
{% endif %}
{% if order %}
if ({{ size(tiles) }} == 1) {{ order }}[row * {{ size(count) }} + rank] = place;
{% endif %}
}
