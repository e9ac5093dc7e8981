{% if width > 1 %}
// Running totals. One work-item walks a vector of neighbouring lines.
const {{ index }} line = get_global_id(0) * {{ width }};
{{ index }} at = line / {{ size(inner) }} * {{ size(length) }} * {{ size(inner) }} + line % {{ size(inner) }};
{{ type }}{{ width }} total = {{ neutral }};
for ({{ index }} step = 0; step < {{ size(length) }}; step++, at += {{ size(inner) }}) {
total = {{ result.combined(op, "total", "vload%d(0, %s + at)" % (width, source)) }};
vstore{{ width }}(total, 0, {{ result }} + at);
}
{% else %}
{% if lanes == 1 %}
// A running total. One work-item walks one line.
const {{ index }} line = get_global_id(0);
if (line >= {{ size(lines) }}) return;
const {{ index }} first = 0, end = {{ size(length) }};
{% else %}
// A running total. A work-group has one line, and each item a stretch of it. An item totals its stretch,
// learns the total of those before it, and walks the stretch again.
__local {{ type }} totals[{{ lanes }}];
const {{ index }} line = get_group_id(0);
const int lane = get_local_id(0);
const {{ index }} stretch = ({{ size(length) }} + {{ lanes - 1 }}) / {{ lanes }};
const {{ index }} first = lane * stretch, end = min(first + stretch, ({{ index }}){{ size(length) }});
{% endif %}
const {{ index }} start = line / {{ size(inner) }} * {{ size(length) }} * {{ size(inner) }} + line % {{ size(inner) }};
{{ type }} total = {{ neutral }};
{% if lanes > 1 %}
for ({{ index }} step = first; step < end; step++) total = {{ result.combined(op, "total", source.at("start + step * " ~ size(inner))) }};
totals[lane] = total;
barrier(CLK_LOCAL_MEM_FENCE);
total = {{ neutral }};
for (int other = 0; other < lane; other++) total = {{ result.combined(op, "total", "totals[other]") }};
{% endif %}
for ({{ index }} step = first; step < end; step++) {
total = {{ result.combined(op, "total", source.at("start + step * " ~ size(inner))) }};
{{ result.put("start + step * " ~ size(inner), "total") }}
}
{% endif %}
