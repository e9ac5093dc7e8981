// Non-maximum suppression for one class of one image, by a work-group. Each pass drops the boxes that
// overlap the last pick and finds the best of the rest, so nothing is sorted. Each lane keeps a list
// of its boxes that are left. INT_MIN is the key of a box whose score is too low.
volatile __local int best_keys[{{ lanes }}], best_boxes[{{ lanes }}];  // or Intel's CPU compiler loses the stores
const int lane = get_local_id(0);
const {{ index }} row = get_group_id(0);
__global const float* corners = {{ corners }} + row / {{ size(classes) }} * {{ size(count) }} * 4;
__global const int* keys = {{ keys }} + row * {{ size(count) }};
__global int* left = {{ scratch }} + row * {{ size(count) }};
int end = lane;
for (int box = lane; box < {{ size(count) }}; box += {{ lanes }}) {
if (keys[box] == INT_MIN) continue;
left[end] = box;
end += {{ lanes }};
}
int picked = -1, rank = 0;
for (; rank < {{ size(limit) }}; rank++) {
const float4 last = vload4(max(picked, 0), corners);
const float last_area = (last.z - last.x) * (last.w - last.y);
int best_key = INT_MIN, best_box = -1, kept = lane;
for (int place = lane; place < end; place += {{ lanes }}) {
const int box = left[place], key = keys[box];
const float4 own = vload4(box, corners);
const float2 sides = fmax(fmin(own.zw, last.zw) - fmax(own.xy, last.xy), 0.0f);
const float common = sides.x * sides.y, area = (own.z - own.x) * (own.w - own.y);
if (picked >= 0 && (box == picked || common / (area + last_area - common) > {{ threshold }}[0])) continue;
left[kept] = box;
kept += {{ lanes }};
if (key > best_key) {
best_key = key;
best_box = box;
}
}
end = kept;
{% if lanes > 1 %}
best_keys[lane] = best_key;
best_boxes[lane] = best_box;
barrier(CLK_LOCAL_MEM_FENCE);
for (int other = 0; other < {{ lanes }}; other++) {
if (best_keys[other] > best_key || (best_keys[other] == best_key && best_boxes[other] < best_box)) {
best_key = best_keys[other];
best_box = best_boxes[other];
}
}
barrier(CLK_LOCAL_MEM_FENCE);
{% endif %}
picked = best_box;
if (picked < 0) break;
if (lane == 0) {{ picks }}[row * {{ size(limit) }} + rank] = picked;
}
for (rank += lane; rank < {{ size(limit) }}; rank += {{ lanes }}) {{ picks }}[row * {{ size(limit) }} + rank] = -1;
