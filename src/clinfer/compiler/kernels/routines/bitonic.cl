{# A work-group sorts the array `held`. Every exchange moves the lesser element forward, so any length needs no padding. #}
{% macro sort(length, type, is_after, lanes, together, memory) %}
for (int run = 1; run < {{ length }}; run *= 2) {
for (int gap = run; gap > 0; gap /= 2) {
for (int pair = lane; 2 * pair - (pair & (gap - 1)) < {{ length }}; pair += {{ together * lanes }}) {
int low[{{ together }}], high[{{ together }}];
{{ type }} lower[{{ together }}], higher[{{ together }}];
#pragma unroll
for (int n = 0; n < {{ together }}; n++) {
const int own = pair + n * {{ lanes }};
low[n] = 2 * own - (own & (gap - 1)), high[n] = low[n] ^ (gap == run ? 2 * gap - 1 : gap);
if (high[n] < {{ length }}) lower[n] = held[low[n]], higher[n] = held[high[n]];
else lower[n] = higher[n] = 0;
}
#pragma unroll
for (int n = 0; n < {{ together }}; n++)
if ({{ is_after.format("lower[n]", "higher[n]") }}) held[low[n]] = higher[n], held[high[n]] = lower[n];
}
barrier(CLK_{{ memory }}_MEM_FENCE);
}
}
{% endmacro %}
