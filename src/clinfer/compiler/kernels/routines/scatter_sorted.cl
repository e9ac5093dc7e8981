// A work-item applies in order the updates that land on its element, so every run gives the same result.
const {{ index }} item = get_global_id(0);
if (item >= {{ size(outer * length * inner) }}) return;
const {{ index }} column = item % {{ size(inner) }}, outer = item / {{ size(inner) }} / {{ size(length) }};
const {{ index }} line = {{ "outer" if whole_rows else "outer * %s + column" % size(inner) }};
__global const int* starts = {{ starts }} + line * {{ size(length + 1) }} + item / {{ size(inner) }} % {{ size(length) }};
{{ type }} total = {{ data.at("item") }};
#pragma unroll 8
for (int rank = starts[0], end = starts[1]; rank < end; rank++) {
const {{ index }} from = (outer * {{ size(count) }} + {{ order }}[line * {{ size(count) }} + rank]) * {{ size(inner) }} + column;
const {{ type }} given = {{ updates.at("from") }};
total = {{ result.combined(op, "total", "given") }};
}
{{ result.put("item", "total") }}
