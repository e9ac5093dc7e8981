// Each launch merges sorted runs, {{ ways }} at a time, and keeps the least keys. A work-item finds its key's rank by
// bisecting all the other runs together. Launches take the two halves of the scratch in turn.
const int launch = get_group_id(0) / {{ size(groups) }};
const {{ index }} item = get_group_id(0) % {{ size(groups) }} * {{ lanes }} + get_local_id(0);
const {{ index }} row = item / {{ size(kept) }};
const int place = item % {{ size(kept) }}, count = {{ size(count) }};
const int span = {{ tile }} << {{ ways.bit_length() - 1 }} * launch, pitch = min(count, span);
const int last_run = ({{ size(length) }} - 1) / span;
const int last_length = min(pitch, (int){{ size(length) }} - last_run * span);
if (row >= {{ size(rows) }} || place >= last_run * pitch + last_length) return;
const size_t from = ((size_t)(launch % 2) * {{ size(rows) }} + row) * {{ size(kept) }};
const size_t to = ((size_t)(1 - launch % 2) * {{ size(rows) }} + row) * {{ size(kept) }};
__global const {{ type }}* keys = {{ run_keys }} + from;
const {{ type }} key = keys[place];
const bool is_last = last_run < {{ ways }};
{% if leaves_greatest %}
if (is_last && key == {{ type | upper }}_MAX) return;
{% endif %}
const int own = place / pitch, first_run = own / {{ ways }} * {{ ways }};
// Of each other run, `passed` is where the keys that come first end. The own run, and those past the last, are empty.
int passed[{{ ways }}], ends[{{ ways }}];
uint rank = place % pitch;
#pragma unroll
for (int way = 0; way < {{ ways }}; way++) {
const int run = first_run + way;
const bool is_other = run != own && run <= last_run;
passed[way] = is_other ? run * pitch : 1, ends[way] = is_other ? run * pitch + (run == last_run ? last_length : pitch) : 1;
rank -= passed[way];
}
#pragma unroll 1
for (int step = 1 << (31 - clz(pitch)); step > 0; step /= 2) {
int probes[{{ ways }}];
{{ type }} others[{{ ways }}];
#pragma unroll
for (int way = 0; way < {{ ways }}; way++) probes[way] = passed[way] + min(step, ends[way] - passed[way]), others[way] = keys[probes[way] - 1];
#pragma unroll
for (int way = 0; way < {{ ways }}; way++) passed[way] = (others[way] < key) | ((others[way] == key) & (first_run + way < own)) ? probes[way] : passed[way];
}
#pragma unroll
for (int way = 0; way < {{ ways }}; way++) rank += passed[way];
if (rank >= count) return;
const int position = {{ run_places }}[from + place];
if (is_last) {
{{ order }}[row * count + rank] = position;
} else {
const int merged = own / {{ ways }} * min(count, {{ ways }} * span) + rank;
{{ run_keys }}[to + merged] = key, {{ run_places }}[to + merged] = position;
}
