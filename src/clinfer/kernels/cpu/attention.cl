// A work-item takes {{ width * vectors }} queries of one head, with a query in each vector lane. Keys and values are then
// read in place, as scalars, and the softmax needs no sum across lanes. Keys go by in blocks of {{ block }}.
{% set V = "float" ~ width %}
{% set I = range(tile) %}
{% set J = range(vectors) %}
{% set features = holes.columns %}
{% macro multiply(scalars, vector) %}
{% for j in J %}
const {{ V }} operand{{ j }} = {{ vector }}[{{ j }}];
{% endfor %}
{% for i in I %}
const {{ V }} scalar{{ i }} = {{ scalars | replace("#", i) }};
{% for j in J %}sum{{ i }}_{{ j }} += scalar{{ i }} * operand{{ j }}{{ ";" if loop.last else ", " }}{% endfor %}

{% endfor %}
{% endmacro %}
const {{ index }} batch = get_group_id(0) / {{ size(strips) }};
const int first_row = get_group_id(0) % {{ size(strips) }} * {{ width * vectors }};
const int rows = min({{ width * vectors }}, {{ size(holes.rows) }} - first_row);
{{ V }} queries[{{ holes.depth }}][{{ vectors }}], weights[{{ block }}][{{ vectors }}], mixed[{{ padded_features }}][{{ vectors }}];
{{ V }} greatest[{{ vectors }}], total[{{ vectors }}], fade[{{ vectors }}];

for (int lane = 0; lane < {{ width * vectors }}; ++lane) {
    const int row = first_row + min(lane, rows - 1);
    {{ holes.point("query", "row", "__global const float* query") }}
    for (int depth = 0; depth < {{ holes.depth }}; ++depth) ((float*)queries[depth])[lane] = query[depth];
}
for (int j = 0; j < {{ vectors }}; ++j) {
    greatest[j] = -MAXFLOAT, total[j] = 0.0f;
    for (int feature = 0; feature < {{ padded_features }}; ++feature) mixed[feature][j] = 0.0f;
}

for (int first_key = 0; first_key < {{ size(holes.keys) }}; first_key += {{ block }}) {
    const int keys = min({{ block }}, {{ size(holes.keys) }} - first_key);
    for (int done = 0; done < keys; done += {{ tile }}) {
        {% for i in I %}
        const int position{{ i }} = first_key + min(done + {{ i }}, keys - 1);
        {{ holes.point("key", "position%d" % i, "__global const float* key%d" % i) }}
        {{ V }} {% for j in J %}sum{{ i }}_{{ j }} = 0.0f{{ ";" if loop.last else ", " }}{% endfor %}

        {% endfor %}
        for (size_t depth = 0; depth < {{ holes.depth }}; ++depth) {
            {{ multiply("key#[depth]", "queries[depth]") }}
        }
        {% for i in I %}
        {% for j in J %}weights[done + {{ i }}][{{ j }}] = sum{{ i }}_{{ j }}{{ ";" if loop.last else ", " }}{% endfor %}

        {% endfor %}
    }

    for (int j = 0; j < {{ vectors }}; ++j) {
        const int row = min(first_row + j * {{ width }}, {{ size(holes.rows - 1) }});
        {{ V }} top = greatest[j], sum = 0.0f;
        for (int done = 0; done < keys; ++done) {
            const int position = first_key + done;
            {{ V }} score = weights[done][j];
            {{ holes.score("row", "position", width, "score") }}
            weights[done][j] = score;
            top = score > top ? score : top;
        }
        for (int done = 0; done < keys; ++done) sum += weights[done][j] = {{ helper("exp", "float", width) }}(weights[done][j] - top);
        fade[j] = {{ helper("exp", "float", width) }}(greatest[j] - top);
        greatest[j] = top;
        total[j] = total[j] * fade[j] + sum;
    }

    for (int feature = 0; feature < {{ features }}; feature += {{ tile }}) {
        {% for i in I %}
        const size_t feature{{ i }} = {{ "feature + %d" % i if features % tile == 0 else "min(feature + %d, %d)" % (i, features - 1) }};
        {{ V }} {% for j in J %}sum{{ i }}_{{ j }} = mixed[feature + {{ i }}][{{ j }}] * fade[{{ j }}]{{ ";" if loop.last else ", " }}{% endfor %}

        {% endfor %}
        for (int done = 0; done < keys; ++done) {
            const int position = first_key + done;
            {{ holes.point("value", "position", "__global const float* value") }}
            {{ multiply("value[feature#]", "weights[done]") }}
        }
        {% for i in I %}
        {% for j in J %}mixed[feature + {{ i }}][{{ j }}] = sum{{ i }}_{{ j }}{{ ";" if loop.last else ", " }}{% endfor %}

        {% endfor %}
    }
}

for (int lane = 0; lane < rows; ++lane) {
    const int row = first_row + lane;
    const float sum = ((const float*)total)[lane], scale = sum == 0.0f ? {{ holes.empty_row_scale }} : 1.0f / sum;
    for (int feature = 0; feature < {{ features }}; ++feature) {
        {{ holes.finish("row", "feature", 1, ["((const float*)mixed[feature])[lane] * scale"]) }}
    }
}
