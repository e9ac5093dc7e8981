// A work-item takes {{ width * vectors }} queries of one head, with a query in each vector lane. Keys and values are then
// read in place, as scalars, and the softmax needs no sum across lanes. Keys go by in blocks of {{ block }}.
{% from "cpu/tiles.cl" import declare_sums, each_sum, multiply %}
{% set V = "float" ~ width %}
{% set I = range(tile) %}
{% set features = holes.columns %}
{% set log_total = holes.log_total("((const float*)total)[row - first_row]", "((const float*)greatest)[row - first_row]") %}
{% macro transpose(source, target) %}
{% set rounds = width.bit_length() - 1 %}
#ifdef ROUGH
{{ V }} rounds[{{ rounds + 1 }}][{{ width }}];
for (int i = 0; i < {{ width }}; ++i) rounds[0][i] = {{ source.format(i="i") }};
for (int round = 0; round < {{ rounds }}; ++round) {
    for (int i = 0; i < {{ width // 2 }}; ++i) {
        const {{ V }} left = rounds[round][2 * i], right = rounds[round][2 * i + 1];
        rounds[round + 1][i] = ({{ V }})(left.even, right.even);
        rounds[round + 1][i + {{ width // 2 }}] = ({{ V }})(left.odd, right.odd);
    }
}
for (int i = 0; i < {{ width }}; ++i) {{ target.format(i="i") }} = rounds[{{ rounds }}][i];
#else
{% for i in range(width) %}
const {{ V }} round0_{{ i }} = {{ source.format(i=i) }};
{% endfor %}
{% for round in range(rounds) %}
{% for i in range(width) %}
{% set pair, half = 2 * i % width, "even" if 2 * i < width else "odd" %}
const {{ V }} round{{ round + 1 }}_{{ i }} = ({{ V }})(round{{ round }}_{{ pair }}.{{ half }}, round{{ round }}_{{ pair + 1 }}.{{ half }});
{% endfor %}
{% endfor %}
{% for i in range(width) %}
{{ target.format(i=i) }} = round{{ rounds }}_{{ i }};
{% endfor %}
#endif
{% endmacro %}
{% macro take_plane(number) %}
{
    const int top_row = min(first_row + j * {{ width }}, {{ size(holes.rows - 1) }});
    int done = 0;
    #ifndef ROUGH
    #pragma nounroll
    for (; done + {{ width }} <= keys; done += {{ width }}) {
        const int vector = (first_key + done) / {{ width }};
        {{ V }} lines[{{ width }}];
        #pragma nounroll
        for (int lane = 0; lane < {{ width }}; ++lane) {
            const int row = min(top_row + lane, {{ size(holes.rows - 1) }});
            {{ holes.plane_of_query(number, "row", "vector", width, "lines[lane]") }}
        }
        {{ transpose("lines[{i}]", "planes[%d][done + {i}][j]" % number) }}
    }
    #endif
    #pragma nounroll
    for (; done < keys; ++done) {
        const int position = first_key + done;
        {{ holes.plane_of_key(number, "top_row", "position", width, "planes[%d][done][j]" % number) }}
    }
}
{% endmacro %}
{% macro skip_hidden_keys() %}
// The block ends after the last key that any of these queries sees. The others' scores are so low, whatever their dot
// products, that they would weigh exactly 0.
#pragma nounroll
for (; may_skip && keys; --keys, has_skipped = true) {
    const int position = first_key + keys - 1;
    int{{ width }} is_hidden = -1;
    #pragma unroll
    for (int j = 0; j < {{ vectors }}; ++j) {
        const int row = min(first_row + j * {{ width }}, {{ size(holes.rows - 1) }});
        {% for sign in "+-" %}
        {
            {{ V }} score = {{ sign }}{{ holes.depth }}e20f;
            {{ holes.scores("row", "position", width, "score", "planes[{}][keys - 1][j]") }}
            is_hidden &= score < -1e29f;
        }
        {% endfor %}
    }
    if (!all(is_hidden)) break;
    {% for name, length in (("key", holes.depth), ("value", features)) %}
    {{ holes.point(name, "position", "__global const float* " ~ name) }}
    for (int n = 0; n < {{ length // width }}; ++n) skipped_peak = max(skipped_peak, as_uint{{ width }}(fabs(vload{{ width }}(n, {{ name }}))));
    for (int n = {{ length // width * width }}; n < {{ length }}; ++n) skipped_peak = max(skipped_peak, as_uint(fabs({{ name }}[n])));
    {% endfor %}
}
{% endmacro %}
const {{ index }} batch = get_group_id(0) / {{ size(strips) }};
const int first_row = get_group_id(0) % {{ size(strips) }} * {{ width * vectors }};
const int rows = min({{ width * vectors }}, {{ size(holes.rows) }} - first_row);
{{ V }} queries[{{ holes.depth }}][{{ vectors }}], weights[{{ block }}][{{ vectors }}], mixed[{{ padded_features }}][{{ vectors }}];
{{ V }} greatest[{{ vectors }}], total[{{ vectors }}], fade[{{ vectors }}];

#pragma nounroll
for (int j = 0; j < {{ vectors }}; ++j) {
    __global const float* lanes[{{ width }}];
    #pragma nounroll
    for (int lane = 0; lane < {{ width }}; ++lane) {
        const int row = first_row + min(j * {{ width }} + lane, rows - 1);
        {{ holes.point("query", "row", "lanes[lane]") }}
        for (int depth = {{ holes.depth // width * width }}; depth < {{ holes.depth }}; ++depth) ((float*)&queries[depth][j])[lane] = lanes[lane][depth];
    }
    #pragma nounroll
    for (int square = 0; square < {{ holes.depth // width }}; ++square) {
        {{ transpose("vload%d(square, lanes[{i}])" % width, "queries[square * %d + {i}][j]" % width) }}
    }
}

{% if holes.may_hide %}
bool may_skip = true, has_skipped = false;
uint{{ width }} skipped_peak = 0;
again:
{% endif %}
for (int j = 0; j < {{ vectors }}; ++j) {
    greatest[j] = -MAXFLOAT, total[j] = 0.0f;
    for (int feature = 0; feature < {{ padded_features }}; ++feature) mixed[feature][j] = 0.0f;
}
for (int first_key = 0; first_key < {{ size(holes.keys) }}; first_key += {{ block }}) {
    int keys = min({{ block }}, {{ size(holes.keys) }} - first_key);
    {% if holes.planes %}
    {{ V }} planes[{{ holes.planes | length }}][{{ block }}][{{ vectors }}];
    #pragma nounroll
    for (int j = 0; j < {{ vectors }}; ++j) {
        {% for number in range(holes.planes | length) %}
        {{ take_plane(number) }}
        {% endfor %}
    }
    {% endif %}
    {% if holes.may_hide %}
    #ifndef ROUGH
    {{ skip_hidden_keys() }}
    if (!keys) continue;
    #endif
    {% endif %}
    for (int done = 0; done < keys; done += {{ tile }}) {
        {% for i in I %}
        const int position{{ i }} = first_key + min(done + {{ i }}, keys - 1);
        {{ holes.point("key", "position%d" % i, "__global const float* key%d" % i) }}
        {% endfor %}
        {% if device.has_prefetch %}
        #ifndef ROUGH
        // Rows lie too far apart for the hardware to foresee. These keys' values, and later keys, arrive meanwhile.
        #pragma nounroll
        for (int position = position0; position <= position{{ tile - 1 }}; ++position) {
            const int later = min(position + {{ 2 * tile }}, {{ size(holes.keys - 1) }});
            {{ holes.point("key", "later", "__global const float* key") }}
            {{ holes.point("value", "position", "__global const float* value") }}
            {% for name, length in (("key", holes.depth), ("value", features)) %}
            {% for line in range(0, length, 16) %}__builtin_prefetch({{ name }} + {{ line }}){{ ";" if loop.last else ", " }}{% endfor +%}
            {% endfor %}
        }
        #endif
        {% endif %}
        {{ declare_sums(V, "0.0f", tile, vectors) }}
        #pragma unroll {{ 4 if tile * vectors < 16 else 1 }}
        for (size_t depth = 0; depth < {{ holes.depth }}; ++depth) {
            {{ multiply(V, "key{i}[depth]", "queries[depth][{j}]", tile, vectors) }}
        }
        {{ each_sum("weights[done + {i}][{j}] = {sum}", tile, vectors) }}
    }

    for (int j = 0; j < {{ vectors }}; ++j) {
        const int row = min(first_row + j * {{ width }}, {{ size(holes.rows - 1) }});
        {{ V }} top = greatest[j], sum = 0.0f;
        for (int done = 0; done < keys; ++done) {
            const int position = first_key + done;
            {{ V }} score = weights[done][j];
            {{ holes.scores("row", "position", width, "score", "planes[{}][done][j]") }}
            weights[done][j] = score;
            top = score > top ? score : top;
        }
        #pragma unroll 4
        for (int done = 0; done < keys; ++done) sum += weights[done][j] = {{ helper("exp", "float", width) }}(weights[done][j] - top);
        fade[j] = {{ helper("exp", "float", width) }}(greatest[j] - top);
        greatest[j] = top;
        total[j] = total[j] * fade[j] + sum;
    }

    for (int feature = 0; feature < {{ features }}; feature += {{ tile }}) {
        {% for i in I %}
        const size_t feature{{ i }} = {{ "feature + %d" % i if features % tile == 0 else "min(feature + %d, %d)" % (i, features - 1) }};
        {% endfor %}
        {{ declare_sums(V, "mixed[feature + {i}][{j}] * fade[{j}]", tile, vectors) }}
        #pragma nounroll
        for (int done = 0; done < keys; ++done) {
            const int position = first_key + done;
            {{ holes.point("value", "position", "__global const float* value") }}
            {{ multiply(V, "value[feature{i}]", "weights[done][{j}]", tile, vectors) }}
        }
        {{ each_sum("mixed[feature + {i}][{j}] = {sum}", tile, vectors) }}
    }
}
{% if holes.may_hide %}
#ifndef ROUGH
if (has_skipped) {
    // A hidden key counts after all where a query sees no other, or where either holds a huge number or a NaN.
    #pragma nounroll
    for (int n = 0; n < {{ holes.depth * vectors }}; ++n) skipped_peak = max(skipped_peak, as_uint{{ width }}(fabs(queries[n / {{ vectors }}][n % {{ vectors }}])));
    int{{ width }} counts = skipped_peak >= as_uint(1e10f);
    for (int j = 0; j < {{ vectors }}; ++j) counts |= !(greatest[j] > -1e28f);
    may_skip = has_skipped = false;
    if (any(counts)) goto again;
}
#endif
{% endif %}

#pragma nounroll
for (int j = 0; j * {{ width }} < rows; ++j) {
    const int top_row = first_row + j * {{ width }}, lanes = min({{ width }}, rows - j * {{ width }});
    const {{ V }} scale = {{ holes.scale(V, "total[j]", "greatest[j]") }};
    {% if features >= width %}
    #pragma nounroll
    for (int square = 0; square < {{ features // width }}; ++square) {
        {{ V }} results[{{ width }}];
        {{ transpose("mixed[square * %d + {i}][j] * scale" % width, "results[{i}]") }}
        #pragma nounroll
        for (int row = top_row; row < top_row + lanes; ++row) {
            {{ log_total }}
            {{ holes.finish("row", "square", width, ["results[row - top_row]"]) }}
        }
    }
    {% endif %}
    {% if features % width %}
    for (int feature = {{ features // width * width }}; feature < {{ features }}; ++feature) {
        const {{ V }} results = mixed[feature][j] * scale;
        for (int row = top_row; row < top_row + lanes; ++row) {
            {{ log_total }}
            {{ holes.finish("row", "feature", 1, ["((const float*)&results)[row - top_row]"]) }}
        }
    }
    {% endif %}
}
