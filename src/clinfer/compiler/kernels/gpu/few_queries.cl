// A work-group takes all {{ holes.rows }} queries and {{ holes.keys }} keys of one head. A work-item scores one key, which it reads straight
// into registers, and then mixes four features of one query's values.
{% set rows, keys, fours = holes.rows, holes.keys, holes.columns // 4 %}
{% set sharers = [threads // keys, rows] | min %}
{% set own_rows = (rows + sharers - 1) // sharers %}
{% set whole = "" if not device.registers else " 2" %}
{% macro stage(name, count, length, target) %}
#pragma unroll{{ whole }}
for (int first = 0; first < {{ count * length // 8 }}; first += {{ threads }}) {
    const int part = min(first + thread, {{ count * length // 8 - 1 }}), position = part / {{ length // 8 }}, eight = part % {{ length // 8 }};
    float8 loaded;
    {{ holes.read(name, "position", "eight", 8, "loaded") }}
    if (part == first + thread) {{ target }}[2 * part] = loaded.lo, {{ target }}[2 * part + 1] = loaded.hi;
}
{% endmacro %}
{{ local("float4", "queries", rows * holes.depth // 4, 4 * rows * holes.depth) }}
{{ local("float4", "features", keys * fours, 16 * keys * fours) }}
{{ local("float4", "scores", rows * (keys // 4 + 1), 4 * rows * (keys + 4)) }}
{{ local("float4", "weights", rows * (keys // 4 + 1), 4 * rows * (keys + 4)) }}
{{ local("float", "tops", rows, 4 * rows) }}
const int thread = get_local_id(0), key = thread % {{ keys }}, first_row = thread / {{ keys }} * {{ own_rows }};
const {{ index }} batch = get_group_id(0);
{{ await_inputs() }}
{% set held = holes.depth // 8 if not device.registers and holes.depth <= 64 else 0 %}
{% if held %}
float8 own_key[{{ held }}];
#pragma unroll
for (int eight = 0; eight < {{ held }}; ++eight) {{ holes.read("key", "key", "eight", 8, "own_key[eight]") }}
{% endif %}
{{ stage("query", rows, holes.depth, "queries") }}
{{ stage("value", keys, holes.columns, "features") }}
barrier(CLK_LOCAL_MEM_FENCE);

{% set query = "queries + min(first_row + own, %d) * %d + 2 * eight" % (rows - 1, holes.depth // 4) %}
{% if not held %}
float dots[{{ own_rows }}];
#pragma unroll
for (int own = 0; own < {{ own_rows }}; ++own) dots[own] = 0.0f;
#pragma unroll {{ 1 if device.registers else 2 }}
for (int eight = 0; eight < {{ holes.depth // 8 }}; ++eight) {
    float8 part;
    {{ holes.read("key", "key", "eight", 8, "part") }}
    #pragma unroll
    for (int own = 0; own < {{ own_rows }}; ++own) dots[own] += dot(({{ query }})[0], part.lo) + dot(({{ query }})[1], part.hi);
}
{% endif %}
#pragma unroll{{ " 1" if held }}
for (int own = 0; own < {{ own_rows }}; ++own) {
    const int row = min(first_row + own, {{ rows - 1 }});
    {% if held %}
    float4 low = 0.0f, high = 0.0f;
    #pragma unroll
    for (int eight = 0; eight < {{ held }}; ++eight) low += ({{ query }})[0] * own_key[eight].lo, high += ({{ query }})[1] * own_key[eight].hi;
    {% endif %}
    float score = {{ "dot(low + high, (float4)(1.0f))" if held else "dots[own]" }};
    {{ holes.score_keys("row", "key", 1, "score") }}
    if (row == first_row + own) ((__local float*)scores)[row * {{ keys + 4 }} + key] = score;
}
barrier(CLK_LOCAL_MEM_FENCE);

for (int four = thread; four < {{ rows * keys // 4 }}; four += {{ threads }}) {
    const int first = four / {{ keys // 4 }} * {{ keys // 4 + 1 }}, own = four % {{ keys // 4 }};
    float4 top = -MAXFLOAT;
    #pragma unroll{{ whole }}
    for (int other = 0; other < {{ keys // 4 }}; ++other) top = fmax(top, scores[first + other]);
    const float greatest = fmax(fmax(top.x, top.y), fmax(top.z, top.w));
    weights[first + own] = exp(scores[first + own] - greatest);
    if (own == 0) tops[four / {{ keys // 4 }}] = greatest;
}
barrier(CLK_LOCAL_MEM_FENCE);

for (int result = thread; result < {{ rows * fours }}; result += {{ threads }}) {
    const int row = result / {{ fours }}, four = result % {{ fours }};
    float4 mixed = 0.0f, totals = 0.0f;
    #pragma unroll {{ 1 if device.registers else 4 }}
    for (int first = 0; first < {{ keys }}; first += 4) {
        const float4 weight = weights[row * {{ keys // 4 + 1 }} + first / 4];
        totals += weight;
        {% for n in range(4) %}
        mixed += weight.s{{ n }} * features[(first + {{ n }}) * {{ fours }} + four];
        {% endfor %}
    }
    const float total = dot(totals, (float4)(1.0f)), greatest = tops[row];
    mixed *= {{ holes.scale("float", "total", "greatest") }};
    {{ holes.log_total("total", "greatest") }}
    {{ holes.finish("row", "four", 4, ["mixed"]) }}
}
