// The positions of a row's least keys, in order. A work-group sorts the whole row with a bitonic network in
// which every exchange moves the lesser key forward, so a row of any length needs no padding.
const int lane = get_local_id(0);
const {{ index }} row = get_group_id(0) * {{ size(length) }};
__global int* order = {{ scratch }} + row;
for (int place = lane; place < {{ size(length) }}; place += {{ lanes }}) order[place] = place;
for (uint run = 1; run < {{ size(length) }}; run *= 2) {
for (uint gap = run; gap > 0; gap /= 2) {
barrier(CLK_GLOBAL_MEM_FENCE);
for (uint pair = lane; pair < {{ size(length) }}; pair += {{ lanes }}) {
const uint low = 2 * pair - (pair & (gap - 1));
const uint high = low ^ (gap == run ? 2 * gap - 1 : gap);
if (low >= {{ size(length) }}) break;
if (high >= {{ size(length) }}) continue;
const int first = order[low], second = order[high];
const {{ type }} first_key = {{ keys.at("row + first") }}, second_key = {{ keys.at("row + second") }};
if (first_key > second_key || (first_key == second_key && first > second)) {
order[low] = second;
order[high] = first;
}
}
}
}
barrier(CLK_GLOBAL_MEM_FENCE);
for (int place = lane; place < {{ size(count) }}; place += {{ lanes }}) {
{{ result }}[get_group_id(0) * {{ size(count) }} + place] = order[place];
}
