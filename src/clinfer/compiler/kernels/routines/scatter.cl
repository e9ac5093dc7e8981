// A work-item owns a band of rows in a run of columns. It copies them, then applies in order the updates
// that land there. So no atomics are needed, and repeated indices give the same result on every run.
const {{ index }} item = get_global_id(0);
if (item >= {{ size(items) }}) return;
const {{ index }} left = item % {{ size(runs) }} * {{ run }}, right = min(left + {{ run }}, ({{ index }}){{ size(inner) }});
const {{ index }} top = item / {{ size(runs) }} % {{ size(bands) }} * {{ size(rows) }};
const {{ index }} bottom = min(top + {{ size(rows) }}, ({{ index }}){{ size(length) }});
const {{ index }} outer = item / {{ size(runs) }} / {{ size(bands) }};
for ({{ index }} row = top; row < bottom; row++) {
const {{ index }} start = (outer * {{ size(length) }} + row) * {{ size(inner) }};
for ({{ index }} column = left; column < right; column++) {{ result.put("start + column", data.at("start + column")) }}
}
for ({{ index }} update = outer * {{ size(count) }}; update < (outer + 1) * {{ size(count) }}; update++) {
for ({{ index }} column = left; column < right; column++) {
const {{ index }} from = update * {{ size(inner) }} + column;
const int row = {{ places }}[{{ "update" if whole_rows else "from" }}];
if (row < top || row >= bottom) {{ "break" if whole_rows else "continue" }};
const {{ index }} to = (outer * {{ size(length) }} + row) * {{ size(inner) }} + column;
const {{ type }} given = {{ updates.at("from") }};
{{ result.put("to", result.combined(op, result.at("to"), "given")) }}
}
}
