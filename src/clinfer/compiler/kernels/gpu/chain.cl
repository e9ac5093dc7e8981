{% set units = device.compute_units %}
// Each range of work-groups runs one member, once those of all the earlier levels have finished.
{{ local("uchar", "chain_memory", local_memory, local_memory, 1024) }}
// Each member's function, its first entry in the table of weights, and its first report.
__constant ushort members[][3] = { {% for function, entry, report in rows %}{ {{- function.number }}, {{ entry }}, {{ report -}} }, {% endfor %}};

// A level takes whole waves. With a work-group of each on every unit, no unit comes to have two that work at once.
const int group = get_group_id(0), wave = (uint)group / {{ units }};
int member = 0, function = 0, entry = 0, report = {{ rows[0][2] }}, first = 0, nearly = 0, own_group = group;
{% set look_up = "function = members[member][0], entry = members[member][1], report = members[member][2];" %}
{% if starts %}
// Each wave's level: its first member, its first wave, and the first wave of the level before it.
__constant ushort waves[][3] = { {% for start in starts[:-1] %}{{ ("{%d, %d, %d}, " % (leaders[loop.index0], start, loop.previtem | default(0))) * (starts[loop.index] - start) }}{% endfor %}};
// The work-groups of each member that another of its level follows.
__constant ushort lengths[] = { {% for level in levels %}{% for own in level %}{{ "USHRT_MAX" if loop.last else own.work_groups }}, {% endfor %}{% endfor %}};
// Nothing hides the first member's way through the tables, so it takes none.
if (group >= {{ levels[0][0].work_groups }}) {
    member = waves[wave][0], first = waves[wave][1] * {{ units }}, nearly = waves[wave][2] * {{ units }}, own_group = group - first;
    {% if levels | length < rows | length %}
    while (own_group >= lengths[member]) own_group -= lengths[member++];
    {% endif %}
    {{ look_up }}
}
{% else %}
{% for function in functions %}
const int waves{{ function.number }} = ({{ size(function.member.work_groups) }} + {{ units - 1 }}) / {{ units }};
{% endfor %}
int end = 0;
{% for function, _, _ in rows[:-1] %}
if (wave >= (end += waves{{ function.number }})) member = {{ loop.index }}, nearly = first, first = end;
{% endfor %}
first *= {{ units }}, nearly *= {{ units }}, own_group = group - first;
{{ look_up }}
{% endif %}

// A work-group that found no room until its turn had come is awaited by all. So what it must ask of memory travels together.
{% for n in range(most_weights) %}
const uint word{{ n }} = table[min(entry + {{ n }}, {{ entries - 1 }})];
{% endfor %}
const uint seen = get_local_id(0) == 0 && first ? {{ helper("finished_groups", "uint") }}({{ progress }}) : 0;
{% if most_weights %}
__global const uchar {% for n in range(most_weights) %}*base{{ n }} = arena0{{ ";" if loop.last else ", " }}{% endfor +%}
if (arena1) {
    {% for n in range(most_weights) %}
    base{{ n }} = {% for number in range(1, arenas) %}word{{ n }} % {{ arenas }} == {{ number }} ? arena{{ number }} : {% endfor %}arena0;
    {% endfor %}
}
#define WEIGHTS(n) (base##n + (size_t)(word##n / {{ arenas }}) * {{ unit }})
{% endif %}

{% for function in functions %}
{% set own = function.member %}
{{ "else " if not loop.first }}if (function == {{ function.number }} && own_group < {{ size(own.work_groups) }}) {
    {{ function.name }}(
    {% for buffer in function.buffers %}
    {{ buffer }},
    {% endfor %}
    {{ "sizes, " if own.reads_sizes }}status, {{ "first_report + report, " if own.reports }}chain_memory, {{ progress }}, own_group, seen, first, nearly, {{ stall }});
}
{% endfor %}
else {{ helper("await_groups", "uint") }}({{ progress }}, seen, first, first, status, {{ stall }});
{{ helper("finish_group", "uint") }}({{ progress }}, get_num_groups(0));
