{% set units = device.compute_units %}
// Each range of work-groups runs one member, once all the earlier work-groups have finished.
{{ local("uchar", "chain_memory", local_memory, local_memory, 1024) }}
// Each member's function, its first entry in the table of weights, and its first report.
__constant ushort members[][3] = { {% for function, entry, report in rows %}{ {{- function.number }}, {{ entry }}, {{ report -}} }, {% endfor %}};
#define ARENA(word) ({% for number in range(1, arenas) %}word % {{ arenas }} == {{ number }} ? arena{{ number }} : {% endfor %}arena0)
#define WEIGHTS(n) (ARENA(table[entry + n]) + (size_t)(table[entry + n] / {{ arenas }}) * {{ unit }})

// A member takes whole waves. With a work-group of each on every unit, no unit comes to have two that work at once.
const int group = get_group_id(0), wave = (uint)group / {{ units }};
{% if starts %}
// Each wave's member, that one's first wave, and the first wave of the member before it.
__constant ushort waves[][3] = { {% for start in starts[:-1] %}{{ ("{%d, %d, %d}, " % (loop.index0, start, loop.previtem | default(0))) * (starts[loop.index] - start) }}{% endfor %}};
const int member = waves[wave][0], first = waves[wave][1] * {{ units }}, nearly = waves[wave][2] * {{ units }};
{% else %}
{% for function in functions %}
const int waves{{ function.number }} = ({{ size(function.member.work_groups) }} + {{ units - 1 }}) / {{ units }};
{% endfor %}
int member = 0, nearly = 0, first = 0, end = 0;
{% for function, _, _ in rows[:-1] %}
if (wave >= (end += waves{{ function.number }})) member = {{ loop.index }}, nearly = first, first = end;
{% endfor %}
first *= {{ units }}, nearly *= {{ units }};
{% endif %}
const int function = members[member][0], entry = members[member][1], report = members[member][2];

{% for function in functions %}
{% set own = function.member %}
{{ "else " if not loop.first }}if (function == {{ function.number }} && group - first < {{ size(own.work_groups) }}) {
    {{ function.name }}(
    {% for buffer in function.buffers %}
    {{ buffer }},
    {% endfor %}
    {{ "sizes, " if own.reads_sizes }}status, {{ "first_report + report, " if own.reports }}chain_memory, {{ progress }}, group - first, first, nearly, {{ stall }});
}
{% endfor %}
else {{ helper("await_groups", "uint") }}({{ progress }}, first, nearly, status, {{ stall }});
{{ helper("finish_group", "uint") }}({{ progress }}, get_num_groups(0));
