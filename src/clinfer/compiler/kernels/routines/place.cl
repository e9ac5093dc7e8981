// A permutation or a compaction: every element of the result is the place of exactly one update.
const {{ index }} update = get_global_id(0);
if (update >= {{ size(count) }}) return;
const int place = {{ places }}[update];
if (place >= 0 && place < {{ size(length) }}) {{ result.put("place", updates.at("update")) }}
