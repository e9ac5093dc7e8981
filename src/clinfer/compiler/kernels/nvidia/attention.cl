{% import "nvidia/ptx.cl" as ptx %}
// A warp takes 16 queries of one head on the tensor cores, with a running softmax over tiles of {{ keys }} keys. The
// scores never leave registers: two blocks of sums, rounded to half, are just what the next product reads.
{% set stage_bytes = keys * (depth_pitch + feature_pitch) %}
{% set threads = rows * 2 %}
{# A row's total is one more product, with a column of ones: it adds the weights as rounded, which cancels half their error. #}
{% set ones = "0x3c003c00u" %}
{% macro fetch(name, target, count, first, limit, length, padded, pitch) %}
{# A work-item keeps its place in a row, so that only its first address takes much arithmetic. #}
{% set piece = holes.alignment(name) %}
{% set pieces = padded // piece %}
{% set within = "place * 128 + (piece % 8 ^ place % 8) * 16 + piece / 8 * " ~ count * 128 if warpgroups else "place * %d + piece * %d" % (pitch, 2 * piece) %}
{% set sharers = 2 ** (pieces - 1).bit_length() if pieces <= threads else pieces %}
#pragma unroll
for (int turn = 0; turn < {{ (count * sharers + threads - 1) // threads }}; ++turn) {
    {% if threads % sharers == 0 %}
    const int place = thread / {{ sharers }} + turn * {{ threads // sharers }}, piece = thread % {{ sharers }};
    {% else %}
    const int place = (thread + turn * {{ threads }}) / {{ pieces }}, piece = (thread + turn * {{ threads }}) % {{ pieces }};
    {% endif %}
    {% if count * sharers % threads %}
    if (place >= {{ count }}) break;
    {% endif %}
    {% if sharers > pieces %}
    if (piece >= {{ pieces }}) break;
    {% endif %}
    const int position = min({{ first }} + place, {{ size(limit - 1) }});
    {{ holes.point(name, "position", "__global const half* source") }}
    {{ ptx.copy(target ~ " + " ~ within, "source + piece * %d" % piece, "%s + place < %s" % (first, size(limit)) ~ ("" if length == padded else " && piece < %d" % (length // piece)), bytes=2 * piece) }}
}
{% endmacro %}
{% macro fetch_tile(first, stage) %}
{{ fetch("key", "tiles + (%s) * %d" % (stage, stage_bytes), keys, first, holes.keys, holes.depth, padded_depth, depth_pitch) }}
{{ fetch("value", "tiles + (%s) * %d + %d" % (stage, stage_bytes, keys * depth_pitch), keys, first, holes.keys, holes.columns, padded_features, feature_pitch) }}
{% endmacro %}
{% macro pair(block, lower) %}(float2)(mixed[{{ block }}][{{ lower * 2 }}], mixed[{{ block }}][{{ lower * 2 + 1 }}]){% endmacro %}
{{ local("uchar", "memory", local_memory, local_memory, 1024 if warpgroups else 16) }}
const uint tiles = (uint)(size_t)memory + {{ rows * depth_pitch * (1 + takes_all) }};
uint query_tile = (uint)(size_t)memory;
const int thread = get_local_id(0), warp = thread / 32, lane = thread % 32;
{% if warpgroups %}
{{ ptx.team("team", threads) }}
{% endif %}
const {{ index }} batch = get_group_id(0) / {{ size(strips) }};
int first_row = get_group_id(0) % {{ size(strips) }} * {{ rows }};

{{ await_inputs() }}
{# With no keys nothing would await a copy, and it could land in the memory of a chain's next member. #}
if ({{ size(holes.keys) }} > 0) {
    {{ fetch("query", "query_tile", rows, "first_row", holes.rows, holes.depth, padded_depth, depth_pitch) }}
    {{ fetch_tile("0", "0") }}
}
{{ ptx.commit_copies() }}
{% if takes_all %}
// The keys and values are fetched once, and serve the head's queries strip by strip.
#pragma nounroll
for (; first_row < {{ size(holes.rows) }}; first_row += {{ rows }}) {
const uint next_tile = 2 * (uint)(size_t)memory + {{ rows * depth_pitch }} - query_tile;
{% endif %}
const int own_row = first_row + warp * 16 + lane / 4;
float mixed[{{ padded_features // 8 }}][4], greatest[2] = {-MAXFLOAT, -MAXFLOAT}, total[4] = {0.0f, 0.0f, 0.0f, 0.0f};
#pragma unroll
for (int n = 0; n < {{ padded_features // 2 }}; ++n) mixed[n / 4][n % 4] = 0.0f;

for (int first_key = 0, stage = 0; first_key < {{ size(holes.keys) }}; first_key += {{ keys }}, stage ^= 1) {
    {{ ptx.await_copies(0) }}
    {% if warpgroups %}
    {{ ptx.late("fence.proxy.async.shared::cta") }}
    {% endif %}
    barrier(CLK_LOCAL_MEM_FENCE);
    {% set fetching %}
    {% if takes_all %}
    if (first_row + {{ rows }} < {{ size(holes.rows) }}) {
        {{ fetch("query", "next_tile", rows, "first_row + %d" % rows, holes.rows, holes.depth, padded_depth, depth_pitch) }}
    }
    {% else %}
    if (first_key + {{ keys }} < {{ size(holes.keys) }}) {
        {{ fetch_tile("first_key + %d" % keys, "stage ^ 1") }}
    }
    {% endif %}
    {{ ptx.commit_copies() }}
    {% endset %}
    {% if not warpgroups %}
    {{ fetching }}
    if (first_row + warp * 16 >= {{ size(holes.rows) }}) continue;
    {% endif %}
    const uint key_tile = tiles + stage * {{ stage_bytes }}, value_tile = key_tile + {{ keys * depth_pitch }};

    float scores[{{ keys // 8 }}][4];
    #pragma unroll
    for (int n = 0; n < {{ keys // 2 }}; ++n) scores[n / 4][n % 4] = 0.0f;
    {% if warpgroups %}
    {% call ptx.warpgroup_products("scores", keys // 8, fetching) %}
    {% for quarter in range(padded_depth // 16) %}
    {% set panel, within = quarter // 4, quarter % 4 * 2 %}
    {{ ptx.warpgroup_multiply("scores", keys // 8, ptx.tile_descriptor("query_tile / 16 + team * 512 + %d" % (8 * rows * panel + within)), ptx.tile_descriptor("key_tile / 16 + %d" % (8 * keys * panel + within))) }}
    {% endfor %}
    {% endcall %}
    {% else %}
    uint left[4], right[4];
    #pragma unroll
    for (int depth = 0; depth < {{ padded_depth }}; depth += 16) {
        {{ ptx.load_matrices("left", "query_tile + (warp * 16 + lane %% 16) * %d + depth * 2 + lane / 16 * 16" % depth_pitch) }}
        #pragma unroll
        for (int block = 0; block < {{ keys // 8 }}; block += 2) {
            {{ ptx.load_matrices("right", "key_tile + (block * 8 + lane / 16 * 8 + lane %% 8) * %d + depth * 2 + lane / 8 %% 2 * 16" % depth_pitch) }}
            {{ ptx.multiply("scores[block]", "left", "right[0]", "right[1]") }}
            {{ ptx.multiply("scores[block + 1]", "left", "right[2]", "right[3]") }}
        }
    }
    {% endif %}

    #pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
        const int row = min(own_row + lower * 8, {{ size(holes.rows - 1) }});
        float top = greatest[lower];
        #pragma unroll
        {% if holes.widest_keys(2) == 2 %}
        for (int n = 0; n < {{ keys // 8 }}; ++n) {
            const int wanted = first_key / 2 + n * 4 + lane % 4;
            const int pair = {{ "wanted" if whole_tiles else "min(wanted, %s)" % size(holes.keys // 2 - 1) }};
            float2 score = (float2)(scores[n][lower * 2], scores[n][lower * 2 + 1]);
            {{ holes.score_keys("row", "pair", 2, "score") }}
            scores[n][lower * 2] = score.x, scores[n][lower * 2 + 1] = score.y;
        }
        {% else %}
        for (int n = 0; n < {{ keys // 4 }}; ++n) {
            const int wanted = first_key + n / 2 * 8 + lane % 4 * 2 + n % 2;
            const int position = {{ "wanted" if whole_tiles else "min(wanted, %s)" % size(holes.keys - 1) }};
            float score = scores[n / 2][lower * 2 + n % 2];
            {{ holes.score("row", "position", 1, "score") }}
            scores[n / 2][lower * 2 + n % 2] = score;
        }
        {% endif %}
        {% if not whole_tiles %}
        if (first_key + {{ keys }} > {{ size(holes.keys) }}) {
            const int left_over = {{ size(holes.keys) }} - first_key - lane % 4 * 2;
            #pragma unroll
            for (int n = 0; n < {{ keys // 4 }}; ++n) if (n / 2 * 8 + n % 2 >= left_over) scores[n / 2][lower * 2 + n % 2] = -INFINITY;
        }
        {% endif %}
        {% set marks = holes.attention.zeroes == "nan" %}
        {% set greater = helper("max_or_nan") if marks else "fmax" %}
        #pragma unroll
        for (int n = 0; n < {{ keys // 4 }}; ++n) top = {{ greater }}(top, scores[n / 2][lower * 2 + n % 2]);
        top = {{ greater }}(top, {{ helper("from_lane") }}(top, 1));
        top = {{ greater }}(top, {{ helper("from_lane") }}(top, 2));
        // One multiply-add makes each exponent, unless the greatest score is so large that this would round.
        float offset = top * -M_LOG2E_F;
        if (!(fabs(top) < 512.0f)) {
            offset = 0.0f;
            {{ holes.mark_nan("top") }}
            #pragma unroll
            for (int n = 0; n < {{ keys // 4 }}; ++n) {
                {{ holes.mark_nan("scores[n / 2][lower * 2 + n % 2]") }}
                scores[n / 2][lower * 2 + n % 2] -= top;
            }
        }
        #pragma unroll
        for (int n = 0; n < {{ keys // 4 }}; ++n) {
            scores[n / 2][lower * 2 + n % 2] = {{ helper("rough_exp2") }}(fma(scores[n / 2][lower * 2 + n % 2], M_LOG2E_F, offset));
        }
        const float fade = {{ helper("rough_exp") }}(greatest[lower] - top);
        greatest[lower] = top;
        total[lower * 2] *= fade;
        #pragma unroll
        for (int n = 0; n < {{ padded_features // 4 }}; ++n) mixed[n / 2][lower * 2 + n % 2] *= fade;
    }

    {% if warpgroups %}
    uint shares[{{ keys // 16 }}][4];
    #pragma unroll
    for (int n = 0; n < {{ keys // 4 }}; ++n) {
        shares[n / 4][n % 4] = {{ helper("pack_halves") }}(scores[n / 2][n % 2 * 2], scores[n / 2][n % 2 * 2 + 1]);
        asm volatile("" : "+r"(shares[n / 4][n % 4]));
    }
    {% for part in range(keys // 16) %}
    {{ ptx.multiply("total", "shares[%d]" % part, ones, ones) }}
    {% endfor %}
    {% call ptx.warpgroup_products("mixed", padded_features // 8) %}
    {% for part in range(keys // 16) %}
    {% for first in range(0, padded_features, 64) %}
    {{ ptx.warpgroup_multiply_registers("(mixed + %d)" % (first // 8), [padded_features - first, 64] | min // 8, "shares[%d]" % part, ptx.tile_descriptor("value_tile / 16 + %d" % (first // 8 * keys + 128 * part)), transposed=true) }}
    {% endfor %}
    {% endfor %}
    {% endcall %}
    {% else %}
    #pragma unroll
    for (int block = 0; block < {{ keys // 8 }}; block += 2) {
        #pragma unroll
        for (int n = 0; n < 4; ++n) left[n] = {{ helper("pack_halves") }}(scores[block + n / 2][n % 2 * 2], scores[block + n / 2][n % 2 * 2 + 1]);
        {{ ptx.multiply("total", "left", ones, ones) }}
        #pragma unroll
        for (int feature = 0; feature < {{ padded_features // 8 }}; feature += 2) {
            {{ ptx.load_matrices("right", "value_tile + (block * 8 + lane %% 16) * %d + (feature + lane / 16) * 16" % feature_pitch, true) }}
            {{ ptx.multiply("mixed[feature]", "left", "right[0]", "right[1]") }}
            {{ ptx.multiply("mixed[feature + 1]", "left", "right[2]", "right[3]") }}
        }
    }
    {% endif %}
}

const int column = {{ "lane % 4 * 2" if run_length == 2 else "lane % 2 * 8 + lane % 4 / 2 * 4" }};
{% for lower in range(2) %}
{
    const int row = own_row + {{ lower * 8 }};
    const float sum = total[{{ lower * 2 }}];
    const float scale = {{ holes.scale("float", "sum", "greatest[%d]" % lower) }};
    {{ holes.log_total("sum", "greatest[%d]" % lower) }}
    {% for run in runs %}
    {% if run_length == 2 %}
    const float2 {{ run }} = {{ pair(loop.index0, lower) }} * scale;
    {% else %}
    const float4 {{ run }} = {{ helper("trade_pairs") }}({{ pair(2 * loop.index0, lower) }}, {{ pair(2 * loop.index0 + 1, lower) }}) * scale;
    {% endif %}
    {% endfor %}
    if (row < {{ size(holes.rows) }}) {
        {{ holes.finish_runs("row", "column", runs, run_length, 4 * run_length, 4 * run_length * runs | length) }}
    }
}
{% endfor %}
{% if takes_all %}
query_tile = next_tile;
}
{% endif %}
