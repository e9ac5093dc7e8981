{% from "gpu/turns.cl" import in_turn %}
// A work-group takes {{ rows }} queries of one head, and passes the keys by in tiles of {{ keys }}, keeping a running softmax.
// A work-item has 4 queries, one in each lane of a float4, and an eighth of each tile's keys and of the features.
{% set pitch = rows // 4 + 1 %}
{% set own_keys = keys // 8 %}
{% set fours = padded_features // 32 %}
{% set lines, in_pairs = keys // mixing.per_word, mixing.per_word == 2 %}
{% set lanes = ["x", "y", "z", "w"] %}
{% set in_parts = depth_at_once < holes.depth %}
{% macro stage(name, count, first, limit, length, width) %}
{# A tile that is stored transposed is read two vectors a row at a time, which spreads its stores over the banks. #}
{% set together = 2 if name != "value" and length // width % 2 == 0 else length // width %}
#pragma unroll{{ ' 2' if device.registers }}
for (int first = 0; first < {{ count * length // width }}; first += {{ threads }}) {
    const int part = first + thread;
    {% if count * length // width % threads %}
    if (part >= {{ count * length // width }}) break;
    {% endif %}
    const int place = part / {{ together }} % {{ count }}, vector = part % {{ together }} + part / {{ together * count }} * {{ together }};
    const int position = min({{ first }} + place, {{ size(limit - 1) }});
    float{{ width if width > 1 }} loaded;
    {% if in_parts and name != "value" %}
    const int own_vector = first_depth / {{ width }} + vector;
    {% endif %}
    {{ holes.read(name, "position", "own_vector" if in_parts and name != "value" else "vector", width, "loaded") }}
    {% if name == "value" %}
    if ({{ first }} + place > position) loaded = 0.0f;  // past the last key, whose infinity a weight of 0 would make NaN
    {% endif %}
    {% for lane in range(width) %}
    {{ caller("vector * %d + %d" % (width, lane)) | trim }} = loaded{{ "." ~ lanes[lane] if width > 1 }};
    {% endfor %}
}
{% endmacro %}
{% macro pairs(even, odd) -%}
(uint4)({% for lane in lanes %}{{ helper("pack_halves") }}({{ even }}.{{ lane }}, {{ odd }}.{{ lane }}){{ ")" if loop.last else ", " }}{% endfor %}
{%- endmacro %}
{% macro grid(type, name, height, width) %}
typedef {{ type }} {{ name }}_line[{{ width }}];
{{ local(name ~ "_line", name, height, height * width * (4 if type == "float" else 16), 16) }}
{%- endmacro %}
{{ grid("float4", "queries", depth_at_once, pitch) }}
{{ grid("float4", "exchange", 8, pitch) }}
{{ grid(mixing.line ~ "4", "weights", lines, pitch) }}
{{ grid(mixing.line ~ "4", "value_tile", lines, padded_features // 4) }}
{{ grid("float", "key_tile", depth_at_once, keys + 4) }}
const int thread = get_local_id(0), x = thread % 8, y = thread / 8;
const {{ index }} batch = get_group_id(0) / {{ size(strips) }};
const int first_row = get_group_id(0) % {{ size(strips) }} * {{ rows }};
const int own_row = min(first_row + y * 4, {{ size(holes.rows - 1) }});

{% set stage_queries %}
{% call(depth) stage("query", rows, "first_row", holes.rows, depth_at_once, depth_width) %}((__local float*)queries[{{ depth }}])[place]{% endcall %}
{% endset %}
{% set stage_keys %}
{% call(depth) stage("key", keys, "first_key", holes.keys, depth_at_once, depth_width) %}key_tile[{{ depth }}][place]{% endcall %}
{% endset %}
{{ stage_queries if not in_parts }}
float4 greatest = -MAXFLOAT, total = 0.0f;
{% for i in range(4) %}
float4 {% for j in range(fours) %}mixed{{ i }}_{{ j }} = 0.0f{{ ";" if loop.last else ", " }}{% endfor %}

{% endfor %}
{% if device.registers %}
#pragma unroll 1
{% endif %}
for (int first_key = 0; first_key < {{ size(holes.keys) }}; first_key += {{ keys }}) {
    {{ stage_keys if not in_parts }}
    {% if in_pairs %}
    #pragma unroll{{ ' 1' if device.registers }}
    for (int first = 0; first < {{ lines * holes.columns // 4 }}; first += {{ threads }}) {
        const int line = (first + thread) / {{ holes.columns // 4 }}, vector = (first + thread) % {{ holes.columns // 4 }};
        float4 even = 0.0f, odd = 0.0f;
        {% for name in ("even", "odd") %}
        if (first_key + 2 * line + {{ loop.index0 }} < {{ size(holes.keys) }}) {
            const int position = first_key + 2 * line + {{ loop.index0 }};
            {{ holes.read("value", "position", "vector", 4, name) }}
        }
        {% endfor %}
        if (line < {{ lines }}) value_tile[line][vector] = {{ pairs("even", "odd") }};
    }
    {% else %}
    {% call(feature) stage("value", keys, "first_key", holes.keys, holes.columns, feature_width) %}((__local float*)value_tile[place])[{{ feature }}]{% endcall %}
    {% endif %}

    float4 {% for j in range(own_keys) %}score{{ j }} = 0.0f, {% endfor %}top = greatest;
    {% if in_parts %}
    // Local memory holds only a part of each query and key, or the tiles would have to be small.
    #pragma unroll 1
    for (int first_depth = 0; first_depth < {{ holes.depth }}; first_depth += {{ depth_at_once }}) {
    {{ stage_queries }}
    {{ stage_keys }}
    {% endif %}
    barrier(CLK_LOCAL_MEM_FENCE);
    #pragma unroll {{ unrolled }}
    for (int depth = 0; depth < {{ depth_at_once }}; ++depth) {
        const float4 query = queries[depth][y];
        {% if own_keys > 1 %}
        const float{{ own_keys }} key = ((__local const float{{ own_keys }}*)key_tile[depth])[x];
        {% for j in range(own_keys) %}
        {{ math.add("score%d" % j, "key.s%d" % j, "query") }}
        {% endfor %}
        {% else %}
        {{ math.add("score0", "key_tile[depth][x]", "query") }}
        {% endif %}
    }
    {% if in_parts %}
    barrier(CLK_LOCAL_MEM_FENCE);
    }
    {% endif %}
    {% for j in range(own_keys) %}
    {
        const int position = first_key + x * {{ own_keys }} + {{ j }};
        if (position < {{ size(holes.keys) }}) {{ holes.score("own_row", "position", 4, "score%d" % j) }}
        else score{{ j }} = -INFINITY;
        top = fmax(top, score{{ j }});
    }
    {% endfor %}
    exchange[x][y] = top;
    barrier(CLK_LOCAL_MEM_FENCE);

    #pragma unroll
    for (int other = 0; other < 8; ++other) top = fmax(top, exchange[other][y]);
    const float4 fade = exp(greatest - top);
    greatest = top;
    total *= fade;
    {% for j in range(own_keys) %}
    total += score{{ j }} = exp(score{{ j }} - top);
    {% endfor %}
    {% for j in range(lines // 8) %}
    weights[x * {{ lines // 8 }} + {{ j }}][y] = {{ pairs("score%d" % (2 * j), "score%d" % (2 * j + 1)) if in_pairs else "score%d" % j }};
    {% endfor %}
    {% for i in range(4) %}
    {% for j in range(fours) %}mixed{{ i }}_{{ j }} *= fade.s{{ i }}{{ ";" if loop.last else ", " }}{% endfor %}

    {% endfor %}
    barrier(CLK_LOCAL_MEM_FENCE);

    {{ mixing.begin(mixed | sum(start=[])) }}
    #pragma unroll {{ unrolled }}
    for (int place = 0; place < {{ lines }}; ++place) {
        const {{ mixing.line }}4 weight = weights[place][y];
        {% for j in range(fours) %}
        const {{ mixing.line }}4 value{{ j }} = value_tile[place][x + {{ 8 * j }}];
        {% for i in range(4) %}
        {{ mixing.add(mixed[i][j], "weight.s%d" % i, "value%d" % j) }}
        {% endfor %}
        {% endfor %}
    }
    {{ mixing.end(mixed | sum(start=[]), lines) }}
    barrier(CLK_LOCAL_MEM_FENCE);
}

{# Features past the last hold whatever local memory did. #}
{% for j in range(fours) if mixing.registers_a_sum > 1 %}
if (x * 4 + {{ 32 * j }} < {{ holes.columns }}) {
    {{ mixing.check(mixed | map(attribute=j) | list) }}
}
{% endfor %}
exchange[x][y] = total;
barrier(CLK_LOCAL_MEM_FENCE);
total = 0.0f;
#pragma unroll
for (int other = 0; other < 8; ++other) total += exchange[other][y];
const float4 scale = {{ holes.scale("float4", "total", "greatest") }};
const int column = x * 4;
{% for i in range(4) %}
{% for name in mixed[i] %}{{ name }} *= scale.s{{ i }}{{ ";" if loop.last else ", " }}{% endfor %}

{% endfor %}
{% call(runs) in_turn("float4", mixed, few_registers) %}
const int row = first_row + y * 4 + turn;
if (row < {{ size(holes.rows) }}) {
    {{ holes.log_total("shuffle(total, (uint2)(turn)).x", "shuffle(greatest, (uint2)(turn)).x") }}
    {{ holes.finish_runs("row", "column", runs, 4, 32, padded_features) }}
}
{% endcall %}
