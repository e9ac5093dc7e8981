// A work-group puts the least keys of one tile of a row in order, with their positions. Ties keep their order.
{% macro sort(length) %}
{# A bitonic network in which every exchange moves the lesser key forward, so any length needs no padding. #}
for (int run = 1; run < {{ length }}; run *= 2) {
for (int gap = run; gap > 0; gap /= 2) {
for (int pair = lane, low; (low = 2 * pair - (pair & (gap - 1))) < {{ length }}; pair += {{ lanes }}) {
const int high = low ^ (gap == run ? 2 * gap - 1 : gap);
if (high >= {{ length }}) continue;
const {{ type }} low_key = keys[low], high_key = keys[high];
const int low_place = places[low], high_place = places[high];
if (low_key > high_key || (low_key == high_key && low_place > high_place)) {
keys[low] = high_key, places[low] = high_place;
keys[high] = low_key, places[high] = low_place;
}
}
barrier(CLK_LOCAL_MEM_FENCE);
}
}
{% endmacro %}
{{ local(type, "keys", tile, key_bytes * tile) }}
{{ local("int", "places", tile, 4 * tile) }}
{{ local("int", "taken", 1, 4) }}
const int lane = get_local_id(0), number = get_group_id(0) % {{ size(tiles) }}, first = number * {{ tile }};
const {{ index }} row = get_group_id(0) / {{ size(tiles) }};
const int length = min({{ tile }}, (int){{ size(length) }} - first), wanted = min(length, (int){{ size(count) }});
const {{ type }} greatest = {{ type | upper }}_MAX;
{{ type }} bound = greatest;
int bound_place = {{ -1 if leaves_greatest else "INT_MAX" }};
if (lane == 0) taken[0] = 0;
{% if sifts %}
// Each work-item names its least key. No key beyond the wanted few of those can matter, so most need no sorting.
const int named = length > {{ lanes }} && wanted > 0 && wanted <= {{ most_sifted }} ? {{ lanes }} : 0;
if (named) {
{{ type }} least = greatest;
int least_place = lane;
#pragma unroll 4
for (int place = lane; place < length; place += {{ lanes }}) {
const {{ type }} key = {{ key("row", "first + place") }};
if (key < least) least = key, least_place = place;
}
keys[lane] = least, places[lane] = least_place;
}
barrier(CLK_LOCAL_MEM_FENCE);
{{ sort("named") }}
if (named) bound = keys[wanted - 1], bound_place = places[wanted - 1];
{% endif %}
barrier(CLK_LOCAL_MEM_FENCE);
#pragma unroll 4
for (int place = lane; place < length; place += {{ lanes }}) {
const {{ type }} key = {{ key("row", "first + place") }};
if (key < bound || (key == bound && place <= bound_place)) {
const int slot = atomic_inc(taken);
keys[slot] = key, places[slot] = place;
}
}
barrier(CLK_LOCAL_MEM_FENCE);
const int held = taken[0];
{{ sort("held") }}
for (int rank = lane; rank < wanted; rank += {{ lanes }}) {
const int place = rank < held ? first + places[rank] : -1;
{% if run_keys %}
if ({{ size(tiles) }} > 1) {
const {{ index }} to = row * {{ size(kept) }} + number * min({{ tile }}, (int){{ size(count) }}) + rank;
{{ run_keys }}[to] = rank < held ? keys[rank] : greatest;
{{ run_places }}[to] = place;
}
{% endif %}
{% if order %}
if ({{ size(tiles) }} == 1) {{ order }}[row * {{ size(count) }} + rank] = place;
{% endif %}
}
