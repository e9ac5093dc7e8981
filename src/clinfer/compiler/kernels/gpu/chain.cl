// The members' work-groups are dealt out to the tracks in turn. Each runs once those of all the earlier levels have finished.
{{ local("uchar", "chain_memory", local_memory, local_memory, 1024) }}
// Each member's function, its first entry in the table of weights, its first report, and whether it opens a level.
__constant ushort members[][4] = { {% for function, entry, report in rows %}{ {{- function.number }}, {{ entry }}, {{ report }}, {{ (loop.index0 in leaders) | int -}} }, {% endfor %}};
{% if is_fixed %}
__constant ushort lengths[] = { {{ members | map(attribute="work_groups") | join(", ") }} };
{% set length = "lengths[member]" %}
{% else %}
{% set length %}{% for function in functions %}members[member][0] == {{ function.number }} ? {{ size(function.member.work_groups) }} : {% endfor %}0{% endset %}
{% endif %}
{% set track = "own_track()" if tracks > 1 else "0" %}
const int groups = {% for function in functions %}{{ function.arguments | length }} * {{ size(function.member.work_groups) }}{{ ";" if loop.last else " + " }}{% endfor +%}
const int units = get_num_groups(0), stride = {{ tracks }} * units;
// Where the member's work-groups start and end, and where its level and the one before start.
int member = 0, start = 0, end = {{ size(members[0].work_groups) }}, first = 0, nearly = 0;

#pragma nounroll
for (int group = {{ track }} * units + get_group_id(0); group < groups; group += stride) {
    #pragma nounroll
    while (group >= end) {
        if (members[++member][3]) nearly = first, first = end;
        start = end, end += {{ length }};
    }
    // Nothing hides the first member's way through the tables, so it takes none.
    int function = 0, entry = 0, report = {{ rows[0][2] }};
    if (member) function = members[member][0], entry = members[member][1], report = members[member][2];

    // A track that was busy until its turn had come is awaited by all. So what it must ask of memory travels together.
    {% for n in range(most_weights) %}
    const uint word{{ n }} = table[min(entry + {{ n }}, {{ entries - 1 }})];
    {% endfor %}
    const uint seen = get_local_id(0) == 0 && first > max(group - stride, 0) ? {{ helper("finished_groups", "uint") }}({{ progress }}) : first;
    {% if most_weights %}
    __global const uchar {% for n in range(most_weights) %}*base{{ n }} = arena0{{ ";" if loop.last else ", " }}{% endfor +%}
    if (arena1) {
        {% for n in range(most_weights) %}
        base{{ n }} = {% for number in range(1, arenas) %}word{{ n }} % {{ arenas }} == {{ number }} ? arena{{ number }} : {% endfor %}arena0;
        {% endfor %}
    }
    #define WEIGHTS(n) (base##n + (size_t)(word##n / {{ arenas }}) * {{ unit }})
    {% endif %}
    __local uchar* const memory = chain_memory + {{ track }} * {{ track_memory }};

    {% for function in functions %}
    {% set own = function.member %}
    {{ "else " if not loop.first }}if (function == {{ function.number }}) {
        {{ function.name }}(
        {% for buffer in function.buffers %}
        {{ buffer }},
        {% endfor %}
        {{ "sizes, " if own.reads_sizes }}status, {{ "first_report + report, " if own.reports }}memory, {{ progress }}, group - start, seen, first, nearly, {{ stall }});
    }
    {% endfor %}
    {{ helper("finish_group", "uint") }}({{ progress }}, groups);
}
