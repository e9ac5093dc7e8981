// A work-item multiplies some rows by one panel of packed weights. It keeps {{ tile_rows }} x {{ vectors }} vectors of sums in
// registers, and takes the depth in blocks whose weights stay in the cache from one tile to the next.
{% set V = "float" ~ width %}
{% set I = range(tile_rows) %}
{% set J = range(vectors) %}
const {{ index }} item = get_group_id(0);
{% if panels_first %}
const {{ index }} panel = item % {{ size(panels) }}, strip = item / {{ size(panels) }} % {{ size(strips) }};
{% else %}
const {{ index }} strip = item % {{ size(strips) }}, panel = item / {{ size(strips) }} % {{ size(panels) }};
{% endif %}
const {{ index }} batch = item / {{ size(strips * panels) }};
const {{ index }} first_tile = strip * {{ size(tiles) }} / {{ size(strips) }};
const int tiles = (strip + 1) * {{ size(tiles) }} / {{ size(strips) }} - first_tile;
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
        {{ V }} {% for j in J %}sum{{ i }}_{{ j }} = 0.0f{{ ";" if loop.last else ", " }}{% endfor %}

        {% endfor %}
        {% if blocks != 1 %}
        if (block) {
            {% for i in I %}
            {% for j in J %}sum{{ i }}_{{ j }} = sums[kept][{{ i }}][{{ j }}]{{ ";" if loop.last else ", " }}{% endfor %}

            {% endfor %}
        }
        {% endif %}
        __global const {{ stored }}* weights = panel_start + ({{ index }})first_chunk * {{ size(chunk * width * vectors) }};
        {% if device.has_prefetch %}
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
            for (size_t step = 0; step < {{ size(chunk) }}; ++step, weights += {{ width * vectors }}) {
                {% if device.has_prefetch %}
                __builtin_prefetch(ahead, 0, 2);
                ahead += 64;
                {% endif %}
                {% for j in J %}
                const {{ V }} weight{{ j }} = vload{{ "_half" if stored == "half" }}{{ width }}({{ j }}, weights);
                {% endfor %}
                {% for i in I %}
                const {{ V }} value{{ i }} = left{{ i }}[step * {{ size(stride) }}];
                {% for j in J %}sum{{ i }}_{{ j }} += value{{ i }} * weight{{ j }}{{ ";" if loop.last else ", " }}{% endfor %}

                {% endfor %}
            }
        }
        {% for i in I %}
        {% for j in J %}sums[kept][{{ i }}][{{ j }}] = sum{{ i }}_{{ j }}{{ ";" if loop.last else ", " }}{% endfor %}

        {% endfor %}
        if (block < {{ size(blocks - 1) }}) continue;

        const int rows = {{ tile_rows if whole_tiles else "min((%s)%d, %s - first_row)" % (index, tile_rows, size(holes.rows)) }};
        const int first_vector = panel * {{ vectors }};
        #pragma nounroll
        for (int i = 0; i < rows; ++i) {
            const {{ index }} row = first_row + i;
            {% if whole_panels %}
            {{ holes.finish("row", "first_vector", width, results) }}
            {% else %}
            for (int vector = first_vector; vector < min(first_vector + {{ vectors }}, {{ size(holes.columns // width) }}); ++vector) {
                {{ holes.finish("row", "vector", width, ["sums[kept][i][vector - first_vector]"]) }}
            }
            {% endif %}
            {% if tail_width < width %}
            const float* const singles = (const float*)sums[kept][i];
            const int end = min((first_vector + {{ vectors }}) * {{ width }}, {{ size(holes.columns) }}) / {{ tail_width }};
            for (int part = {{ size(holes.columns // width * (width // tail_width)) }}; part < end; ++part) {
                const int place = part - first_vector * {{ width // tail_width }};
                {{ holes.finish("row", "part", tail_width, ["vload%d(place, singles)" % tail_width if tail_width > 1 else "singles[place]"]) }}
            }
            {% endif %}
        }
    }
}
