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
// A running total. A work-group has a piece of one line, and each item a stretch of that. An item totals its stretch,
// learns the total of all before it, and walks the stretch again. An earlier launch gives the pieces' totals.
{{ local(type, "totals", 2 * lanes, 2 * lanes * item_bytes) }}
const {{ index }} line = get_group_id(0) / {{ size(pieces) }};
const int lane = get_local_id(0), piece = get_group_id(0) % {{ size(pieces) }};
const {{ index }} stretch = ({{ size(length) }} - 1) / ({{ size(pieces) }} * {{ lanes }}) + 1;
const {{ index }} first = (piece * {{ lanes }} + lane) * stretch, end = min(first + stretch, ({{ index }}){{ size(length) }});
{% endif %}
const {{ index }} start = line / {{ size(inner) }} * {{ size(length) }} * {{ size(inner) }} + line % {{ size(inner) }};
{{ type }} total = {{ neutral }};
{% macro walk(stores) %}
{% if device.family != "cpu" %}
#pragma unroll 8
{% endif %}
for ({{ index }} step = first; step < end; step++) {
total = {{ source.combined(op, "total", source.at("start + step * " ~ size(inner))) }};
{{ stores and result.put("start + step * " ~ size(inner), "total") or "" }}
}
{% endmacro %}
{% if lanes > 1 %}
{{ walk(false) }}
totals[lane] = total;
total = {{ neutral }};
{% if result and piece_totals %}
for (int other = lane; other < piece; other += {{ lanes }}) total = {{ source.combined(op, "total", piece_totals.at("line * %s + other" % size(pieces))) }};
totals[{{ lanes }} + lane] = total;
total = {{ neutral }};
{% endif %}
barrier(CLK_LOCAL_MEM_FENCE);
{% if not result %}
if (lane > 0) return;
{% elif piece_totals %}
#pragma unroll 8
for (int other = 0; other < min(piece, {{ lanes }}); other++) total = {{ source.combined(op, "total", "totals[%d + other]" % lanes) }};
{% endif %}
#pragma unroll 8
for (int other = 0; other < {{ "lane" if result else lanes }}; other++) total = {{ source.combined(op, "total", "totals[other]") }};
{% endif %}
{{ walk(true) if result else piece_totals.put("get_group_id(0)", "total") }}
{% endif %}
