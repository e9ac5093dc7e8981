// Which of the `wanted` boxes overlap this one by more than the threshold. Few even touch it.
uint overlapping(__local const float4* boxes, uint wanted, float4 own, float threshold) {
if (!wanted) return 0;
uint touching = 0, found = 0;
#pragma unroll 8
for (int n = 0; n < {{ count }}; n++) {
const float4 box = boxes[n];
touching |= (uint)((own.z > box.x) & (own.x < box.z) & (own.w > box.y) & (own.y < box.w)) << n;
}
for (touching &= wanted; touching; touching &= touching - 1) {
const uint bit = touching & -touching;
const float4 box = boxes[31 - clz(bit)];
const float2 sides = fmax(fmin(own.zw, box.zw) - fmax(own.xy, box.xy), 0.0f);
const float area = (own.z - own.x) * (own.w - own.y), box_area = (box.z - box.x) * (box.w - box.y);
const float common = sides.x * sides.y;
if (common / (area + box_area - common) > threshold) found |= bit;
}
return found;
}
