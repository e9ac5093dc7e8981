// Each update bids for its place with its own number, so the last one wins whatever order they run in.
const {{ index }} item = get_global_id(0);
if (item >= {{ size(outer * count * inner) }}) return;
const {{ index }} line = item / {{ size(inner) }};
const int row = {{ places }}[item];
if (row < 0 || row >= {{ size(length) }}) return;
const {{ index }} place = (line / {{ size(count) }} * {{ size(length) }} + row) * {{ size(inner) }} + item % {{ size(inner) }};
atomic_max({{ winners }} + place, (int)(line % {{ size(count) }}));
