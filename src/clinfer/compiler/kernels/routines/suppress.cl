// Non-maximum suppression for one class of one image, by a work-group. The boxes come best first, one for each
// work-item at a time. They meet every earlier pick, and then each other. INT_MIN is the key of a box whose score is too low.
{% set words = (lanes + 31) // 32 %}
{% macro below(end) %}({{ end }} >= 32 ? ~0u : (1u << max({{ end }}, 0)) - 1){% endmacro %}
{{ local("float4", "boxes", lanes, 16 * lanes) }}
{{ local("uint", "kept", words, 4 * words) }}
{{ local("int", "eligible", 1, 4) }}
{{ local("int", "changed_in", 1, 4) }}
const int lane = get_local_id(0), limit = {{ size(limit) }};
const {{ index }} row = get_group_id(0);
const float threshold = {{ threshold }}[0];
__global const float* corners = {{ corners }} + row / {{ size(classes) }} * {{ size(count) }} * 4;
__global int* picks = {{ picks }} + row * limit;
if (lane == 0) eligible[0] = changed_in[0] = 0;
int seen = 0;
#pragma unroll 4
for (int box = lane; box < {{ size(count) }}; box += {{ lanes }}) seen += {{ keys }}[row * {{ size(count) }} + box] != INT_MIN;
barrier(CLK_LOCAL_MEM_FENCE);
if (seen) atomic_add(eligible, seen);
barrier(CLK_LOCAL_MEM_FENCE);
const int end = eligible[0];
int rank = 0, round = 0;
for (int first = 0; first < end && rank < limit; first += {{ lanes }}) {
const int box = {{ order }}[row * {{ size(count) }} + min(first + lane, end - 1)];
const float4 own = vload4(box, corners);
int is_left = first + lane < end;
for (int met = 0; met < rank; met += {{ lanes }}) {
boxes[lane] = vload4(picks[min(met + lane, rank - 1)], corners);
barrier(CLK_LOCAL_MEM_FENCE);
for (int other = 0; other < min({{ lanes }}, rank - met) && is_left; other += 32) is_left = !overlapping(boxes + other, ~0u, own, threshold);
barrier(CLK_LOCAL_MEM_FENCE);
}
boxes[lane] = own;
if (lane < {{ words }}) kept[lane] = 0;
barrier(CLK_LOCAL_MEM_FENCE);
if (is_left) atomic_or(kept + lane / 32, 1u << lane % 32);
barrier(CLK_LOCAL_MEM_FENCE);
uint rivals[{{ words }}];
#pragma unroll
for (int word = 0; word < {{ words }}; word++) rivals[word] = overlapping(boxes + 32 * word, is_left ? kept[word] & {{ below("lane - 32 * word") }} : 0, own, threshold);
// A box is kept unless a better rival is. Each round settles at least one more, and a few rounds usually settle all.
int is_kept = is_left;
do {
round++;
uint beaten = 0;
#pragma unroll
for (int word = 0; word < {{ words }}; word++) beaten |= rivals[word] & kept[word];
barrier(CLK_LOCAL_MEM_FENCE);
if (is_kept != (is_left && !beaten)) {
is_kept = !is_kept;
atomic_xor(kept + lane / 32, 1u << lane % 32);
atomic_max(changed_in, round);
}
barrier(CLK_LOCAL_MEM_FENCE);
} while (changed_in[0] == round);
int own_rank = rank;
#pragma unroll
for (int word = 0; word < {{ words }}; word++) own_rank += popcount(kept[word] & {{ below("lane - 32 * word") }}), rank += popcount(kept[word]);
if (is_kept && own_rank < limit) picks[own_rank] = box;
barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
}
for (int rest = rank + lane; rest < limit; rest += {{ lanes }}) picks[rest] = -1;
