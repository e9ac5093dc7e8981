// Where each row's updates start, among a line's in the order of their places.
const {{ index }} item = get_global_id(0), line = item / {{ size(length + 1) }};
if (line >= {{ size(lines) }}) return;
const int row = item % {{ size(length + 1) }};
int low = 0;
for (int high = {{ size(count) }}; low < high;) {
const int middle = low + (high - low) / 2, update = {{ order }}[line * {{ size(count) }} + middle];
if ({{ place("line", "update") }} < row) low = middle + 1;
else high = middle;
}
{{ starts }}[item] = low;
