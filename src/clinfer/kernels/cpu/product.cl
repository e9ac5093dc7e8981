// A work-item multiplies some rows by one panel of packed weights. It keeps {{ tile_rows }} x {{ vectors }} vectors of sums in
// registers, and takes the depth in blocks whose weights stay in the cache from one tile to the next.
{% from "cpu/tiles.cl" import declare_sums, each_sum, multiply %}
{% set V = "float" ~ width %}
{% set I = range(tile_rows) %}
const {{ index }} item = get_group_id(0);
{% if panels_first %}
const {{ index }} panel = item % {{ size(panels) }}, strip = item / {{ size(panels) }} % {{ size(strips) }};
{% else %}
const {{ index }} strip = item % {{ size(strips) }}, panel = item / {{ size(strips) }} % {{ size(panels) }};
{% endif %}
const {{ index }} batch = item / {{ size(strips * panels) }};
const {{ index }} least = {{ size(tiles // strips) }}, longer = {{ size(tiles % strips) }};
const {{ index }} first_tile = strip * least + min(strip, longer);
const int tiles = least + (strip < longer);
__global const {{ stored }}* const panel_start = {{ holes.packed }} + (batch * {{ size(panels) }} + panel) * {{ size(holes.depth * width * vectors) }};
{{ V }} sums[{{ strip_tiles if blocks != 1 else 1 }}][{{ tile_rows }}][{{ vectors }}];

for (int block = 0; block < {{ size(blocks) }}; ++block) {
    const int first_chunk = block * {{ block_chunks }};
    const int end_chunk = min(first_chunk + {{ block_chunks }}, {{ size(chunks) }});
    for (int tile = 0; tile < tiles; ++tile) {
        const {{ index }} first_row = (first_tile + tile) * {{ tile_rows }};
        const int kept = {{ "tile" if blocks != 1 else 0 }};
        {% for i in I %}
        {{ index }} offset{{ i }}{% for bound in range(holes.bounds) %}, row{{ i }}_bound{{ bound }}{% endfor %};
        {
            const {{ index }} row = {{ "first_row + %d" % i if whole_tiles else "min(first_row + %d, (%s)%s)" % (i, index, size(holes.rows - 1)) }};
            {{ holes.locate_row("row", "offset%d" % i, "row%d_bound{}" % i) }}
        }
        {% endfor %}
        {{ declare_sums(V, "0.0f", tile_rows, vectors) }}
        __global const {{ stored }}* weights = panel_start + ({{ index }})first_chunk * {{ size(chunk * width * vectors) }};
        {% if fetches_weights %}
        // The first tiles fetch the next block's weights between them, one cache line a step.
        __global const char* ahead = (__global const char*)(weights + (end_chunk - first_chunk) * {{ size(chunk * width * vectors) }})
            + min(tile, {{ lines - 1 }}) * (end_chunk - first_chunk) * {{ size(chunk * 64) }};
        {% endif %}
        for (int chunk = first_chunk; chunk < end_chunk; ++chunk) {
            {{ index }} shift{% for bound in range(holes.bounds) %}, tap_bound{{ bound }}{% endfor %};
            {{ holes.locate_depth("chunk", chunk, "shift", "tap_bound{}") }}
            {% for i in I %}
            {% if holes.bounds %}
            __global const float* left{{ i }} = {{ holes.inside("row%d_bound{}" % i, "tap_bound{}") }} ? {{ holes.left }} + (offset{{ i }} + shift) : {{ zeros }};
            {% else %}
            __global const float* left{{ i }} = {{ holes.left }} + (offset{{ i }} + shift);
            {% endif %}
            {% endfor %}
            {% if row_step %}
            // The weights are few and stay in the cache, so it is the rows of a later tile that are fetched.
            __global const char* ahead = (__global const char*)(left0 + {{ 2 * tile_rows * row_step }});
            {% endif %}
            {% if tile_rows * vectors >= 16 %}
            #pragma nounroll
            {% endif %}
            for (size_t step = 0; step < {{ size(chunk) }}; ++step, weights += {{ width * vectors }}) {
                {% if fetches_weights or row_step %}
                __builtin_prefetch(ahead, 0, 2);
                ahead += {{ [4 * tile_rows * row_step // chunk, 64] | min if row_step else 64 }};
                {% endif %}
                {{ multiply(V, "left{i}[step * %s]" % size(stride), "vload%s%d({j}, weights)" % ("_half" * (stored == "half"), width), tile_rows, vectors) }}
            }
        }
        {% if blocks != 1 %}
        // Each block is summed apart, which keeps a long sum's rounding errors small.
        if (block) {
            {{ each_sum("{sum} += sums[kept][{i}][{j}]", tile_rows, vectors) }}
        }
        {% endif %}
        {{ each_sum("sums[kept][{i}][{j}] = {sum}", tile_rows, vectors) }}
        if (block < {{ size(blocks - 1) }}) continue;

        const int rows = {{ tile_rows if whole_tiles else "min((%s)%d, %s - first_row)" % (index, tile_rows, size(holes.rows)) }};
        #pragma nounroll
        for (int i = 0; i < rows; ++i) {
            const {{ index }} row = first_row + i;
            const {{ V }}* const results = sums[kept][i];
            {% include "cpu/finish_row.cl" %}
        }
    }
}
